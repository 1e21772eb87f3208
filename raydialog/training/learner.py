"""The learner: from a batch and its rollouts to a loss, a gradient and new weights."""

import statistics
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydialog.config.settings import Settings
from raydialog.data.corpus import Batch
from raydialog.objectives import estimators
from raydialog.objectives.losses import Metrics, mle_loss, policy_loss
from raydialog.policies import kernels
from raydialog.policies.flat import trained_parameters
from raydialog.policies.placement import Placement
from raydialog.policies.policy import seeded_dropout
from raydialog.rollouts import Rollouts
from raydialog.sequences import Integers
from raydialog.training import memory
from raydialog.training.checkpoints import Arrays, spans
from raydialog.training.critics import Critics
from raydialog.training.microbatches import Accumulator, DataParallelRank, Loss, MicroBatch
from raydialog.training.optimiser import Optimiser, Vector
from raydialog.training.schedule import Step, Stream
from raydialog.training.task import Task


@dataclass(frozen=True)
class UpdateInputs:
    """What one update of the weights learns from. Without rollouts, it is MLE alone."""

    step: Step
    batch: Batch
    rollouts: Rollouts | None = None
    advantages: estimators.Advantages | None = None
    passes_done: int = 0
    """How many updates these rollouts have already been used for."""


