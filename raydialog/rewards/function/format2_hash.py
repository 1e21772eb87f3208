"""How sweep format 2 identified a callable. Its sweeps resume only while this is unchanged."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from raydialog.rewards.function.snapshots import INSTALLED_PREFIXES, list_code_names


def list_contents(value: Any, path: str, visited: set[int]) -> Iterator[tuple[str, str]]:
    """Yield the path and encoding of the code and plain values that `value` refers to."""
    with suppress(TypeError, RecursionError):
        yield path, _encode_plain(value)
        return
    if id(value) in visited or path.count("/") > 8:
        return
    visited.add(id(value))
    children: dict[str, Any] = {}
    if isinstance(value, partial):
        children = {"function": value.func, "args": value.args, **value.keywords}
    elif isinstance(value, MethodType):
        children = {"function": value.__func__, "self": value.__self__}
    elif isinstance(value, FunctionType):
        code = value.__code__
        children = {"code": code, "defaults": value.__defaults__, "named": value.__kwdefaults__}
        with suppress(ValueError):  # A cell that is not yet filled.
            cells = (cell.cell_contents for cell in value.__closure__ or ())
            children |= dict(zip(code.co_freevars, cells, strict=True))
        if not code.co_filename.startswith(INSTALLED_PREFIXES):
            children |= {
                n: value.__globals__[n] for n in list_code_names(code) if n in value.__globals__
            }
    elif isinstance(value, list | tuple):
        children = {str(index): item for index, item in enumerate(value) if callable(item)}
    elif callable(value) and not path.count("/") and not isinstance(value, type):
        children = {**vars(type(value)), **getattr(value, "__dict__", {})}
        children = {k: v for k, v in children.items() if k == "__call__" or not k.startswith("__")}
    elif path.endswith("/self"):
        children = getattr(value, "__dict__", {})
    for name, child in children.items():
        yield from list_contents(child, f"{path}/{name}", visited)


def _encode_plain(value: Any) -> str:
    """Text that is the same in every process. Raises TypeError for a value that has none."""
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, CodeType):  # Without its file and line numbers.
        return repr(
            (value.co_code, value.co_names, [_encode_plain(c) for c in value.co_consts if c != ...])
        )
    if isinstance(value, dict | set | frozenset):
        return repr(sorted(map(_encode_plain, value.items() if isinstance(value, dict) else value)))
    if isinstance(value, list | tuple):
        return repr(list(map(_encode_plain, value)))
    raise TypeError
