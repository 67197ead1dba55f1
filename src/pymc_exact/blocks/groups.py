"""Leaving out groups of Gaussian observations, given θ.

With whitened residuals of posterior mean r and covariance H, a group's predictive density
without its own data is that of r under I - H, times det(I - H).
"""

import numpy as np
import scipy.sparse

from pymc_exact.blocks.families import UNINFORMED
from pymc_exact.blocks.readout import Reader
from pymc_exact.gaussian import stacked
from pymc_exact.gaussian.factor import Conditional
from pymc_exact.limits import require_room
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array, distinct_pairs, ranks_within, summing


class GroupReader:
    """Each group's rows as a small dense matrix on the unknowns that they touch."""

    def __init__(self, reader: Reader, codes: Array) -> None:
        """`reader` has the family `LEFT_OUT`, and `codes` number its rows' groups from 0."""
        assert reader.linear
        self.reader, self.system, linear = reader, reader.block.system, reader.linear
        self.count = int(codes.max(initial=-1)) + 1
        self.sums, matrix = summing(codes, self.count), scipy.sparse.csr_array(linear.matrix)
        entries = matrix.tocoo()
        random = linear.index[entries.col] > 0
        row, monomial, value = entries.row[random], entries.col[random], entries.data[random]
        owner, unknown, pair = distinct_pairs(codes[row], linear.index[monomial])
        column, widths = ranks_within(owner, self.count)
        line, heights = ranks_within(codes, self.count)
        # Groups of about the same size are padded with zeros and treated as one stack.
        rounded = [
            np.ceil(4 * np.log2(np.maximum(n, 1)) / 3).astype(int) for n in (heights, widths)
        ]
        bucket = distinct_pairs(*rounded)[2]
        self.buckets, wanted, self.cells = [], [], 0
        for which in range(bucket.max(initial=-1) + 1):
            members = np.flatnonzero(bucket == which)
            place = np.cumsum(bucket == which) - 1
            shape = len(members), heights[members].max(), max(widths[members].max(), 1)
            self.cells += shape[0] * shape[2] * (shape[1] + 3 * shape[2])
            require_room(2.0 * self.cells, "Leaving out these groups", "Use smaller groups.")
            indices, rows = np.zeros(shape[::2], int), np.full(shape[:2], -1)
            mine = bucket[owner] == which
            indices[place[owner[mine]], column[mine]] = unknown[mine]
            mine = bucket[codes] == which
            rows[place[codes[mine]], line[mine]] = np.flatnonzero(mine)
            mine = bucket[codes[row]] == which
            where = place[codes[row[mine]]], line[row[mine]], column[pair[mine]]
            cells = (
                np.ravel_multi_index(where, shape),
                value[mine],
                linear.coefficient[monomial[mine]],
            )
            self.buckets.append((members, shape, indices, rows, cells))
            wanted.append(
                [a.ravel() for a in np.broadcast_arrays(indices[:, :, None], indices[:, None])]
            )
        if not self.system.small and wanted:
            self.system = self.system.holding(*np.concatenate(wanted, axis=1))

    def _roots(self, conditional: Conditional, count: int, indices: Array) -> Array:
        """S with S Sᵀ the covariance of each group's unknowns, (nodes, groups, u, u)."""
        size = self.system.size
        if self.system.small:
            roots = np.stack([conditional.root(k, np.eye(size)) for k in range(count)])
            return stacked.triangle(roots[:, :, indices].transpose(0, 2, 1, 3)).mT
        i, j = np.broadcast_arrays(indices[:, :, None], indices[:, None])
        covariance = conditional.covariances(i.ravel(), j.ravel()).T.reshape(-1, *i.shape)
        return stacked.cholesky(covariance + (indices == 0)[:, :, None] * np.eye(i.shape[-1]))

    def moments(self, points: Array, allowed: Array) -> tuple[Array, Array]:
        """Each group's log predictive density without and with its own data, (groups, nodes)."""
        reader, out = self.reader, np.empty((2, self.count, len(points)))

        def fill(at: slice) -> None:
            assert reader.linear
            table = reader.table(points[at])
            conditional = reader.block.condition(points[at], allowed[at], self.system)[1]
            means = reader.linear(table, conditional.mean())
            base = (self.sums @ table[reader.parameters[2]]).T
            for members, shape, indices, rows, (cells, data, coefficient) in self.buckets:
                design = np.stack(
                    [np.bincount(cells, data * g[coefficient], np.prod(shape)) for g in table.T]
                )
                white = design.reshape(-1, *shape) @ self._roots(
                    conditional, table.shape[1], indices
                )
                both = np.concatenate([white, (means.T[:, rows] * (rows >= 0))[..., None]], axis=-1)
                both = stacked.triangle(both) if shape[1] > shape[2] + 1 else both
                leverage = both[..., :-1] @ both[..., :-1].mT
                for k, sign in enumerate((-1, 1)):
                    lower = stacked.cholesky(np.eye(leverage.shape[-1]) + sign * leverage)
                    pivots = lower.diagonal(0, -2, -1)
                    pivots = np.where(pivots**2 > UNINFORMED, pivots, np.nan)
                    squares = np.square(stacked.solve_lower(lower, both[..., -1:])).sum(
                        axis=(-2, -1)
                    )
                    out[k, members, at] = (
                        base[:, members] - sign * np.log(pivots).sum(-1) - squares / 2
                    ).T

        parallel.run(fill, reader.block.batches(len(points), self.cells))
        return out[0], out[1]
