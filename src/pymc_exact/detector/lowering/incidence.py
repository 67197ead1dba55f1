"""Which scalars each row or term depends on: the coordinates, and then the elements of x."""

import functools
import operator
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

import pymc_exact.detector.graph as gr
from pymc_exact import limits
from pymc_exact.detector.graph import elements
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.partition import Incidence
from pymc_exact.detector.lowering.tables import Tabulator
from pymc_exact.gaussian.rows import Linear
from pymc_exact.utils.arrays import Array, distinct

X = " Gaussian unknowns"
"""The input that holds x, for those of its elements that are integrated with θ."""

_MOST_LINKED = 2 * limits.MAX_HYPERPARAMETERS  # coordinates in one factor that are worth listing


@dataclass(frozen=True)
class Columns:
    """How many coordinates there are, and how long x is."""

    coordinates: int
    size: int

    def incidence(
        self, functions: Tabulator, linear: Linear | None, numbers: list[Array]
    ) -> Incidence | None:
        """The scalars that each row, with its own coefficients, depends on. None if too many."""
        count, columns = self.coordinates, self.coordinates + self.size
        every = [*numbers, linear.coefficient] if linear else numbers
        used, place = distinct(np.concatenate([np.zeros(0, np.int64), *every]))
        lists = functions.dependence(used, _MOST_LINKED)
        if (lists == elements.TIED).any():
            return None
        starts = np.append(0, (lists >= 0).sum(axis=1).cumsum())
        of_number = scipy.sparse.csr_array(
            (np.ones(starts[-1], bool), lists[lists >= 0], starts), (len(used), columns)
        )
        found = [of_number[at] for at in np.split(place, np.cumsum([len(a) for a in every])[:-1])]
        if linear:
            random = np.flatnonzero(linear.index)
            entries = np.ones(len(random), bool), (random, count + linear.index[random])
            of_monomial = found.pop() + scipy.sparse.csr_array(
                entries, (len(linear.index), columns)
            )
            found.append(scipy.sparse.csr_array(linear.matrix != 0) @ of_monomial)
        return functools.reduce(operator.add, found)

    def numbers(self, table: Coefficients, joined: Array) -> Array:
        """The coefficients that hold some elements of x."""
        x = gr.variable(X, (self.size,), 0)
        return table.source(gr.gather([x], joined)) if len(joined) else joined

    def with_joined[T: Linear](self, table: Coefficients, linear: T, joined: Array) -> T:
        """The same rows, with the elements of x that have joined θ as coefficients."""
        moved = np.isin(linear.index, joined)
        if not moved.any():
            return linear
        coefficient = linear.coefficient.copy()
        values = self.numbers(table, joined)[joined.searchsorted(linear.index[moved])]
        coefficient[moved] = table.derive("product", coefficient[moved], values)
        return replace(linear, coefficient=coefficient, index=np.where(moved, 0, linear.index))
