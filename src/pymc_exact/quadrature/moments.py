"""Means and sds of a weighted mixture, and the distance between two estimates of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_exact.quadrature.types import REPLICATES, Nodes
from pymc_exact.utils.arrays import EPS, Array

type Gaps = tuple[Array, Array, float]
type Divergent = Array
"""(3, quantities): whether the upper half, lower half and square have no expectation."""


@dataclass
class Moments:
    """Some quantities, each Gaussian given θ. Conditional arrays are (quantities, nodes)."""

    rule: Nodes
    means: Array
    variances: Array
    error: float = 0.0

    def __post_init__(self) -> None:
        self._given = self.means, self.variances
        self._average()
        self.overflowed = ~np.isfinite(self.mean), ~np.isfinite(self.sd)
        if self.overflowed[1].any():  # enough to show that a moment diverges, if it does
            most = np.where(np.isfinite(self.means[:, [self.rule.weight.argmax()]]), 1e150, np.inf)
            self.overflowed[0][:] |= (np.abs(self.means) > most).any(axis=1)
            self.means = self.means.clip(-most, most)
            self.variances = self.variances.clip(0, most**2)
            self._average()

    def exact(self) -> Moments:
        """For a single node, whose own moments stand even if they are infinite."""
        self.mean, self.sd = self._given[0][:, 0], np.sqrt(self._given[1][:, 0].clip(0))
        return self

    def _average(self) -> None:
        weight = self.rule.weight
        self.mean = self.means @ weight
        self.mean += np.where(np.isfinite(self.mean), (self.means - self.mean[:, None]) @ weight, 0)
        self.sd = np.sqrt(self._squares(weight))

    def _squares(self, weights: Array) -> Array:
        out = np.empty((len(self.means), *weights.shape[1:]))
        step = 2**18 // len(weights) + 1
        for at in (slice(k, k + step) for k in range(0, len(out), step)):
            gaps = np.square(self.means[at] - self.mean[at, None])
            out[at] = (gaps + self.variances[at]) @ weights
        return out

    @cached_property
    def unit(self) -> Array:
        """The sd, or for a quantity that is nearly constant, its rounding level."""
        return np.maximum(self.sd, 1e6 * EPS * np.abs(self.mean) + 1e-300)

    def gaps(self, other: Moments) -> Gaps:
        """How far the means and sds, in sds, and the log integral are from another's."""
        total = abs(self.rule.log_total - other.rule.log_total)
        return (
            np.abs(self.mean - other.mean) / self.unit,
            np.abs(self.sd - other.sd) / self.unit,
            total,
        )

    def scatter(self) -> Gaps:
        """As `gaps`, as three standard errors between a randomised rule's replicates."""
        copies = self.rule.replicates
        weights = copies * self.rule.weight[:, None]
        totals, factor = weights.sum(axis=0), 3 / np.sqrt(REPLICATES - 1)
        means = self.means @ weights - np.outer(self.mean, totals)
        squares = self._squares(weights) - np.outer(self.sd**2, totals)
        return (
            factor * means.std(axis=1) / self.unit,
            factor * squares.std(axis=1) / (2 * self.unit**2),
            factor * float(totals.std()),
        )

    def boundary_shares(self) -> tuple[Array, Array]:
        """The outermost nodes' share of the first and of the second absolute moment."""
        boundary, weight = self.rule.boundary, self.rule.weight
        if not boundary.any():
            return np.zeros(len(self.mean)), np.zeros(len(self.mean))
        second = self._squares(weight * boundary) / self.unit**2
        first = np.zeros(len(second))
        heavy = np.flatnonzero(second > 1e-6)
        sizes = np.abs(self.means[heavy] - self.mean[heavy, None]) + np.sqrt(self.variances[heavy])
        first[heavy] = sizes @ (weight * boundary) / (sizes @ weight)
        return first, second

    def largest(self, gaps: Gaps, divergent: Divergent) -> float:
        """The largest gap among the moments that exist."""
        (of_mean, of_sd, of_total), (above, below, square) = gaps, divergent
        if square.any():  # measure those means by a width that exists
            widths = np.abs(self.means - self.mean[:, None]) + np.sqrt(self.variances)
            of_mean = np.where(square, of_mean * self.unit / (widths @ self.rule.weight), of_mean)
        of_mean, of_sd = map(
            np.where, self.overflowed, (np.inf, np.inf), (of_mean, of_sd), strict=True
        )
        return float(np.concatenate([of_mean[~(above | below)], of_sd[~square], [of_total]]).max())

    def mark(self, divergent: Divergent) -> None:
        """Replace the moments that do not exist."""
        above, below, square = divergent
        self.sd[square] = np.inf
        self.mean[above], self.mean[below], self.mean[above & below] = np.inf, -np.inf, np.nan
