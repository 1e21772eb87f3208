"""What the kernels are made of."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numba import config, njit, types
from numba.extending import intrinsic

from raydialog.storage import cache_folder

F = np.float32
# Sums may be reordered, so that they vectorise. Infinities keep their meaning, as masks need them.
_FLAGS = {"reassoc", "contract", "nsz", "arcp"}
_compiled = partial(njit, nogil=True, fastmath=_FLAGS, error_model="numpy")
# What a kernel calls must become part of it. Otherwise a process that compiles and one that reads
# the cache link differently optimised copies, which round differently.
inlined = njit(forceinline=True, fastmath=_FLAGS, error_model="numpy")


def kernel(function: Callable[..., Any]) -> Any:
    """Compile at the first call, keeping the result where numba would, or in our cache, or not."""
    settings: Any = config  # numba fills it in from the environment.
    before = settings.CACHE_DIR
    try:
        for folder in (before, str(cache_folder() / "kernels")):
            settings.CACHE_DIR = folder
            with suppress(RuntimeError):  # numba can write nowhere, as in a read-only container.
                return _compiled(function, cache=True)
    finally:
        settings.CACHE_DIR = before
    return _compiled(function)


def _same_bits(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda _, value: (target(source), generate))


from_bits, to_bits = _same_bits(types.int32, types.float32), _same_bits(types.float32, types.int32)


@inlined
def largest(values: np.ndarray) -> F:
    """The maximum, found among integers in the same order, as one of floats doesn't vectorise."""
    top = np.int32(-(1 << 31))
    for index in range(len(values)):
        top = max(top, _in_order(to_bits(values[index])))
    return from_bits(_in_order(top))


@inlined
def _in_order(bits: np.int32) -> np.int32:
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inlined
def exp(x: F) -> F:
    """e^x, to a few float32 roundings, and 0 below -88. libm's doesn't vectorise."""
    power = x * F(1.44269504089)
    power = F(-127) if power < F(-127) else F(126) if power > F(126) else power
    whole = np.floor(power + F(0.5))
    part = (power - whole) * F(0.69314718056)
    series = F(1 / 6) + part * (F(1 / 24) + part * (F(1 / 120) + part * F(1 / 720)))
    series = F(1) + part * (F(1) + part * (F(1 / 2) + part * series))
    return series * from_bits(np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)))


@inlined
def sigmoid(x: F) -> F:
    return F(1) / (F(1) + exp(-x))


@inlined
def tanh(x: F) -> F:
    return F(2) * sigmoid(F(2) * x) - F(1)


@inlined
def add_scaled(out: np.ndarray, scale: F, values: np.ndarray) -> None:
    for j in range(len(out)):
        out[j] += scale * values[j]


@inlined
def copy(out: np.ndarray, values: np.ndarray) -> None:
    """Copy into the start of `out`. numba's assignment to a slice is many times slower."""
    for j in range(len(values)):
        out[j] = values[j]
