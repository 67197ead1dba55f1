"""An independent part of a model: its shared hyperparameters θ, and the blocks under them."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from pymc_exact.blocks.base import Axes, Block, Table
from pymc_exact.blocks.gaussian import GaussianBlock
from pymc_exact.blocks.plate import Plate
from pymc_exact.blocks.sites import SiteBlock
from pymc_exact.quadrature.types import LogDensity, Terrain
from pymc_exact.utils.arrays import Array

_SMALL_ERROR = 1e-2  # nats of error, within which a value shows roughly how high a point is
_LARGEST_ERROR = 0.3  # and past which it shows nothing
_IRRELEVANT_DEPTH = 300.0  # nats below the highest point, past which no accuracy is needed
_UNDERSTATED = 1e3  # how far the estimate of a large error may fall short
_NEAR_TOP = 5.0


@dataclass(frozen=True, eq=False)
class Part:
    """With no coordinates it has one node, and is a closed form."""

    axes: Axes
    """Of θ: the continuous coordinates, and then the discrete."""
    block: GaussianBlock
    """Every factor that is on no plate, the prior of θ among them."""
    prior: GaussianBlock
    natural: Table
    """The hyperparameters as they were declared."""
    plates: tuple[Plate, ...] = ()
    sites: SiteBlock | None = None
    """If there are any, they are the last of the axes, and the integrator sees only the rest."""
    kept: Array | None = None
    """The only discrete states that have mass, if others are left out."""

    @cached_property
    def dimension(self) -> int:
        return int((self.axes.states == 0).sum())

    @cached_property
    def states(self) -> Array:
        """Each combination of the discrete coordinates."""
        discrete = self.axes[np.arange(self.dimension, len(self.axes.start))]
        every = discrete.start + np.array(list(itertools.product(*map(range, discrete.states))))
        return every if self.kept is None else every[self.kept]

    def points(self, u: Array, state: Array) -> Array:
        """The coordinates at the integrator's points."""
        if self.sites:
            return self.sites.points(u)
        return np.hstack([u, self.states[state]]) if self.states.size else u

    def log_marginal(self, theta: Array, allowed: Array | float) -> tuple[Array, Array]:
        """The unnormalised log density of θ, and its error."""
        blocks: list[Block] = [self.block, *self.plates]
        parts = [block.log_marginal(theta, allowed) for block in blocks]
        values, errors = (np.array([part[k].sum(axis=0) for part in parts]) for k in (0, 1))
        return np.where(values[0] == -np.inf, -np.inf, values.sum(axis=0)), errors.sum(axis=0)

    def _log_density(self, allowed: float, u: Array, state: Array, highest: float) -> Array:
        """A quick value at every point, and a careful one wherever its error would matter."""
        theta = self.points(u, state)
        value, error = self.log_marginal(theta, np.inf)
        if (error <= allowed).all():
            return value
        sound = np.isfinite(value) & (error < _SMALL_ERROR)
        highest = max(highest, value[sound].max(initial=-np.inf))
        depth = highest - value
        limits = allowed * np.exp(np.nan_to_num(depth / 2).clip(0, 8))
        spoilt = ~(error <= limits) & ~(sound & (depth > _IRRELEVANT_DEPTH))
        # A large system is repaired far out only if there is trouble near the top as well.
        troubled = not sound.any() or (spoilt & (np.abs(depth) < _NEAR_TOP)).any()
        if self.plates or not (self.block.system.small or troubled):
            spoilt &= depth < _IRRELEVANT_DEPTH + _UNDERSTATED * error
        if spoilt.any() and (self.plates or not self.block.system.always_qr):
            value[spoilt], error[spoilt] = self.log_marginal(theta[spoilt], limits[spoilt])
        usable = (
            (error < _LARGEST_ERROR) | (value < highest - _IRRELEVANT_DEPTH) | (highest == -np.inf)
        )
        return np.where(usable, value, np.nan)

    def declared(self, u: Array, state: Array) -> Array:
        """θ as it was declared. Any sites are left at zero, which costs nothing."""
        if not self.sites:
            return self._natural(u, state)
        return self.natural(np.pad(u[:, : self.sites.dimension], [(0, 0), (0, len(self.sites))]))

    def _natural(self, u: Array, state: Array) -> Array:
        return self.natural(self.points(u, state))

    def _log_prior(self, u: Array, state: Array) -> Array:
        values = self.prior.log_density(self.points(u, state))
        return np.where(np.isfinite(values), values, -np.inf)

    def density(self, allowed: float) -> LogDensity:
        """The posterior of θ, with an error of `allowed` nats at the nodes that matter."""
        if self.sites:
            density = self.sites.density(replace(self, sites=None).density(allowed))
            return replace(density, natural=self._natural)
        continuous = self.axes[np.arange(self.dimension)]
        tables = [self.block.table, *(plate.block.table for plate in self.plates)]
        terrain = max(table.terrain for table in tables) if self.dimension else Terrain.SCALES
        if not continuous.logarithmic.all():
            terrain = max(terrain, Terrain.SMOOTH)
        return LogDensity(
            partial(self._log_density, allowed),
            self._log_prior,
            self._natural,
            continuous.start,
            list(continuous.names),
            continuous.logarithmic,
            len(self.states),
            sum(block.work for block in (self.block, *self.plates)) if self.axes.start.size else 1,
            terrain,
            not self.dimension or all(table.smoothness == 2 for table in tables),
        )
