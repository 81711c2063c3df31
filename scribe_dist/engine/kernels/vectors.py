"""Arithmetic on a few vectors of floats, for numba's kernels.

LLVM does not vectorize such short loops by itself, and the plain loops are five times as slow.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.cgutils import alloca_once, get_or_insert_function
from numba.extending import intrinsic

LANES = 8
CACHE_LINE = 64
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FUSED = ("contract",)
_NEIGHBOURS = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
_FOLDS = _NEIGHBOURS, _NEIGHBOURS, ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
"""Each adds two vectors' lanes in pairs, into one. All three take eight vectors to their sums."""


def vectors_of(width: int) -> tuple[int, ...]:
    """A tuple's length is part of its numba type, so a kernel is compiled for this width."""
    return tuple(range(-(-width // LANES)))


def aligned_zeros(n_rows: int, width: int) -> np.ndarray:
    """Rows of whole vectors, which touch as few cache lines as they can."""
    width = LANES * len(vectors_of(width))
    spare = np.zeros(n_rows * width + CACHE_LINE // 4, np.float32)
    return spare[-spare.ctypes.data % CACHE_LINE // 4 :][: n_rows * width].reshape(n_rows, width)


def aligned(values: np.ndarray) -> np.ndarray:
    rows = aligned_zeros(*values.shape)
    rows[:, : values.shape[1]] = values
    return rows


def _pointers(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: int) -> list[Any]:
    element = builder.gep(context.make_array(kind)(context, builder, array).data, [at])
    first = builder.bitcast(element, _VECTOR.as_pointer())
    return [builder.gep(first, [ir.IntType(32)(v)]) for v in range(count)]


@intrinsic
def in_registers(_: Any, vectors: Any) -> Any:
    """Room for that many vectors on the stack, which LLVM then keeps out of memory."""

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        return alloca_once(builder, ir.FloatType(), size=LANES * len(vectors))

    return numba.types.CPointer(numba.float32)(vectors), generate


@intrinsic
def add_scaled(
    _: Any, out: Any, at: Any, factor: Any, source: Any, start: Any, vectors: Any
) -> Any:
    """Add factor * source.flat[start:] to out.flat[at:], for the length of the vectors."""

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        first = builder.insert_element(ir.Constant(_VECTOR, None), args[2], ir.IntType(32)(0))
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        factors = builder.shuffle_vector(first, first, everywhere)
        sums = _pointers(context, builder, out, args[0], args[1], len(vectors))
        terms = _pointers(context, builder, source, args[3], args[4], len(vectors))
        for total, term in zip(sums, terms, strict=True):
            scaled = builder.fmul(factors, builder.load(term, align=4), flags=_FUSED)
            added = builder.fadd(builder.load(total, align=4), scaled, flags=_FUSED)
            builder.store(added, total, align=4)

    return numba.void(out, numba.int64, numba.float32, source, numba.int64, vectors), generate


@intrinsic
def prefetch(_: Any, array: Any, start: Any, vectors: Any) -> Any:
    """Ask for array.flat[start:], for the length of the vectors, and go on without waiting."""

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        pointers, flag = (
            _pointers(context, builder, array, args[0], args[1], len(vectors)),
            ir.IntType(32),
        )
        kind = ir.FunctionType(ir.VoidType(), [pointers[0].type, flag, flag, flag])
        function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for pointer in pointers[:: CACHE_LINE // (4 * LANES)]:
            builder.call(function, [pointer, flag(0), flag(3), flag(1)])

    return numba.void(array, numba.int64, vectors), generate


@intrinsic
def dots(_: Any, out: Any, first: Any, left: Any, right: Any, starts: Any, vectors: Any) -> Any:
    """out[i] = left @ right.flat[starts[i]:], for the `LANES` values of i from `first` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        def load(kind: Any, array: Any, at: Any) -> list[Any]:
            pointers = _pointers(context, builder, kind, array, at, len(vectors))
            return [builder.load(pointer, align=4) for pointer in pointers]

        def add(one: Any, other: Any) -> Any:
            return builder.fadd(one, other, flags=_FUSED)

        lefts, sums = load(left, args[2], ir.IntType(64)(0)), []
        start = builder.gep(context.make_array(starts)(context, builder, args[4]).data, [args[1]])
        for lane in range(LANES):
            rights = load(right, args[3], builder.load(builder.gep(start, [ir.IntType(32)(lane)])))
            pairs = zip(lefts, rights, strict=True)
            sums.append(reduce(add, [builder.fmul(*pair, flags=_FUSED) for pair in pairs]))
        for halves in _FOLDS:
            masks = [ir.Constant(ir.VectorType(ir.IntType(32), LANES), half) for half in halves]
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [add(*(builder.shuffle_vector(*pair, mask) for mask in masks)) for pair in pairs]
        builder.store(sums[0], _pointers(context, builder, out, args[0], args[1], 1)[0], align=4)

    return numba.void(out, numba.int64, left, right, starts, vectors), generate


@numba.njit(inline="always")
def log(x: np.float32) -> np.float32:
    """Of a positive float32, to its last digit or two. A loop over libm's would not vectorize."""
    bits = np.float32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # so the rest is from √½ to √2
    rest = np.int32(bits - np.int32(exponent << 23)).view(np.float32)
    t = (rest - np.float32(1)) / (rest + np.float32(1))
    series = np.float32(2 / 5) + t * t * np.float32(2 / 7)
    series = np.float32(2) + t * t * (np.float32(2 / 3) + t * t * series)
    return t * series + np.float32(exponent) * np.float32(np.log(2))
