"""Eliminating many independent sparse columns at a time, with NumPy alone.

A small model never waits for Numba, and its interpreted loop takes a step for each entry.
The columns of a hierarchy, though, fall into a few levels that can each be done at once.
"""

import functools
from dataclasses import dataclass

import numpy as np

from pymc_exact.gaussian.sparse.cholesky import LONG_CALL
from pymc_exact.gaussian.sparse.ordering import Pattern
from pymc_exact.utils.arrays import Array, pairs_within

MOST_NODES = 100  # past this, the loop's steps are long enough


@dataclass(frozen=True)
class Level:
    """Positions in the value array. Each target loses a run of the products p·q."""

    diagonal: Array
    below: Array
    divisors: Array
    p: Array
    q: Array
    runs: Array
    targets: Array

    def __call__(self, values: Array) -> None:
        values[self.diagonal] = np.sqrt(values[self.diagonal])
        values[self.below] /= values[self.divisors]
        if len(self.targets):
            values[self.targets] -= np.add.reduceat(values[self.p] * values[self.q], self.runs)


def schedule(pattern: Pattern) -> list[Level]:
    """The levels of a small pattern, or none if they would be too many to help."""
    return _schedule(pattern) if 0 < pattern.steps < LONG_CALL else []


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
        order = where.argsort(kind="stable")
        targets, runs = np.unique(where[order], return_index=True)
        levels.append(
            Level(ptr[:-1][ready], own, ptr[columns[own]], p[order], q[order], runs, targets)
        )
    return levels
