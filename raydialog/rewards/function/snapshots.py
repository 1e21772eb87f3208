"""Hashes of a Python callable's code and of the values that it reads.

A value has a path from the callable, such as `config.bonus`. A value that changes while the
callable runs, such as a counter or a cache, is its mutable state and does not identify it.
"""

import argparse
import dataclasses
import datetime
import dis
import numbers
import re
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from raydialog import fingerprints
from raydialog.fingerprints import FunctionSnapshot

INSTALLED_PREFIXES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
)
_MAX_DEPTH = 24
_MAX_COPIED_ARRAY_SIZE = 1024
"""A larger array, such as an embedding table, is too slow to compare after each call."""
_MAX_NAMED_ITEMS = 16
"""The items of a larger container share its path, which keeps a stored fingerprint small."""
_SCALARS = (str, bytes, numbers.Number, Decimal, PurePath, range, datetime.date, datetime.timedelta)
_UNSET = "<unset>"

_Getter = Callable[[], Any]
_mutable_paths: defaultdict[str, set[str]] = defaultdict(set)
"""By the hash of a callable's code, the paths that its calls have changed in this process."""


@dataclasses.dataclass(frozen=True)
class _Variable:
    """A value that a callable can read, and how to read it again."""

    path: str
    get_value: _Getter
    initial_value: Any
    """A copy of a plain value, and otherwise the object itself."""
    encoding: str
    is_plain: bool

    def has_changed(self) -> bool:
        value = _read_value(self.get_value)
        if value is self.initial_value:
            return False
        if not self.is_plain:
            return True
        with suppress(Exception):  # `==` is much faster, but arrays and NaN need the encoding.
            if value == self.initial_value:
                return False
        return _try_encoding(value) != self.encoding


class MutationTracker:
    """Records which of the values that `function` reads are changed by calling it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._variables = _find_variables(function)
        code = (v.encoding for v in self._variables if isinstance(v.initial_value, CodeType))
        self._mutable_paths = _mutable_paths[fingerprints.of_texts(*code)]

    def record_mutations(self) -> None:
        """Mark each value that has changed since this tracker was created. Call after each call."""
        for variable in self._variables:
            if variable.path not in self._mutable_paths and variable.has_changed():
                self._mutable_paths.add(variable.path)

    def take_snapshot(self, label: str) -> FunctionSnapshot:
        """Hash the function's current values, except for its mutable state."""
        encodings = defaultdict(list)
        for variable in _find_variables(self._function):
            if not fingerprints.is_within(variable.path, self._mutable_paths):
                encodings[variable.path].append(variable.encoding)
        hashes = {path: fingerprints.of_texts(*texts)[:8] for path, texts in encodings.items()}
        return FunctionSnapshot(label, hashes, sorted(self._mutable_paths))


def _find_variables(function: Callable[..., Any]) -> list[_Variable]:
    """Return everything that is reachable from `function`, each object under its shortest path."""
    variables, visited = [], set[tuple[int, Collection[str]]]()
    queue = deque[tuple[str, _Getter, Collection[str], int, bool]]()
    queue.append(("", lambda: function, (), 0, False))
    while queue:
        path, get_value, code_names, depth, shares_path = queue.popleft()
        value = _read_value(get_value)
        encoding = None if _is_record(value) else _try_encoding(value)
        if encoding is not None:
            is_small_array = isinstance(value, np.ndarray) and value.size <= _MAX_COPIED_ARRAY_SIZE
            initial_value = value.copy() if is_small_array else _copy_plain(value)
            variables.append(_Variable(path, get_value, initial_value, encoding, True))
            continue
        variables.append(_Variable(path, get_value, value, _get_type_name(value), False))
        # Only the attributes of a module that the code names are read, so they differ by reader.
        identity = id(value), code_names if isinstance(value, ModuleType) else ()
        if identity in visited or depth == _MAX_DEPTH:
            continue
        visited.add(identity)
        if isinstance(value, FunctionType):
            code_names = tuple(list_code_names(value.__code__))
        if isinstance(value, dict | list | tuple | set | frozenset):
            keys, get_keys = _list_keys(value), partial(_list_keys, value)
            variables.append(_Variable(path, get_keys, keys, repr(keys), True))
            shares_path |= len(value) > _MAX_NAMED_ITEMS
        is_callable_object = path in ("", "func") or path.endswith("__self__")
        with suppress(Exception):  # A proxy object may raise anything when it is inspected.
            for name, get_child in _list_children(value, code_names, is_callable_object):
                child_path = path if shares_path else f"{path}.{name}".removeprefix(".")
                queue.append((child_path, get_child, code_names, depth + 1, shares_path))
    return variables


def _list_children(
    value: Any, code_names: Collection[str], is_callable_object: bool
) -> Iterator[tuple[str, _Getter]]:
    """Yield the name and getter of each value that `value` refers to and may compute with."""

    def list_attributes(*names: str) -> Iterator[tuple[str, _Getter]]:
        return ((name, partial(getattr, value, name)) for name in names)

    if isinstance(value, FunctionType):
        yield from _list_function_children(value)
    elif isinstance(value, partial):
        yield from list_attributes("func", "args", "keywords")
    elif isinstance(value, MethodType):
        yield from list_attributes("__func__", "__self__")
    elif isinstance(value, BuiltinFunctionType):  # Such as the `search` method of a pattern.
        yield from list_attributes("__qualname__", "__self__")
    elif isinstance(value, staticmethod | classmethod):
        yield from list_attributes("__func__")
    elif isinstance(value, property | cached_property):
        yield from list_attributes("fget" if isinstance(value, property) else "func")
    elif isinstance(value, dict):
        for index, key in enumerate(list(value)):
            yield key if _is_record(value) else str(index), partial(value.get, key)
    elif isinstance(value, list | tuple):
        yield from ((str(index), partial(value.__getitem__, index)) for index in range(len(value)))
    elif isinstance(value, ModuleType):
        if _is_user_module(value):
            yield from _list_entries(vars(value), code_names or list(vars(value)))
    elif isinstance(value, type):
        for base in filter(_is_user_class, value.__mro__):
            yield from _list_entries(vars(base), list(vars(base)))
    elif is_callable_object or _is_user_class(type(value)) or _is_namespace(value):
        yield from list_attributes("__class__", *getattr(type(value), "__slots__", ()))
        attributes = getattr(value, "__dict__", {})
        yield from _list_entries(attributes, list(attributes))
    elif "__wrapped__" in getattr(value, "__dict__", {}):  # Such as `functools.cache`.
        yield from list_attributes("__wrapped__")


