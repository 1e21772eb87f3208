"""Cancellable waits. Ctrl-C reaches only the main thread, which then joins its worker threads."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait

_POLL_SECONDS = 0.1


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.cancelled = threading.Event()


_thread_state = _ThreadState()


class CancellingExecutor(ThreadPoolExecutor):
    """A thread pool in which `shutdown(cancel_futures=True)` also cancels this module's waits."""

    def __init__(self, max_workers: int, initializer: Callable[[], None] | None = None) -> None:
        self._cancelled = cancelled = threading.Event()

        def initialize_thread() -> None:
            _thread_state.cancelled = cancelled
            if initializer:
                initializer()

        super().__init__(max_workers, initializer=initialize_thread)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._cancelled.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


def sleep_unless_cancelled(seconds: float) -> None:
    """Sleep for `seconds`, or raise `CancelledError` once this thread's executor is cancelled."""
    if _thread_state.cancelled.wait(seconds):
        raise CancelledError


def wait_for_result[T](future: Future[T]) -> T:
    """Return the result of `future`. Cancel it on Ctrl-C, or if this thread's executor is."""
    try:
        while not wait([future], _POLL_SECONDS).done:
            sleep_unless_cancelled(0)
        return future.result()
    finally:
        future.cancel()
