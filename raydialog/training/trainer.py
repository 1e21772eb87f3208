"""One training step, from top to bottom: sample, score, advantages, loss, update."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import astuple, dataclass, field
from time import perf_counter
from typing import Any, Protocol

from raydialog.config.settings import Settings
from raydialog.data.corpus import Batch, Split
from raydialog.errors import InputError
from raydialog.objectives.estimators import ESTIMATORS
from raydialog.policies.policy import Policy
from raydialog.rollouts import Rollouts
from raydialog.training.checkpoints import Arrays
from raydialog.training.learner import Learner, UpdateInputs
from raydialog.training.schedule import Schedule, Stream
from raydialog.training.step_metrics import loss_metrics
from raydialog.training.workers import Request, Workers


@dataclass(frozen=True)
class Totals:
    """The work done and the time taken, by one step or by all so far. Results have each field."""

    step: int = 0
    train_pairs: int = 0
    sampled_tokens: int = 0
    train_seconds: float = 0.0
    sample_seconds: float = 0.0
    score_seconds: float = 0.0
    learn_seconds: float = 0.0
    wait_seconds: float = 0.0
    failed_scores: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class StepResult:
    """What one step adds to the totals, and what it measured."""

    totals: Totals
    metrics: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The results have the mean of each one's values since the evaluation before."""
    logged: Mapping[str, float] = field(default_factory=dict)
    """The step's own row has these, and what `step_log.py` reads from the rollouts."""
    rollouts: Rollouts | None = None


class Trainer(Protocol):
    """Whatever makes a trial's training steps: this file's loop, or RLlib."""

    policy: Policy
    """The policy with its current weights, for evaluating and saving."""
    learner: Learner
    """It holds the reference policy, whoever makes the updates."""
    is_updating: bool
    """True from when the latest `step` began to change the weights, so can't be abandoned."""

    def step(self, done: Totals) -> StepResult:
        """Make the step that follows those that are done."""

    def state_dict(self) -> dict[str, Any]:
        """All that a checkpoint must hold for training to go on from here."""

    def load_state_dict(self, arrays: Arrays) -> None: ...

    def close(self) -> None: ...


class PolicyGradientTrainer:
    """Our own `Trainer`. Workers sample and score in the background, and a learner updates."""

    def __init__(
        self, settings: Settings, split: Split, workers: Workers, learner: Learner
    ) -> None:
        self._settings, self._split, self._workers = settings, split, workers
        self._schedule = Schedule(settings, len(split))
        self._estimator = ESTIMATORS[settings.loss.estimator]
        self._pending: dict[int, Future[Rollouts]] = {}
        self.learner, self.policy = learner, learner.policy
        self.is_updating = False
        workers.share(learner.policy)

    def step(self, done: Totals) -> StepResult:
        self.is_updating = False
        began, step, learner = perf_counter(), self._schedule.at(done.step), self.learner
        batch = self._split.batch(step.pairs)

        # 1. Sample and score, for this step and, with `train.lag`, for the next few.
        for ahead in range(step.number, step.number + self._settings.train.lag + 1):
            self._request_rollouts(ahead, batch if ahead == step.number else None)
        asking = perf_counter() - began  # A large model on a CPU has sampled by now.
        learner.begin(step, batch)  # The MLE term needs no rollouts, so it can start meanwhile.
        rollouts = self._pending[step.number].result() if step.alpha else None
        waited = asking + learner.accumulator.idle_seconds() if rollouts else 0.0

        # 2. Turn rewards into advantages.
        advantages = None
        if rollouts is not None:
            loss = self._settings.loss
            advantages = self._estimator.advantages(rollouts, loss, learner.recent_mean)

        # 3. Take the loss and its gradient, and update the weights.
        self.is_updating = True
        self._pending.pop(step.number, None)
        sums = learner.update(UpdateInputs(step, batch, rollouts, advantages))
        if logged := loss_metrics(sums, rollouts):  # Empty if there was nothing to learn from.
            logged |= {"grad_norm": learner.grad_norm, "learning_rate": step.learning_rate}
        return _result(len(step.pairs), rollouts, logged, perf_counter() - began, waited)

    def _request_rollouts(self, number: int, batch: Batch | None) -> None:
        """Ask for a step's rollouts, even past the last, so that a run can be extended exactly."""
        step = self._schedule.at(number)
        if step.alpha and number not in self._pending:
            split, seed = self._split, Stream.ROLLOUTS.seed(self._settings.seed, number)
            if self._settings.partner:  # Each pair starts a group from its dialogue's opening.
                request = Request(split.examples(split.first_pairs(step.pairs)), None, seed)
            else:
                contexts = (batch or split.batch(step.pairs)).contexts
                request = Request(split.examples(step.pairs), contexts, seed)
            self._pending[number] = self._workers.submit(request, self.learner.sampling_weights())

    def state_dict(self) -> dict[str, Any]:
        """The learner's state, and the rollouts that were drawn with weights that are now gone."""
        # Without a lag, or after a failure, they are sampled again. A lost node raises here.
        pending = self._pending.items() if self._settings.train.lag else ()
        failures = InputError, KeyboardInterrupt
        drawn = {n: future for n, future in pending if not isinstance(future.exception(), failures)}
        groups = {str(number): each.result().arrays() for number, each in drawn.items()}
        groups["learner"] = self.learner.state_dict()
        return {f"{key}/{name}": array for key in groups for name, array in groups[key].items()}

    def load_state_dict(self, arrays: Arrays) -> None:
        groups: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for path, array in arrays.items():
            key, _, name = path.partition("/")
            groups[key][name] = array
        self.learner.load_state_dict(groups.pop("learner"))
        for number, stored in groups.items():
            self._pending[int(number)] = future = Future[Rollouts]()
            future.set_result(Rollouts.from_arrays(stored))

    def close(self) -> None:
        self.learner.close()


def _result(
    pairs: int,
    rollouts: Rollouts | None,
    logged: Mapping[str, float],
    seconds: float,
    waited: float,
) -> StepResult:
    if rollouts is None:
        return StepResult(
            Totals(1, pairs, train_seconds=seconds, learn_seconds=seconds), {}, logged
        )
    tokens, (sampling, scoring) = len(rollouts.log_probs), rollouts.seconds.tolist()
    returns, scored = rollouts.returns.sum(axis=1), rollouts.scored
    metrics = {"scored": [float(scored.mean())]}
    if scored.any():
        metrics |= {
            "train_reward": [float(returns[scored].mean())],
            "trusted": [float(rollouts.trusted[scored].mean())],
            **({"kl": [logged["kl"]]} if "kl" in logged else {}),
        }
    times = seconds, sampling, scoring, seconds - waited, waited
    totals = Totals(1, pairs, tokens, *times, int(rollouts.failures[0]))
    return StepResult(totals, metrics, logged, rollouts)
