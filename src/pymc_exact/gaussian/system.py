"""All the rows of a model, and the choice of how to factor them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.linalg
import scipy.sparse

from pymc_exact.gaussian import stacked
from pymc_exact.gaussian.diagonalisation import Diagonalisation
from pymc_exact.gaussian.factor import Conditional, Factor
from pymc_exact.gaussian.perturbation import PerturbAndSolve
from pymc_exact.gaussian.precision import Precision
from pymc_exact.gaussian.rows import Rows, stack
from pymc_exact.gaussian.sparse import levels
from pymc_exact.gaussian.sparse.cholesky import LONG_CALL
from pymc_exact.gaussian.sparse.ordering import Pattern
from pymc_exact.gaussian.sparse.simd import LANES
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array, distinct_pairs

_DENSE_QR = 150  # indices up to which LAPACK's QR beats a sparse one


@dataclass(frozen=True, eq=False)
class System:
    """The density exp(-½ Σ weight·row²) over `size - 1` unknowns.

    Cholesky of the assembled precision is tried first. Where it loses digits, the rows
    themselves are factored by QR.
    """

    parts: Sequence[Rows]
    size: int
    always_qr: bool = False
    wanted: Sequence[tuple[Array, Array]] = ()
    """Covariances that its conditionals must be able to give."""
    apart: bool = False
    """Whether it is made of independent blocks, none of which may spoil another."""
    last: Array | None = None
    """Indices that must end the dense tail, in this order."""

    def by_qr(self) -> System:
        """The same system, for when Cholesky's own estimate of its loss cannot be trusted."""
        return replace(self, always_qr=True)

    @property
    def small(self) -> bool:
        """Whether a dense QR costs next to nothing."""
        return self.size <= _DENSE_QR

    @cached_property
    def precision(self) -> Precision:
        parts = [stack(self.parts)] if len(self.parts) > 32 else self.parts
        return Precision(parts, self.size, self.wanted, self.apart, self.last)

    @cached_property
    def pattern(self) -> Pattern:
        if self.always_qr and self.small:
            return Pattern.dense(self.size)
        return self.precision.pattern

    @property
    def work(self) -> float:
        """Roughly the nanoseconds that one node takes."""
        return self.precision.work * (10 if self.always_qr else 1)

    @property
    def width(self) -> int:
        """The numbers held for each node."""
        return self.precision.width

    @property
    def lanes(self) -> int:
        """The fewest nodes that are worth treating together."""
        pattern = self.pattern
        mostly_dense = pattern.tail >= 700 and pattern.steps < 10 * pattern.tail**2
        return LANES if pattern.lead and not mostly_dense else 1

    @property
    def threaded(self) -> bool:
        """Whether threads help. Interpreted loops would only compete for the GIL."""
        interpreted = 0 < self.pattern.steps < LONG_CALL and not levels.schedule(self.pattern)
        return not interpreted or self.always_qr

    def shortcut(self, table: Array, allowed: float) -> Diagonalisation | PerturbAndSolve | None:
        """A way to draw at many nodes near this one without a factor for each."""
        if self.always_qr or self.precision.direct:
            return None
        if not self.pattern.lead and (shared := Diagonalisation.around(self.precision, table)):
            return shared
        if PerturbAndSolve.pays(self.parts, self.precision) and self.repairable(table).all():
            condition = partial(self._factor, allowed=allowed)
            if not (factor := condition(table)).rotated.any():
                return PerturbAndSolve(self.parts, self.precision, table, factor, condition)
        return None

    def holding(self, i: Array, j: Array) -> System:
        """A system whose conditionals can give the covariances (i, j)."""
        if (self.pattern.locate(i, j) >= 0).all():
            return self
        return replace(self, wanted=[*self.wanted, (i, j)])

    def condition(self, table: Array, allowed: Array | float) -> Conditional:
        """The Gaussians at some nodes, repaired where the loss is over `allowed`."""
        return self._factor(table, allowed)

    def _factor(self, table: Array, allowed: Array | float) -> Factor:
        if self.always_qr:
            return self._by_qr(table)
        afresh = partial(self._squares_at, table) if self._few_rows else None
        factor = Factor(self.pattern, *self.precision(table), afresh)
        if np.all(allowed == np.inf):
            return factor
        nodes = np.flatnonzero(~(factor.loss <= allowed) & (np.asarray(allowed) < np.inf))
        nodes = nodes[self.repairable(table[:, nodes])]
        if len(nodes):
            factor.replace(nodes, self._by_qr(table[:, nodes]))
        return factor

    @cached_property
    def _few_rows(self) -> bool:
        """Whether a pass over the rows costs less than a QR of their compressed form."""
        entries = sum(int(rows.widths.sum()) for rows in self.parts)
        return not self.small and entries < 10 * self.precision.work

    def _squares_at(self, table: Array, x: Array) -> Array:
        total = np.zeros(table.shape[1])
        for rows in self.parts:
            values = rows(table, x)
            if len(rows.weight) == 1:
                total += table[rows.weight[0]] * np.einsum("rk,rk->k", values, values)
            else:
                total += np.einsum("rk,rk,rk->k", table[rows.weight], values, values)
        return total

    def repairable(self, table: Array) -> Array:
        """The nodes that QR can take: those with no negative weight."""
        fit = np.ones(table.shape[1], bool)
        if fit.size:
            for rows in self.parts:
                fit &= (table[rows.weight] >= 0).all(axis=0)
        return fit

    @cached_property
    def _short(self) -> list[Rows]:
        return [rows.compressed(keep_sparse=not self.small) for rows in self.parts]

    def _by_qr(self, table: Array) -> Factor:
        pattern, nodes = self.pattern, table.shape[1]
        values, gross = np.empty((pattern.entries, nodes)), np.empty((self.size, nodes))
        dense = self.small or not pattern.lead
        numbers = sum(len(r) * self.size if dense else r.widths.sum() for r in self._short)
        for at in parallel.pieces(nodes, 2**20 // max(numbers, 1)):
            factor = self._householder if dense else self._givens
            values[:, at], gross[:, at] = factor(table[:, at])
        return Factor.from_qr(pattern, values, gross)

    def _householder(self, table: Array) -> tuple[Array, Array]:
        pattern, nodes = self.pattern, table.shape[1]
        matrix, start = np.zeros((nodes, max(2, sum(map(len, self._short))), self.size)), 0
        for rows in self._short:
            columns = pattern.rank[rows.support[0]]
            matrix[:, start : start + len(rows), columns] = rows.scaled_at(table)
            start += len(rows)
        # Each reflection must pivot on its column's largest entry, or heavy rows swamp
        # light ones. Gaussian elimination finds that order.
        order = scipy.linalg.lu(matrix, p_indices=True, check_finite=False)[0].argsort(axis=1)
        upper = stacked.triangle(matrix[np.arange(nodes)[:, None], order])
        dense = upper[:, pattern.lead :, pattern.lead :].reshape(nodes, -1)
        values = np.concatenate([upper[:, pattern.columns, pattern.row], dense], axis=1)
        return values.T, np.square(upper).sum(axis=1).T

    @cached_property
    def _entries(self) -> tuple[scipy.sparse.csr_array, Array, scipy.sparse.csr_array]:
        """The rows on x: their pattern, each entry's weight, and its map from the table."""
        rows = stack(self._short)
        monomials = scipy.sparse.coo_array(rows.matrix)
        row, index, entry = distinct_pairs(monomials.row, rows.index[monomials.col])
        spread = scipy.sparse.csr_array((monomials.data, (entry, rows.coefficient[monomials.col])))
        layout = scipy.sparse.csr_array((np.ones(len(row)), (row, index)), (len(rows), self.size))
        return layout, rows.weight[row], spread

    def _givens(self, table: Array) -> tuple[Array, Array]:
        layout, weight, spread = self._entries
        data = (spread @ table[: spread.shape[1]] * np.sqrt(table[weight])).T
        gross = [np.bincount(layout.indices, one**2, self.size) for one in data]
        return self.pattern.rotated(layout, data).T, np.array(gross).T[self.pattern.order]
