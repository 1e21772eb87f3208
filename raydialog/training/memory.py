"""Estimating a trial's peak memory, and refusing one that can't fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil

from raydialog.config.settings import Settings
from raydialog.data.corpus import Split
from raydialog.errors import InputError
from raydialog.policies.huggingface import sizes
from raydialog.policies.huggingface.sizes import ModelSize
from raydialog.policies.placement import choose_device, choose_precision
from raydialog.training.task import Task
from raydialog.training.workers import reuses_products

RUNTIME = {"cpu": 1.9e9, "cuda": 0.8e9}
"""Beside the model: on a host, torch, Ray and the driver; on a GPU, CUDA's own."""
EVALUATED_TOKENS = 1 << 15
"""The most tokens in one batch of a large model's evaluation."""
_ADAPTERS_SHARE = 0.01


@dataclass(frozen=True)
class Workload:
    """All that the first learner's memory depends on. It has the most, as it also samples."""

    size: ModelSize
    device: str
    capacity: float
    itemsize: int
    """Bytes in a number of the products' precision."""
    batch_size: int
    micro_batches: int
    learners: int
    group: int
    """Responses sampled for each context: 0 with MLE alone."""
    context: int
    response: int
    has_reference: bool
    lag: int
    reuses_products: bool = False

    @classmethod
    def of(
        cls, settings: Settings, task: Task, device: str, capacity: float, itemsize: int
    ) -> "Workload":
        assert task.start.size
        split, loss, train = task.corpus.train, settings.loss, settings.train
        turns = settings.partner.max_turns if settings.partner else 1
        return cls(
            *(task.start.size, device, capacity, itemsize, train.batch_size),
            micro_batches=train.micro_batches or usual_micro_batches(settings, device),
            learners=settings.actors.learners,
            group=loss.group if loss.alpha else 0,
            context=longest_context(split),
            response=min(
                settings.data.max_response * turns, split.max_context + settings.data.max_response
            ),
            has_reference=bool(settings.checks or (loss.alpha and loss.kl)),
            lag=train.lag,
            reuses_products=reuses_products(settings),
        )

    @property
    def bytes(self) -> float:
        work = max(max(self._learning, self._sampling) + self._products, self._evaluating)
        return RUNTIME[self.device] + self._weights + work

    @property
    def _is_sharded(self) -> bool:
        return self.learners > 1 and not self.size.frozen

    @property
    def _weights(self) -> float:
        """Weights, gradients and Adam's two moments, and the copies that are not trained."""
        if self._is_sharded:
            each = 16 / self.learners + self.itemsize * (1 + self.has_reference + self.lag)
        else:
            each = 16 + 4 * self.has_reference + self.itemsize * self.lag
        return each * self.size.trained + self.itemsize * self.size.frozen

    @property
    def _learning(self) -> float:
        size, contexts = self.size, -(-self.batch_size // (self.micro_batches * self.learners))
        responses = contexts * max(self.group, 1)
        tokens = responses * self.response + self.context * (
            responses if self._is_sharded else contexts
        )
        kept = size.activation_bytes(tokens, self.itemsize)
        if kept > sizes.activation_room(self.device, self.capacity):
            kept = kept / size.layers + 4 * tokens * size.layers * size.width
        elif self.itemsize == 2 and not self._is_sharded:
            kept += 4 * size.trained  # bf16 copies, for the contexts' pass and the responses'.
        return kept + self._logits(responses * self.response)

    @property
    def _products(self) -> float:
        is_kept = self.reuses_products and self.group and (self.device, self.itemsize) == ("cpu", 4)
        tokens = self.batch_size * (self.context + self.group * self.response) if is_kept else 0
        return min(tokens, self.size.reused_tokens) * self.size.product_bytes

    @property
    def _sampling(self) -> float:
        copy = 2 * self.size.trained * (self.itemsize == 2 and not self._is_sharded)
        return (
            copy + self._decoding(self.batch_size, self.group, self.itemsize) if self.group else 0
        )

    @property
    def _evaluating(self) -> float:
        """At the end, the saved models are loaded beside the learner's, for the test split."""
        itemsize = self.itemsize if self.size.frozen or self._is_sharded else 4
        most = 16 if self.device == "cpu" else 128
        rows = min(most, -(-EVALUATED_TOKENS // (self.context + self.response)))
        decoding = self._decoding(rows, 1, itemsize)
        return itemsize * self.size.trained + decoding + self._logits(rows * self.response) / 2

    def _decoding(self, contexts: int, group: int, itemsize: int) -> float:
        size, slots = self.size, contexts * (3 * self.context + group * self.response)
        reading = size.activation_bytes(contexts * self.context, itemsize) / size.layers / 2
        return reading + slots * size.layers * size.cache_width * itemsize

    def _logits(self, tokens: int) -> float:
        chunk = max(512 * self.size.vocabulary, 1 << 26 if self.device == "cuda" else 0)
        logits = tokens * self.size.vocabulary
        return 8 * min(logits, chunk) + self.itemsize * min(logits, 4 * chunk)

    def remedies(self) -> Iterator[str]:
        """The changes to settings that would make it fit, each beside any that it needs."""
        small, also = self, ""
        if self.batch_size > self.micro_batches * self.learners:
            small = replace(self, micro_batches=self.batch_size)
            also = f" train.micro_batches={min(self.batch_size, 256)}"
        size, changes = self.size, dict[str, Workload]()
        if self.itemsize > 2:
            changes["train.precision=bf16"] = replace(self, itemsize=2)
        if not size.frozen:
            adapted = replace(
                size, trained=int(size.trained * _ADAPTERS_SHARE), frozen=size.trained
            )
            changes["policy.lora=16"] = replace(self, size=adapted)
            # Learners on one machine share its memory, so only further GPUs are sure to help.
            counts = [n for n in (2, 4, 8, 16, 32) if n > self.learners and self.device == "cuda"]
            for count in [n for n in counts if replace(small, learners=n).fits][:1]:
                changes[f"actors.learners={count}"] = replace(self, learners=count)
        for length in [n for n in (1024, 512, 256) if replace(small, context=n).fits][:1]:
            if length < self.context:
                changes[f"data.max_context={length}"] = replace(self, context=length)
        if small.fits:
            yield also.strip()
        for change, changed in changes.items():
            if changed.fits:
                yield change
            elif replace(changed, micro_batches=small.micro_batches).fits:
                yield change + also

    @property
    def fits(self) -> bool:
        return self.bytes <= self.capacity


def longest_context(split: Split) -> int:
    """The tokens in the longest of a few evenly spaced contexts."""
    some = np.linspace(0, len(split) - 1, min(len(split), 64), dtype=np.int64)
    return int(split.batch(some).contexts.lengths.max())


def usual_micro_batches(settings: Settings, device: str) -> int:
    """Enough that a large model's activations don't grow with the batch."""
    responses = settings.actors.learners * (16 if device == "cpu" else 64)
    return -(-settings.train.batch_size * settings.loss.group // responses)


def workload_here(settings: Settings, task: Task) -> Workload:
    """A pretrained model's trial, on the device that this process would give it."""
    import torch

    device = choose_device(settings.train.device)
    is_gpu = device.type == "cuda"
    capacity = torch.cuda.get_device_properties().total_memory if is_gpu else _host_memory()
    itemsize = choose_precision(settings.train.precision, device).itemsize
    return Workload.of(settings, task, device.type, capacity, itemsize)


def check_fits(settings: Settings, task: Task) -> None:
    """Refuse a trial that would run out of memory here."""
    if task.start.size is None or (workload := workload_here(settings, task)).fits:
        return
    remedies = "; or ".join(workload.remedies())
    raise InputError(
        f"it needs about {workload.bytes / 1e9:.1f} GB, and this "
        f"{'GPU' if workload.device == 'cuda' else 'machine'} has {workload.capacity / 1e9:.1f}: "
        + (f"it would fit with {remedies}" if remedies else "use a smaller model, or more memory")
    )


def _host_memory() -> float:
    """The machine's, or a container's if that is less."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
