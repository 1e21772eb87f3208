"""The settings of one trial. docs/settings.md describes each."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from raydialog.config.data import DataSettings
from raydialog.config.partners import TrainingPartnerSettings
from raydialog.config.policies import PolicySettings, RecurrentSettings
from raydialog.config.rewards import NamedParts, RewardSettings, SemanticSettings, parts_of
from raydialog.config.section import Limit, Section, Trait, Untyped
from raydialog.objectives.estimators import ESTIMATORS

_OUR_GRADIENT = Trait.POLICY_GRADIENT | Trait.NOT_RLLIB
_BOOKKEEPING = Trait.RESUMABLE | Trait.SAME_SPEED
EstimatorName = Literal[*ESTIMATORS]  # type: ignore[valid-type]
UNREWARDING_PARTNER_KINDS = ("model", "endpoint")
"""The partners that only write turns, and never give a reward."""
TRACKERS = ("wandb", "mlflow", "trackio")


def _trackers(given: Any) -> str | None:
    """Trackers' names from a list or from text, as text with commas between them."""
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    names = {name.strip() for name in text.lower().split(",")} - {"", "none"}
    for name in sorted(names.difference(TRACKERS)):
        always = "; TensorBoard's files are always written" * (name == "tensorboard")
        raise ValueError(f"train.report_to={name}: use any of {', '.join(TRACKERS)}{always}")
    return ",".join(sorted(names)) or None


class LossSettings(Section):
    """mle x the references' NLL + alpha x (policy gradient + kl x KL - entropy x entropy)."""

    alpha: NonNegativeFloat = 0.1
    mle: Annotated[NonNegativeFloat, Trait.SAME_SPEED] = 1.0
    estimator: Annotated[EstimatorName, _OUR_GRADIENT] = "moving_average"
    group: Annotated[PositiveInt, _OUR_GRADIENT, Limit(1024)] = 1
    """Responses sampled for each context."""
    kl: Annotated[NonNegativeFloat, _OUR_GRADIENT] = 0.0
    entropy: Annotated[NonNegativeFloat, _OUR_GRADIENT] = 0.0
    clip: Annotated[PositiveFloat | None, _OUR_GRADIENT] = None
    """PPO's epsilon."""
    passes: Annotated[PositiveInt, _OUR_GRADIENT] = 1
    """Updates made from each batch of rollouts."""
    average: Annotated[Literal["tokens", "responses"], _OUR_GRADIENT] = "tokens"
    """What the sum over sampled tokens is divided by."""
    per_token: Annotated[bool, Trait.POLICY_GRADIENT] = False
    """Reward each token with the change that it makes to the score of the response so far."""
    discount: Annotated[float, _OUR_GRADIENT] = Field(default=1.0, ge=0, le=1)
    """Applied to each later token's reward. Below 1, a token is credited mostly with its own."""
    pretrain_epochs: NonNegativeInt = 0
    alternate: Annotated[PositiveInt | None, Trait.NOT_RLLIB] = None
    """After pre-training, take turns of this many steps: this loss, then MLE alone."""

    @property
    def uses_critic(self) -> bool:
        return ESTIMATORS[self.estimator].with_critic is not None

    @property
    def has_mle_steps(self) -> bool:
        return bool(self.mle or self.pretrain_epochs or self.alternate)

    @model_validator(mode="after")
    def _groups_have_something_to_compare(self) -> Self:
        if self.group < (least := ESTIMATORS[self.estimator].least_group):
            raise ValueError(
                f"loss.estimator={self.estimator} needs loss.group of at least {least}"
            )
        return self

    @model_validator(mode="after")
    def _discount_is_no_reward_for_length(self) -> Self:
        # A reward or a baseline on the last token would then shrink with each token before it.
        if self.discount < 1 and not (self.per_token and self.estimator == "reinforce"):
            raise ValueError("loss.discount needs loss.per_token and loss.estimator=reinforce")
        return self


class CriticSettings(Section):
    """The network that some estimators train to predict the reward."""

    width: Annotated[PositiveInt, Limit(4096)] = 64
    learning_rate: Annotated[PositiveFloat, Trait.SAME_SPEED] = 8e-3
    """Higher than the policy's, as a critic that can't keep up with the policy misleads it."""
    penalty: NonNegativeFloat = 1e-3
    """The weight of the Q-values' squared deviations from their mean."""
    target_rate: float = Field(default=0.5, gt=0, le=1)
    """How far the target weights move to the critic's at each step; 1 is no delay."""


