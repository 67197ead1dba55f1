"""Eliminating many independent sparse columns at a time, with NumPy alone.

A small model never waits for Numba, and its interpreted loop takes a step for each entry.
The columns of a hierarchy, though, fall into a few levels that can each be done at once.
"""

import functools
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from pymc_exact.gaussian.sparse.cholesky import LONG_CALL
from pymc_exact.gaussian.sparse.ordering import Pattern
from pymc_exact.utils.arrays import Array, pairs_within, summing

_MOST_NODES = 1000  # past this, the loop's steps are long enough


@dataclass(frozen=True)
class Level:
    """Positions in the value array. Each target loses a sum of the products p·q."""

    diagonal: Array
    below: Array
    divisors: Array
    p: Array
    q: Array
    targets: Array
    by_target: scipy.sparse.csr_array
    unknowns: Array
    """Those of its columns, by their places in a vector."""
    rows: Array
    """Likewise, for each entry below the diagonal."""
    by_column: scipy.sparse.csr_array

    def eliminate(self, values: Array) -> None:
        values[self.diagonal] = np.sqrt(values[self.diagonal])
        values[self.below] /= values[self.divisors]
        values[self.targets] -= self.by_target @ (values[self.p] * values[self.q])

    def backward(self, values: Array, x: Array) -> None:
        """Its share of solving Lᵀ y = x, in place, after that of the later levels."""
        known = self.by_column @ (values[self.below] * x[self.rows])
        x[self.unknowns] = (x[self.unknowns] - known) / values[self.diagonal]


def schedule(pattern: Pattern, nodes: int = 1) -> list[Level]:
    """The levels of a small pattern, or none if they would be too many to help."""
    return _schedule(pattern) if 0 < pattern.steps < LONG_CALL and nodes <= _MOST_NODES else []


@functools.lru_cache(8)
def _schedule(pattern: Pattern) -> list[Level]:
    ptr, row, columns = pattern.ptr, pattern.row, pattern.columns
    below = np.flatnonzero(row != columns)
    links = below[row[below] < pattern.lead]
    waiting, levels = np.ones(pattern.lead, bool), list[Level]()
    while waiting.any():
        if len(levels) > pattern.steps / 50:
            return []
        ready = waiting.copy()
        ready[row[links[waiting[columns[links]]]]] = False
        waiting &= ~ready
        own = below[ready[columns[below]]]
        p, q = pairs_within(own, ptr[columns[own] + 1])
        where = pattern.locate(pattern.order[row[p]], pattern.order[row[q]])
        (targets, target), mine = np.unique(where, return_inverse=True), np.flatnonzero(ready)
        levels.append(
            Level(
                ptr[mine], own, ptr[columns[own]], p, q, targets, summing(target, len(targets)),
                pattern.order[mine], pattern.order[row[own]],
                summing(mine.searchsorted(columns[own]), len(mine)),
            )
        )  # fmt: skip
    return levels
