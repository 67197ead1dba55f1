"""Marginal distributions, as weighted mixtures: quantiles, modes and shortest intervals."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtr, ndtri

from pymc_exact.blocks.families import LOGNORMAL, Family
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_ROOT_2PI = np.sqrt(2 * np.pi)
_CLOSE = 1e-4  # in normal scores, within which one more Newton step leaves an error of 1e-8
_MOST_STEPS = 200  # enough for bisection alone to exhaust double precision
_SCORES = np.linspace(-3.2, 3.2, 33)  # of the quantiles at which a mode is first sought
_TAILS = 41  # ways of splitting the mass outside an interval that are compared at once
_EDGE = 1e-5  # the least share of that mass on either side


@dataclass(frozen=True)
class Mixture(ABC):
    """The marginals of several scalars."""

    weight: Array
    """(components,) if the scalars share them, and otherwise (scalars, components)."""
    parameters: tuple[Array, ...]
    """Each is (scalars, components)."""

    def __len__(self) -> int:
        return len(self.parameters[0])

    def __getitem__(self, rows: Array | slice) -> Self:
        weight = self.weight[rows] if self.weight.ndim > 1 else self.weight
        return replace(self, weight=weight, parameters=tuple(p[rows] for p in self.parameters))

    def components(self, kept: Array) -> Self:
        """The mixture of only some of the components."""
        weight = self.weight[kept] / self.weight[kept].sum()
        return replace(self, weight=weight, parameters=tuple(p[:, kept] for p in self.parameters))

    def bounded(self) -> Self:
        """The same mixture, where its spread only smooths the values of a function."""
        return self

    def _average(self, values: Array) -> Array:
        return values @ self.weight if self.weight.ndim == 1 else np.vecdot(values, self.weight)

    @property
    @abstractmethod
    def discrete(self) -> bool:
        """Whether it consists of point masses."""

    @abstractmethod
    def pdf(self, x: Array) -> Array:
        """Each scalar's density at its own x, or its mass if it is discrete."""

    @abstractmethod
    def cdf(self, x: Array) -> Array:
        """Each scalar's probability of being at most its own x."""

    @abstractmethod
    def _each(self, level: Array) -> Array:
        """The quantile of each component."""

    @abstractmethod
    def _spread(self) -> tuple[Array, Array]:
        """The mean and sd of each component."""

    def _support(self) -> tuple[Array, Array]:
        """Bounds that no quantile lies outside."""
        return np.full(len(self), -np.inf), np.full(len(self), np.inf)

    def quantile(self, levels: Array) -> Array:
        """Quantiles, (levels, scalars)."""
        parts = parallel.pieces(len(self), 2**16 // self.weight.shape[-1])
        found = parallel.run(lambda at: self[at]._quantiles(levels), parts)
        return np.concatenate([np.zeros((len(levels), 0)), *found], axis=1)

    def _quantiles(self, levels: Array) -> Array:
        """`levels` is (levels,), or (levels, scalars)."""
        return np.array([self._root(level + np.zeros(len(self))) for level in levels]).clip(
            *self._support()
        )

    def _root(self, level: Array) -> Array:
        """Newton's method on the normal score, kept within a shrinking bracket."""
        each = self._each(level[:, None])
        low, high = np.fmin.reduce(each, axis=1), np.fmax.reduce(each, axis=1)
        if each.shape[1] == 1 or not ((level > 0) & (level < 1)).all():
            return np.asarray(np.where(level > 0, high, low))
        if self.discrete:
            return self._least_integer(level, low, high)
        score, (means, sds) = ndtri(level), self._spread()
        centre = self._average(means)
        between = self._average(np.abs(means - centre[:, None])) * np.sqrt(np.pi / 2)
        x = np.fmin(np.fmax(centre + score * np.hypot(self._average(sds), between), low), high)
        rows = np.flatnonzero(high > low)
        for _ in range(_MOST_STEPS):
            if not rows.size:
                break
            some = self if len(rows) == len(self) else self[rows]
            reached = ndtri(some.cdf(x[rows]).clip(0, 1))
            below, gap = reached < score[rows], score[rows] - reached
            low[rows[below]], high[rows[~below]] = x[rows[below]], x[rows[~below]]
            step = x[rows] + gap * np.exp(-0.5 * reached**2) / _ROOT_2PI / some.pdf(x[rows])
            inside = (step >= low[rows]) & (step <= high[rows])
            x[rows] = np.where(inside, step, (low[rows] + high[rows]) / 2)
            close = (np.abs(gap) < _CLOSE) & inside
            rows = rows[~close & (high[rows] - low[rows] > 1e-15 * np.abs(x[rows]))]
        return x

    def _least_integer(self, level: Array, low: Array, high: Array) -> Array:
        for _ in range(_MOST_STEPS):
            if not (low < high).any():
                break
            middle = np.floor((low + high) / 2)
            enough = self.cdf(middle) >= level - 1e-12
            low, high = (
                np.where(enough, low, np.minimum(middle + 1, high)),
                np.where(enough, middle, high),
            )
        return high

    def mode(self) -> Array:
        """The highest point of each marginal."""
        x, rows = self.quantile(ndtr(_SCORES)), np.arange(len(self))
        values = np.array([self.pdf(at) for at in x])
        best, last = values.argmax(axis=0), len(_SCORES) - 1
        low, high = x[np.maximum(best - 1, 0), rows], x[np.minimum(best + 1, last), rows]
        for _ in range(30):
            middle = (low + high) / 2
            if self.discrete:
                middle = np.floor(middle)
                rising = (self.pdf(middle + 1) > self.pdf(middle)) & (low < high)
                low, high = np.where(rising, middle + 1, low), np.where(rising, high, middle)
            else:
                rising = self._rises(middle, (high - low) / 8)
                low, high = np.where(rising, middle, low), np.where(rising, high, middle)
        if self.discrete:
            return high
        # A density that is still at its highest in the far tail peaks at its bound.
        top, (least, most) = values.max(axis=0) * (1 - 2e-3), self._support()
        peak = np.where((values[-1] >= top) & np.isfinite(most), most, (low + high) / 2)
        return np.where((values[0] >= top) & np.isfinite(least), least, peak)

    def _rises(self, x: Array, step: Array) -> Array:
        return self.pdf(x + step) > self.pdf(x - step)

    def shortest(self, mass: float) -> Array:
        """The interval with some mass that is narrowest, (2, scalars).

        Both ends are quantiles, so it has that mass and lies within the support.
        """
        shares, rows = np.linspace(_EDGE, 1 - _EDGE, _TAILS), np.arange(len(self))
        tails = (1 - mass) * shares
        ends = self.quantile(np.concatenate([tails, tails + mass])).reshape(2, _TAILS, -1)
        widths = ends[1] - ends[0]
        best = widths.argmin(axis=0)
        inner = best.clip(1, _TAILS - 2)
        before, at, after = (widths[inner + k, rows] for k in (-1, 0, 1))
        shift = np.nan_to_num((before - after) / (2 * (before + after - 2 * at))).clip(-1, 1)
        tail = tails[best] + np.where(best == inner, shift, 0) * (tails[1] - tails[0])
        return (
            ends[:, best, rows] if self.discrete else self._quantiles(np.stack([tail, tail + mass]))
        )


@dataclass(frozen=True)
class Normals(Mixture):
    """The parameters are means and sds. An sd of zero is a point mass."""

    blurred: bool = False
    """Whether the sds only smooth closely packed points, which then bound the support."""

    @cached_property
    def discrete(self) -> bool:  # type: ignore[override]
        return not self.parameters[1].any()

    def _standardised(self, x: Array) -> tuple[Array, Array]:
        means, sds = self.parameters
        inverse = 1 / np.maximum(sds, 1e-150)
        return (x[:, None] - means) * inverse, inverse

    def pdf(self, x: Array) -> Array:
        if self.discrete:
            return self._average(x[:, None] == self.parameters[0])
        z, inverse = self._standardised(x)
        return self._average(np.exp(-0.5 * z * z) * inverse) / _ROOT_2PI

    def cdf(self, x: Array) -> Array:
        if self.discrete:
            return self._average(x[:, None] >= self.parameters[0])
        return self._average(ndtr(self._standardised(x)[0]))

    def _rises(self, x: Array, step: Array) -> Array:
        z, inverse = self._standardised(x)
        return self._average(z * np.exp(-0.5 * z * z) * inverse**2) < 0

    def _each(self, level: Array) -> Array:
        means, sds = self.parameters
        return means + np.where(sds > 0, ndtri(level), 0) * sds

    def _spread(self) -> tuple[Array, Array]:
        return self.parameters[0], self.parameters[1]

    def _support(self) -> tuple[Array, Array]:
        means = self.parameters[0]
        return (means.min(axis=1), means.max(axis=1)) if self.blurred else super()._support()

    def _quantiles(self, levels: Array) -> Array:
        if not self.discrete:
            return super()._quantiles(levels)
        values, rows = self.parameters[0], np.arange(len(self))
        if self.weight.ndim == 1 and (self.weight == self.weight[0]).all():
            at = np.ceil(np.reshape(levels, (len(levels), -1)) * len(self.weight) - 1e-9).astype(
                int
            )
            return np.sort(values, axis=1)[rows, (at - 1).clip(0)]
        order = values.argsort(axis=1)
        weights = np.take_along_axis(np.broadcast_to(self.weight, values.shape), order, axis=1)
        cumulative = weights.cumsum(axis=1)[:, :-1]
        at = [(cumulative < np.reshape(level, (-1, 1)) - 1e-12).sum(axis=1) for level in levels]
        return np.array([values[rows, order[rows, k]] for k in at])

    def mode(self) -> Array:
        values = self.parameters[0]
        if values.shape[1] == 1:
            return values[:, 0]
        if not self.discrete:
            return super().mode()
        listed = [np.unique(row, return_inverse=True) for row in values]
        weights = np.broadcast_to(self.weight, values.shape)
        return np.array(
            [v[np.bincount(k, w).argmax()] for (v, k), w in zip(listed, weights, strict=True)]
        )

    def shortest(self, mass: float) -> Array:
        if self.weight.shape[-1] == 1:
            return self.quantile(np.array([1 - mass, 1 + mass]) / 2)
        return super().shortest(mass)

    def bounded(self) -> Self:
        return replace(self, blurred=True)

    @property
    def has_few_values(self) -> bool:
        """Whether each scalar is a step function, such as an indicator, and so has no density."""
        values = self.parameters[0][:, :1024]
        return self.discrete and all(4 * len(np.unique(row)) < len(row) for row in values)

    def smoothed(self) -> Normals:
        """A kernel density estimate from closely packed points, with a local bandwidth."""
        means, sds = self.parameters
        scores, window = np.linspace(-3, 3, 49), 4
        points = Normals(self.weight, (means, np.zeros((len(self), 1))))
        bandwidth = 1.2 * (self.weight @ self.weight) ** 0.22  # near Silverman's rule
        widths = np.empty(means.shape)
        for row, knots in enumerate(points.quantile(ndtr(scores)).T):
            # The narrowest window around each knot, so that a gap between modes widens none.
            slopes = (knots[window:] - knots[:-window]) / (scores[window] - scores[0])
            slopes = sliding_window_view(np.pad(slopes, window, "edge"), window + 1).min(axis=1)
            nearest = ((knots[1:] + knots[:-1]) / 2).searchsorted(means[row])
            widths[row] = bandwidth * slopes[nearest]
        return replace(self, parameters=(means, np.maximum(sds, widths)), blurred=not sds.any())


@dataclass(frozen=True)
class LogNormals(Normals):
    """The parameters are the means and sds of the logs."""

    @cached_property
    def _logs(self) -> Normals:
        return Normals(self.weight, self.parameters, self.blurred)

    def pdf(self, x: Array) -> Array:
        return np.where(x > 0, self._logs.pdf(np.log(x)) / x, 0)

    def cdf(self, x: Array) -> Array:
        return self._logs.cdf(np.log(x.clip(0)))

    def _quantiles(self, levels: Array) -> Array:
        return np.exp(self._logs._quantiles(levels))

    def _rises(self, x: Array, step: Array) -> Array:
        return Mixture._rises(self, x, step)

    def mode(self) -> Array:
        means, sds = self.parameters
        return np.exp(means - sds**2)[:, 0] if means.shape[1] == 1 else Mixture.mode(self)

    def shortest(self, mass: float) -> Array:
        return Mixture.shortest(self, mass)


@dataclass(frozen=True)
class Others(Mixture):
    """The components belong to one of SciPy's families."""

    family: Family

    @property
    def discrete(self) -> bool:
        return self.family.discrete

    @cached_property
    def _frozen(self) -> object:
        assert self.family.scipy
        return self.family.scipy(*self.parameters)

    def _ask(self, method: str, x: Array | float) -> Array:
        return getattr(self._frozen, method)(x)

    def pdf(self, x: Array) -> Array:
        return self._average(self._ask("pmf" if self.discrete else "pdf", x[:, None]))

    def cdf(self, x: Array) -> Array:
        return self._average(self._ask("cdf", x[:, None]))

    def _each(self, level: Array) -> Array:
        return self._ask("ppf", level) + self.discrete * (level == 0)

    def _spread(self) -> tuple[Array, Array]:
        means, variances = self.family.moments(*self.parameters)
        return means, np.sqrt(variances)

    def _support(self) -> tuple[Array, Array]:
        if self.discrete or not len(self):
            return super()._support()
        least, most = (self[:1]._each(np.full((1, 1), end))[0, 0] for end in (0.0, 1.0))
        return np.full(len(self), least), np.full(len(self), most)


def mixture(family: Family, weight: Array, parameters: Sequence[Array]) -> Mixture:
    """Components of a family, from its own parameters."""
    if family.scipy:
        return Others(weight, tuple(parameters), family)
    means, variances = parameters
    return (LogNormals if family is LOGNORMAL else Normals)(
        weight, (means, np.sqrt(variances.clip(0)))
    )


def is_lumpy(weight: Array, means: Array, variances: Array, ratio: float | None = None) -> Array:
    """The scalars whose components are too far apart to make a smooth whole."""
    if (weight > 1e-3 * weight.max()).sum() < 2:
        return np.zeros(len(means), bool)
    between = np.abs(means - (means @ weight)[:, None]) @ weight
    # A rule's nodes are about one sd of θ apart if they are many, and two if they are few.
    return between > (ratio or (0.3 if len(weight) < 100 else 0.6)) * (
        np.sqrt(variances.clip(0)) @ weight
    )