class SamplingSettings(Section):
    """The distribution that rollouts are drawn from, and that their gradient is taken of."""

    temperature: PositiveFloat = 1.0
    top_k: PositiveInt | None = None
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Leave out tokens less likely than this share of the likeliest's probability."""
    mask: float = Field(default=0.0, ge=0, lt=1)
    """The chance that a token is hidden from a draw."""


class TrainSettings(Section):
    """How long and how fast to train, on which hardware, and how to choose the best model."""

    epochs: Annotated[PositiveInt, _BOOKKEEPING] = 20
    max_steps: Annotated[PositiveInt | None, _BOOKKEEPING] = None
    batch_size: PositiveInt = 56
    micro_batches: Annotated[PositiveInt | None, Trait.RLLIB_PRETRAINING, Limit(256)] = None
    """Pieces that a batch is cut into: by default 2 for a small model on CPUs."""
    learning_rate: Annotated[PositiveFloat, Trait.SAME_SPEED | Trait.RLLIB_PRETRAINING] = 4e-3
    tuning_rate: Annotated[PositiveFloat | None, Trait.SAME_SPEED | Trait.NOT_RLLIB] = None
    """The learning rate once `loss.pretrain_epochs` are over: by default, the same."""
    warmup_steps: Annotated[NonNegativeInt, Trait.SAME_SPEED | Trait.NOT_RLLIB] = 0
    lr_schedule: Annotated[
        Literal["constant", "linear", "cosine"], Trait.SAME_SPEED | Trait.NOT_RLLIB
    ] = "constant"
    """How the learning rate falls after its warm-up, to reach 0 as the run ends."""
    weight_decay: Annotated[NonNegativeFloat, Trait.SAME_SPEED | Trait.RLLIB_PRETRAINING] = 0.0
    """AdamW's, on every weight but the biases and the scales of normalisation layers."""
    max_grad_norm: Annotated[PositiveFloat | None, Trait.RLLIB_PRETRAINING] = None
    lag: Annotated[int, _OUR_GRADIENT] = Field(default=0, ge=0, le=64)
    start_from: Annotated[str | None, Trait.RESUMABLE | Trait.PREPARED] = None
    """A model folder, which also decides the policy and its tokens."""
    device: Annotated[Literal["auto", "cpu", "cuda"], Trait.RESERVES] = "auto"
    precision: Literal["auto", "float32", "bf16"] = "auto"
    kernels: bool = True
    """Use the compiled CPU kernels. Without them, plain torch computes the same functions."""
    evaluate_every: Annotated[PositiveInt | None, Trait.SAME_SPEED] = None
    """Steps between evaluations. None is an epoch."""
    evaluate_pairs: PositiveInt | None = None
    """The most validation pairs to use, evenly spaced."""
    test_pairs: PositiveInt | None = None
    """The maximum number of test pairs, evenly spaced. None uses all of them."""
    select: Annotated[str, _BOOKKEEPING] = "nll"
    watch_collapse: Annotated[bool, _BOOKKEEPING] = True
    checkpoint_seconds: Annotated[PositiveFloat, _BOOKKEEPING] = 300.0
    report_to: Annotated[str | None, BeforeValidator(_trackers), _BOOKKEEPING] = None
    """The trackers that are sent each step and evaluation, with commas between them."""
    report_rollouts: Annotated[bool, _BOOKKEEPING] = False
    """Also send sampled rollouts, which contain training text, to the trackers."""
    accept_edit: Annotated[str | None, _BOOKKEEPING] = None
    """Resume although a function was edited. The refusal gives the value, which is valid once."""

    _start_copy: str | None = PrivateAttr(default=None)

    def count_epoch_steps(self, pair_count: int) -> int:
        """Return the steps in one epoch over `pair_count` training pairs."""
        return math.ceil(pair_count / self.batch_size)

    def count_steps(self, pair_count: int) -> int:
        """Return the steps in a whole run over `pair_count` training pairs."""
        step_count = self.epochs * self.count_epoch_steps(pair_count)
        return min(step_count, self.max_steps or step_count)

    @property
    def selection(self) -> str:
        """The rule that chooses the best model, as text that a checkpoint can store."""
        return f"{self.select}, watching for collapse" if self.watch_collapse else self.select

    @property
    def start_source(self) -> str | None:
        """Where the starting model is read from: the sweep's copy, if the folder has changed."""
        return self._start_copy or self.start_from

    def with_start_copy(self, folder: str | None) -> Self:
        copy = self.model_copy()
        copy._start_copy = folder
        return copy