class Learner:
    """Holds the policy that is trained, its optimiser, and any reference policy and critics."""

    def __init__(
        self, settings: Settings, task: Task, cpus: int, rank: DataParallelRank | None = None
    ) -> None:
        self._settings, self._rank, train = settings, rank or DataParallelRank(), settings.train
        kernels.enable(train.kernels)
        memory.check_fits(settings, task)
        shards = None
        if self._rank.learners > 1 and settings.policy.model and not settings.policy.has_adapters:
            from raydialog.training.sharding import Shards  # FSDP takes a second to import.

            shards = Shards(settings, task, self._rank)
        placement = Placement(train.device, train.precision)
        self.policy = shards.policy if shards else task.starting_policy(settings, placement)
        self.accumulator = Accumulator(self.policy, settings, cpus, self._rank, shards)
        self._replicas = replicas = self.accumulator.replicas
        self.weights = replicas.weights
        """All of `policy`'s trained parameters, as one vector."""
        optimiser = partial(
            Optimiser, max_norm=train.max_grad_norm, all_reduce=self._rank.all_reduce
        )
        self._optimiser = optimiser(replicas.vector)
        self.vectors, self._steps = dict(self._optimiser.vectors), {"steps": self._optimiser.steps}
        self._batch_means: list[np.ndarray] = []
        self.critics = None
        if settings.loss.alpha and settings.loss.uses_critic:
            critics = Critics(settings, self.policy, len(task.reward_names), len(replicas.modules))
            self.critics, self._critic_optimiser = critics, optimiser(critics.replicas.vector)
            vectors = self._critic_optimiser.vectors | {
                "target": Vector.whole(critics.target_weights)
            }
            self.vectors |= {f"critics.{name}": vector for name, vector in vectors.items()}
            self._steps["critics.steps"] = self._critic_optimiser.steps
        if settings.checks or (settings.loss.alpha and settings.loss.kl):
            self.ref_policy, self._ref_weights = replicas.copy()
            self.vectors["start"] = Vector.whole(self._ref_weights)
        self.grad_norm = 0.0
        """That of the latest update, before any clipping."""

    def set_reference(self) -> None:
        """Make the reference policy a copy of the policy, as pre-training has left it."""
        self._replicas.copy_to(self._ref_weights)

    def sampling_weights(self) -> Tensor:
        """The weights in the precision that samplers use. With a lag they outlive an update."""
        precision = torch.float32 if self.policy.small else self.policy.precision
        return self.weights.to(precision, copy=bool(self._settings.train.lag))

    @property
    def recent_mean(self) -> estimators.RecentMean:
        """The mean return of the last batches, which some estimators use as a baseline."""
        return estimators.recent_mean(self._batch_means)

    def begin(self, step: Step, batch: Batch) -> None:
        """Start on the MLE term of the next `update` in the background. Calling it is optional."""
        if step.mle or step.alpha:
            term = partial(self._mle_term, UpdateInputs(step, batch))
            self.accumulator.begin(batch.references.lengths, term)

    def update(self, update: UpdateInputs) -> Metrics:
        """Update the weights, `loss.passes` times if there are rollouts, and give the metrics."""
        rollouts, metrics = update.rollouts, []
        # With nothing to learn from, Adam's momentum would still move the weights.
        if not update.step.mle and not (rollouts and rollouts.scored.any()):
            self.accumulator.abandon()
            self.policy.forget_products()
            return {}
        is_first_with_rollouts = rollouts and not self._batch_means
        if is_first_with_rollouts and self._settings.loss.kl:
            self._replicas.copy_to(self._ref_weights)
        for done in range(self._settings.loss.passes if rollouts else 1):
            metrics.append(self.add_gradients(replace(update, passes_done=done)))
            self.policy.forget_products()
            # On a thread of the pool, which has the policy's torch settings.
            self.accumulator.pool.submit(self._apply_gradients, update).result()
        self._replicas.copy_to(self.weights)
        if rollouts:
            self._batch_means.append(rollouts.mean_return)
            del self._batch_means[: -estimators.BASELINE_BATCHES]
        if "clip_ratio" in metrics[0]:  # Without a lag, only the later passes clip anything.
            metrics[0]["clip_ratio"] = statistics.fmean(each["clip_ratio"] for each in metrics)
        return metrics[0]

    def add_gradients(self, update: UpdateInputs) -> Metrics:
        """Differentiate the whole loss, which is the sum of the three terms below."""
        terms = self._mle_term, self._policy_term, self._fallback_term
        wanted = [partial(term, update) for term in (terms if update.rollouts else terms[:1])]
        return self.accumulator.accumulate(update.batch.references.lengths, wanted)

    def _mle_term(self, update: UpdateInputs, micro: MicroBatch) -> Loss:
        """mle x the negative log-likelihood of the references."""
        if update.step.mle:
            loss = self._nll(update, micro, np.arange(len(micro.rows)), update.step.mle)
            return loss, {"mle_loss": loss.item() / update.step.mle}
        if not (self._settings.partner or micro.in_lockstep):
            micro.encode(update.batch.contexts.take(micro.rows))  # Ready for the policy term.
        return None, {}

    def _policy_term(self, update: UpdateInputs, micro: MicroBatch) -> Loss:
        """alpha x the policy loss of the drawn tokens, plus the loss of any critics."""
        settings, policy, rollouts = self._settings, micro.policy, update.rollouts
        assert rollouts and update.advantages is not None
        some, places = rollouts.take(micro.rows)
        counted = rollouts.actions.lengths if settings.loss.average == "tokens" else 1
        divisor = max(int((counted * rollouts.scored).sum()), 1)
        encoded = micro.encode(some.segments.contexts)
        predictions = policy.drawn_log_probs(encoded, some, settings.sampling)
        ref_log_probs = None
        if settings.loss.kl:
            with torch.no_grad():
                ref_encoded = self.ref_policy.encode(some.segments.contexts)
                ref_log_probs = self.ref_policy.drawn_log_probs(
                    ref_encoded, some, settings.sampling, within=predictions
                ).log_probs
        advantages, critic_loss = policy.tensor(update.advantages[places]), torch.zeros(())
        if self.critics:
            references = update.batch.references.take(micro.rows)
            rewards = estimators.centred_rewards(rollouts, self.recent_mean)[places]
            q_values, values, errors = self.critics.evaluate(
                micro, some, references, rewards, predictions
            )
            with_critic = estimators.ESTIMATORS[settings.loss.estimator].with_critic
            assert with_critic
            advantages, critic_loss = with_critic(advantages, q_values, values), errors / divisor
        scored = policy.tensor(np.flatnonzero(some.scored[some.actions.rows]))
        loss, metrics = policy_loss(
            predictions.log_probs[scored],
            policy.tensor(some.log_probs)[scored],
            None if ref_log_probs is None else ref_log_probs[scored],
            (advantages * policy.tensor(some.trusted[some.actions.rows]))[scored],
            settings.loss,
            divisor,
            on_policy=not settings.train.lag and not update.passes_done,
        )
        metrics["policy_loss"] = loss.item()
        if self.critics:
            metrics["critic_loss"] = critic_loss.item()
        return update.step.alpha * loss + critic_loss, metrics

    def _fallback_term(self, update: UpdateInputs, micro: MicroBatch) -> Loss:
        """Where the reward doubts a score, the example's MLE term is topped up to full weight."""
        rollouts = update.rollouts
        assert rollouts
        is_doubted = (rollouts.scored & ~rollouts.trusted).reshape(-1, rollouts.group)
        doubted, weight = np.flatnonzero(is_doubted[micro.rows].any(axis=1)), 1 - update.step.mle
        if weight <= 0 or not is_doubted.any():
            return None, {}
        if micro.in_lockstep and not len(doubted):
            return self._nll(update, micro, np.arange(1), 0.0), {}
        return self._nll(update, micro, doubted, weight) if len(doubted) else None, {}

    def _nll(
        self, update: UpdateInputs, micro: MicroBatch, rows: Integers, weight: float
    ) -> Tensor:
        """The weighted NLL of the references in these rows of a micro-batch."""
        batch, settings = update.batch, self._settings
        encoded = micro.encode(batch.contexts.take(micro.rows))
        seed = Stream.DROPOUT.seed(
            settings.seed, update.step.number, update.passes_done, micro.number
        )
        dropout = seeded_dropout(settings.policy.dropout, seed, micro.policy.device)
        references = batch.references.take(micro.rows[rows])
        log_probs = micro.policy.log_probs(encoded, references, rows, dropout)
        return mle_loss(log_probs, weight, len(batch.references.tokens))

    def _apply_gradients(self, update: UpdateInputs) -> None:
        gradients = self._replicas.gradients(self._rank.all_reduce)
        if decay := self._settings.train.weight_decay * update.step.learning_rate:
            # AdamW's own would also shrink the biases and scales, which lie in the same vector.
            for parameter in trained_parameters(self._replicas.modules[0]):
                if parameter.ndim > 1:
                    parameter.detach().mul_(1 - decay)
        self.grad_norm = self._optimiser.step(gradients, update.step.learning_rate)
        if self.critics and update.rollouts:
            gradients = self.critics.replicas.gradients(self._rank.all_reduce)
            self._critic_optimiser.step(gradients, self._settings.critic.learning_rate)
            self.critics.move_targets()

    def state_dict(self) -> dict[str, Any]:
        """All that a checkpoint holds. Large vectors are not copied, so save it before updating."""
        state: dict[str, Any] = {
            name: _LargeVector(self, name)
            if len(spans(len(vector))) > 1
            else self.read(name, slice(0, len(vector)))
            for name, vector in self.vectors.items()
        }
        state |= {
            name: np.array(steps[0].item(), np.float32) for name, steps in self._steps.items()
        }
        return state | {f"baseline.{i:02}": mean for i, mean in enumerate(self._batch_means)}

    def load_state_dict(self, arrays: Arrays) -> None:
        """Another trial's pre-training may lack the critics and the reference, as yet unused."""
        for name in (name for name in self.vectors if name in arrays):
            for span in spans(len(self.vectors[name])):
                self.write(name, span, arrays[name][span])
        small = (name for name in arrays if name in self._steps or name.startswith("baseline."))
        self.restore({name: arrays[name] for name in small})

    def read(self, name: str, span: slice) -> np.ndarray:
        return self.vectors[name][span]

    def write(self, name: str, span: slice, values: np.ndarray) -> None:
        self.vectors[name][span] = values

    def restore(self, small: Arrays) -> None:
        """Take up the rest of a checkpoint, once its vectors have been written."""
        for name in self._steps.keys() & small.keys():
            self._steps[name].fill_(small[name].item())
        self._batch_means = [small[key] for key in sorted(small) if key.startswith("baseline.")]
        self._replicas.copy_to(self.weights)

    def close(self) -> None:
        self.accumulator.pool.shutdown()


@dataclass(frozen=True)
class _LargeVector:
    learner: Learner
    name: str

    def __len__(self) -> int:
        return len(self.learner.vectors[self.name])

    def __getitem__(self, span: slice) -> np.ndarray:
        return self.learner.read(self.name, span)
