"""A user's function in a file or module: finding its code, and calling it in another process."""

import ast
import importlib.machinery
import importlib.util
import json
import modulefinder
import os
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydialog import fingerprints
from raydialog.errors import InputError
from raydialog.fingerprints import FunctionSnapshot
from raydialog.rewards.function import host
from raydialog.storage import cache_folder, replacing
from raydialog.terminal import printable

MIN_IMPORT_SECONDS = 60.0


@dataclass(frozen=True)
class UserCode:
    module: str
    """A key of `sources`, or the name of a module to import."""
    function: str
    folder: str
    sources: dict[str, bytes]
    """By path inside `folder`. Empty for an installed module, which every node must have."""
    fingerprint: str

    def unpack(self) -> Path:
        """A folder with these very sources: the user's own, for its data files, or else a copy."""
        with suppress(OSError):
            if all(
                Path(self.folder, name).read_bytes() == code for name, code in self.sources.items()
            ):
                return Path(self.folder)
        copy = cache_folder() / "reward-code" / fingerprints.of_texts(repr(self.sources))
        for name, code in self.sources.items():
            with replacing(copy / name) as partial:
                partial.write_bytes(code)
        return copy


def find_user_code(spec: str, role: str = "reward") -> UserCode:
    """Read `file.py:function` or `module:function`, without running any of it."""
    module, _, function = spec.rpartition(":")
    is_file = module.endswith(".py")
    if not function.isidentifier() or not (
        is_file or all(map(str.isidentifier, module.split(".")))
    ):
        raise InputError(f"{role} {spec}: expected file.py:function or module:function")
    try:
        if is_file:
            path = Path(os.path.expanduser(module)).resolve()  # noqa: PTH111 (never raises)
            folder, module = path.parent, path.name
            files = _with_imports(folder, [path])
        else:
            folder = Path.cwd()
            files = _with_imports(folder, _files_of(folder, module.split(".")))
        sources = _read(folder, files)
        counted = _read(folder, _fingerprinted(folder, module, files))
        content = repr(counted) if counted else _installed_source(module)
    except (OSError, ValueError) as error:
        raise InputError(f"{role} {spec}: {error}") from error
    return UserCode(
        module, function, str(folder), sources, fingerprints.of_texts(function, content)
    )


def _read(folder: Path, files: Iterable[Path]) -> dict[str, bytes]:
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in sorted(files)}


def _with_imports(folder: Path, files: Iterable[Path]) -> set[Path]:
    """These files, and every file in `folder` that their import statements may lead to."""
    found, waiting = set(), set(files)
    while waiting:
        found.add(file := waiting.pop())
        # A broken file may never be imported. If it is, Python will name it and the line.
        with suppress(SyntaxError):
            for name in _imported_names(file, package=file.parent.relative_to(folder).parts):
                waiting |= set(_files_of(folder, name)) - found
    return found


def _imported_names(file: Path, package: Sequence[str]) -> Iterator[list[str]]:
    """The absolute name, split at its dots, of all that a file imports, in functions too."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*start, *module, alias.name] for alias in node.names)


def _files_of(folder: Path, name: Sequence[str]) -> Iterator[Path]:
    """The files of a module and of the packages above it. A last part of `*` matches them all."""
    for length in range(1, len(name) + 1):
        for ending in ".py", "/__init__.py":
            yield from filter(Path.is_file, folder.glob("/".join(name[:length]) + ending))


def _fingerprinted(folder: Path, module: str, files: set[Path]) -> Iterable[Path]:
    """The files that count towards the fingerprint: those that `modulefinder` finds.

    It misses a few of `files`, but stored sweeps resume only with the fingerprint that it gives.
    """
    finder = modulefinder.ModuleFinder([str(folder)])
    try:
        if module.endswith(".py"):
            finder.run_script(str(folder / module))
        else:
            with suppress(ImportError):
                finder.import_hook(module)
    except AttributeError, ImportError, SyntaxError:
        # It fails at a folder with no __init__.py, a script's relative import and a broken file.
        return files
    # typeshed leaves out the `__file__` that modulefinder gives its modules.
    found = [Path(vars(each)["__file__"] or "") for each in finder.modules.values()]
    return [file for file in found if file.suffix == ".py"]


def _installed_source(module: str) -> str:
    """A fingerprint of the module's own file."""
    top, *inner = module.split(".")
    found = importlib.util.find_spec(top)
    for name in inner:
        places = found.submodule_search_locations if found else None
        found = importlib.machinery.PathFinder.find_spec(name, places or [])
    return fingerprints.of_path(Path(found.origin or "")) if found and found.has_location else ""


