"""Coefficients that enter linearly but have another prior, integrated out given θ.

Their likelihood is Gaussian, and their priors are the sites of `quadrature.sites`. A part's
points are θ and then the coefficients as they were declared.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_exact.blocks.base import Table
from pymc_exact.blocks.gaussian import GaussianBlock
from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.gaussian.factor import marginalised
from pymc_exact.quadrature import sequential
from pymc_exact.quadrature.newton import Mode
from pymc_exact.quadrature.sites import EDGE, SMOOTH, Kind, Sites, marginals, propagate, sweep
from pymc_exact.quadrature.types import LogDensity, Terrain, efficiency
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import LOG_2PI, Array

_BATCH = 2**21  # matrix entries that are held at once
_POINTS = 2**13  # in one batch, whose rows then fit the cache
_TYPICAL = 0.8  # the quantile that stands for a coefficient far out in θ; the median may be zero
_USUAL_SWEEPS = 5
_PILOT = 48, 8  # values of θ, and points at each, by which a sampler is judged
_EVEN = 0.96  # the efficiency above which no tail is open enough to need a scale mixture
_GOOD_ENOUGH = 0.8  # and above which the stand-ins need not move with θ
_MORE_SWEEPS = 2, 8
_GAIN = 1.15  # in efficiency, that is worth more sweeps
_OPEN = 0.3  # the share of its precision that a site must give, for its tail to matter
_CONCAVE = 0.1  # of a Student-t's greatest convexity, times the variance, that is harmless
_NEGLIGIBLE = 12.0  # nats, for a share of the mass or of the variance
_SWINGING = 0.5  # sds that EP still moves by, past which it swings between rival solutions
_SAME_MODE = 2.0  # sds within which the variances drawn for one solution of EP reach another
_AGREEMENT = 1e-4  # nats, between the weights' density and the part's own


@dataclass(frozen=True, eq=False)
class SiteBlock:
    """Arrays over the sites are in the reverse of the order in which they are drawn."""

    gaussian: GaussianBlock
    """Every factor but the priors. Its x ends with the standardised coefficients."""
    prior: GaussianBlock
    """Of θ and the coefficients."""
    parameters: Table
    """Every location, then scale, lower bound, upper bound and shape, in declared order."""
    kind: Array
    simplex: Array
    dimension: int
    """Of θ. If it is zero, the integrator is given one idle axis."""
    order: Array
    """The declared position of each site."""
    reference: Array | None = None
    """The stand-ins at a mode of θ, from which EP starts."""

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def axes(self) -> int:
        return max(self.dimension, 1)

    def _placed(self, u: Array, given: Array, t: Array) -> Array:
        """The part's points (nodes, points, coordinates), from t (nodes, sites, points)."""
        out = np.empty((len(u), t.shape[-1], self.dimension + len(self)))
        out[..., : self.dimension] = u[:, None, : self.dimension]
        out[..., self.dimension + self.order] = given[0][:, None] + given[1][:, None] * t.mT
        return out

    def at(self, u: Array) -> tuple[Sites, Array, Array]:
        """The density of t, the five parameters (nodes, sites), and the log prior of θ."""
        points = np.pad(u[:, : self.dimension], [(0, 0), (0, len(self))])
        table, system = self.gaussian.table(points), self.gaussian.system
        values, gross = system.precision(table)
        matrix, log_mass = marginalised(system.pattern, values, len(self) + 1)
        constant = self.gaussian.factor.log_terms(table) + log_mass
        sites, given, log_prior = self._priors(u)
        gross = gross[-len(self) - 1 :].T
        sites = replace(sites, matrix=matrix, constant=constant + log_prior, gross=gross)
        return sites, given, log_prior

    def _priors(self, u: Array) -> tuple[Sites, Array, Array]:
        """PyMC's own prior, at one point, gives that of θ and all that normalises the sites."""
        points = np.pad(u[:, : self.dimension], [(0, 0), (0, len(self))])
        given = self.parameters(points).reshape(5, len(self), -1)[:, self.order].mT
        location, scale, low, high, shape = given
        low, high, none = (low - location) / scale, (high - location) / scale, np.zeros(len(u))
        kind, simplex = self.kind[self.order], self.simplex[self.order]
        sites = Sites(none, none, none, low, high, shape, kind, simplex)
        margin = np.minimum(high - low, 2) / 2
        inside = np.clip(0, low + margin, high - margin)
        inside = np.where(simplex < 0, inside, 1 / np.bincount(simplex + 1)[simplex + 1])[..., None]
        log_prior = self.prior.log_density(self._placed(u, given, inside)[:, 0])
        log_prior += np.log(scale).sum(axis=1) - sites.log_sites(inside)[:, 0]
        if not self.dimension:
            log_prior -= (u[:, 0] ** 2 + LOG_2PI) / 2
        return sites, given, np.where(np.isfinite(log_prior), log_prior, -np.inf)

    def batches(self, count: int, repeats: int = 1) -> list[slice]:
        width = self.gaussian.system.width + self.gaussian.table.width
        return parallel.pieces(count, max(8, min(_BATCH // width, _POINTS // repeats)))

    def start(self, sites: Sites) -> Array:
        if self.reference is None:
            return sites.first_stand_ins()
        return np.repeat(self.reference[None], len(sites.low), axis=0)

    def _evidence(self, u: Array, state: Array, highest: float) -> Array:
        def batch(at: slice) -> Array:
            sites, _, log_prior = self.at(u[at])
            sites, log_normaliser = sites.tied()
            evidence = propagate(sites, self.start(sites), highest)[1] + log_normaliser
            return np.where(log_prior == -np.inf, -np.inf, evidence)

        return np.concatenate(self.gaussian.run(batch, self.batches(len(u))))

    def points(self, u: Array) -> Array:
        """The part's points. Values of θ alone are completed by typical coefficients."""
        if u.shape[1] > self.axes:
            return u[:, self.axes - self.dimension :]
        if not len(u):
            return np.zeros((0, self.dimension + len(self)))
        sites, given, _ = self.at(u)
        sites = sites.tied()[0]
        uniform = np.full((len(self), len(u), 1), _TYPICAL)
        t = sequential.draw(sites, propagate(sites, self.start(sites))[0], self.order[:0], uniform)
        return self._placed(u, given, t[0][:, :-1])[:, 0]

    @cached_property
    def sweep_work(self) -> float:
        return 300 * len(self) + 10 * len(self) ** 2 + len(self) ** 3 / 10

    def density(self, whole: LogDensity) -> LogDensity:
        """EP's approximation to the density of θ, given the exact one of θ and the coefficients."""
        own, tables = slice(self.axes), (self.gaussian.table, self.parameters)
        logarithmic = whole.logarithmic[own]
        terrain = max(table.terrain for table in tables)
        return replace(
            whole,
            evaluate=self._evidence,
            log_prior=lambda u, _: self._priors(u)[2],
            start=whole.start[own] * bool(self.dimension),
            logarithmic=logarithmic,
            work=self.gaussian.work + self.prior.work + _USUAL_SWEEPS * self.sweep_work,
            terrain=max(terrain, Terrain.SCALES if logarithmic.all() else Terrain.SMOOTH),
        )

    def around(self, u: Array, names: Sequence[str]) -> SiteBlock:
        """With EP starting from its solution at one θ, and the most constrained sites first."""
        sites = self.at(u[None])[0].tied()[0]
        stand_ins = propagate(sites, self.start(sites))[0]
        self._heavy(u, names)
        if not np.isfinite(stand_ins).all():
            return self
        if not sites.bounded.any():
            return replace(self, reference=stand_ins[0])
        mean, covariance = marginals(sites.factor(stand_ins)[0])
        share = stand_ins[0, EDGE, 0] * covariance[0].diagonal()
        order = np.argsort(np.where(sites.simplex < 0, share, -mean[0]), kind="stable")
        system = self.gaussian.system
        assert system.last is not None
        gaussian = replace(self.gaussian, system=replace(system, last=system.last[order]))
        reference = stand_ins[0][..., order]
        return replace(self, gaussian=gaussian, order=self.order[order], reference=reference)

    def sampler(self, whole: LogDensity, modes: Sequence[Mode]) -> SiteSampler:
        """The cheapest sampler that wastes few points around these modes, or else the best."""
        rng, (count, repeats) = np.random.default_rng(0), _PILOT
        u = np.concatenate(
            [m.centre + rng.standard_normal((count, self.axes)) @ m.root.T for m in modes]
        )
        evidence = self._evidence(u, u[:, 0], modes[0].value)
        u, evidence = u[np.isfinite(evidence)], evidence[np.isfinite(evidence)]
        heavy = [self._heavy(mode.centre, whole.names) for mode in modes]
        must, may = (np.flatnonzero(np.any(each, axis=0)) for each in zip(*heavy, strict=True))
        outer, inner = rng.random((len(u), len(self))), rng.random((len(u), repeats, len(self)))

        def tried(sweeps: int, mixed: Array) -> SiteSampler:
            sampler = SiteSampler(self, sweeps, mixed)
            score = efficiency(sampler(u, outer, inner)[1] - evidence[:, None])
            return replace(sampler, efficiency=max(score, 1 / len(u)))

        sampler = tried(0, must)
        if len(may) > len(must) and sampler.efficiency < _EVEN:
            # Scale mixtures have bounded weights, which so few points cannot show.
            other = tried(0, may)
            sampler = other if other.efficiency * _GAIN > sampler.efficiency else sampler
        for sweeps in _MORE_SWEEPS:
            if sampler.efficiency < _GOOD_ENOUGH:
                other = tried(sweeps, sampler.mixed)
                sampler = other if other.efficiency > _GAIN * sampler.efficiency else sampler
        checked = replace(sampler, whole=whole)
        quick, exact = (
            s(u[:count:2], outer[:count:2], inner[:count:2, :1])[1] for s in (sampler, checked)
        )
        return sampler if np.allclose(quick, exact, rtol=0, atol=_AGREEMENT) else checked

    def _heavy(self, u: Array, names: Sequence[str]) -> tuple[Array, Array]:
        """At one θ: the sites that must be treated as scale mixtures, and those that may gain."""
        sites = self.at(u[None])[0].tied()[0]
        stand_ins = propagate(sites, self.start(sites))[0]
        variance = marginals(sites.factor(stand_ins)[0])[1][0].diagonal()
        student, shape = sites.kind == Kind.STUDENT, sites.shape[0]
        must = student & (variance * (shape + 1) / shape > _CONCAVE)
        if student.any() and not _has_one_mode(sites, stand_ins):
            raise AccuracyError(
                f"The posterior of {quoted(names[self.dimension :])} has several separate peaks, "
                "as heavy tails let different coefficients explain the same thing. Use Laplace "
                "or Normal priors, or pm.sample."
            )
        return must, must | (sites.kinked & (stand_ins[0, EDGE, 0] * variance > _OPEN))


def _has_one_mode(sites: Sites, stand_ins: Array) -> bool:
    """Whether the density is provably log-concave, or else EP settles alike from every start.

    In each start, one Student-t site is wide and the others narrow; or all are one or the other.
    """
    student = np.flatnonzero(sites.kind == Kind.STUDENT)
    least = np.zeros(stand_ins.shape)
    least[0, SMOOTH, 0] = np.where(sites.kind == Kind.NORMAL, 1, 1e-9)
    shape = sites.shape[0, student]
    least[0, SMOOTH, 0, student] = -(shape + 1) / (8 * shape)
    if np.isfinite(sites.factor(least)[1]).all():
        return True
    if not sweep(sites, stand_ins)[2][0] < _SWINGING:
        return False
    wide = np.vstack([np.eye(len(student)), np.zeros(len(student)), np.ones(len(student))])
    starts = np.repeat(stand_ins, len(wide), axis=0)
    starts[:, SMOOTH, 0, student], starts[:, SMOOTH, 1, student] = np.where(wide, 1e-6, 1), 0
    every = sites.take(np.zeros(len(wide), int))
    found, evidence = propagate(every, starts)
    centre, covariance = marginals(sites.factor(stand_ins)[0])
    gaps = (marginals(every.factor(found)[0])[0] - centre) ** 2 / covariance[0].diagonal()
    matters = evidence + np.log1p(gaps.max(axis=1)) > np.nanmax(evidence) - _NEGLIGIBLE
    return not (matters & (gaps.max(axis=1) > _SAME_MODE**2)).any()


@dataclass(frozen=True, eq=False)
class SiteSampler:
    """A `quadrature.types.Inner`."""

    block: SiteBlock
    sweeps: int
    """Of EP at each θ, to move the stand-ins from where they are at the mode."""
    mixed: Array
    efficiency: float = 1.0
    whole: LogDensity | None = None
    """The part's own density, if the weights lose too many digits without it."""

    @property
    def axes(self) -> tuple[int, int]:
        return len(self.mixed), len(self.block)

    @property
    def work(self) -> tuple[float, float]:
        block, mixing = self.block, len(self.mixed)
        sweeps = self.sweeps + 0.5 + bool(mixing)
        each = block.gaussian.work + block.prior.work + sweeps * block.sweep_work
        return each + 1e3 * mixing + mixing**3 / 6, 200 * len(block) + (
            self.whole.work if self.whole else 0
        )

    def __call__(self, u: Array, outer: Array, inner: Array) -> tuple[Array, Array]:
        block = self.block

        def batch(at: slice) -> tuple[Array, Array]:
            sites, given, _ = block.at(u[at])
            sites, log_mixing = sites.tied()[0], np.zeros(at.stop - at.start)
            stand_ins = block.start(sites)
            for _ in range(self.sweeps):
                stand_ins = sweep(sites, stand_ins)[0]
            if len(self.mixed):
                stand_ins, log_mixing = sequential.mix(sites, stand_ins, self.mixed, outer[at])
            uniform = np.ascontiguousarray(np.moveaxis(inner[at], -1, 0))
            t, log_weight = sequential.draw(sites, stand_ins, self.mixed, uniform)
            points = block._placed(u[at], given, t[:, :-1])
            if self.whole:
                flat = points.reshape(-1, points.shape[-1])
                exact = self.whole.at(flat, np.zeros(len(flat), int)).reshape(log_weight.shape)
                exact += np.log(given[1]).sum(axis=1, keepdims=True)
                exact -= 0 if block.dimension else (u[at] ** 2 + LOG_2PI) / 2
                log_weight += exact - sequential.log_target(sites, stand_ins, t)
            return points[..., block.dimension :], log_weight + log_mixing[:, None]

        parts = block.gaussian.run(batch, block.batches(len(u), inner.shape[1]))
        values, log_weight = map(np.concatenate, zip(*parts, strict=True))
        return values, np.where(np.isfinite(log_weight), log_weight, -np.inf)
