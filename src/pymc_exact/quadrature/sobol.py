"""Scrambled Sobol points through a fitted map, for many axes or a rough density."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.factor import LOG_2PI
from pymc_exact.quadrature.peaks import Peak
from pymc_exact.quadrature.target import REPLICATES, Rule, log_sum

_Z = np.linspace(-9, 9, 361)
_KNOTS = np.linspace(-3.5, 3.5, 15)


def _curve(z: Array, s: Array, size: int) -> Array:
    """A smooth increasing map on `_Z`, a little wider than the knots, with long tails."""
    smooth = PchipInterpolator(z, s + 1e-6 * np.ptp(s) * z)
    wide = _Z * (1 + 0.3 / np.sqrt(size))
    inside = wide.clip(z[0], z[-1])
    beyond = wide - inside
    ends = np.diff(smooth([[z[0], z[0] + 0.7], [z[-1] - 0.7, z[-1]]]))[:, 0] / 0.7
    return smooth(inside) + np.where(beyond < 0, *ends) * beyond * (1 + np.abs(beyond) / 3)


@dataclass(frozen=True)
class Proposal:
    """u = centre + root @ (curve(z) · exp(funnel @ z)), for standard normal z.

    `funnel` is strictly lower triangular: it lets one axis set the spread of later ones.
    """

    centre: Array
    root: Array
    curves: Array
    funnel: Array

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """The points, and minus their log density."""
        position = (z.clip(-8.9, 8.9) - _Z[0]) / (_Z[1] - _Z[0])
        cell, axes = position.astype(int), np.arange(z.shape[1])
        low = self.curves[axes, cell]
        rise = self.curves[axes, cell + 1] - low
        spread = z.clip(-3.5, 3.5) @ self.funnel.T
        u = self.centre + ((low + rise * (position - cell)) * np.exp(spread)) @ self.root.T
        volume = np.log(rise / (_Z[1] - _Z[0])) + spread + (z**2 + LOG_2PI) / 2
        return u, volume.sum(axis=1) + np.linalg.slogdet(self.root)[1]

    @classmethod
    def from_profiles(cls, peak: Peak) -> "Proposal":
        """Exact when the whitened axes are independent."""
        size = peak.target.dimension
        reach = peak.reach(np.linspace(0, 5.6, 15))
        steps = np.concatenate([-reach[:, 1, :0:-1], reach[:, 0]], axis=1)
        heights = peak.along(np.repeat(np.arange(size), steps.shape[1]), steps.ravel())
        curves = []
        for step, height in zip(steps, heights.reshape(steps.shape), strict=True):
            step = step + 1e-9 * np.arange(len(step))
            fine = np.interp(np.linspace(0, len(step) - 1, 600), range(len(step)), step)
            log_density = PchipInterpolator(step, (height - height.max()).clip(-40))
            mass = np.exp(log_density((fine[1:] + fine[:-1]) / 2)) * np.diff(fine)
            levels = np.concatenate([[0], mass.cumsum() / mass.sum()])
            curves.append(_curve(_KNOTS, np.interp(ndtr(_KNOTS), levels, fine), size))
        return cls(peak.mode.centre, peak.mode.root, np.array(curves), np.zeros((size, size)))

    @classmethod
    def from_points(cls, u: Array, weight: Array) -> "Proposal":
        """Fitted to weighted points, one axis after another."""
        size, effective = u.shape[1], 1 / (weight @ weight)
        # The axes that best predict the spread of others go first.
        gaps = u - weight @ u
        both = np.cov(np.hstack([gaps, np.log(np.abs(gaps) + 1e-300)]).T, aweights=weight)
        sds = np.sqrt(both.diagonal())
        influence = np.square(both / np.outer(sds, sds))[:size, size:] * (1 - np.eye(size))
        sequence = np.argsort(influence.sum(axis=0) - influence.sum(axis=1))
        centre, u = weight @ u, gaps[:, sequence]
        root = np.linalg.qr(u * np.sqrt(weight)[:, None], mode="r").T
        root *= np.sign(root.diagonal())
        white = np.linalg.solve(root, u.T)
        edge = min(3.0, float(-ndtri(8 / max(effective, 50))))
        knots = np.linspace(-edge, edge, 7)
        z, funnel, curves = np.zeros(u.shape), np.zeros((size, size)), []
        for axis, residual in enumerate(white):
            size_of = np.log(np.abs(residual) + 1e-3)
            slopes = (weight * (size_of - weight @ size_of)) @ z[:, :axis]
            funnel[axis, :axis] = np.where(np.abs(slopes) > 3 / np.sqrt(effective), slopes, 0)
            residual = residual * np.exp(-z @ funnel[axis])
            order = residual.argsort()
            levels = weight[order].cumsum() - weight[order] / 2
            curves.append(_curve(knots, np.interp(ndtr(knots), levels, residual[order]), size))
            z[:, axis] = np.interp(residual, curves[-1], _Z).clip(-3.5, 3.5)
        return cls(centre, root[sequence.argsort()], np.array(curves), funnel)


class Cloud:
    """Independent Sobol sequences for one peak, which can be made longer."""

    def __init__(self, peak: Peak) -> None:
        self.peak = peak
        self._restart(Proposal.from_profiles(peak))
        self._adapt()

    def _restart(self, proposal: Proposal) -> None:
        size = self.peak.target.dimension
        self.proposal = proposal
        self._engines = [qmc.Sobol(size, rng=seed) for seed in range(REPLICATES)]
        self._u = np.zeros((0, REPLICATES, size))
        self._weights = np.zeros((0, REPLICATES, self.peak.target.states))

    def rule(self, length: int) -> Rule:
        """The first `length` points of every sequence. It is a power of two."""
        if (more := length - len(self._u)) > 0:
            uniform = np.stack([engine.random(more) for engine in self._engines], axis=1)
            z = ndtri(uniform + 2.0**-31).reshape(more * REPLICATES, -1)
            u, weights = self.weigh(z)
            self._u = np.concatenate([self._u, u.reshape(uniform.shape)])
            self._weights = np.concatenate([self._weights, weights.reshape(more, REPLICATES, -1)])
        count = length * REPLICATES
        u, weights = self._u[:length].reshape(count, -1), self._weights[:length]
        weights = weights.reshape(count, -1) - np.log(count)
        return Rule.of_points(u, weights, np.inf, np.arange(count) % REPLICATES)

    def weigh(self, z: Array) -> tuple[Array, Array]:
        """The points that z stands for, and their log weights in each state."""
        u, volume = self.proposal(z)
        return u, self.peak.by_state(u) + volume[:, None]

    def _adapt(self) -> None:
        """Refit the proposal to its own weighted points, if it wastes many."""
        target = self.peak.target
        self.rule(64)
        if _efficiency(log_sum(self._weights, 2)) > 0.7:
            return
        count = target.affordable(0.3, 1024, 1024 * target.dimension)
        rng, first = np.random.default_rng(0), self.proposal
        tried: list[tuple[float, Proposal]] = []
        for _ in range(8):
            u, weights = self.weigh(rng.standard_normal((count, target.dimension)))
            log_weight = log_sum(weights, 1)
            tried.append((_efficiency(log_weight), self.proposal))
            if len(tried) > 2 and 0.1 < tried[-1][0] < 1.15 * tried[-2][0]:
                break
            # Temper the weights until enough points carry them.
            while _efficiency(log_weight) * count < 12 * target.dimension:
                if not np.ptp(log_weight[np.isfinite(log_weight)]) > 1:
                    break
                log_weight = 0.8 * log_weight
            weight = np.exp(log_weight - log_sum(log_weight, 0))
            self.proposal = Proposal.from_points(u, weight)
        self.proposal = max(tried, key=lambda pair: pair[0])[1]
        if self.proposal is not first:
            self._restart(self.proposal)

    def draw(self, rng: np.random.Generator, count: int, length: int) -> tuple[Array, Array]:
        """Independent draws and their states, by rejection from the proposal."""
        seen = log_sum(self._weights[:length], 2).ravel()
        top = seen.max()
        ordered = np.sort(np.exp(seen - top))[::-1]
        # The envelope may leave this little of the mass above it.
        above = ordered.cumsum() - ordered * np.arange(1, len(ordered) + 1)
        bound = ordered[above < 2e-4 * ordered.sum()][-1]
        rate = np.minimum(ordered / bound, 1).mean()
        points, states, have = [], [], 0
        while have < count:
            tries = min(int((count - have) / rate * 1.03) + 32, 2**17)
            u, weights = self.weigh(rng.standard_normal((tries, self._u.shape[-1])))
            total = log_sum(weights, 1)
            kept = rng.random(tries) * bound < np.exp(total - top)
            shares = np.exp(weights[kept] - total[kept, None]).cumsum(axis=1)
            states.append((shares[:, :-1] < rng.random((len(shares), 1))).sum(axis=1))
            points.append(u[kept])
            have += len(shares)
        return np.concatenate(points)[:count], np.concatenate(states)[:count]


def _efficiency(log_weight: Array) -> float:
    weight = np.exp(log_weight - log_weight.max())
    return float(weight.mean() ** 2 / np.square(weight).mean())