class ActorSettings(Section):
    """Where the work is done. Nothing here is part of the experiment."""

    samplers: Annotated[NonNegativeInt, Limit(10_000)] = 1
    """With 0, the learner's own process samples and scores."""
    scorers: Annotated[PositiveInt, Limit(10_000)] = 1
    learners: Annotated[PositiveInt, Limit(10_000)] = 1
    """Each takes a share of every batch. Their number changes only rounding and dropout's draws."""
    cpus: Annotated[PositiveInt | None, Trait.SAME_SPEED, Limit(10_000)] = None
    """CPUs that the learner and its first sampler and scorer share. If None, the driver decides."""
    extra_cpus: Annotated[NonNegativeInt, Trait.NOT_RLLIB] = 1
    """CPUs for each further sampler, scorer or learner."""


class RllibSettings(Section):
    """Train with one of RLlib's algorithms, after any pre-training."""

    algorithm: Annotated[
        Literal["PPO", "APPO", "IMPALA"], BeforeValidator(lambda name: str(name).upper())
    ] = "PPO"
    options: dict[str, Untyped] = {}  # noqa: RUF012 (copied)
    """Arguments of its config's `training` method."""


class Settings(Section):
    """All the settings of one trial. `resolve.py` and `defaults.py` fill in the dependent ones."""

    seed: Annotated[int, Trait.SAME_SPEED] = Field(default=0, ge=0, lt=2**32)
    data: Annotated[DataSettings, Trait.PREPARED] = DataSettings()
    policy: PolicySettings = RecurrentSettings()
    reward: Annotated[RewardSettings, Trait.PREPARED] = SemanticSettings()
    checks: Annotated[NamedParts, Trait.PREPARED] = {}  # noqa: RUF012 (copied)
    """Rewards that are measured on held-out data, and never trained on or chosen by."""
    partner: Annotated[TrainingPartnerSettings | None, Trait.PREPARED] = None
    loss: LossSettings = LossSettings()
    critic: Annotated[CriticSettings, _OUR_GRADIENT] = CriticSettings()
    sampling: Annotated[SamplingSettings, Trait.NOT_RLLIB] = SamplingSettings()
    train: TrainSettings = TrainSettings()
    actors: Annotated[ActorSettings, Trait.RESUMABLE | Trait.RESERVES] = ActorSettings()
    rllib: RllibSettings | None = None

    @property
    def reward_names(self) -> tuple[str, ...]:
        """The parts of the reward, then `partner` if it gives rewards. Plain SFT may have none."""
        has_partner_rewards = self.partner and self.partner.kind not in UNREWARDING_PARTNER_KINDS
        return (*parts_of(self.reward), *(["partner"] if has_partner_rewards else []))

    @property
    def used_actors(self) -> ActorSettings:
        """Without a lag one sampler works at a time, and a pretrained model's first does best."""
        if not self.policy.model or self.train.lag or self.rllib:
            return self.actors
        return self.actors.model_copy(update={"samplers": min(self.actors.samplers, 1)})

    @model_validator(mode="before")
    @classmethod
    def _a_partner_brings_the_reward(cls, given: Any) -> Any:
        has_partner = isinstance(given, dict) and given.get("partner")
        return {"reward": {"kind": "none"}, **given} if has_partner else given

    @model_validator(mode="after")
    def _suits_its_partner(self) -> Self:
        parts, partner = parts_of(self.reward), self.partner
        if not self.reward_names and (partner or self.loss.alpha):
            advice = "or use a partner that does" if partner else "or loss.alpha=0 for plain SFT"
            raise ValueError(f"nothing gives a reward: set reward.kind, {advice}")
        if partner is None:
            return self
        if self.loss.per_token or self.rllib:
            raise ValueError(
                "loss.per_token and RLlib are for single replies, and not for a partner"
            )
        if "partner" in parts:
            raise ValueError("reward.parts.partner: that name is kept for the partner's rewards")
        for name in (name for name, part in (parts | self.checks).items() if part.needs_reference):
            raise ValueError(f"the reward {name} needs a reference, and a conversation has none")
        if partner.starts_policy and (
            partner.kind != "negotiation"
            or self.train.start_from
            or partner.architecture != self.policy.kind
        ):
            raise ValueError(
                "partner.starts_policy needs a negotiation partner of the policy's own "
                "architecture, and no train.start_from"
            )
        return self
