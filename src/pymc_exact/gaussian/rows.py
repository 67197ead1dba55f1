"""Rows: constant matrices that act on products of hyperparameters and unknowns.

Let g(θ) be a *table* of functions of the hyperparameters, with g[0] = 1, and x the
Gaussian unknowns, with x[0] = 1. A *monomial* is a product g[c]·x[i]. Every affine quantity
is a constant matrix times a vector of monomials, so its rows can be compressed once,
whatever θ turns out to be. Tables are (coefficients, nodes); x is (indices, nodes).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from pymc_exact.gaussian import stacked
from pymc_exact.gaussian.sparse.ordering import Pattern
from pymc_exact.utils.arrays import Array, distinct, distinct_pairs

# Cholesky of a cross-product keeps about 14 - log10(VIF) digits.
_SAFE_VIF = 1e4


@dataclass(frozen=True)
class Linear:
    """The values `matrix @ (g[coefficient] * x[index])`. The matrix is dense or CSR."""

    matrix: Any
    coefficient: Array
    index: Array

    def __len__(self) -> int:
        return self.matrix.shape[0]

    @property
    def sparse(self) -> bool:
        return not isinstance(self.matrix, np.ndarray)

    @cached_property
    def widths(self) -> Array:
        """The number of stored entries in each row."""
        if self.sparse:
            return np.diff(self.matrix.indptr)
        return np.full(len(self), len(self.index))

    @cached_property
    def support(self) -> tuple[Array, Array]:
        """The distinct indices, and each monomial's place among them."""
        return distinct(self.index)

    def __call__(self, table: Array, x: Array) -> Array:
        monomials = x.take(self.index, axis=0)
        if self.coefficient.any():
            monomials *= table[self.coefficient]
        return self.matrix @ monomials

    def take(self, rows: Any) -> Linear:
        """Some of the rows."""
        return Linear(self.matrix[rows], self.coefficient, self.index)

    def pruned(self) -> Linear:
        """Without the monomials that no row uses."""
        matrix = scipy.sparse.csr_array(self.matrix)
        used, place = distinct(matrix.indices)
        matrix = scipy.sparse.csr_array((matrix.data, place, matrix.indptr), (len(self), len(used)))
        return Linear(matrix, self.coefficient[used], self.index[used])

    def at(self, table: Array, size: int) -> scipy.sparse.csr_array:
        """The matrix that acts on x, for one node's column of the table."""
        monomials = len(self.index)
        spread = table[self.coefficient], self.index, np.arange(monomials + 1)
        matrix = scipy.sparse.csr_array(self.matrix)
        return matrix @ scipy.sparse.csr_array(spread, (monomials, size))

    @cached_property
    def _spread(self) -> scipy.sparse.csr_array:
        used, place = self.support
        entries = scipy.sparse.coo_array(self.matrix)
        cells = entries.row.astype(np.int64) * len(used) + place[entries.col]
        shape = len(self) * len(used), int(self.coefficient.max(initial=0)) + 1
        where = cells, self.coefficient[entries.col]
        return scipy.sparse.csr_array((entries.data, where), shape)

    def dense_at(self, table: Array) -> Array:
        """Matrices (nodes, rows, support) that act on the indices in use."""
        used, place = self.support
        if not self.sparse and len(used) == len(place):
            order = place.argsort()
            return self.matrix[:, order] * table[self.coefficient[order]].T[:, None, :]
        if not self.sparse and 8 * len(used) < len(place):  # a matrix product for each index
            columns = [
                self.matrix[:, own] @ table[self.coefficient[own]]
                for own in place == np.arange(len(used))[:, None]
            ]
            return np.stack(columns).T
        cells = self._spread @ table[: self._spread.shape[1]]
        return np.ascontiguousarray(cells.T).reshape(-1, len(self), len(used))


