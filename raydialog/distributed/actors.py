"""The sampler and the scorer as Ray actors. Each call brings all that its answer depends on."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raydialog.cancellation import CancellingExecutor
from raydialog.config.settings import ActorSettings, Settings
from raydialog.data.example import Example
from raydialog.rewards.reward import Scores
from raydialog.rollouts import Rollouts
from raydialog.sequences import Sequences
from raydialog.training.conversations import Conversation
from raydialog.training.scoring import Scorer, Unscored
from raydialog.training.task import Task
from raydialog.training.workers import Request, Sampler

if TYPE_CHECKING:
    from torch import Tensor

    from raydialog.policies.policy import Policy

# A call that kills its actor every time must not be tried for ever.
_RESTARTING = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 5}


@dataclass(frozen=True)
class TrialSetup:
    """Which trial a call is for. An actor that is new, or has been restarted, sets up from it."""

    settings: Settings
    task: ray.ObjectRef
    cpus: int


def use_gpus(reserved: Sequence[int | str]) -> None:
    """Show torch only these GPUs, so that `train.device=auto` follows what was reserved.

    Ray leaves all of a node's GPUs in sight of an actor that has reserved none.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, reserved))


@ray.remote(**_RESTARTING)
class SamplerActor:
    def __init__(self, gpus: Sequence[int | str]) -> None:
        use_gpus(gpus or ray.get_gpu_ids())
        self._setup: TrialSetup | None = None
        self._sampler: Sampler | None = None

    def prepare(self, setup: TrialSetup) -> None:
        if setup != self._setup:
            self._sampler = self._setup = None  # There may be no room for two models.
            self._sampler = Sampler(setup.settings, ray.get(setup.task), setup.cpus)
            self._setup = setup

    def sample(self, setup: TrialSetup, request: Request, weights: np.ndarray) -> Unscored:
        import torch

        self.prepare(setup)
        assert self._sampler
        with warnings.catch_warnings(action="ignore"):  # About being read-only; it is only read.
            sent = torch.from_numpy(weights)
        is_bf16 = sent.dtype == torch.int16
        return self._sampler.sample(request, sent.view(torch.bfloat16) if is_bf16 else sent)


@ray.remote(**_RESTARTING)
class ScorerActor:
    def __init__(self, gpus: Sequence[int | str]) -> None:
        use_gpus(gpus)
        self._key: object = None
        self._scorer: Scorer

    def prepare(self, setup: TrialSetup) -> None:
        per_token = setup.settings.loss.per_token
        if (key := (setup.task, per_token)) != self._key:
            task = ray.get(setup.task)
            self._scorer, self._key = Scorer(task, per_token), key

    def add_rewards(
        self, setup: TrialSetup, examples: Sequence[Example], sampled: Unscored
    ) -> Rollouts:
        self.prepare(setup)
        return self._scorer.add_rewards(examples, sampled)

    def score(self, setup: TrialSetup, examples: Sequence[Example], responses: Sequences) -> Scores:
        self.prepare(setup)
        return self._scorer.score(examples, responses)

    def score_conversations(self, setup: TrialSetup, played: Sequence[Conversation]) -> Scores:
        self.prepare(setup)
        return self._scorer.score_conversations(played)


class ActorPool:
    """A learner's sampler and scorer actors, which serve one of its trials after another."""

    def __init__(self, settings: ActorSettings, samples_here: bool) -> None:
        """With `samples_here`, the first sampler is no actor, and shares the learner's model."""
        self.key, self.scorers = (settings, samples_here), list[Any]()
        self.samplers: list[Any] = [None] * samples_here
        # The first of each shares the learner's bundle and GPU, and so do all if there is no other.
        extras = iter(range(1, ray.util.get_current_placement_group().bundle_count))
        kinds: list[tuple[Any, list[Any], int]]
        kinds = [
            (SamplerActor, self.samplers, settings.samplers),
            (ScorerActor, self.scorers, settings.scorers),
        ]
        for kind, actors, wanted in kinds:
            for number in range(len(actors), wanted):
                bundle = next(extras, 0) if number else 0
                shared = [] if bundle else ray.get_gpu_ids()
                actors.append(kind.options(**in_bundle(bundle)).remote(shared))


def in_bundle(index: int) -> dict[str, Any]:
    """The options that put an actor in this bundle of the trial. The first's GPU is taken."""
    group = ray.util.get_current_placement_group()
    gpus = group.bundle_specs[index].get("GPU", 0) if index else 0
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index), "num_gpus": gpus}


class RayWorkers:
    """`Workers` on actors. Each gets whole steps in turn, so their number changes no result."""

    def __init__(self, pool: ActorPool, setup: TrialSetup, task: Task) -> None:
        self._samplers, self._scorers = cycle(pool.samplers), cycle(pool.scorers)
        self._setup, self._task, self._fetcher = setup, task, ThreadPoolExecutor(1)
        self._samples_here, self._thread = pool.samplers[0] is None, CancellingExecutor(1)
        actors = filter(None, (*pool.samplers, *pool.scorers))
        self._starting = [actor.prepare.remote(setup) for actor in actors]

    def wait_until_ready(self) -> None:
        fetch(self._starting)
        self._starting = []

    def share(self, policy: "Policy") -> None:
        if self._samples_here:
            self._own = Sampler(self._setup.settings, self._task, self._setup.cpus, policy)
            self._sampling = self._own.executor(self._thread)

    def submit(self, request: Request, weights: "Tensor") -> Future[Rollouts]:
        import torch

        sampler, scorer, setup = next(self._samplers), next(self._scorers), self._setup
        add_rewards = partial(scorer.add_rewards.remote, setup, request.examples)
        if sampler is None:
            job = self._sampling.submit(lambda: add_rewards(self._own.sample(request, weights)))
            return self._fetcher.submit(lambda: fetch(job.result()))
        # NumPy has no bf16, and only its arrays are read from the object store without a copy.
        bits = weights.view(torch.int16) if weights.dtype == torch.bfloat16 else weights
        # A sampler that has the contexts' tokens has no use for their text.
        asked = request if request.contexts is None else replace(request, examples=())
        sampled = sampler.sample.remote(setup, asked, ray.put(bits.cpu().numpy()))
        return self._fetcher.submit(fetch, add_rewards(sampled))

    def score(self, examples: Sequence[Example], responses: Sequences) -> Scores:
        return fetch(next(self._scorers).score.remote(self._setup, examples, responses))

    def score_conversations(self, conversations: Sequence[Conversation]) -> Scores:
        return fetch(next(self._scorers).score_conversations.remote(self._setup, conversations))

    def close(self) -> None:
        """Stop waiting for rollouts. The actors stay for the next trial."""
        self._thread.shutdown(cancel_futures=True)
        self._fetcher.shutdown(wait=False, cancel_futures=True)


def fetch(references: Any) -> Any:
    """As `ray.get`, but an actor's exception is raised as itself."""
    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        while isinstance(cause, ray.exceptions.RayTaskError):  # The sampler's, through the scorer.
            cause = cause.cause
        raise cause from error
