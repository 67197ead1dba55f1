"""Far more coefficients than rows: the dual, or Woodbury, form.

Standardise coefficients with independent priors as t = s·x + c. A few long rows see t
only through Vᵀt, for an orthonormal V with a column for each row. So Vᵀt replaces them in
a small inner system, and the rest of t keeps its prior.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.sparse

from pymc_exact.gaussian import stacked
from pymc_exact.gaussian.factor import Conditional
from pymc_exact.gaussian.rows import Rows, stack
from pymc_exact.gaussian.system import System
from pymc_exact.utils.arrays import LOG_2PI, Array, distinct_pairs

_LONG_ROW = 600  # coefficients, past which a dense factor costs more than the rotation


@dataclass(frozen=True)
class _Class:
    """Coefficients whose priors share one weight. `inner` is where Vᵀt is kept."""

    indices: Array
    scale: Array
    shift: Array
    weight: int
    basis: Array
    inner: slice

    @cached_property
    def squares(self) -> Array:
        return np.square(self.basis)


def system(parts: Sequence[Rows], size: int) -> System:
    """A `System`, in the space of the rows if that is much smaller."""
    plain = System([rows for rows in parts if len(rows) and len(rows.index)], size)
    if size < _LONG_ROW:
        return plain
    count = sum(int((rows.widths > _LONG_ROW).sum()) for rows in plain.parts)
    if not 0 < count < size / 3:
        return plain
    rows = stack(plain.parts)
    matrix, weight = scipy.sparse.csr_array(rows.matrix), rows.weight
    long = np.diff(matrix.indptr) > _LONG_ROW
    wide, short = matrix[long].toarray(), matrix[~long].tocoo()

    # A private prior is a row of one plain unknown, and perhaps a plain constant.
    index, plain_monomial = rows.index[short.col], rows.coefficient[short.col] == 0
    alone = np.bincount(short.row, (index > 0) + 2.0 * ~plain_monomial)[short.row] == 1
    in_wide = np.flatnonzero(wide.any(axis=0))
    once = (np.bincount(index, minlength=size) == 1) & (
        np.bincount(rows.index[in_wide], minlength=size) == 1
    )
    own = np.flatnonzero(alone & (index > 0) & once[index])
    monomial = np.zeros(size, int)
    monomial[rows.index[in_wide]] = in_wide
    shifts = np.bincount(short.row, short.data * (index == 0))
    pairs = weight[~long][short.row[own]], rows.coefficient[monomial[index[own]]]
    weights, coefficients, kind = distinct_pairs(*pairs)
    large = np.flatnonzero(np.bincount(kind) > 2 * count)
    if not large.size:
        return plain

    moved = own[np.isin(kind, large)]
    kept = np.setdiff1d(np.arange(size), index[moved])
    place = np.full(size, -1)
    place[kept] = np.arange(len(kept))
    staying = place[rows.index] >= 0
    blocks = [(wide[:, staying], rows.coefficient[staying], place[rows.index[staying]])]
    rest = np.delete(np.flatnonzero(~long), short.row[moved])
    inner = [Rows(matrix[rest][:, staying], *blocks[0][1:], weight[rest])]
    classes, start = [], len(kept)
    for k in large:
        at, new = own[kind == k], np.arange(start, start + count)
        scale, shift = short.data[at], shifts[short.row[at]]
        design = wide[:, monomial[index[at]]] / scale
        basis, upper = scipy.linalg.qr(design.T, mode="economic")
        left, values, right = np.linalg.svd(upper.T)
        basis, columns = basis @ right.T, np.column_stack([left * values, -design @ shift])
        blocks.append((columns, np.full(count + 1, coefficients[k]), np.append(new, 0)))
        inner.append(
            Rows(
                scipy.sparse.eye_array(count, format="csr"), np.zeros(count, int), new, weights[[k]]
            )
        )
        classes.append(
            _Class(
                index[at],
                scale[:, None],
                shift[:, None],
                weights[k],
                basis,
                slice(start, start + count),
            )
        )
        start += count
    columns, coefficient, indices = (np.concatenate(b, axis=-1) for b in zip(*blocks, strict=True))
    separable = len(classes) == 1 and len(set(weight[long])) == 1 and len(kept) < count
    if separable:  # in the singular vectors, each row has one element of Vᵀt
        columns = left.T @ columns
        columns[:, -count - 1 : -1] = np.diag(values)
        columns = scipy.sparse.csr_array(columns)
    inner.append(Rows(columns, coefficient, indices, weight[long]))
    return _DualSystem(
        plain.parts,
        size,
        inner=System([r for r in inner if len(r)], start),
        kept=kept,
        classes=classes,
        separable=separable,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _DualSystem(System):
    inner: System
    kept: Array
    classes: list[_Class]
    separable: bool

    @property
    def work(self) -> float:
        return self.inner.work

    @property
    def width(self) -> int:
        return self.inner.width + self.size // 4

    @property
    def lanes(self) -> int:
        return 32

    @property
    def threaded(self) -> bool:
        return True

    def shortcut(self, table: Array, allowed: float) -> None:
        return None

    def holding(self, i: Array, j: Array) -> System:
        return self

    def condition(self, table: Array, allowed: Array | float) -> Conditional:
        inner = self.inner.condition(table, 0.0 if self.always_qr else allowed)
        return _DualConditional(self, inner, [table[c.weight] for c in self.classes])


class _DualConditional(Conditional):
    def __init__(self, system: _DualSystem, inner: Conditional, precisions: list[Array]) -> None:
        self.system, self.inner = system, inner
        self.classes = list(zip(system.classes, precisions, strict=True))
        self.outside = sum(
            np.subtract(*c.basis.shape) * (np.log(precision) - LOG_2PI) / 2
            + np.log(np.abs(c.scale)).sum()
            for c, precision in self.classes
        )

    @property
    def log_mass(self) -> Array:
        return self.inner.log_mass - self.outside

    @property
    def log_peak(self) -> Array:
        return self.inner.log_peak + self.outside

    @property
    def loss(self) -> Array:
        return self.inner.loss

    def _outer(self, small: Array, rests: Sequence[Array | None], shifted: bool) -> Array:
        """x from the inner unknowns, and from a t for each class that gives the rest."""
        x = np.empty((self.system.size, small.shape[1]))
        x[self.system.kept] = small[: len(self.system.kept)]
        for (c, _), rest in zip(self.classes, rests, strict=True):
            t = (
                c.basis @ small[c.inner]
                if rest is None
                else rest + c.basis @ (small[c.inner] - c.basis.T @ rest)
            )
            x[c.indices] = (t - shifted * c.shift) / c.scale
        return x

    def _inward(self, vectors: Array) -> tuple[Array, list[Array]]:
        standard = [vectors[c.indices] / c.scale for c, _ in self.classes]
        seen = [c.basis.T @ t for (c, _), t in zip(self.classes, standard, strict=True)]
        return np.concatenate([vectors[self.system.kept], *seen]), standard

    def mean(self) -> Array:
        return self._outer(self.inner.mean(), [None] * len(self.classes), True)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        rests = [rng.standard_normal((len(c.indices), count)) / np.sqrt(p) for c, p in self.classes]
        return self._outer(self.inner.draw(rng, count), rests, True)

    def solve(self, vectors: Array) -> Array:
        small, standard = self._inward(vectors)
        rests = [t / p for t, (_, p) in zip(standard, self.classes, strict=True)]
        return self._outer(self.inner.solve(small), rests, False)

    def root(self, node: int, vectors: Array) -> Array:
        small, standard = self._inward(vectors)
        rests = [
            (t - c.basis @ small[c.inner]) / np.sqrt(p[node])
            for t, (c, p) in zip(standard, self.classes, strict=True)
        ]
        return np.concatenate([self.inner.root(node, small), *rests])

    def _variances(self) -> Array:
        """When the elements of Vᵀt are independent given the few other unknowns."""
        ((c, precision),), system, nodes = self.classes, self.system, len(self.loss)
        every, count = np.arange(system.inner.size), len(system.kept) - 1
        small, out = self.inner.covariances(every, every), np.zeros((system.size, nodes))
        out[system.kept], shared = small[: count + 1], np.zeros((len(c.indices), nodes))
        if count:
            units = (np.outer(every == k + 1, np.ones(nodes)) for k in range(count))
            cross = np.stack([self.inner.solve(unit).T for unit in units], axis=1)
            loadings = stacked.solve_lower(
                stacked.cholesky(cross[:, :, 1 : count + 1]), cross[:, :, c.inner]
            )
            for loading in loadings.transpose(1, 2, 0):
                small[c.inner] -= loading**2
                shared += np.square(c.basis @ loading)
        out[c.indices] = (
            c.squares @ (small[c.inner] - 1 / precision) + shared + 1 / precision
        ) / c.scale**2
        return out

    def covariances(self, i: Array, j: Array) -> Array:
        system, size = self.system, self.system.inner.size
        if i is j and system.separable:
            return self._variances()[i]

        def lifted(at: Array) -> Array:
            """Each unknown as a function of the inner ones, leaving out its rest."""
            rows = np.zeros((system.size, size))
            rows[system.kept, np.arange(len(system.kept))] = 1
            for c in system.classes:
                rows[c.indices, c.inner] = c.basis / c.scale
            return rows[at]

        left = lifted(i)
        right, out = left if i is j else lifted(j), np.empty((len(i), len(self.loss)))
        for node in range(len(self.loss)):
            root, prior = self.inner.root(node, np.eye(size)), np.zeros(system.size)
            covariance = root.T @ root
            for c, precision in self.classes:
                covariance[c.inner, c.inner] -= np.eye(c.basis.shape[1]) / precision[node]
                prior[c.indices] = 1 / (precision[node] * c.scale[:, 0] ** 2)
            out[:, node] = np.einsum("pa,pa->p", left @ covariance, right) + prior[i] * (i == j)
        return out

    def losses(self) -> Array:
        inner = self.inner.losses()
        losses = np.tile(inner[len(self.system.kept) :].max(axis=0), (self.system.size, 1))
        losses[self.system.kept] = inner[: len(self.system.kept)]
        return losses
