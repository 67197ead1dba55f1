"""The steps of the sparse loops, each acting on every lane of an entry.

Value arrays are (entries, lanes), with one lane for each node or right-hand side. Each
step is written for NumPy and for Numba. Both do the same arithmetic in the same order,
and give the same bits.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from pymc_exact.utils.arrays import Array

LANES = 8
TILE = 4

_INLINE = {"error_model": "numpy", "forceinline": True, "_nrt": False}
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


def subtract(out: Array, i: int, a: Array, p: int, b: Array, q: int) -> None:
    out[i] -= a[p] * b[q]


def divide(out: Array, i: int, a: Array, p: int) -> None:
    out[i] /= a[p]


def root(out: Array, i: int) -> None:
    np.sqrt(out[i], out[i])


def _vectors(context: Any, builder: Any, kind: Any, array: Any) -> Callable[[Any], Any]:
    """The address of an entry's eight lanes. LLVM does not vectorise so short a loop."""
    data = context.make_array(kind)(context, builder, array).data
    start = builder.bitcast(data, _VECTOR.as_pointer())
    return lambda index: builder.gep(start, [index])


@intrinsic
def _subtract_eight(context: Any, out: Any, i: Any, a: Any, p: Any, b: Any, q: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        triples = zip(signature.args[::2], arguments[::2], arguments[1::2], strict=True)
        places = [_vectors(context, builder, kind, array)(at) for kind, array, at in triples]
        kept, left, right = (builder.load(place, align=8) for place in places)
        builder.store(builder.fsub(kept, builder.fmul(left, right)), places[0], align=8)

    if out.layout == a.layout == b.layout == "C":
        return numba.void(out, numba.intp, a, numba.intp, b, numba.intp), generate
    return None


@intrinsic
def subtract_tile(context: Any, out: Any, a: Any, b: Any, depth: Any) -> Any:
    """out[i, j] -= Σ a[i, k]·b[j, k] for i and j up to `TILE`, and k up to `depth`.

    Each matrix is a C-ordered array of eight lanes, its first entry, and two strides.
    This step is only compiled.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def place(which: int, i: Any, j: Any) -> Any:
            array, first, down, across = cgutils.unpack_tuple(builder, arguments[which])
            at = builder.add(builder.add(first, builder.mul(i, down)), builder.mul(j, across))
            return _vectors(context, builder, signature.args[which][0], array)(at)

        side = [arguments[3].type(k) for k in range(TILE)]
        cells = [place(0, i, j) for i in side for j in side]
        sums = [cgutils.alloca_once_value(builder, builder.load(c, align=8)) for c in cells]
        with cgutils.for_range(builder, arguments[3]) as loop:
            sides = ([builder.load(place(m, i, loop.index), align=8) for i in side] for m in (1, 2))
            for total, pair in zip(sums, itertools.product(*sides), strict=True):
                product = builder.fmul(*pair, flags=["contract"])
                builder.store(builder.fsub(builder.load(total), product, flags=["contract"]), total)
        for total, cell in zip(sums, cells, strict=True):
            builder.store(builder.load(total), cell, align=8)

    matrix = numba.types.Tuple([out[0], *[numba.intp] * 3])
    return numba.void(matrix, matrix, matrix, numba.intp), generate


@overload(subtract, jit_options=_INLINE, strict=False)
def _subtract(out: Any, i: Any, a: Any, p: Any, b: Any, q: Any) -> Any:
    def loop(out: Array, i: int, a: Array, p: int, b: Array, q: int) -> None:
        to, left, right = np.uintp(i), np.uintp(p), np.uintp(q)
        if a.shape[1] == LANES:
            _subtract_eight(out, i, a, p, b, q)
        elif out.shape[1] == 1:
            out[to, 0] -= a[left, 0] * b[right, 0]
        elif a.shape[1] == 1:
            factor = a[left, 0]
            for k in range(out.shape[1]):
                out[to, k] -= factor * b[right, k]
        else:
            for k in range(out.shape[1]):
                out[to, k] -= a[left, k] * b[right, k]

    return loop


@overload(divide, jit_options=_INLINE, strict=False)
def _divide(out: Any, i: Any, a: Any, p: Any) -> Any:
    def loop(out: Array, i: int, a: Array, p: int) -> None:
        if a.shape[1] == 1:
            divisor = a[p, 0]
            for k in range(out.shape[1]):
                out[i, k] /= divisor
        else:
            for k in range(out.shape[1]):
                out[i, k] /= a[p, k]

    return loop


@overload(root, jit_options=_INLINE, strict=False)
def _root(out: Any, i: Any) -> Any:
    def loop(out: Array, i: int) -> None:
        for k in range(out.shape[1]):
            out[i, k] = np.sqrt(out[i, k])

    return loop
