"""Which threads do a policy's work, and how torch is set up on them."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from raydialog.cancellation import CancellingExecutor
from raydialog.garbage import release_freed_memory
from raydialog.policies.policy import Policy


def has_thread_each(policy: Policy) -> bool:
    """Whether each micro-batch gets a thread, instead of each operation being shared by threads.

    Such threads never wait for each other inside a step, so they lose nothing when a sampler needs
    one of their cores, and the numbers don't depend on how many cores there are.
    """
    return policy.small and policy.device.type == "cpu"


def shares_operations(policy: Policy) -> bool:
    """Whether each operation uses every core, so that nothing gains by running beside it."""
    return not policy.small and policy.device.type == "cpu"


def configure_thread(policy: Policy, cpus: int) -> None:
    """Set torch up for this policy. Call it in each thread that computes."""
    torch.set_num_threads(1 if has_thread_each(policy) else cpus)
    # Unlikely tokens' probabilities are often denormal, which Intel processors handle slowly.
    torch.set_flush_denormal(True)


def compute_pool(policy: Policy, cpus: int) -> Executor:
    """Where to run a policy's work. The caller's own thread keeps its settings."""
    return CallingThread(policy, cpus) if shares_operations(policy) else _OwnThreads(policy, cpus)


class CallingThread(Executor):
    """Does each job at once, so that the process has only one team of OpenMP threads.

    With more of those than cores, they sleep between operations, and take longer to wake than
    most operations last.
    """

    def __init__(self, policy: Policy, cpus: int) -> None:
        self._policy, self._cpus = policy, cpus
        # Training and evaluating take turns, and a large model's peaks must not add up.
        release_freed_memory()

    def submit[T](self, job: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future = Future[T]()
        try:
            with self._configured():
                future.set_result(job(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future

    def map[T](self, fn: Callable[..., T], *iterables: Iterable[Any], **_: Any) -> Iterator[T]:
        return (self.submit(fn, *each).result() for each in zip(*iterables, strict=True))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        release_freed_memory()

    @contextmanager
    def _configured(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        configure_thread(self._policy, self._cpus)
        try:
            with torch.enable_grad():
                yield
        finally:
            torch.set_num_threads(threads)
            torch.set_flush_denormal(False)


class _OwnThreads(CancellingExecutor):
    def __init__(self, policy: Policy, cpus: int) -> None:
        self._threads_before = torch.get_num_threads()
        threads = cpus if has_thread_each(policy) else 1
        super().__init__(threads, partial(_configure_own_thread, policy, cpus))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        torch.set_num_threads(self._threads_before)  # New threads inherit the last one set.


def _configure_own_thread(policy: Policy, cpus: int) -> None:
    configure_thread(policy, cpus)
    if sys.platform == "linux":  # Where niceness belongs to the thread.
        os.nice(4)  # These threads will soon be waiting for the sampler, so it goes first.
