"""The precision matrix as a constant linear map of a few products of coefficients.

Entry (i, j) of Q(θ) is a sum of terms g[w]·g[a]·g[b] times a cross-product of constant
columns. The cross-products are formed once; a node then costs nothing per row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from pymc_exact.gaussian.rows import Rows
from pymc_exact.gaussian.sparse.ordering import Pattern
from pymc_exact.limits import require_room
from pymc_exact.utils.arrays import Array, distinct, distinct_pairs


class Precision:
    """Q(θ), bordered by the constant's row and column, laid out on a pattern."""

    def __init__(
        self,
        parts: Sequence[Rows],
        size: int,
        wanted: Sequence[tuple[Array, Array]],
        apart: bool,
        last: Array | None = None,
    ) -> None:
        """`wanted` lists further entries that the pattern must hold. `Pattern` has the rest."""
        direct = [not apart and _better_direct(rows) for rows in parts]
        self.direct = [rows for rows, d in zip(parts, direct, strict=True) if d]
        terms = [_terms(rows) for rows, d in zip(parts, direct, strict=True) if not d]
        empty = (*[np.zeros(0, int)] * 5, np.zeros(0))
        i, j, weight, a, b, value = map(np.concatenate, zip(empty, *terms, strict=True))
        blocks = [_clique(rows.support[0]) for rows in self.direct]
        first, second = map(np.concatenate, zip((i, j), *blocks, *wanted, strict=True))
        self.pattern = pattern = Pattern.covering(size, first, second, apart, last)
        self.blocks = [pattern.locate(*block) for block in blocks]

        low, high, pair = distinct_pairs(np.minimum(a, b), np.maximum(a, b))
        self.weight, pair, product = distinct_pairs(weight, pair)
        self.a, self.b = low[pair], high[pair]
        self.terms = i, j, product, value
        where = pattern.locate(i, j), product
        self.map = scipy.sparse.csr_array((value, where), (pattern.entries, len(pair)))
        on = i == j
        gross = np.abs(value[on]), (pattern.rank[i[on]], product[on])
        self.gross = scipy.sparse.csr_array(gross, (size, len(pair)))

        cells = [len(rows) * len(rows.support[0]) for rows in self.direct]
        self.width = pattern.entries + len(pair) + sum(cells)
        dense = pattern.tail**3 / 3 + sum(
            count * len(rows.support[0]) for count, rows in zip(cells, self.direct, strict=True)
        )
        self.work = self.map.nnz + 3 * self.width + pattern.steps + dense / 20

    def products(self, table: Array) -> Array:
        """The products of coefficients that Q is linear in: (products, nodes)."""
        products = table.take(self.weight, axis=0)  # quicker than indexing, for short rows
        products *= table.take(self.a, axis=0)
        products *= table.take(self.b, axis=0)
        return products

    def __call__(self, table: Array) -> tuple[Array, Array]:
        """Q's stored entries, and its diagonal as it would be without cancellation."""
        products = self.products(table)
        values, gross = self.map @ products, self.gross @ np.abs(products)
        for rows, where in zip(self.direct, self.blocks, strict=True):
            matrix, weight = rows.dense_at(table), table[rows.weight].T[:, :, None]
            cross = matrix.mT @ (matrix * weight)
            values[where] += cross[:, *np.tril_indices(cross.shape[-1])].T
            size = np.einsum("kri,kri->ik", matrix, matrix * np.abs(weight))
            gross[self.pattern.rank[rows.support[0]]] += size
        return values, gross


def _clique(indices: Array) -> tuple[Array, Array]:
    remedy = "Write the model so that each row touches few unknowns."
    require_room(6.0 * len(indices) ** 2, "Rows that touch so many unknowns", remedy)
    i, j = np.tril_indices(len(indices))
    return indices[i], indices[j]


def _better_direct(rows: Rows) -> bool:
    """Whether θ varies so much within the rows that BLAS beats stored cross-products."""
    used = len(rows.support[0])
    variety = len(distinct(rows.weight)[0]) * len(rows.index) / used
    pairs = float(np.square(rows.widths, dtype=float).sum())
    stored = min(pairs, variety * len(rows.index) * used)
    return variety > 8 and stored > max(2e4, len(rows) * used * (6 + used / 20))


def _terms(rows: Rows) -> tuple[Array, ...]:
    """Each term of Q's lower triangle: i, j, weight, both coefficients, and value."""
    matrix, weight, monomial = rows.by_weight()
    p, q, value = cross_product(matrix)
    i, j = rows.index[monomial[p]], rows.index[monomial[q]]
    value = np.where((i == j) & (p != q), 2 * value, value)
    return i, j, weight[p], rows.coefficient[monomial[p]], rows.coefficient[monomial[q]], value


def cross_product(matrix: Any) -> tuple[Array, Array, Array]:
    """The entries (p, q, value) of MᵀM with p <= q, over the columns that share a row."""
    if isinstance(matrix, np.ndarray):
        p, q = np.nonzero(np.triu(abs(matrix).T @ abs(matrix)))
        return p, q, (matrix.T @ matrix)[p, q]
    count, size = matrix.shape
    widths = np.diff(matrix.indptr).astype(float)
    what = f"The cross-product of {size:,} columns"
    remedy = "Write the model so that each row touches few unknowns."
    require_room(8 * min(widths @ widths, float(size) ** 2) / 2, what, remedy)
    full = np.bincount(matrix.indices, minlength=size) > count / 2
    if full.sum() < (6 if count < 50_000 else 1):
        return _sparse_cross_product(matrix)
    # Predictors beside indexed effects: their share goes through BLAS.
    dense, sparse = np.flatnonzero(full), np.flatnonzero(~full)
    block, rest = matrix[:, dense].toarray(), matrix[:, sparse]
    p, q, inner = cross_product(block)
    r, s, outer = _sparse_cross_product(rest)
    u, v = np.nonzero(abs(rest).T @ abs(block))
    return (
        np.concatenate([dense[p], sparse[r], sparse[u]]),
        np.concatenate([dense[q], sparse[s], dense[v]]),
        np.concatenate([inner, outer, (rest.T @ block)[u, v]]),
    )


def _sparse_cross_product(matrix: Any) -> tuple[Array, Array, Array]:
    # SciPy drops sums that cancel, but a QR of the rows needs their places.
    signed = (matrix.T @ matrix).tocsr().sorted_indices()
    cross = scipy.sparse.triu(abs(matrix).T @ abs(matrix), format="coo")
    value = signed[cross.row, cross.col] if cross.nnz else np.zeros(0)
    return cross.row, cross.col, value
