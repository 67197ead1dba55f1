"""Conditional means and variances of linear functions of the Gaussian block."""

from functools import cached_property

import numpy as np
import scipy.sparse

from pymc_exact.gaussian import stacked
from pymc_exact.gaussian.factor import Conditional
from pymc_exact.gaussian.rows import Linear, block_length
from pymc_exact.utils.arrays import EPS, Array, distinct_pairs, pairs_within

_ROUNDING = 10 * EPS  # of a selected covariance


class Variances:
    """The variance of each row of a `Linear`, without any rows × rows array.

    Short rows sum selected covariances. Long rows, and sums that cancel, are whitened
    by the factor instead.
    """

    def __init__(self, linear: Linear, size: int) -> None:
        self.linear, self.size = linear, size
        random = np.flatnonzero(linear.index)
        self.random = Linear(
            linear.matrix[:, random], linear.coefficient[random], linear.index[random]
        )
        widths = self.random.widths.astype(float)
        whitening = 0.05 * len(linear) * len(self.random.support[0]) ** 2 + 2e4
        self.summed = widths @ widths <= min(1e8, 4 * whitening)
        self.summed &= linear.sparse or self.random.matrix.size < 2**12

    @cached_property
    def _pairs(self) -> tuple[Array, Array, scipy.sparse.csr_array]:
        """The pairs of monomials that share a row, and the map from their covariances."""
        matrix = scipy.sparse.csr_array(self.random.matrix)
        ends = np.repeat(matrix.indptr[1:], np.diff(matrix.indptr))
        p, q = pairs_within(np.arange(matrix.nnz), ends)
        a, b, pair = distinct_pairs(matrix.indices[p], matrix.indices[q])
        value = matrix.data[p] * matrix.data[q] * np.where(p == q, 1, 2)
        parts = value, pair, p.searchsorted(matrix.indptr)
        return a, b, scipy.sparse.csr_array(parts, (matrix.shape[0], len(a)))

    @cached_property
    def wanted(self) -> tuple[Array, Array]:
        """The covariances that `variances` will ask for."""
        if not self.summed:
            return np.zeros(0, int), np.zeros(0, int)
        a, b, _ = self._pairs
        i = self.random.index[a]
        return i, i if np.array_equal(a, b) else self.random.index[b]

    def variances(self, conditional: Conditional, table: Array, allowed: Array) -> Array:
        """Variances, (rows, nodes), with at most the relative error `allowed` at each node."""
        random, nodes = self.random, range(table.shape[1])
        if not len(random.index):
            return np.zeros((len(random), len(nodes)))
        if not self.summed:
            return np.stack([self._whitened(conditional, table, k) for k in nodes], 1)
        a, b, spread = self._pairs
        terms = conditional.covariances(*self.wanted)
        terms *= table[random.coefficient[a]] * table[random.coefficient[b]]
        variances = spread @ terms
        if self.wanted[0] is not self.wanted[1]:
            bound = np.abs(terms).max(axis=0) * self._largest
            most = allowed / _ROUNDING
            for k in np.flatnonzero(bound > most * variances.min(axis=0)).tolist():
                gross = abs(spread) @ np.abs(terms[:, k])
                if len(rows := np.flatnonzero(gross > most[k] * variances[:, k])):
                    variances[rows, k] = self._whitened(conditional, table, k, rows)
        return variances

    @cached_property
    def _largest(self) -> float:
        return float(abs(self._pairs[2]).sum(axis=1).max())

    def _whitened(
        self, conditional: Conditional, table: Array, node: int, rows: Array | None = None
    ) -> Array:
        random = self.random if rows is None else self.random.take(rows)
        monomials, out = len(random.index), np.empty(len(random))
        if monomials < len(random) and monomials * self.size < 2**24:
            # Few monomials: whiten them, and reduce the result to a square.
            vectors = np.zeros((self.size, monomials))
            vectors[random.index, np.arange(monomials)] = table[random.coefficient, node]
            square = stacked.triangle(conditional.root(node, vectors)).T
            step = block_length(monomials)
            for at in range(0, len(out), step):
                white = random.matrix[at : at + step] @ square
                out[at : at + step] = np.einsum("ra,ra->r", white, white)
            return out
        matrix, step = random.at(table[:, node], self.size), 2**21 // self.size + 1
        for at in range(0, len(out), step):
            white = conditional.root(node, matrix[at : at + step].toarray().T)
            out[at : at + step] = np.einsum("ar,ar->r", white, white)
        return out
