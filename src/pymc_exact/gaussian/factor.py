"""Gaussians at a batch of nodes, each held as one triangular factor.

With the constant last, the bordered precision is L Lᵀ. Setting x[0] = 1 and solving
Lᵀx = e for the rest gives the mean when e = 0, and a draw when e is standard normal.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from pymc_exact.gaussian import stacked
from pymc_exact.gaussian.sparse import cholesky, levels, supernodal
from pymc_exact.gaussian.sparse.ordering import Pattern
from pymc_exact.gaussian.sparse.simd import LANES
from pymc_exact.utils.arrays import EPS, LOG_2PI, Array

_DISTANT = 1e8  # the size of cancelling terms past which a sum of squares is taken afresh
_CANCELLING = 100  # unless they are within this many times the sum, so that little would be gained


class Conditional(ABC):
    """The Gaussian block given θ, at K nodes.

    Vectors are (indices, K). With K = 1 they may have any number of columns.
    """

    @property
    @abstractmethod
    def log_mass(self) -> Array:
        """log ∫ exp(-½ Σ weight·row²) dx at each node."""

    @property
    @abstractmethod
    def log_peak(self) -> Array:
        """The log density at the mean."""

    @property
    @abstractmethod
    def loss(self) -> Array:
        """A quick estimate of the rounding error, in nats and in posterior sds."""

    @abstractmethod
    def mean(self) -> Array:
        """The means, with x[0] = 1."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """One draw at each node, or `count` draws at the only node."""

    @abstractmethod
    def solve(self, vectors: Array) -> Array:
        """Covariance times vectors."""

    @abstractmethod
    def covariances(self, i: Array, j: Array) -> Array:
        """Selected covariances, (pairs, K)."""

    @abstractmethod
    def root(self, node: int, vectors: Array) -> Array:
        """B such that BᵀB is the covariance of `vectors.T @ x` at one node."""

    def root_of(self, node: int, size: int, indices: Array, vectors: Array) -> Array:
        """As `root`, for vectors that are zero except at some of the `size` indices."""
        whole = np.zeros((size, vectors.shape[1]))
        whole[indices] = vectors
        return self.root(node, whole)

    @abstractmethod
    def losses(self) -> Array:
        """A thorough estimate of the rounding error that each index suffers."""

    def weakest(self) -> Array:
        """The indices that are to blame for the first node's loss."""
        losses = self.losses()[:, 0]
        return ~(losses < 1e-2 * losses[1:].max(initial=0))


