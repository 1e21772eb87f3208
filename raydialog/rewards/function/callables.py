"""Functions that are passed from Python: how they run, travel to actors, and are known again."""

import contextvars
import ctypes
import pickle
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle

from raydialog import fingerprints
from raydialog.errors import InputError
from raydialog.fingerprints import FunctionSnapshot
from raydialog.rewards.function import format2_hash, host
from raydialog.rewards.function.hosted import create_timeout_error
from raydialog.rewards.function.snapshots import INSTALLED_PREFIXES, MutationTracker
from raydialog.terminal import printable

Callables = Mapping[str, Callable[..., Any]]
"""By the name of each one's part of the reward, or the key of its partner."""
_Request = tuple[Callable[[], Any], Future[Any]]


class _CallThread:
    """Runs calls in order. Unlike an executor's threads, it does not block the process's exit."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_run_calls, args=(self._requests,), daemon=True)
        self._thread.start()
        self._close = weakref.finalize(self, self._requests.put, None)

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._requests.put((partial(contextvars.copy_context().run, call), future))
        return future

    def abort(self) -> None:
        """Raise `SystemExit` in the running call. A call that is blocked in C exits on return."""
        # Otherwise an infinite loop would compete for the GIL until the process ends.
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
        self._close()


def _run_calls(requests: queue.SimpleQueue[_Request | None]) -> None:
    for call, future in iter(requests.get, None):
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        del (
            call,
            future,
        )  # An exception's traceback would keep its caller, and so this thread, alive.


class LocalFunction:
    """A `UserFunction` that is called in this process, and so shares objects with its caller."""

    def __init__(self, label: str, function: Callable[..., Any], timeout: float) -> None:
        self.label, self._function, self._timeout = label, function, timeout
        self._thread: _CallThread | None = None
        self._call_lock = threading.Lock()

    @cached_property
    def _mutations(self) -> MutationTracker:
        return MutationTracker(self._function)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the user's own modules whole, as an actor may not be able to import them."""
        modules = set(_modules_beside(self._function))
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            return _unpickled, (self.label, cloudpickle.dumps(self._function), self._timeout)
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise InputError(
                f"{self.label} can't be sent to Ray's actors ({error}); make that object "
                "inside the function, or train in one process with actors.samplers=0"
            ) from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)

    def take_snapshot(self) -> FunctionSnapshot:
        return self._mutations.take_snapshot(self.label)

    def state(self) -> dict[str, str]:
        return dict(format2_hash.list_contents(self._function, "", set()))

    def fingerprint(self, before: Mapping[str, str]) -> str:
        return fingerprints.of_texts(repr(sorted(self.state().items() & before.items())))

    def call(self, how: str, arguments: Any = None) -> Any:
        with self._call_lock:
            mutations, thread = self._mutations, self._thread or _CallThread()
            future = thread.submit(partial(host.CALLS[how], self._function, arguments))
            try:
                wait([future], self._timeout)
            finally:  # Also after Ctrl-C.
                has_returned = future.done()
                self._thread = thread if has_returned else None
                if not has_returned:
                    thread.abort()
                mutations.record_mutations()
        if not has_returned:
            raise create_timeout_error(self.label, self._timeout)
        if isinstance(error := future.exception(), Exception | SystemExit):
            description = printable(host.describe(error, host.file_of(self._function)))
            raise InputError(f"{self.label} raised {description}") from error
        return future.result()


def _unpickled(label: str, function: bytes, timeout: float) -> LocalFunction:
    return LocalFunction(label, pickle.loads(function), timeout)


def _modules_beside(function: Any) -> Iterator[ModuleType]:
    """The loaded modules in the function's own folder, unless it is installed."""
    folder = Path(host.file_of(function)).absolute().parent
    for name, module in list(sys.modules.items()):
        file = str(vars(module).get("__file__")) if isinstance(module, ModuleType) else ""
        is_own = file.endswith(".py") and not file.startswith(INSTALLED_PREFIXES)
        if is_own and Path(file).parent == folder and module.__name__ == name != "__main__":
            yield module
