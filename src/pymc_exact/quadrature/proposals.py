"""Maps from uniform numbers to points whose density is close to a peak's."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import gammaincinv, gammaln, ndtr, ndtri

from pymc_exact.quadrature.profiles import Basin
from pymc_exact.utils.arrays import EPS, LOG_2PI, Array, log_sum

_DEGREES_OF_FREEDOM = 12  # degrees of freedom: tails that bound the weights, and waste few points
_HEAVIEST = 0.3  # over √points: the most weight that one keeps, so that no fluke bends the fit
_FITTED = 24_000  # points, about, to which a proposal is fitted
_TAIL = 1.5  # how fast a curve steepens beyond its knots: well above the 0.2 of an exponential
_TRUSTED = 3.5  # sds within which one axis sets another's spread
_SHRINKAGE = 2.0  # removes a coefficient that is under about three standard errors
_Z = np.linspace(-9, 9, 361)
_DEFENSIVE = 1 / 8  # of the points; a power of two, so that they are a Sobol net of their own
_CORNER = 5.0  # in z, as far as a defensive point goes evenly
_AXES_AT_ONCE = 2.5  # that a defensive point takes far out, on average
_KNOTS = np.linspace(-3.5, 3.5, 15)


def _curve(z: Array, s: Array, size: int) -> Array:
    """A smooth increasing map on `_Z`, a little wider than the knots, with long tails."""
    smooth = PchipInterpolator(z, s + 1e-6 * np.ptp(s) * z)
    wide = _Z * (1 + 0.3 / np.sqrt(size))
    inside = wide.clip(z[0], z[-1])
    beyond = wide - inside
    ends = np.diff(smooth([[z[0], z[0] + 0.7], [z[-1] - 0.7, z[-1]]]))[:, 0] / 0.7
    return smooth(inside) + np.where(beyond < 0, *ends) * beyond * (1 + _TAIL * np.abs(beyond))


def _features(v: Array, rate: float) -> Array:
    return np.stack([v, np.expm1(rate * v.clip(-4, 3)) / rate - v])


def _sparse_regression(cross: Array, pull: Array, effective: float) -> Array:
    """Coefficients for a response of unit variance, by adaptive ridge: noise is shrunk away."""
    penalty = np.full(len(pull), 1e-9)
    for _ in range(4):
        fitted = np.linalg.solve(cross + np.diag(penalty), pull)
        noise = max(1 - 2 * fitted @ pull + fitted @ cross @ fitted, 1e-12) / effective
        penalty[1:] = 1e-9 + _SHRINKAGE * noise / (fitted[1:] ** 2 + noise / 100)
    return fitted


@dataclass(frozen=True)
class TransportMap:
    """u = centre + root @ v, where v[k] = curve(z[k])·exp(funnel[k] @ z) + trend[k] @ f(v).

    `funnel` and `trend` use only earlier axes, whose features f are v and exp(rate·v). So
    one axis can set another's spread, or bend it as a sum of positive terms does.
    """

    centre: Array
    root: Array
    curves: Array
    funnel: Array
    trend: tuple[Array, Array, Array] | None = None
    """Its intercepts, its slopes, and the rates."""

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """The points, and the log Jacobian."""
        position = (z - _Z[0]) / (_Z[1] - _Z[0])
        cell, axes = position.clip(0, len(_Z) - 2).astype(int), np.arange(z.shape[1])
        low = self.curves[axes, cell]
        rise = self.curves[axes, cell + 1] - low
        spread = z.clip(-_TRUSTED, _TRUSTED) @ self.funnel.T
        v = (low + rise * (position - cell)) * np.exp(spread)
        features = np.zeros((2 * len(axes), len(z)))
        for k, (middle, slopes, rate) in enumerate(zip(*self.trend or (), strict=True)):
            v[:, k] += middle + slopes[: 2 * k] @ features[: 2 * k]
            features[2 * k : 2 * k + 2] = _features(v[:, k], rate)
        u = self.centre + v @ self.root.T
        volume = np.log(rise / (_Z[1] - _Z[0])) + spread
        return u, volume.sum(axis=1) + np.linalg.slogdet(self.root)[1]

    def inverse(self, u: Array) -> tuple[Array, Array]:
        """The z that lead to some points, and the same log Jacobian."""
        v = np.linalg.solve(self.root, (u - self.centre).T)
        z, features = np.zeros(v.shape), np.zeros((2 * len(v), len(u)))
        volume = np.full(len(u), np.linalg.slogdet(self.root)[1])
        for k, curve in enumerate(self.curves):
            residual, spread = v[k], self.funnel[k, :k] @ z[:k].clip(-_TRUSTED, _TRUSTED)
            if self.trend:
                middle, slopes, rate = (part[k] for part in self.trend)
                residual = residual - middle - slopes[: 2 * k] @ features[: 2 * k]
                features[2 * k : 2 * k + 2] = _features(v[k], rate)
            residual = residual * np.exp(-spread)
            cell = curve[1:-1].searchsorted(residual)
            slope = np.diff(curve)[cell] / (_Z[1] - _Z[0])
            z[k] = _Z[cell] + (residual - curve[cell]) / slope
            volume += np.log(slope) + spread
        return z.T, volume

    @classmethod
    def from_profiles(cls, basin: Basin) -> TransportMap:
        """Exact when the whitened axes are independent."""
        size = basin.density.dimension
        reach = basin.reach(np.linspace(0, 5.6, 15))
        steps = np.concatenate([-reach[:, 1, :0:-1], reach[:, 0]], axis=1)
        heights = basin.along(np.repeat(np.arange(size), steps.shape[1]), steps.ravel())
        curves = []
        for step, height in zip(steps, heights.reshape(steps.shape), strict=True):
            step = step + 1e-9 * np.arange(len(step))
            fine = np.interp(np.linspace(0, len(step) - 1, 600), range(len(step)), step)
            log_density = PchipInterpolator(step, (height - height.max()).clip(-40))
            mass = np.exp(log_density((fine[1:] + fine[:-1]) / 2)) * np.diff(fine)
            levels = np.concatenate([[0], mass.cumsum() / mass.sum()])
            curves.append(_curve(_KNOTS, np.interp(ndtr(_KNOTS), levels, fine), size))
        return cls(basin.mode.centre, basin.mode.root, np.array(curves), np.zeros((size, size)))

    @classmethod
    def from_points(cls, u: Array, weight: Array, logarithmic: Array) -> tuple[TransportMap, Array]:
        """Fitted to weighted points, one axis after another; and those points as z."""
        size, effective = u.shape[1], 1 / (weight @ weight)
        # The axes that best predict the spread of others go first.
        gaps = u - weight @ u
        both = np.cov(np.hstack([gaps, np.log(np.abs(gaps) + 1e-300)]).T, aweights=weight)
        sds = np.sqrt(both.diagonal())
        influence = np.square(both / np.outer(sds, sds))[:size, size:] * (1 - np.eye(size))
        sds, rates = sds[:size], np.where(logarithmic, sds[:size], 0).clip(0.05, 4)
        sequence = np.argsort(influence.sum(axis=0) - influence.sum(axis=1) - rates / 2)
        v, rates = (gaps / sds).T[sequence], rates[sequence]
        features = np.concatenate([np.ones((1, len(u))), *map(_features, v, rates, strict=True)])
        cross, trend = (features * weight) @ features.T, np.zeros((size, 2 * size))
        edge = min(3.6, float(-ndtri(8 / max(effective, 50))))
        knots = np.linspace(-edge, edge, 2 * round(1.3 * edge) + 1)
        middles = np.zeros(size)
        z, funnel, curves = np.zeros(u.shape), np.zeros((size, size)), []
        for axis, used in enumerate(range(1, 2 * size, 2)):
            fitted = _sparse_regression(
                cross[:used, :used], features[:used] @ (weight * v[axis]), effective
            )
            trend[axis, : used - 1] = fitted[1:]
            residual, middles[axis] = v[axis] - fitted @ features[:used], fitted[0]
            size_of = np.log(np.abs(residual) + 1e-9)
            slopes = (weight * (size_of - weight @ size_of)) @ z[:, :axis]
            funnel[axis, :axis] = np.where(np.abs(slopes) > 3 / np.sqrt(effective), slopes, 0)
            residual = residual * np.exp(-z.clip(-_TRUSTED, _TRUSTED) @ funnel[axis])
            order = residual.argsort()
            levels = weight[order].cumsum() - weight[order] / 2
            curves.append(_curve(knots, np.interp(ndtr(knots), levels, residual[order]), size))
            z[:, axis] = np.interp(residual, curves[-1], _Z)
        root = np.diag(sds)[:, sequence]
        return cls(weight @ u, root, np.array(curves), funnel, (middles, trend, rates)), z


class StandardNormal:
    """The law of z, if a `TransportMap` leaves no shape in it."""

    def __call__(self, uniform: Array) -> Array:
        return ndtri(uniform[:, :-2])

    def log_density(self, z: Array) -> Array:
        return -(z**2 + LOG_2PI).sum(axis=1) / 2


class Corners:
    """A defensive law of z, under which a few axes at a time go far out together.

    Where one scale takes over from another, each is in its own tail. A proposal that is fitted
    to the bulk all but never goes there, so its replicates agree on too small a variance.
    """

    def __init__(self, axes: int) -> None:
        self.share = min(0.5, _AXES_AT_ONCE / axes)
        """Each axis is uniform with this chance, and else standard normal."""

    def __call__(self, uniform: Array) -> Array:
        even = uniform[:, :-2] / self.share
        normal = ndtri(np.abs(uniform[:, :-2] - self.share).clip(EPS) / (1 - self.share))
        return np.where(even < 1, _CORNER * (2 * even - 1), normal)

    def log_density(self, z: Array) -> Array:
        normal = (1 - self.share) * np.exp(-(z**2 + LOG_2PI) / 2)
        even = self.share / (2 * _CORNER) * (np.abs(z) <= _CORNER)
        return np.log((normal + even).prod(axis=1))


@dataclass(frozen=True)
class StudentMixture:
    """A mixture of Student t's, for whatever shape a `TransportMap` leaves in z."""

    shares: Array
    centres: Array
    roots: Array

    def __call__(self, uniform: Array) -> Array:
        """Points, from two more uniform numbers than axes."""
        which = self.shares.cumsum()[:-1].searchsorted(uniform[:, -1])
        z = ndtri(uniform[:, :-2]) * np.sqrt(
            _DEGREES_OF_FREEDOM / 2 / gammaincinv(_DEGREES_OF_FREEDOM / 2, uniform[:, -2:-1])
        )
        for k, (centre, root) in enumerate(zip(self.centres, self.roots, strict=True)):
            z[which == k] = centre + z[which == k] @ root.T
        return z

    def log_density(self, z: Array) -> Array:
        return log_sum(self._parts(z), 0)

    def _parts(self, z: Array) -> Array:
        """Each component's share times its density, in logs."""
        size = z.shape[1]
        constant = (
            gammaln((_DEGREES_OF_FREEDOM + size) / 2)
            - gammaln(_DEGREES_OF_FREEDOM / 2)
            - size / 2 * np.log(_DEGREES_OF_FREEDOM * np.pi)
        )
        parts, z = np.empty((len(self.shares), len(z))), np.ascontiguousarray(z.T)
        for k, inverse in enumerate(np.linalg.inv(self.roots)):
            white = inverse @ (z - self.centres[k, :, None])
            parts[k] = np.einsum("in,in->n", white, white)
        parts = np.log(1 + parts / _DEGREES_OF_FREEDOM) * -(_DEGREES_OF_FREEDOM + size) / 2
        return parts + (constant + np.log(self.shares) - np.linalg.slogdet(self.roots)[1])[:, None]

    @classmethod
    def fit(cls, z: Array, weight: Array, rng: np.random.Generator) -> StudentMixture:
        """By weighted EM, with one wide component added to bound the weights."""
        size, effective = z.shape[1], 1 / (weight @ weight)
        count = int(np.clip(effective / (4 * size * (size + 3) / 2), 1, 12))
        centre, covariance = weight @ z, np.atleast_2d(np.cov(z.T, aweights=weight))
        whole = np.linalg.cholesky(covariance)
        seeds = z[rng.choice(len(z), count, p=np.sqrt(weight) / np.sqrt(weight).sum())]
        mixture = cls(np.full(count, 1 / count), seeds, np.tile(whole, (count, 1, 1)))
        for _ in range(10):
            parts = mixture._parts(z)
            owned = np.exp(parts - log_sum(parts, 0)) * weight + 1e-300
            shares = owned.sum(axis=1)
            centres, roots = owned @ z / shares[:, None], []
            for mine, share, middle in zip(owned, shares, centres, strict=True):
                # A few imagined points keep a small component from collapsing.
                gaps, doubt = z - middle, 1 / (1 + share * effective)
                own = (gaps.T * mine) @ gaps / share
                roots.append(
                    np.linalg.cholesky((1 - doubt) * own * 0.9 + (doubt + 1e-9) * covariance)
                )
            mixture = cls(shares / shares.sum(), centres, np.array(roots))
        shares = np.sqrt(mixture.shares) + 8 * mixture.shares
        return cls(
            np.append(0.95 * shares / shares.sum(), 0.05),
            np.vstack([mixture.centres, centre]),
            np.concatenate([mixture.roots, 1.5 * whole[None]]),
        )


