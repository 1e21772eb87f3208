"""The defaults that depend on a trial's policy, reward and data, or on the rest of its sweep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raydialog.config.keys import validate
from raydialog.config.resolve import fill_unset
from raydialog.config.rewards import NoRewardSettings, parts_of
from raydialog.config.settings import Settings
from raydialog.objectives.estimators import ESTIMATORS

PRETRAINED_MLE_WEIGHT = 0.2
"""The default `loss.mle` of a pretrained policy with a reward; docs/pretrained.md measures it."""
PRETRAINED_KL_WEIGHT = 0.0
"""The default `loss.kl` of a pretrained policy that trains on a reward."""
GROUP_SIZE = 4
EVALUATION_COUNT = 10
CUSTOM_REWARD_KINDS = ("function", "callable", "judge", "classifier", "reward_model")
"""The rewards that the user supplies. Their scale is unknown, so advantages must be normalised."""

CONTEXT_DEPENDENT_KEYS = (
    *("data.max_context", "data.max_response", "data.split_version", "reward.kind"),
    *("loss.alpha", "loss.mle", "loss.estimator", "loss.group", "loss.kl"),
    *("train.epochs", "train.batch_size", "train.learning_rate", "train.max_grad_norm"),
    *("train.evaluate_every", "train.evaluate_pairs", "train.test_pairs", "train.select"),
)
"""The keys whose defaults can differ from those of their fields."""


def validate_trial(values: Mapping[str, Any]) -> Settings:
    """Validate a trial's dotted `values`. An estimator that needs groups implies `loss.group`."""
    estimator = ESTIMATORS.get(str(values.get("loss.estimator")).lower())
    implied = {"loss.group": GROUP_SIZE} if estimator and estimator.least_group > 1 else {}
    return validate(Settings, {**implied, **values})


@dataclass(frozen=True)
class CorpusSize:
    """The number of pairs in the training and validation splits."""

    train_count: int
    valid_count: int


@dataclass(frozen=True)
class SweepDefaults:
    """What the driver knows about a sweep and its data, from which each trial's defaults follow."""

    corpus_sizes: Mapping[str, CorpusSize] = field(default_factory=dict)
    """By resolved `data.path`. It is empty until the corpora have been prepared."""
    has_references: bool = True
    omits_reward: bool = False
    """Whether the sweep is plain SFT, with no reward to train on or to measure."""
    select: str | None = None
    """The metric that ranks the trials with `loss.alpha` above 0, if they must share one."""

    def apply(self, settings: Settings) -> Settings:
        """Return resolved `settings`, with a default for each dependent key that is unset."""
        loss = fill_unset(settings.loss, self._get_loss_defaults(settings))
        reward = NoRewardSettings() if self.omits_reward else settings.reward
        settings = settings.model_copy(update={"loss": loss, "reward": reward})
        defaults = {"select": self._get_select(settings), **self._get_length_defaults(settings)}
        return settings.model_copy(update={"train": fill_unset(settings.train, defaults)})

    def _optimises_reward(self, settings: Settings) -> bool:
        """Whether the reward is the objective, and not an auxiliary term beside MLE."""
        kinds = {part.kind for part in parts_of(settings.reward).values()}
        has_custom_reward = settings.partner or kinds.intersection(CUSTOM_REWARD_KINDS)
        return bool(settings.policy.model or has_custom_reward or not self.has_references)

    def _get_loss_defaults(self, settings: Settings) -> dict[str, Any]:
        loss = settings.loss
        defaults: dict[str, Any] = {} if self.has_references else {"mle": 0.0}
        if settings.rllib or not loss.alpha:
            return defaults
        if settings.policy.model:
            defaults = {"mle": PRETRAINED_MLE_WEIGHT, "kl": PRETRAINED_KL_WEIGHT} | defaults
        group_size = loss.group
        if self._optimises_reward(settings):
            defaults["alpha"] = 1.0
            if loss.model_fields_set.isdisjoint({"estimator", "group"}):
                defaults["group"] = group_size = GROUP_SIZE
        if group_size > 1:
            defaults["estimator"] = "grpo"
        return defaults

    def _get_select(self, settings: Settings) -> str:
        loss = settings.loss
        if not settings.reward_names:
            return "nll"
        # Selecting an SFT control by a reward that it never trained on would bias it.
        if not loss.alpha and loss.has_mle_steps and self.has_references:
            return "nll"
        imitates = loss.mle and not self._optimises_reward(settings)
        return self.select or ("nll" if imitates else "sampled_reward")

    def _get_length_defaults(self, settings: Settings) -> dict[str, int]:
        """Return a pretrained policy's `train.epochs` and `train.evaluate_every`."""
        train, size = settings.train, self.corpus_sizes.get(settings.data.path)
        if not settings.policy.model:
            return {}
        epoch_count = settings.loss.pretrain_epochs + 1
        if size is None:
            return {} if train.max_steps else {"epochs": epoch_count}
        if train.max_steps:  # The default must not end the run before the user's limit does.
            epoch_count = math.ceil(train.max_steps / train.count_epoch_steps(size.train_count))
        step_count = fill_unset(train, {"epochs": epoch_count}).count_steps(size.train_count)
        # An evaluation generates two responses for each pair. The steps between two evaluations
        # generate at least as many, at the default group size, which a control must also use.
        response_count = 2 * min(size.valid_count, train.evaluate_pairs or size.valid_count)
        min_interval = response_count / (train.batch_size * GROUP_SIZE)
        interval = math.ceil(max(step_count / EVALUATION_COUNT, min_interval))
        return {"epochs": epoch_count, "evaluate_every": interval}
