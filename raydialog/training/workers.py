"""The sampler, and the workers that pair it with a scorer to make a step's rollouts.

No rollout depends on an earlier call, so a restarted worker gives the same answers. torch
is imported only by a sampler, so that a scorer in a process of its own starts quickly.
"""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

import numpy as np

from raydialog.cancellation import CancellingExecutor
from raydialog.config.settings import Settings
from raydialog.data.example import Example
from raydialog.objectives.estimators import ESTIMATORS
from raydialog.policies.placement import Placement
from raydialog.rewards.reward import Scores
from raydialog.rollouts import Rollouts
from raydialog.sequences import Sequences
from raydialog.training.conversations import Conversation, as_rollouts, play
from raydialog.training.scoring import Scorer, Unscored
from raydialog.training.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from raydialog.policies.decoding import Decoding
    from raydialog.policies.policy import Policy


@dataclass(frozen=True)
class Request:
    """A step's work for a sampler and a scorer. With the weights, it decides the rollouts."""

    examples: Sequence[Example]
    contexts: Sequences | None
    """The tokens of each example's messages. With a partner, the sampler makes its own."""
    seed: int


def reuses_products(settings: Settings) -> bool:
    """Whether one learner reads all that its own sampler has just read, with the same weights."""
    return not settings.train.lag and settings.actors.learners == 1 and not settings.rllib


class Sampler:
    """Writes a group of responses to each context, with the weights that it is sent."""

    def __init__(
        self, settings: Settings, task: Task, cpus: int, learners: "Policy | None" = None
    ) -> None:
        """Given the learner's policy, it shares the frozen weights in place of loading its own."""
        from raydialog.policies.flat import replica

        self._settings, self._task, self._cpus, train = settings, task, cpus, settings.train
        placement = Placement(train.device, train.precision, "inference")
        self._policy = replica(learners) if learners else task.starting_policy(settings, placement)
        self._policy.borrow_weights(None)
        self._keeps_products = learners is not None and reuses_products(settings)

    def executor(self, background: Executor) -> Executor:
        """Where a sampler in the learner's process runs: in the background, if that can gain."""
        from raydialog.training.threads import CallingThread, shares_operations

        is_shared = shares_operations(self._policy)
        return CallingThread(self._policy, self._cpus) if is_shared else background

    def sample(self, request: Request, weights: "Tensor") -> Unscored:
        """Sample rollouts. The weights are read where they lie, which may be Ray's object store."""
        import torch

        from raydialog.policies import kernels
        from raydialog.policies.decoding import Decoding
        from raydialog.training.threads import configure_thread

        began, settings, policy = perf_counter(), self._settings, self._policy
        how = Decoding(sampling=settings.sampling, count=settings.loss.group, seed=request.seed)
        greedily = (
            Decoding(seed=request.seed)
            if ESTIMATORS[settings.loss.estimator].needs_greedy
            else None
        )
        kernels.enable(settings.train.kernels)
        configure_thread(policy, self._cpus)
        policy.borrow_weights(weights)
        try:
            keeping = policy.keeping_products if self._keeps_products else nullcontext
            with torch.inference_mode(), keeping():
                sampled = (self._play if self._task.partners else self._reply)(
                    request, how, greedily
                )
        finally:
            policy.borrow_weights(None)
        seconds = np.array([perf_counter() - began, 0])
        return replace(sampled, rollouts=replace(sampled.rollouts, seconds=seconds))

    def _reply(self, request: Request, how: "Decoding", greedily: "Decoding | None") -> Unscored:
        assert request.contexts is not None
        policy, limit = self._policy, self._settings.data.max_response
        encoded = policy.encode(request.contexts)
        rollouts = policy.generate(encoded, limit, how).as_rollouts(
            request.contexts, policy.ends, request.seed
        )
        greedy = policy.generate(encoded, limit, greedily).responses if greedily else None
        return Unscored(replace(rollouts, greedy=greedy))

    def _play(self, request: Request, how: "Decoding", greedily: "Decoding | None") -> Unscored:
        policy, task = self._policy, self._task
        assert task.partners
        played = partial(
            play, policy, task.partners.training, request.examples, self._settings, task.corpus
        )
        conversations = played(how)
        rollouts = as_rollouts(conversations, how.count, policy, request.seed)
        return Unscored(rollouts, conversations, played(greedily) if greedily else ())


class Workers(Protocol):
    """A trial's samplers and scorers: `LocalWorkers`, or the actors of `distributed/actors.py`."""

    def wait_until_ready(self) -> None:
        """Wait for them to start, so that starting up is not counted as training."""

    def share(self, policy: "Policy") -> None:
        """Take the learner's policy, for any sampler in this process. It comes before `submit`."""

    def submit(self, request: Request, weights: "Tensor") -> Future[Rollouts]:
        """Begin sampling and scoring. The weights must stay as they are until that is done."""

    def score(self, examples: Sequence[Example], responses: Sequences) -> Scores:
        """Score an evaluation's responses."""

    def score_conversations(self, conversations: Sequence[Conversation]) -> Scores: ...

    def close(self) -> None: ...


class LocalWorkers:
    """One sampler and one scorer, in the learner's process."""

    def __init__(self, settings: Settings, task: Task, cpus: int) -> None:
        self._settings, self._task, self._cpus = settings, task, cpus
        self._scorer = Scorer(task, settings.loss.per_token)
        self._thread = CancellingExecutor(1)

    def wait_until_ready(self) -> None:
        """They have nothing to start."""

    def share(self, policy: "Policy") -> None:
        if not self._task.reward_names:  # Supervised training never samples rollouts.
            return
        self._sampler = Sampler(self._settings, self._task, self._cpus, policy)
        self._sampling = self._sampler.executor(self._thread)

    def submit(self, request: Request, weights: "Tensor") -> Future[Rollouts]:
        job = self._sampling.submit(self._sampler.sample, request, weights)
        return self._thread.submit(lambda: self._scorer.add_rewards(request.examples, job.result()))

    def score(self, examples: Sequence[Example], responses: Sequences) -> Scores:
        return self._thread.submit(self._scorer.score, examples, responses).result()

    def score_conversations(self, conversations: Sequence[Conversation]) -> Scores:
        return self._thread.submit(self._scorer.score_conversations, conversations).result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