@dataclass(frozen=True)
class Proposal:
    """A transport of standard normal z, or of a mixture; with a few points in the `Corners`."""

    transport: TransportMap
    mixture: StudentMixture | None = None

    @classmethod
    def fit(cls, u: Array, weight: Array, logarithmic: Array, mixture: bool) -> Proposal:
        """To weighted points, of which the light ones are thinned out without bias."""
        weight = np.minimum(weight, _HEAVIEST / np.sqrt(len(u)))
        rng, chance = np.random.default_rng(0), np.minimum(1, weight * _FITTED)
        kept = rng.random(len(u)) < chance
        weight = weight[kept] / chance[kept] / (weight[kept] / chance[kept]).sum()
        transport, z = TransportMap.from_points(u[kept], weight, logarithmic)
        return cls(transport, StudentMixture.fit(z, weight, rng) if mixture else None)

    def __call__(self, uniform: Array) -> tuple[Array, Array]:
        """Points, and minus their log density."""
        choice = (uniform[:, -1:] - _DEFENSIVE) / (1 - _DEFENSIVE)
        (bulk, corners), defensive = self._laws, choice[:, 0] < 0
        z = bulk(np.hstack([uniform[:, :-1], choice]))
        z[defensive] = corners(uniform[defensive])
        u, jacobian = self.transport(z)
        return u, jacobian - self._of_z(z)

    def log_density(self, u: Array) -> Array:
        z, jacobian = self.transport.inverse(u)
        return self._of_z(z) - jacobian

    @property
    def _laws(self) -> tuple[StudentMixture | StandardNormal, Corners]:
        return self.mixture or StandardNormal(), Corners(len(self.transport.centre))

    def _of_z(self, z: Array) -> Array:
        bulk, corners = (law.log_density(z) for law in self._laws)
        return np.logaddexp(bulk + np.log1p(-_DEFENSIVE), corners + np.log(_DEFENSIVE))
