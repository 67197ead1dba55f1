"""Loops over the sparse columns of a Cholesky factor.

Every step is a short vector operation (see `lanes`). That lets the same source run
interpreted on small problems, which therefore never wait for Numba, and compiled on large
ones.

Columns `0..lead-1` are compressed (`ptr`, `row`; diagonal first). The remaining `tail`
columns follow them as one dense square, column by column. The factoring loops take
the first `thin` columns, and leave any other sparse ones to `supernodes`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_exact.gaussian.sparse.simd import divide, root, subtract
from pymc_exact.utils.arrays import Array
from pymc_exact.utils.jit import compiled

LONG_CALL = 6_000  # steps in one call, past which a problem is not small
_PATIENCE = 200_000  # steps in all, which take about as long as loading the compiled loop


class Kernel:
    """A loop that is interpreted until compiling it is worth the wait."""

    def __init__(self, loop: Callable[..., None]) -> None:
        self.loop, self.spent = loop, 0.0
        self.compiled = compiled(loop)

    def __call__(self, steps: float, *arguments: Any) -> None:
        if not steps:
            return
        self.spent += steps if steps < LONG_CALL else np.inf
        if self.spent > _PATIENCE:
            self.compiled(*arguments)
        else:  # a list of an array's rows is quicker to index, and shares its memory
            self.loop(*(list(a) if getattr(a, "ndim", 0) == 2 else a for a in arguments))


@compiled
def _fill_normal(rng: np.random.Generator, out: Array) -> None:
    for k in range(len(out)):
        out[k] = rng.standard_normal()


def normals(rng: np.random.Generator, shape: tuple[int, int], steps: float) -> Array:
    """`rng.standard_normal(shape)`, quicker for a factor whose loops are compiled."""
    if steps < LONG_CALL:
        return rng.standard_normal(shape)
    out = np.empty(shape)
    _fill_normal(rng, out.reshape(-1))
    return out


@Kernel
def trace_fill(start: Array, column: Array, lead: int, at: Array, row: Array) -> None:
    """Visit the entries of L's first `lead` columns, given the lower pattern by rows.

    Entry (i, j) is written to `row[at[j]]`, unless `row` is empty, and `at[j]` moves
    on. So a first call counts the entries and a second lists them.
    """
    size = len(start) - 1
    parent = np.full(size, size)
    mark = np.full(size, -1)
    for i in range(size):
        mark[i] = i
        for p in range(start[i], start[i + 1]):
            j = column[p]
            while j < lead and mark[j] != i:
                mark[j] = i
                if len(row):
                    row[at[j]] = i
                at[j] += 1
                if parent[j] == size:
                    parent[j] = i
                j = parent[j]


@Kernel
def eliminate(
    ptr: Array, row: Array, tail: int, thin: int, entries: Array, ends: Array, values: Array
) -> None:
    """Factor the sparse columns in place, leaving their Schur complement in the tail."""
    lead = len(ptr) - 1
    for j in range(thin):
        first, end = ptr[j], ptr[j + 1]
        root(values, first)
        for p in range(first + 1, end):
            divide(values, p, values, first)
        for q in range(first + 1, end):
            if row[q] >= lead:
                break
            at = ptr[row[q]]
            for p in range(q, end):
                while row[np.uintp(at)] != row[np.uintp(p)]:
                    at += 1
                subtract(values, at, values, p, values, q)
    for k in range(len(entries)):
        q = entries[k]
        at = ptr[lead] + (row[q] - lead) * tail - lead
        for p in range(q, ends[k]):
            subtract(values, at + row[p], values, p, values, q)


@Kernel
def invert(
    ptr: Array,
    row: Array,
    tail: int,
    thin: int,
    entries: Array,
    ends: Array,
    values: Array,
    inverse: Array,
) -> None:
    """Takahashi's recursion: the inverse on L's pattern.

    `inverse` arrives with its tail filled in, 1 / L_jj on the sparse diagonal, and
    zeros elsewhere.
    """
    lead = len(ptr) - 1
    for k in range(len(entries)):
        q = entries[k]
        at = ptr[lead] + (row[q] - lead) * tail - lead
        subtract(inverse, q, inverse, at + row[q], values, q)
        for p in range(q + 1, ends[k]):
            subtract(inverse, p, inverse, at + row[p], values, q)
            subtract(inverse, q, inverse, at + row[p], values, p)
    for j in range(thin - 1, -1, -1):
        first, end = ptr[j], ptr[j + 1]
        for q in range(first + 1, end):
            if row[q] >= lead:
                break
            at = ptr[row[q]]
            subtract(inverse, q, inverse, at, values, q)
            for p in range(q + 1, end):
                while row[np.uintp(at)] != row[np.uintp(p)]:
                    at += 1
                subtract(inverse, p, inverse, at, values, q)
                subtract(inverse, q, inverse, at, values, p)
        for p in range(first + 1, end):
            divide(inverse, p, values, first)
            subtract(inverse, first, values, p, inverse, p)
        divide(inverse, first, values, first)


@Kernel
def forward(ptr: Array, row: Array, order: Array, values: Array, x: Array) -> None:
    """The sparse columns' share of solving L y = x, in place. Column j is x[order[j]]."""
    for j in range(len(ptr) - 1):
        divide(x, order[j], values, ptr[j])
        for p in range(ptr[j] + 1, ptr[j + 1]):
            subtract(x, order[row[p]], values, p, x, order[j])


@Kernel
def backward(ptr: Array, row: Array, order: Array, values: Array, x: Array) -> None:
    """The sparse columns' share of solving Lᵀ y = x, in place, after the tail's."""
    for j in range(len(ptr) - 2, -1, -1):
        for p in range(ptr[j] + 1, ptr[j + 1]):
            subtract(x, order[j], values, p, x, order[row[p]])
        divide(x, order[j], values, ptr[j])


@Kernel
def rotate(ptr: Array, row: Array, tail: int, rows: tuple[Array, ...], values: Array) -> None:
    """Givens QR: rotate CSR rows, in order of first column, into R = Lᵀ. One lane."""
    order, start, column, data = rows
    lead = len(ptr) - 1
    size = lead + tail
    work = np.zeros(size)
    for i in order:
        j = size
        for p in range(start[i], start[i + 1]):
            if data[p] != 0:
                work[column[p]] += data[p]
                j = min(j, column[p])
        while j < size:
            if j < lead:
                first, end = ptr[j], ptr[j + 1]
            else:
                first = ptr[lead] + (j - lead) * (tail + 1)
                end = first + size - j
            radius = math.sqrt(values[first] * values[first] + work[j] * work[j])
            if not 1e-150 < radius < 1e150:
                radius = math.hypot(values[first], work[j])
            cos, sin = (values[first] / radius, work[j] / radius) if radius else (1, 0)
            values[first], work[j] = radius, 0.0
            following = size
            for p in range(end - 1, first, -1):
                k = row[p] if j < lead else j + p - first
                kept, moving = values[p], work[k]
                values[p] = cos * kept + sin * moving
                work[k] = cos * moving - sin * kept
                if work[k] != 0:
                    following = k
            j = following
