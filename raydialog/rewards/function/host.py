"""The process in which a user's function runs: a line of JSON in, a line of JSON out.

It is run by path and imports only the standard library, so it starts at once.
"""

import importlib.util
import inspect
import json
import os
import random
import reprlib
import select
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

GUARD_MILLISECONDS = 100
HOOKS = ("log_extra", "log_metric")


def load(search: list[str], module: str, function: str) -> Any:
    sys.path[:] = search
    if module.endswith(".py"):
        path = Path(search[0], module)
        spec = importlib.util.spec_from_file_location(name_for(path), path)
        assert spec
        loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(path.read_bytes(), path, "exec"), vars(loaded))
    else:
        loaded = importlib.import_module(module)
    if not callable(found := getattr(loaded, function, None)):
        raise LookupError(f"{module} has no function {function}")
    return found


def parameters_of(function: Any, _: None = None) -> dict[str, Any] | None:
    """What a function takes by keyword, or None if it takes the three lists by position.

    The result has the `names` of its parameters, those that are `required`, and `takes_any`.
    """
    try:
        found = inspect.signature(function).parameters.values()
    except TypeError, ValueError:
        return None
    names = [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    kinds = {p.kind for p in found}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    is_named = {"completions", "completion_ids"} & set(names)
    has_few = takes_any and len(names) < 3 and inspect.Parameter.VAR_POSITIONAL not in kinds
    if names[:2] == ["contexts", "references"] or not (is_named or has_few):
        return None
    required = [p.name for p in found if p.name in names and p.default is p.empty]
    return {"names": names, "required": required, "takes_any": takes_any}


def call_reward(function: Any, arguments: list[Any] | dict[str, Any]) -> Any:
    """Call a function by position or by keyword, and wait for its result if it is async."""
    if isinstance(arguments, list):
        value = function(*arguments)
    else:
        # TRL's hooks for logging are there to be called, and do nothing.
        hooks = {name: lambda *_, **__: None for name in HOOKS if name in arguments}
        value = function(**arguments | hooks)
    value = _started(value).result() if inspect.isawaitable(value) else value
    return list(value) if isinstance(value, Iterator | tuple) else value


def call_partner(function: Any, calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Call a function for each conversation. Each result has its `value` or its `error`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    outcomes: list[Future[Any]] = []
    for call in calls:
        offered = call["columns"] | {"rng": random.Random(call["seed"])}
        wanted = {name: offered[name] for name in offered if takes_any or name in parameters}
        # A second parameter that is no column is the generator, whatever it is called.
        second = [p for p in list(parameters.values())[1:2] if p.name not in offered]
        given = [offered["rng"] for p in second if p.kind is p.POSITIONAL_OR_KEYWORD]
        if given:
            wanted.pop("rng", None)
        outcomes.append(Future())
        try:
            if inspect.isawaitable(value := function(call["messages"], *given, **wanted)):
                outcomes[-1] = _started(value)  # All of an async function's calls run at once.
            else:
                outcomes[-1].set_result(value)
        except Exception as error:
            outcomes[-1].set_exception(error)
    return [_partners_result(outcome, file_of(function)) for outcome in outcomes]


def _partners_result(outcome: "Future[Any]", file: str) -> dict[str, Any]:
    if error := outcome.exception():
        return {"error": describe(error, file)}
    value = outcome.result()
    return {"value": {"turn": vars(value)} if type(value).__name__ == "Turn" else value}


def file_of(function: Any) -> str:
    """Where a function, or a callable object's code, was written."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return code.co_filename if code else "<unknown>"


def _started(awaitable: Any) -> "Future[Any]":
    import asyncio

    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, None), _event_loop())


CALLS: dict[str, Any] = {each.__name__: each for each in (parameters_of, call_reward, call_partner)}


@cache
def _event_loop() -> Any:
    """One loop for all calls, as async clients need, in a thread, as a notebook has its own."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def name_for(path: Path) -> str:
    """The name that imports this file, so that a pool's new processes can find its functions.

    A file such as `json.py` or `reward.v2.py` has no such name, and is given a stand-in.
    """
    if "." not in path.stem and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found and found.origin == str(path):
            return path.stem
    return "user_reward"


def plain(value: Any) -> Any:
    """Arrays, tensors and generators as JSON can hold them; anything else as a description."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__float__"):
        return float(value)
    if isinstance(value, Iterable) and not isinstance(value, set | frozenset | bytes):
        return list(value)
    return reprlib.repr(value)


def describe(error: BaseException, folder: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename.startswith(folder) and f.filename != __file__]
    where = f" ({Path(own[-1].filename).name} line {own[-1].lineno})" if own else ""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300] + where


def start_guard() -> None:
    """Fork a process that kills the host's process group at Ctrl-C, or when host or scorer ends.

    The scorer can't do so if it is killed, nor can a thread here while a call holds the GIL.
    """
    host = os.getpid()
    if os.fork():
        return
    try:
        scorer_gone = select.poll()
        scorer_gone.register(sys.stdin, select.POLLHUP)
        while os.getppid() == host and not scorer_gone.poll(GUARD_MILLISECONDS):
            pass
    finally:
        with suppress(OSError):
            os.killpg(host, signal.SIGKILL)
        os._exit(0)


def main() -> None:
    # The host leads a process group, which all that the function starts will share. One guard
    # stays in the scorer's group to hear Ctrl-C. The other lives even if that group is killed.
    if os.name == "posix":
        start_guard()
        os.setsid()
        start_guard()
    # The function may print or read input, so the conversation moves off those two streams.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    function, folder = None, ""
    for line in requests:
        arguments = json.loads(line)
        try:
            if function is None:
                folder = arguments[0][0]
                function, value = load(*arguments), None
            else:
                value = CALLS[arguments[0]](function, arguments[1])
            answer = json.dumps({"value": value}, default=plain)
        except BaseException as error:
            answer = json.dumps({"error": describe(error, folder)})
        print(answer, file=answers, flush=True)
    os._exit(0)  # without waiting for threads that the function left


if __name__ == "__main__":
    main()
