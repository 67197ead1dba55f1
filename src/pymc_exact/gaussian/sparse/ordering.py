"""The elimination order and the layout of a factor: sparse columns, then a dense tail."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from scipy.sparse import csgraph

from pymc_exact.gaussian.sparse import cholesky, supernodal
from pymc_exact.limits import require_room
from pymc_exact.utils.arrays import Array

_ALWAYS_DENSE = 20  # indices, up to which a sparse pattern saves nothing
_ALWAYS_ORDERED = 8_000  # indices, up to which even a full factor is quick to order
_TILED = 0.1  # the time of a step inside a supernode, against one in a thin column
_REMEDY = "Use fewer unknowns, or write the model so that each row touches few of them."


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where each entry of a triangular factor is stored.

    Column j of the factor belongs to index `order[j]`. Index 0, the constant, is last.
    """

    order: Array
    ptr: Array
    row: Array
    supernodes: Array
    """Where each supernode of wide sparse columns starts, and then where the tail does."""

    @classmethod
    def dense(cls, size: int) -> Pattern:
        """No sparse columns, and the natural order."""
        require_room(3.0 * size**2, f"A dense factor of {size:,} unknowns", _REMEDY)
        order = np.arange(1, size + 1)
        order[-1] = 0
        return cls(order, np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(1, np.int64))

    @classmethod
    def covering(
        cls, size: int, i: Array, j: Array, apart: bool = False, last: Array | None = None
    ) -> Pattern:
        """A pattern with little fill that holds the symmetric entries (i, j).

        With `apart` there is no dense tail, so that a failure in one block spoils no other.
        The indices `last` end the tail, before the constant.
        """
        ending = np.zeros(1, int) if last is None else np.append(last, 0)
        if size <= (1 if apart else _ALWAYS_DENSE) or size == len(ending):
            dense = cls.dense(size)
            return dense if last is None else replace(dense, order=_ended(dense.order, ending))
        i, j = i[i != j], j[i != j]
        ends = np.concatenate([i, j]), np.concatenate([j, i])
        links = scipy.sparse.csr_array((np.ones(2 * len(i)), ends), (size, size))
        order = _elimination_order(links, ending)
        lower = scipy.sparse.tril(links[order][:, order], format="csr")
        by_rows = lower.indptr.astype(np.int64), lower.indices.astype(np.int64)
        counts = np.ones(size, np.int64)
        steps = lower.nnz + size
        cholesky.trace_fill(steps, *by_rows, size, counts, np.zeros(0, np.int32))
        thin, lead = (size - 1, size - 1) if apart else _divisions(counts)
        thin, lead = min(thin, size - len(ending)), min(lead, size - len(ending))
        ptr = np.concatenate([[0], np.cumsum(counts[:lead])])
        need = 3.0 * (ptr[-1] + (size - lead) ** 2)
        require_room(need, f"The factor of {size - 1:,} unknowns", _REMEDY)
        row = np.empty(ptr[-1], np.int32)
        row[ptr[:-1]] = np.arange(lead)
        cholesky.trace_fill(steps, *by_rows, lead, ptr[:-1] + 1, row)
        return cls(order, ptr, row, _supernodes(ptr, row, thin))

    @cached_property
    def lead(self) -> int:
        """The number of sparse columns."""
        return len(self.ptr) - 1

    @cached_property
    def tail(self) -> int:
        """The number of dense columns."""
        return len(self.order) - self.lead

    @cached_property
    def entries(self) -> int:
        """The length of a value array."""
        return len(self.row) + self.tail**2

    @cached_property
    def steps(self) -> float:
        """The vector operations in eliminating the sparse columns."""
        counts = np.diff(self.ptr).astype(float)
        return float(counts @ (counts + 1)) / 2

    @cached_property
    def rank(self) -> Array:
        """The column of each index."""
        rank = np.empty_like(self.order)
        rank[self.order] = np.arange(len(rank))
        return rank

    @cached_property
    def columns(self) -> Array:
        """The column of each sparse entry."""
        return np.repeat(np.arange(self.lead), np.diff(self.ptr))

    @cached_property
    def layout(self) -> tuple[Array, Array, int, int, Array, Array]:
        """The arguments of the factoring loops: also each entry in a tail row, and its end.

        With a large tail these go row by row, so that one of its columns stays in cache.
        """
        thin = int(self.supernodes[0])
        entries = np.flatnonzero(self.row[: self.ptr[thin]] >= self.lead)
        if self.tail > 64:
            entries = entries[np.argsort(self.row[entries], kind="stable")]
        return self.ptr, self.row, self.tail, thin, entries, self.ptr[self.columns[entries] + 1]

    @cached_property
    def diagonal(self) -> Array:
        """Where each column's diagonal entry is stored."""
        dense = len(self.row) + np.arange(self.tail) * (self.tail + 1)
        return np.concatenate([self.ptr[:-1], dense])

    def locate(self, i: Array, j: Array) -> Array:
        """Where the entries between indices i and j are stored, or -1."""
        i, j = self.rank[i], self.rank[j]
        row, column = np.maximum(i, j), np.minimum(i, j)
        where = len(self.row) + (column - self.lead) * self.tail + row - self.lead
        if self.lead:
            sparse = column < self.lead
            keys = self.columns * len(self.order) + self.row
            wanted = column[sparse] * len(self.order) + row[sparse]
            found = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
            where[sparse] = np.where(keys[found] == wanted, found, -1)
        return where

    def rotated(self, rows: scipy.sparse.csr_array, data: Array) -> Array:
        """The values of R by Givens QR, (nodes, entries), given each node's CSR data."""
        values, filled = np.zeros((len(data), self.entries)), np.flatnonzero(np.diff(rows.indptr))
        if rows.nnz:
            start, column = rows.indptr.astype(np.int64), self.rank[rows.indices]
            first = np.minimum.reduceat(column, start[filled])
            order = filled[np.argsort(first, kind="stable")]
            steps = len(filled) * (rows.nnz / len(filled) + self.tail) ** 2
            for one, out in zip(np.ascontiguousarray(data), values, strict=True):
                cholesky.rotate(
                    steps, self.ptr, self.row, self.tail, (order, start, column, one), out
                )
        return values

    def as_rows(self, values: Array) -> scipy.sparse.csr_array:
        """R as rows whose columns are indices: the inverse of `rotated`."""
        j, i = np.divmod(np.arange(self.tail**2), self.tail)
        rows = np.concatenate([self.columns, j + self.lead])
        columns = self.order[np.concatenate([self.row, i + self.lead])]
        kept, size = values != 0, len(self.order)
        entries = values[kept], (rows[kept], columns[kept])
        return scipy.sparse.csr_array(entries, (size, size))


