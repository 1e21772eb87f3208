"""Adding up a batch's gradient from its micro-batches, on one thread or several.

The learner knows nothing of threads. It hands over the terms of its loss as functions of a
micro-batch, and they are run and differentiated here.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from raydialog.config.settings import Settings
from raydialog.garbage import keep_freed_memory
from raydialog.objectives.losses import Metrics
from raydialog.policies.flat import flatten_gradients, flatten_weights, replica
from raydialog.policies.policy import Encoded, Policy
from raydialog.sequences import Integers, Sequences
from raydialog.training.memory import usual_micro_batches
from raydialog.training.optimiser import AllReduce, Vector
from raydialog.training.threads import compute_pool, has_thread_each, shares_operations

if TYPE_CHECKING:
    from raydialog.training.sharding import Shards

Loss = tuple[Tensor | None, Metrics]
"""One term of the loss on a micro-batch, or None if it has nothing to add, with its metrics."""
Term = Callable[["MicroBatch"], Loss]


@dataclass(frozen=True)
class DataParallelRank:
    """Which of several learners this is. Each takes its own micro-batches of every batch."""

    rank: int = 0
    learners: int = 1
    all_reduce: AllReduce = lambda gradient: gradient
    """Adds up the learners' gradients, so that they all make the same update."""


class Replicas[Module: nn.Module]:
    """Copies of a module that share one vector of weights, with a gradient for each thread."""

    def __init__(self, module: Module, count: int) -> None:
        self.weights = flatten_weights(module)
        self.vector = Vector.whole(self.weights)
        self.modules = [module, *(replica(module) for _ in range(count - 1))]
        self._gradients = [flatten_gradients(each) for each in self.modules]

    def gradient(self) -> Tensor:
        """Move all the gradients into one vector, in a fixed order so that rounding repeats."""
        total, *others = self._gradients
        for other in others:
            total += other
            other.zero_()
        return total

    def gradients(self, all_reduce: AllReduce) -> list[Tensor]:
        """The sum of all the learners' gradients, for each part of `vector`."""
        return [all_reduce(self.gradient())]

    def copy(self) -> tuple[Module, Tensor]:
        """A module with trained weights of its own, and their vector."""
        module = replica(self.modules[0])
        return module, flatten_weights(module)

    def copy_to(self, weights: Tensor) -> None:
        if weights is not self.weights:
            weights.copy_(self.weights)


class MicroBatch:
    """Some examples of a batch, and the replica of the policy that their loss is taken with."""

    def __init__(
        self, number: int, rows: Integers, replicas: Sequence[Policy], in_lockstep: bool = False
    ) -> None:
        self.in_lockstep = in_lockstep
        """Whether every learner must make the same passes, as their policy is sharded."""
        self.counts = True
        """False if it is only there to make those passes."""
        self.number, self.rows, self.replica = number, rows, number % len(replicas)
        self.policy = replicas[self.replica]
        self.metrics: Metrics = {"loss": 0.0}
        self.done_at = math.inf
        self._encoded: dict[bytes, tuple[Encoded, Encoded]] = {}

    def encode(self, contexts: Sequences) -> Encoded:
        """As `policy.encode`, but terms with the same contexts share its forward and backward pass.

        The terms' gradients stop at the copy that this returns, until `finish` carries them on.
        """
        key = contexts.tokens.tobytes() + contexts.lengths.tobytes()
        key += bytes(len(self._encoded) * self.in_lockstep)  # Others' contexts may not repeat.
        if key not in self._encoded:
            encoded = self.policy.encode(contexts)
            copies = tuple(each.detach().requires_grad_(each.requires_grad) for each in encoded)
            self._encoded[key] = encoded, copies
        return self._encoded[key][1]

    def run(self, terms: Sequence[Term]) -> "MicroBatch":
        """Differentiate each term in turn, so that only one's activations are held at a time."""
        for term in terms:
            loss, metrics = term(self)
            self.metrics |= metrics
            if loss is not None:
                (loss if self.counts else 0 * loss).backward()
                self.metrics["loss"] += loss.item()
        self.done_at = perf_counter()
        return self

    def finish(self) -> Metrics:
        """Run the encoder backwards."""
        for encoded, copies in self._encoded.values():
            pairs = zip(encoded, copies, strict=True)
            if ends := [(end, copy.grad) for end, copy in pairs if copy.grad is not None]:
                torch.autograd.backward([end for end, _ in ends], [grad for _, grad in ends])
        self._encoded.clear()
        return self.metrics if self.counts else dict.fromkeys(self.metrics, 0.0)


class Accumulator:
    """Cuts each batch into micro-batches, and leaves their gradients in `replicas`."""

    def __init__(
        self,
        policy: Policy,
        settings: Settings,
        cpus: int,
        rank: DataParallelRank,
        shards: "Shards | None" = None,
    ) -> None:
        count = settings.train.micro_batches or _usual_count(policy, settings)
        self._numbers = range(rank.rank * count, (rank.rank + 1) * count)
        self._total = count * rank.learners
        self.replicas = shards or Replicas(policy, count if has_thread_each(policy) else 1)
        self._in_lockstep = shards is not None
        self.pool = compute_pool(policy, cpus)
        begins_late = shares_operations(policy) or shards
        self._most_begun_early = 0 if begins_late else min(cpus, len(self.replicas.modules))
        if shares_operations(policy):
            keep_freed_memory()
        self._early: dict[int, Future[MicroBatch]] = {}
        self._begun_at = 0.0

    def begin(self, sizes: Integers, first: Term) -> None:
        """Start on the first term in the background, ahead of the next `accumulate`."""
        self._begun_at = perf_counter()
        for micro in self._cut(sizes)[: self._most_begun_early]:
            self._early[micro.number] = self.pool.submit(micro.run, [first])

    def idle_seconds(self) -> float:
        """How long the threads have had nothing to do since `begin`, on average."""
        ends = [job.result().done_at if job.done() else math.inf for job in self._early.values()]
        return float(np.mean(np.maximum(perf_counter() - np.array(ends or [self._begun_at]), 0)))

    def accumulate(self, sizes: Integers, terms: Sequence[Term]) -> Metrics:
        """Add each term's gradient, and sum their metrics. `begin` may have run the first term."""
        early, self._early = self._early, {}

        def run(micro: MicroBatch) -> Metrics:
            if micro.number in early:
                return early[micro.number].result().run(terms[1:]).finish()
            return micro.run(terms).finish()

        found = list(self.pool.map(run, self._cut(sizes)))
        return {name: sum(each[name] for each in found) for name in (found or [{}])[0]}

    def abandon(self) -> None:
        """Wait for what `begin` started and forget it, as no update will follow."""
        early, self._early = self._early, {}
        for each in early.values():
            each.result()

    def _cut(self, sizes: Integers) -> list[MicroBatch]:
        """Deal the examples out by size, so that the micro-batches are about the same work."""
        order, micro_batches = np.argsort(sizes, kind="stable"), []
        for number in self._numbers:
            rows = order[number :: self._total]
            if len(rows) or self._in_lockstep:
                micro = MicroBatch(
                    number,
                    rows if len(rows) else order[:1],
                    self.replicas.modules,
                    self._in_lockstep,
                )
                micro.counts = bool(len(rows))
                micro_batches.append(micro)
        return micro_batches


def _usual_count(policy: Policy, settings: Settings) -> int:
    if policy.small:
        return 2 if has_thread_each(policy) else 1
    return usual_micro_batches(settings, policy.device.type)