def _list_function_children(function: FunctionType) -> Iterator[tuple[str, _Getter]]:
    code = function.__code__
    yield "__code__", partial(getattr, function, "__code__")
    positional_names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional_names, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    yield from _list_entries(defaults, list(defaults))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, partial(getattr, cell, "cell_contents")
    yield from _list_entries(vars(function), list(vars(function)))
    if not _is_installed(code.co_filename):
        for name in _list_operands(code, "LOAD_GLOBAL", "LOAD_NAME"):
            yield name, partial(function.__globals__.get, name, _UNSET)
        for name in _list_operands(code, "IMPORT_NAME"):
            if _is_user_module(sys.modules.get(name)):
                yield name, partial(sys.modules.get, name)


def _list_entries(
    namespace: Mapping[str, Any], names: Collection[str]
) -> Iterator[tuple[str, _Getter]]:
    """Yield the entries of `namespace` in `names`, without Python's own bookkeeping."""
    for name in sorted(namespace.keys() & set(names)):
        is_method = isinstance(namespace[name], FunctionType) and "annotate" not in name
        if is_method or name == "__wrapped__" or not name.startswith("__"):
            yield name, partial(namespace.get, name)


def list_code_names(code: CodeType) -> list[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    return [name for block in _list_code_blocks(code) for name in block.co_names]


def _list_operands(code: CodeType, *opnames: str) -> list[str]:
    instructions = (i for block in _list_code_blocks(code) for i in dis.get_instructions(block))
    return sorted({i.argval for i in instructions if i.opname in opnames})


def _list_code_blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_code_blocks(constant)


def _list_keys(container: Any) -> list[str | None] | int:
    """Return the keys of a dictionary, or else the length: what changes if an item is added."""
    return list(map(_try_encoding, container)) if isinstance(container, dict) else len(container)


def _is_record(value: Any) -> bool:
    """Whether `value` is a small dictionary of named fields, of which only some may be mutable."""
    return (
        isinstance(value, dict)
        and len(value) <= _MAX_NAMED_ITEMS
        and all(isinstance(key, str) and key.isidentifier() for key in value)
    )


def _is_namespace(value: Any) -> bool:
    is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
    return is_namespace or dataclasses.is_dataclass(value)


def _is_user_module(module: Any) -> bool:
    if not isinstance(module, ModuleType):
        return False
    # A namespace package has a path and no file, and a notebook has neither.
    location = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "")
    return module.__name__ == "__main__" or bool(location and not _is_installed(location))


def _is_installed(file_name: str) -> bool:
    is_in_package_directory = bool({"site-packages", "dist-packages"} & set(Path(file_name).parts))
    return is_in_package_directory or file_name.startswith((*INSTALLED_PREFIXES, "<frozen "))


def _is_user_class(cls: type) -> bool:
    return cls.__module__ not in sys.modules or _is_user_module(sys.modules[cls.__module__])


def _get_type_name(value: Any) -> str:
    return value.__name__ if isinstance(value, type | ModuleType) else type(value).__name__


def _read_value(get_value: _Getter) -> Any:
    try:
        return get_value()
    except AttributeError, LookupError, ValueError:  # An empty slot or cell, or a removed item.
        return _UNSET


def _copy_plain(value: Any) -> Any:
    """Copy the containers in `value`, sharing their arrays, which `==` then finds identical."""
    if isinstance(value, dict | MappingProxyType):
        return {key: _copy_plain(item) for key, item in value.items()}
    for container_type in (list, tuple, deque, set):
        if isinstance(value, container_type):
            return container_type(map(_copy_plain, value))
    return value


def _try_encoding(value: Any) -> str | None:
    try:
        return _encode_plain(value)
    except TypeError, RuntimeError:  # RuntimeError: it contains itself, or a thread resized it.
        return None


def _encode_plain(value: Any) -> str:
    """Return text that is the same in every process, or raise `TypeError` if there is none."""
    if isinstance(value, Enum):
        return repr((value.name, _try_encoding(value.value)))
    if value is None or value is ... or isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, slice):
        return _encode_plain((value.start, value.stop, value.step))
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return repr((value.shape, str(value.dtype), fingerprints.of_bytes(value.tobytes())))
    if isinstance(value, CodeType):  # Without its file and line numbers.
        parameters = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        bytecode = value.co_code, value.co_exceptiontable
        return _encode_plain((bytecode, parameters, value.co_names, value.co_consts))
    if isinstance(value, dict | MappingProxyType):
        return f"{{{','.join(sorted(map(_encode_plain, value.items())))}}}"
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_encode_plain, value)))}}}"
    if isinstance(value, list | tuple | deque):
        return f"[{','.join(map(_encode_plain, value))}]"
    raise TypeError