def _divisions(counts: Array) -> tuple[int, int]:
    """Where the supernodes and the tail start, so that all parts together take the least time."""
    steps, left = counts[:-1] * (counts[:-1] + 8.0) / 2, np.arange(len(counts), 0, -1.0)
    thin, dense = np.append(0, steps.cumsum()), left**3 / 90 + left**2
    lead = int(np.argmin(thin + dense))
    if thin[lead] < 1e6:
        return lead, lead
    # A column that continues a supernode has one entry fewer than the one before.
    continues = counts[:-1] == np.append(0, counts[:-2]) - 1
    wide = np.append(0, np.cumsum(steps * np.where(continues, _TILED, 2) + 2 * counts[:-1]))
    saved = np.minimum.accumulate(thin - wide)
    end = int(np.argmin(saved + wide + dense))
    if saved[end] + wide[end] + dense[end] > 0.8 * (thin + dense)[lead]:
        return lead, lead
    return int(np.argmin((thin - wide)[: end + 1])), end


def _supernodes(ptr: Array, row: Array, thin: int) -> Array:
    """The starts of the runs of columns, from `thin` on, that share the rows below them."""
    columns, counts = np.arange(thin, len(ptr) - 1), np.diff(ptr[thin:])
    starts = np.ones(len(columns), bool)
    starts[1:] = (counts[:-1] != counts[1:] + 1) | (row[ptr[thin:-2] + 1] != columns[1:])
    offsets = columns - np.maximum.accumulate(columns * starts)
    return np.append(columns[offsets % supernodal.WIDTH == 0], len(ptr) - 1)