class Factor(Conditional):
    """A sparse factor with a dense tail."""

    def __init__(
        self,
        pattern: Pattern,
        values: Array,
        gross: Array,
        squares_at: Callable[[Array], Array] | None = None,
    ) -> None:
        """Factor bordered precisions in place. `gross` is their uncancelled diagonal.

        `squares_at` gives Σ weight·row² at some x. At the mean, that is the last pivot
        squared, without the cancellation that a mean far from zero causes there.
        """
        self.pattern, self.values, self.gross, self.squares_at = pattern, values, gross, squares_at
        schur = _eliminated(pattern, values)
        corner = schur[:, -1, -1].copy()
        schur[:, -1, -1] = 1e300  # the last pivot may rightly be zero or negative
        self.lower = stacked.cholesky(schur)
        self.squares = corner - np.square(self.lower[:, -1, :-1]).sum(axis=1)
        self.rotated = np.zeros(len(corner), bool)

    @classmethod
    def from_qr(cls, pattern: Pattern, values: Array, gross: Array) -> Factor:
        """Wrap the R factors of the rows themselves, which lose half as many digits."""
        self = cls.__new__(cls)
        self.pattern, self.values, self.gross, self.squares_at = pattern, values, gross, None
        self.lower = np.ascontiguousarray(self._tail(values))
        self.squares = values[-1] ** 2
        self.rotated = np.ones(values.shape[1], bool)
        return self

    def replace(self, nodes: Array, other: Factor) -> None:
        """Take some nodes' factors from another batch."""
        self.values[:, nodes], self.lower[nodes] = other.values, other.lower
        self.squares[nodes], self.rotated[nodes] = other.squares, other.rotated
        for stale in ("loss", "_worst", "_cancelled", "_mean"):
            vars(self).pop(stale, None)

    def _tail(self, values: Array) -> Array:
        size = self.pattern.tail
        return values[len(self.pattern.row) :].reshape(size, size, -1).T

    @property
    def pivots(self) -> Array:
        """The diagonal of L, without the constant's entry."""
        sparse = self.values.take(self.pattern.ptr[:-1], axis=0)
        return np.concatenate([sparse, self.lower.diagonal(0, 1, 2).T[:-1]])

    @property
    def log_peak(self) -> Array:
        pivots = self.pivots
        return np.einsum("ik->k", np.log(pivots, pivots)) - len(pivots) * LOG_2PI / 2

    @property
    def log_mass(self) -> Array:
        squares = self.squares
        if self.squares_at and (afresh := self._afresh(self._cancelled) & ~self.rotated).any():
            squares = np.where(afresh, self.squares_at(self._mean), squares)
        return -self.log_peak - squares / 2

    def _afresh(self, cancelled: Array) -> Array:
        return cancelled > np.maximum(_DISTANT, _CANCELLING * self.squares)

    @cached_property
    def _worst(self) -> Array:
        """The largest ratio of a diagonal entry to its pivot squared."""
        ratios = self.pivots
        np.divide(self.gross[:-1], np.square(ratios, ratios), ratios)
        worst = ratios.max(initial=1)  # much quicker than a maximum for each node
        return worst if len(ratios) * worst < 1e8 else ratios.max(axis=0, initial=1)

    @cached_property
    def _cancelled(self) -> Array:
        """The size of the terms that cancel in the sum of squares at the mean."""
        harmless = _DISTANT if self.squares_at else 10 * _DISTANT
        if (self._worst * self.gross[-1] < harmless).all():  # a bound, which spares a solve
            return self.gross[-1]
        return self._terms_at_mean()

    def _terms_at_mean(self) -> Array:
        x = self._mean.take(self.pattern.order, axis=0)
        return np.einsum("ik,ik,ik->k", self.gross, x, x)

    def _from_distance(self, inflation: Array, cancelled: Array) -> Array:
        """The loss in units of EPS: in the sum of squares, or else in the mean itself."""
        if not self.squares_at:
            return cancelled
        return np.where(self._afresh(cancelled), np.sqrt(inflation * cancelled), cancelled)

    @cached_property
    def loss(self) -> Array:
        inflation = (len(self.gross) - 1) * self._worst
        return EPS * np.where(
            self.rotated,
            np.sqrt(self._worst) + np.sqrt(self.gross[-1]),
            inflation + self._from_distance(inflation, self._cancelled),
        )

    def _sweep(self, kernel: cholesky.Kernel, values: Array, x: Array) -> None:
        pattern = self.pattern
        kernel(len(pattern.row), pattern.ptr, pattern.row, pattern.order, values, x)

    def _solve_tail(self, lower: Array, x: Array, transposed: bool) -> None:
        dense = self.pattern.order[self.pattern.lead : -1]
        square = lower[:, :-1, :-1]
        if len(lower) == 1:
            x[dense] = stacked.solve_lower(square[0], x[dense], transposed)
        else:
            right = x[dense].T[:, :, None]
            x[dense] = stacked.solve_lower(square, right, transposed)[:, :, 0].T

    def _backward(self, x: Array, constant: float) -> Array:
        x[0] = constant
        if constant:
            x[self.pattern.order[self.pattern.lead : -1]] -= self.lower[:, -1, :-1].T
        self._solve_tail(self.lower, x, transposed=True)
        if schedule := levels.schedule(self.pattern, x.shape[1]):
            for level in reversed(schedule):
                level.backward(self.values, x)
        else:
            self._sweep(cholesky.backward, self.values, x)
        return x

    def _forward(self, values: Array, lower: Array, vectors: Array) -> Array:
        x = np.array(vectors, float, order="C")
        self._sweep(cholesky.forward, values, x)
        self._solve_tail(lower, x, transposed=False)
        x[0] = 0
        return x

    @cached_property
    def _mean(self) -> Array:
        return self._backward(np.zeros((len(self.pattern.order), len(self.lower))), 1)

    def mean(self) -> Array:
        return self._mean.copy()

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        shape = len(self.pattern.order), count
        return self._backward(cholesky.normals(rng, shape, self.pattern.steps), 1)

    def solve(self, vectors: Array) -> Array:
        return self._backward(self._forward(self.values, self.lower, vectors), 0)

    def root(self, node: int, vectors: Array) -> Array:
        values = np.ascontiguousarray(self.values[: len(self.pattern.row), [node]])
        return self._forward(values, self.lower[node : node + 1], vectors)

    @cached_property
    def _inverse(self) -> Array:
        pattern = self.pattern
        inverse = np.zeros(self.values.shape)
        dense = stacked.inverse_from_lower(self.lower[:, :-1, :-1])
        self._tail(inverse)[:, :-1, :-1] = dense
        inverse[pattern.ptr[:-1]] = 1 / self.pivots[: pattern.lead]
        _by_supernodes(supernodal.invert, pattern, self.values, inverse)
        cholesky.invert(2 * pattern.steps, *pattern.layout, self.values, inverse)
        return inverse

    def covariances(self, i: Array, j: Array) -> Array:
        pattern = self.pattern
        where = pattern.diagonal[pattern.rank[i]] if i is j else pattern.locate(i, j)
        return self._inverse[where]

    def losses(self) -> Array:
        inflation = np.abs(self.gross * self._inverse[self.pattern.diagonal])
        inflation[-1] = self.gross[-1]
        total = inflation[:-1].sum(axis=0)
        summed = inflation * (total / inflation[:-1].max(axis=0, initial=1))
        summed[-1] = self._from_distance(total, self._terms_at_mean())
        return EPS * np.where(self.rotated, np.sqrt(inflation), summed)[self.pattern.rank]

    def weakest(self) -> Array:
        if np.isfinite(self.losses()).all():
            return super().weakest()
        ratios = np.append(self.gross[:-1, 0] / self.pivots[:, 0] ** 2, 0)
        return ~(ratios < 1e24)[self.pattern.rank]


