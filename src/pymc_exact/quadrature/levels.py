"""The kinds of rule, each from coarse to fine, and building their nodes."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from pymc_exact.quadrature import budget, plateaus, qmc
from pymc_exact.quadrature.accuracy import GRID_AXES
from pymc_exact.quadrature.grids import (
    Aligned,
    AlignedTrapezoid,
    Grid,
    Hermite,
    TooLargeError,
    Trapezoid,
)
from pymc_exact.quadrature.profiles import Basin
from pymc_exact.quadrature.qmc import REFITS, Powers, SobolSample
from pymc_exact.quadrature.ridges import Ridge
from pymc_exact.quadrature.types import LogDensity, Nodes
from pymc_exact.utils import parallel

DEPTHS = (15.0, 30.0, 60.0, 120.0, 240.0)  # nats below the mode to which a grid may grow
FINER = 0.72  # each grid's spacing over the last: about twice the nodes in two axes

_COARSEST = (0.5, 0.8, 1.1)  # the first spacing of a grid on 1, 2 and 3 axes, in sds
_LARGEST_GRID = 30, 20_000, 300_000  # seconds, and the bounds on nodes


class Rule(Enum):
    """The kinds of rule."""

    ENUMERATION = auto()
    HERMITE = auto()
    TRAPEZOID = auto()
    RIDGE = auto()
    """The trapezoid rule along a curved ridge."""
    ALIGNED = auto()
    """The trapezoid rule around each discrete state's own peak."""
    SOBOL = auto()

    @property
    def grows(self) -> bool:
        """Whether it follows the mass outwards, down to a depth."""
        return self in (Rule.TRAPEZOID, Rule.RIDGE, Rule.ALIGNED)


@dataclass(frozen=True)
class Level:
    """One rule of a family."""

    family: Rule
    size: float
    """Gauss-Hermite nodes on an axis, a trapezoid's spacing, or the length of Sobol sequences."""
    depth: float = DEPTHS[0]
    refits: int = 0
    """Of a Sobol rule's proposal."""

    @property
    def random(self) -> bool:
        return self.family is Rule.SOBOL

    @property
    def grows(self) -> bool:
        return self.family.grows


@dataclass(frozen=True)
class Stage:
    level: Level
    rule: Nodes
    grids: list[Grid]


class Stages:
    """The nodes of every level. Each is built once, and depends on no earlier question."""

    def __init__(self, density: LogDensity, basins: list[Basin], powers: Powers) -> None:
        self.density, self.basins, self._powers = density, basins, powers
        self._stages: dict[Level, Stage | None] = {}

    def levels(self, family: Rule, refits: int = 0) -> list[Level]:
        """The rules of one family, from coarse to fine."""
        size, sizes = self.density.dimension, list[float]([0])
        if family is Rule.HERMITE:
            sizes = [3, 4, 5, 6] if self.basins[0].nearly_gaussian[1].any() else [3, 4, 6, 8]
            sizes = sizes if size <= GRID_AXES else [3, 4, 5]
        elif family is Rule.SOBOL:
            sizes = [*budget.lengths(self.density)]
        elif family is not Rule.ENUMERATION:
            sizes = [_COARSEST[size - 1] * FINER**k for k in range(24)]
        return [
            Level(family, size, refits=max(refits, sum(size > at for at in REFITS)))
            for size in sizes
        ]

    @cached_property
    def samples(self) -> list[SobolSample]:
        """The Sobol sequences of each basin."""
        return parallel.run(lambda basin: SobolSample(basin, self._powers), self.basins)

    @cached_property
    def _ridge(self) -> Ridge:
        spacing = _COARSEST[self.density.dimension - 1] * FINER
        if (rough := self.at(Level(Rule.TRAPEZOID, spacing))) is None:
            raise TooLargeError
        return Ridge(Basin(self.density, [self.basins[0].mode], 0), rough.rule)

    def at(self, level: Level) -> Stage | None:
        """The nodes of a level, or None if they would be too many."""
        if level not in self._stages:
            self._stages[level] = self._build(level)
        return self._stages[level]

    def _build(self, level: Level) -> Stage | None:
        density, made = self.density, list[Grid]()
        if level.family is Rule.ENUMERATION:
            u = np.zeros((1, 0))
            return Stage(level, Nodes.of_points(u, density.by_state(u), 350.0), [])
        if level.random:
            return Stage(level, qmc.rule(self.samples, int(level.size), level.refits), [])
        if level.family is Rule.HERMITE:
            made.append(Hermite(self.basins[0], int(level.size)))
        else:
            seconds, fewest, most = _LARGEST_GRID
            most = density.affordable(seconds, fewest, most) * 2 // max(len(self.basins), 2)
            limits = level.size, level.depth, most
            try:
                if level.family is Rule.RIDGE:  # one grid for the whole density
                    made.append(Trapezoid(self._ridge.basin, self._ridge, *limits))
                elif level.family is Rule.ALIGNED and density.peaks:
                    made.append(AlignedTrapezoid(Aligned(density, *density.peaks), *limits))
                else:
                    made += plateaus.covering(
                        self.basins,
                        lambda share, basin: Trapezoid(share, basin.mapping, *limits),
                        level.depth,
                    )
            except TooLargeError:
                return None
            if level.family is Rule.RIDGE and any(
                p.mode.distance(made[0].rule.u).min() > 3 for p in self.basins
            ):
                return None  # a mode lies off the ridge
        return Stage(level, Nodes.joined([grid.rule for grid in made]), made)
