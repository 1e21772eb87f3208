"""Products of matrices so small that a BLAS would spend most of its time packing them.

Factors are float32, or int32 that holds two bf16 numbers, neighbours along the summed axis. Sums
are float32, and are made in order, so a row's result doesn't depend on the other rows.
A bf16 matrix is held as int16, because NumPy lacks the type.

The innermost step is a tile: a few rows by `WIDTH` columns, summed in registers. LLVM keeps no
array in registers across a loop, but will keep a vector, which numba has no type for. So tiles are
written with numba's means of emitting LLVM's instructions.
"""

from itertools import product
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from raydialog.policies.kernels.arithmetic import F, copy, inlined, kernel
from raydialog.policies.kernels.sampling import rounded_softmax

_CHOSEN = config.CPU_FEATURES  # type: ignore[attr-defined]  # numba sets it from the environment.
_FEATURES = (binding.get_host_cpu_features().flatten() if _CHOSEN is None else _CHOSEN).split(",")
WIDTH = 64 if "+avx512f" in _FEATURES else 16
"""Six rows of this width fill most of the vector registers."""
BEATS_LIBRARY = "+avx512f" in _FEATURES
"""With only AVX2, a step in float32 is faster on torch's own products."""
_LANES = 16
_INTEGER = ir.IntType(32)
_SUMS, _PAIRS = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(_INTEGER, _LANES)
_DEPTH = 128
_BLOCK = 24


def tile(height: int) -> Any:
    """A function that adds left[row:] @ right[:, column:] to one tile, out[row:, column:]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds, (row, column) = signature.args[:3], arguments[3:]
        out, left, right = (
            (kind, context.make_array(kind)(context, builder, value))
            for kind, value in zip(kinds, arguments, strict=False)
        )

        def at(matrix: Any, *place: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, matrix[0], matrix[1], place)

        def vectors(matrix: Any, row: Any) -> list[Any]:
            first = at(matrix, row, column)
            first = builder.bitcast(first, ir.VectorType(first.type.pointee, _LANES).as_pointer())
            return [builder.gep(first, [_INTEGER(each)]) for each in range(WIDTH // _LANES)]

        rows = [builder.add(row, row.type(offset)) for offset in range(height)]
        homes = [home for each in rows for home in vectors(out, each)]
        sums = [cgutils.alloca_once_value(builder, builder.load(home, align=4)) for home in homes]
        with cgutils.for_range(builder, builder.extract_value(left[1].shape, 1)) as loop:
            values = [builder.load(source, align=4) for source in vectors(right, loop.index)]
            scales = [builder.load(at(left, each, loop.index), align=2) for each in rows]
            for total, (scale, value) in zip(sums, product(scales, values), strict=True):
                term = _broadcast(builder, scale), value
                builder.store(_multiply_add(builder, builder.load(total), *term), total)
        for home, total in zip(homes, sums, strict=True):
            builder.store(builder.load(total), home, align=4)

    @intrinsic
    def add_tile(_: Any, out: Any, left: Any, right: Any, row: Any, column: Any) -> Any:
        return types.void(out, left, right, types.intp, types.intp), generate

    return add_tile


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, _LANES)(None), value, _INTEGER(0))
    return builder.shuffle_vector(first, first, _PAIRS(None))


def _multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Integers hold pairs of bf16 numbers, both of whose products are added."""
    if left.type == _SUMS:
        term = builder.fmul(left, right, flags=["contract"])
        return builder.fadd(total, term, flags=["contract"])
    if "+avx512bf16" in _FEATURES:
        kind = ir.FunctionType(_SUMS, [_SUMS, _PAIRS, _PAIRS])
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, name), [total, left, right]
        )
    for widen, by in [(builder.and_, -1 << 16), (builder.shl, 16)]:
        wide = [
            builder.bitcast(widen(side, _PAIRS([by] * _LANES)), _SUMS) for side in (left, right)
        ]
        total = _multiply_add(builder, total, *wide)
    return total


_six_rows, _two_rows, _one_row = tile(6), tile(2), tile(1)


@inlined
def add_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """out += left @ right. The rows of `out` and `right` are contiguous; `left` may be any view."""
    _add_tiles(out, left, right)
    odd = out.shape[1] % WIDTH
    if odd:
        sums = _last_columns(out, odd)
        _add_tiles(sums, left, _last_columns(right, odd))
        for row in range(len(out)):
            copy(out[row, -odd:], sums[row, :odd])


@inlined
def _add_tiles(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    rows, columns = out.shape
    for start in range(0, len(right), _DEPTH):
        near, panel = left[:, start : start + _DEPTH], right[start : start + _DEPTH]
        for column in range(0, columns - WIDTH + 1, WIDTH):
            for row in range(0, rows - 5, 6):
                _six_rows(out, near, panel, row, column)
            for row in range(rows - rows % 6, rows - 1, 2):
                _two_rows(out, near, panel, row, column)
            if rows % 2:
                _one_row(out, near, panel, rows - 1, column)


@inlined
def _last_columns(matrix: np.ndarray, count: int) -> np.ndarray:
    """The matrix's last columns, padded to a tile's width."""
    padded = np.zeros((len(matrix), WIDTH), matrix.dtype)
    for row in range(len(matrix)):
        copy(padded[row], matrix[row, -count:])
    return padded


@kernel
def accumulate(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    add_product(out, left, right)


@kernel
def paired_rows(matrix: np.ndarray) -> np.ndarray:
    """Each two rows as one, for products that sum over rows. An odd one is paired with zeros."""
    pairs = np.empty(((len(matrix) + 1) // 2, matrix.shape[1]), np.int32)
    for index in range(len(pairs)):
        out, low = pairs[index], matrix[2 * index]
        high = matrix[2 * index + 1] if 2 * index + 1 < len(matrix) else np.zeros_like(low)
        for column in range(len(out)):
            out[column] = (high[column] << 16) | (low[column] & 0xFFFF)
    return pairs


@kernel
def bf16_softmax(
    left: np.ndarray, right: np.ndarray, bias: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """softmax(left @ right + bias), and its targets' entries before they are rounded.

    It takes a few rows at a time, whose float32 logits stay in the cache.
    """
    rounded, chosen = np.empty((len(left), len(bias)), np.int16), np.empty(len(left), F)
    room = np.empty((_BLOCK, len(bias)), F)
    for start in range(0, len(left), _BLOCK):
        logits = room[: len(left) - start]
        for index in range(len(logits)):
            copy(logits[index], bias)
        add_product(logits, left[start : start + _BLOCK], right)
        for index in range(len(logits)):
            row = start + index
            chosen[row] = rounded_softmax(rounded[row], logits[index], targets[row])
    return rounded, chosen