def _by_supernodes(loop: Callable[..., None], pattern: Pattern, *entries: Array) -> None:
    """Run a loop over the supernodes, eight lanes at a time."""
    for at in range(0, entries[0].shape[1] if len(pattern.supernodes) > 1 else 0, LANES):
        some = [np.ascontiguousarray(values[:, at : at + LANES]) for values in entries]
        loop(pattern.ptr, pattern.row, pattern.tail, pattern.supernodes, *some)
        if entries[-1].shape[1] > LANES:
            entries[-1][:, at : at + LANES] = some[-1]


def marginalised(pattern: Pattern, values: Array, kept: int) -> tuple[Array, Array]:
    """Bordered precisions of the last few indices alone, and the log mass of the others.

    Only the lower halves are meaningful. `values` is overwritten.
    """
    tail, split = _eliminated(pattern, values), pattern.tail - kept
    log_pivots = np.log(values[pattern.ptr[:-1]]).sum(axis=0)
    matrix = tail[:, split:, split:]
    if split:
        lower = stacked.cholesky(tail[:, :split, :split])
        across = stacked.solve_lower(lower, tail[:, split:, :split].mT)
        matrix = matrix - across.mT @ across
        log_pivots += np.log(lower.diagonal(0, 1, 2)).sum(axis=1)
    return np.ascontiguousarray(matrix), (pattern.lead + split) * LOG_2PI / 2 - log_pivots


def _eliminated(pattern: Pattern, values: Array) -> Array:
    """Factor the sparse columns in place, and return what that leaves in the dense tail."""
    if schedule := levels.schedule(pattern, values.shape[1]):
        for level in schedule:
            level.eliminate(values)
    else:
        cholesky.eliminate(pattern.steps, *pattern.layout, values)
    _by_supernodes(supernodal.eliminate, pattern, values)
    return values[len(pattern.row) :].reshape(pattern.tail, pattern.tail, -1).T