def _hash_syntax(source: bytes) -> str:
    """Hash Python `source` without its comments and formatting."""
    try:
        return fingerprints.of_texts(ast.unparse(ast.parse(source)))
    except SyntaxError, RecursionError:
        return fingerprints.of_bytes(source)


def create_timeout_error(label: str, timeout: float) -> InputError:
    return InputError(
        f"{label} gave no answer in {timeout:g} s; if it is only slow, raise its timeout"
    )


class HostedFunction:
    """A `UserFunction` in a process of its own, as nothing can stop a thread that hangs."""

    def __init__(self, label: str, code: UserCode, timeout: float) -> None:
        self.label, self._code, self._timeout = label, code, timeout
        self._host: _Host | None = None
        self._one_call = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HostedFunction, (self.label, self._code, self._timeout)

    def call(self, how: str, arguments: Any = None) -> Any:
        with self._one_call:
            if self._host is None or not self._host.stop.alive:
                self._host = self._start_host()
            return self._host.ask(self._timeout, [how, arguments])

    def _start_host(self) -> "_Host":
        process = _Host(self.label)
        search_path = [str(self._code.unpack()), *map(str, sys.path)]
        try:
            process.ask(
                max(self._timeout, MIN_IMPORT_SECONDS),
                [search_path, self._code.module, self._code.function],
            )
        except InputError:  # The import failed, so the process has no function to call.
            process.stop()
            raise
        return process

    def take_snapshot(self) -> FunctionSnapshot:
        hashes = {name: _hash_syntax(source) for name, source in self._code.sources.items()}
        return FunctionSnapshot(self.label, hashes or {self._code.module: self._code.fingerprint})

    def state(self) -> Mapping[str, str]:
        return {}

    def fingerprint(self, before: Mapping[str, str]) -> str:
        return self._code.fingerprint


class _Host:
    """A running `host.py`. A timeout, a crash or garbage collection ends it and its children."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._process = subprocess.Popen(
            # -B: compiled files are matched by size and whole seconds, which can miss a quick edit.
            [sys.executable, "-B", "-P", "-u", host.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Otherwise `hash` and the order of a set would differ between scorers, and on resuming.
            env={"PYTHONHASHSEED": "0", **os.environ},
        )
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self._process, self._answers), daemon=True).start()
        self.stop = weakref.finalize(self, _stop, self._process)

    def ask(self, seconds: float, arguments: list[Any]) -> Any:
        try:
            response = self._exchange(seconds, arguments)
        except BaseException:
            # Otherwise a late answer could be taken for the next call's.
            self.stop()
            raise
        if "error" in response:  # The process is intact, and another import may be slow.
            raise InputError(f"{self._name} raised {printable(response['error'])}")
        return response["value"]

    def _exchange(self, seconds: float, arguments: list[Any]) -> dict[str, Any]:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(arguments).encode() + b"\n")
            self._process.stdin.flush()
        try:
            line = self._answers.get(timeout=seconds)
        except queue.Empty:
            raise create_timeout_error(self._name, seconds) from None
        if not line:
            self.stop()
            status = self._process.returncode
            raise InputError(f"{self._name} ended its process, with status {status}")
        return json.loads(line)


def _listen(process: subprocess.Popen[bytes], answers: queue.SimpleQueue[bytes]) -> None:
    assert process.stdout
    with process.stdout as lines:
        for line in lines:
            answers.put(line)
    answers.put(b"")


def _stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    if os.name == "posix":
        with suppress(OSError):  # The host may not have made its group yet.
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    with suppress(BrokenPipeError):
        process.stdin.close()