def _ended(order: Array, ending: Array) -> Array:
    return np.append(order[~np.isin(order, ending)], ending)


def _elimination_order(links: scipy.sparse.csr_array, ending: Array) -> Array:
    """Indices in an order that causes little fill, then the crowded ones, then the ending."""
    degree = np.diff(links.indptr)
    last = degree > min(10 * np.sqrt(len(degree)), len(degree) / 2)
    last[ending] = True
    free = np.flatnonzero(~last)
    inner, crowded = links[free][:, free], _ended(np.flatnonzero(last)[::-1], ending)
    linked = np.flatnonzero(np.diff(inner.indptr))
    earliest = np.minimum.reduceat(inner.indices, inner.indptr[linked])
    if linked.size and 2 * np.maximum(linked - earliest, 0).sum() <= inner.nnz:
        return np.concatenate([free, crowded])  # a full band, as in a time series, has no fill
    # The levels of the largest factor have no links among them. Taking them all first
    # beats minimum degree on crossed designs, which starts on rare levels of the others.
    below = scipy.sparse.tril(inner, format="coo")
    start = np.zeros(len(free), int)
    np.maximum.at(start, below.row, below.col + 1)
    lengths = np.arange(1, len(free) + 1) - np.maximum.accumulate(start)
    first = np.zeros(len(free), bool)
    if inner.nnz and 2 * lengths.max() > len(free):
        first[lengths.argmax() + 1 - lengths.max() : lengths.argmax() + 1] = True
        across = inner[first][:, ~first]
        inner = inner[~first][:, ~first] + across.T @ across
    rest = free[~first][_minimum_degree(inner)]
    return np.concatenate([free[first], rest, crowded])


def _minimum_degree(links: scipy.sparse.csr_array) -> Array:
    """SuperLU's ordering, which SciPy offers only through a factorisation."""
    if not 0 < links.nnz < 0.2 * links.shape[0] ** 2:
        return np.argsort(np.diff(links.indptr), kind="stable")
    _require_quick_ordering(links)
    dominant = links + scipy.sparse.diags_array(links.sum(axis=0) + 1.0)
    factor = scipy.sparse.linalg.spilu(
        dominant.tocsc(),
        permc_spec="MMD_AT_PLUS_A",
        drop_tol=1e10,
        fill_factor=1,
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    return np.argsort(factor.perm_c)


def _require_quick_ordering(links: scipy.sparse.csr_array) -> None:
    """Refuse a graph with no small separator, on which SuperLU would hang beyond Ctrl-C's reach.

    The levels of a breadth-first search from an outer node are separators. In a lattice each has
    about √n nodes and in a tree few links, whereas a random design has a level that holds most
    of the graph, linked within. Its factor fills in, whatever the order.
    """
    size = links.shape[0]
    if size <= _ALWAYS_ORDERED:
        return
    part = csgraph.connected_components(links, directed=False)[1]
    members = np.flatnonzero(part == np.bincount(part).argmax())
    start = csgraph.breadth_first_order(links, members[0], directed=False)[0][-1]
    level = csgraph.shortest_path(links, unweighted=True, indices=start)[members].astype(int)
    widest = members[level == np.bincount(level).argmax()]
    beyond = members[level >= np.bincount(level).argmax()]
    if len(widest) > _ALWAYS_ORDERED:
        joined = csgraph.connected_components(links[beyond][:, beyond], directed=False)[1]
        separator = np.bincount(joined[np.isin(beyond, widest)]).max()
        require_room(
            3.0 * float(separator) ** 2, f"The factor of {size:,} linked unknowns", _REMEDY
        )