@dataclass(frozen=True)
class Rows(Linear):
    """A share -½ Σ g[weight]·row² of the log density.

    `weight` has one entry for each row, or a single one for them all.
    """

    weight: Array

    def compressed(self, keep_sparse: bool = True) -> Rows:
        """Rows with the same sum of squares, at most one per monomial and weight."""
        weights, group = distinct(self.weight)
        monomials = len(self.index)
        if self.sparse and keep_sparse:
            return self._rotated(weights, group) if len(self) > 2 * monomials else self
        if len(self) <= len(weights) * monomials:
            return self
        if len(weights) == 1:
            blocks = [compress(row_blocks(self.matrix))]
        else:
            order = np.argsort(group, kind="stable")
            members = np.split(order, np.cumsum(np.bincount(group))[:-1])
            blocks = [compress(row_blocks(self.matrix[rows])) for rows in members]
        weight = np.repeat(weights, [len(block) for block in blocks])
        return replace(self, matrix=np.concatenate(blocks), weight=weight)

    def by_weight(self) -> tuple[Any, Array, Array]:
        """The matrix with a column per weight and monomial; each one's weight and monomial."""
        monomials = len(self.index)
        if (self.weight == self.weight[0]).all():
            return self.matrix, np.full(monomials, self.weight[0]), np.arange(monomials)
        matrix = scipy.sparse.csr_array(self.matrix)
        weights = np.repeat(self.weight, np.diff(matrix.indptr))
        weight, monomial, column = distinct_pairs(weights, matrix.indices)
        parts = matrix.data, column, matrix.indptr
        return scipy.sparse.csr_array(parts, (len(self), len(monomial))), weight, monomial

    def _rotated(self, weights: Array, group: Array) -> Rows:
        if len(weights) * 2 > len(self):
            return self
        matrix, weight, monomial = self.by_weight()
        shape = len(self), len(monomial) + 1  # a pattern reserves index 0
        matrix = scipy.sparse.csr_array((matrix.data, matrix.indices + 1, matrix.indptr), shape)
        links = (abs(matrix).T @ abs(matrix)).tocoo()
        pattern = Pattern.covering(shape[1], links.row, links.col)
        upper = pattern.as_rows(pattern.rotated(matrix, matrix.data[None])[0])
        kept = np.diff(upper.indptr) > 0
        upper = upper[kept]
        parts = upper.data, monomial[upper.indices - 1], upper.indptr
        matrix = scipy.sparse.csr_array(parts, (upper.shape[0], len(self.index)))
        return replace(self, matrix=matrix, weight=weight[pattern.order[kept] - 1])

    def scaled_at(self, table: Array) -> Array:
        """Whitened dense rows (nodes, rows, support). NaN under a negative weight."""
        return self.dense_at(table) * np.sqrt(table[self.weight]).T[:, :, None]


def stack(parts: Sequence[Rows]) -> Rows:
    """One set of rows that holds all the parts."""
    coefficient, index, place = distinct_pairs(
        np.concatenate([part.coefficient for part in parts]),
        np.concatenate([part.index for part in parts]),
    )
    places = np.split(place, np.cumsum([len(part.index) for part in parts])[:-1])
    entries = [scipy.sparse.coo_array(part.matrix) for part in parts]
    starts = np.cumsum([0] + [len(part) for part in parts])
    rows = [e.row + start for e, start in zip(entries, starts, strict=False)]
    columns = [at[e.col] for e, at in zip(entries, places, strict=True)]
    data = np.concatenate([e.data for e in entries])
    where = np.concatenate(rows), np.concatenate(columns)
    matrix = scipy.sparse.csr_array((data, where), (starts[-1], len(index)))
    dense = not any(part.sparse for part in parts) and len(index) * starts[-1] <= max(
        8 * matrix.nnz, 4096
    )
    weight = np.concatenate([np.broadcast_to(part.weight, len(part)) for part in parts])
    return Rows(matrix.toarray() if dense else matrix, coefficient, index, weight)


def block_length(columns: int) -> int:
    """How many dense rows to treat at once."""
    return max(4 * columns, 2**17 // max(columns, 1))


def row_blocks(matrix: Any) -> list[Any]:
    """A matrix cut into blocks of rows."""
    step = block_length(matrix.shape[1])
    return [matrix[at : at + step] for at in range(0, matrix.shape[0], step)]


def compress_block(block: Any) -> Array:
    """At most n rows R with RᵀR = BᵀB: by syrk and Cholesky if safe, else by QR."""
    block = block if isinstance(block, np.ndarray) else block.toarray()
    count, size = block.shape
    if count <= size:
        return block
    if count * size > 2**14:
        cross = block.T @ block
        lower = stacked.cholesky(cross)
        inverse = scipy.linalg.lapack.dtrtri(lower, lower=True)[0]
        if (cross.diagonal() * (inverse**2).sum(axis=0)).max() <= _SAFE_VIF:
            return lower.T
    reflected = scipy.linalg.lapack.dgeqrt(min(16, size), block)[0]
    return np.triu(reflected[:size])


def compress(blocks: Iterable[Any]) -> Array:
    """Compress each block of rows, and then the results."""
    small = [compress_block(block) for block in blocks]
    while len(small) > 1:
        small = [compress_block(block) for block in row_blocks(np.concatenate(small))]
    return small[0]
