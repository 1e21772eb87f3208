"""Delaying Ctrl-C until a weight update is complete, so that a checkpoint can be saved."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

log = logging.getLogger(__name__)


class ForcedInterrupt(KeyboardInterrupt):
    """A second signal, which abandoned an update."""


@contextmanager
def defer_interrupts(should_defer: Callable[[], bool]) -> Iterator[None]:
    """Run the Python handlers of SIGINT and SIGTERM at the block's end, if `should_defer()`.

    A second deferred signal raises `ForcedInterrupt` at once.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        int(number): handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread and callable(handler := signal.getsignal(number))
    }
    deferred: list[int] = []

    def handle_signal(number: int, frame: FrameType | None) -> None:
        if deferred:
            raise ForcedInterrupt
        if should_defer():
            deferred.append(number)
            log.warning("Stopping after this step. Press Ctrl-C again to stop without saving it")
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, handle_signal)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for number in deferred:
        handlers[number](number, None)
