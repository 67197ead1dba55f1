"""Marginal distributions, all held as mixtures of normals and point masses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_exact import workers
from pymc_exact.gaussian.arrays import Array
from pymc_exact.quadrature import grids, placement
from pymc_exact.quadrature.integrator import Integrator
from pymc_exact.quadrature.target import AtNodes

_ROOT_2PI = np.sqrt(2 * np.pi)


@dataclass(frozen=True)
class Mixture:
    """Several scalars that share the weights. Means and sds are (scalars, components)."""

    weight: Array
    means: Array
    sds: Array

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, rows: Array | slice) -> Mixture:
        return Mixture(self.weight, self.means[rows], self.sds[rows])

    @cached_property
    def atomic(self) -> bool:
        """Whether it consists of point masses."""
        return not self.sds.any()

    def _standardised(self, x: Array) -> tuple[Array, Array]:
        inverse = 1 / np.maximum(self.sds, 1e-150)
        return (x[:, None] - self.means) * inverse, inverse

    def pdf(self, x: Array) -> Array:
        """Each scalar's density at its own x, or its mass if it is atomic."""
        if self.atomic:
            return (x[:, None] == self.means) @ self.weight
        z, inverse = self._standardised(x)
        return (np.exp(-0.5 * z * z) * inverse) @ self.weight / _ROOT_2PI

    def quantile(self, levels: Array) -> Array:
        """Quantiles, (levels, scalars)."""
        if self.means.shape[1] == 1:
            scores = np.where(self.sds.T > 0, ndtri(levels)[:, None], 0)
            return self.means.T + scores * self.sds.T
        parts = workers.pieces(len(self), 2**16 // len(self.weight))
        found = workers.run(lambda at: self[at]._quantiles(levels), parts)
        return np.concatenate([np.zeros((len(levels), 0)), *found], axis=1)

    def _quantiles(self, levels: Array) -> Array:
        if not self.atomic:
            return np.array([self._root(level) for level in levels])
        order = self.means.argsort(axis=1)
        cumulative, rows = self.weight[order].cumsum(axis=1), np.arange(len(self))
        at = [(cumulative[:, :-1] < level - 1e-12).sum(axis=1) for level in levels]
        return np.array([self.means[rows, order[rows, k]] for k in at])

    def _root(self, level: float) -> Array:
        """Newton's method on the normal score, kept within a shrinking bracket."""
        score = ndtri(level)
        each = self.means + np.where(self.sds > 0, score, 0) * self.sds
        low, high = each.min(axis=1), each.max(axis=1)
        if not 0 < level < 1:
            return high if level else low
        centre = self.means @ self.weight
        spread = np.hypot(
            self.sds @ self.weight, np.abs(self.means - centre[:, None]) @ self.weight * 1.25
        )
        x = np.clip(centre + score * spread, low, high)
        rows = np.flatnonzero(high > low)
        for _ in range(200):
            if not rows.size:
                break
            z, inverse = (self if len(rows) == len(self) else self[rows])._standardised(x[rows])
            reached = ndtri(ndtr(z) @ self.weight)
            density = (np.exp(-0.5 * z * z) * inverse) @ self.weight
            below = reached < score
            low[rows[below]], high[rows[~below]] = x[rows[below]], x[rows[~below]]
            step = x[rows] + (score - reached) * np.exp(-0.5 * reached**2) / density
            inside = (step >= low[rows]) & (step <= high[rows])
            x[rows] = np.where(inside, step, (low[rows] + high[rows]) / 2)
            width = high[rows] - low[rows]
            close = (np.abs(reached - score) < 1e-4) & inside
            rows = rows[~close & (width > 1e-15 * np.abs(x[rows]))]
        return x

    def mode(self) -> Array:
        """The highest point of each marginal."""
        if self.means.shape[1] == 1:
            return self.means[:, 0]
        if self.atomic:
            listed = [np.unique(row, return_inverse=True) for row in self.means]
            return np.array([v[np.bincount(k, self.weight).argmax()] for v, k in listed])
        x = self.quantile(ndtr(np.linspace(-3.2, 3.2, 33)))
        heights, rows = np.array([self.pdf(at) for at in x]), np.arange(len(self))
        best = heights.argmax(axis=0)
        low, high = x[np.maximum(best - 1, 0), rows], x[np.minimum(best + 1, 32), rows]
        for _ in range(30):
            middle = (low + high) / 2
            z, inverse = self._standardised(middle)
            rising = (z * np.exp(-0.5 * z * z) * inverse**2) @ self.weight < 0
            low, high = np.where(rising, middle, low), np.where(rising, high, middle)
        # A density that is still at its highest in the far tail peaks at its bound.
        top = heights.max(axis=0) * (1 - 2e-3)
        peak = np.where(heights[-1] > top, self.means.max(axis=1), (low + high) / 2)
        return np.where(heights[0] > top, self.means.min(axis=1), peak)

    def shortest(self, mass: float, scale: Callable[[Array], Array]) -> Array:
        """The interval with some mass that is narrowest on a scale, (2, scalars)."""
        if self.means.shape[1] == 1 and scale is np.asarray:
            return self.quantile(np.array([1 - mass, 1 + mass]) / 2)
        tails = (1 - mass) * np.linspace(1e-5, 1 - 1e-5, 41)
        ends = self.quantile(np.concatenate([tails, tails + mass])).reshape(2, 41, -1)
        widths, rows = scale(ends[1]) - scale(ends[0]), np.arange(len(self))
        best = widths.argmin(axis=0)
        inner = best.clip(1, 39)
        before, at, after = (widths[inner + k, rows] for k in (-1, 0, 1))
        shift = np.nan_to_num((before - after) / (2 * (before + after - 2 * at)))
        shift = np.where((best == inner) & (not self.atomic), shift, 0)
        slope = (ends[:, inner + 1, rows] - ends[:, inner - 1, rows]) / 2
        return ends[:, best, rows] + shift * slope

    def smoothed(self) -> Mixture:
        """Closely packed points, each blurred by the local scale, to give a density."""
        scores = np.linspace(-3, 3, 13)
        points = Mixture(self.weight, self.means, np.zeros((len(self), 1)))
        blur = 1.2 * (self.weight @ self.weight) ** 0.22
        sds = np.empty(self.means.shape)
        for row, knots in enumerate(points.quantile(ndtr(scores)).T):
            local = np.interp(self.means[row], knots, np.gradient(knots, scores))
            sds[row] = np.maximum(self.sds[row], blur * local)
        return Mixture(self.weight, self.means, sds)

    def lumpy(self) -> Array:
        """The scalars whose components are too far apart to make a smooth whole."""
        heavy = self.weight > 1e-3 * self.weight.max()
        if heavy.sum() < 2:
            return np.zeros(len(self), bool)
        centre = self.means @ self.weight
        between = np.abs(self.means - centre[:, None]) @ self.weight
        ratio = 0.3 if len(self.weight) < 100 else 0.6
        return between > ratio * (self.sds @ self.weight)


def marginal(integrator: Integrator, function: AtNodes) -> Mixture:
    """The distribution of one scalar function of θ, from the grids' smooth density."""
    weights, means, sds = [], [], []
    for grid, key, state, mass in placement.parts(integrator, integrator.detailed):
        size = len(grid.bounds)
        probes = grid.stretch(np.concatenate([np.eye(size), -np.eye(size), [[0] * size]]))
        values = function(probes, np.full(len(probes), state))
        axis = int(np.abs(values[:-1] - values[-1]).argmax()) % size
        u, weight = grids.lines(grid, key, axis)
        values = function(u.reshape(-1, size), np.full(weight.size, state))
        values = values.reshape(weight.shape)
        slope = np.gradient(values, axis=1)
        bend = np.gradient(slope, axis=1)
        kept = (weight > 1e-11 * weight.max()) & np.isfinite(bend)
        weights.append(mass * weight[kept])
        gentle = np.abs(bend) < np.abs(slope)
        means.append((values + grids.BLUR**2 / 2 * bend * gentle)[kept])
        sds.append(grids.BLUR * np.abs(slope[kept]))
    weight = np.concatenate(weights)
    return Mixture(weight / weight.sum(), np.concatenate(means)[None], np.concatenate(sds)[None])
