"""A fixed sequence of ever finer rules, followed until an integral has settled."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_exact.errors import AccuracyError, InvalidModelError, quoted
from pymc_exact.quadrature.grids import Grid, Hermite, Map, TooLargeError, Trapezoid
from pymc_exact.quadrature.moments import Divergent, Moments
from pymc_exact.quadrature.newton import Mode, PriorRange
from pymc_exact.quadrature.profiles import Basin, improper
from pymc_exact.quadrature.qmc import SobolSample
from pymc_exact.quadrature.ridges import Ridge
from pymc_exact.quadrature.tails import ALL_EXIST, Quantities, Tails, of_powers
from pymc_exact.quadrature.types import REPLICATES, LogDensity, Nodes
from pymc_exact.utils.arrays import Array

GRID_AXES = 3  # past which a grid that follows the mass has too many nodes
_HERMITE_AXES = 4  # and past which even three nodes an axis lose to Sobol points
_COSTLY = 2e5  # nanoseconds a node, past which a grid is slow
_COARSEST = (0.5, 0.8, 1.1)  # the first spacing of a grid on 1, 2 and 3 axes, in sds
_FINER = 0.72  # each grid's spacing over the last: about twice the nodes in two axes
DEPTHS = (15.0, 30.0, 60.0, 120.0, 240.0)  # nats below the mode to which a grid may grow
_DIVERGED = 120.0  # the depth at which a moment that is still growing is taken not to exist


def default_tolerance(dimension: int) -> float:
    """The promised accuracy, in posterior sds and in nats."""
    return 1e-3 if dimension <= GRID_AXES else 1e-2


class _TooDeepError(Exception):
    """A moment rests on nodes beyond the deepest grid."""


@dataclass(frozen=True)
class Level:
    """One rule: its family, and its nodes an axis, spacing, or sequence length."""

    family: str
    size: float
    depth: float = DEPTHS[0]

    @property
    def random(self) -> bool:
        """Whether the rule is made of Sobol points."""
        return self.family in ("sobol", "defensive")

    @property
    def grows(self) -> bool:
        """Whether the rule follows the mass outwards, down to its depth."""
        return self.family in ("trapezoid", "ridge")


@dataclass(frozen=True)
class Stage:
    level: Level
    rule: Nodes
    grids: list[Grid]


def _quickening(gaps: list[float]) -> bool:
    """Whether the last few gaps fall as fast as they should for a resolved density."""
    recent = gaps[-3:]
    return all(b < a / 4 for a, b in itertools.pairwise(recent))


def _error(level: Level, gaps: list[float], smooth: bool) -> float:
    """The error of a grid, from how far it and its forerunners each moved."""
    if not smooth:  # across a kink, two grids may agree by luck
        return 2 * max(gaps[-2:]) if gaps[1:] else np.inf
    if not level.grows:
        return 2 * gaps[-1]
    if not gaps[1:]:
        return 4 * gaps[-1]
    # A thin arm that the nodes keep missing shows as slow or erratic progress.
    if _quickening(gaps):
        return max(gaps[-1], gaps[-2] / 20)
    return 2 * max(gaps[-2:])


def _promising(level: Level, gaps: list[float], tolerance: float) -> bool:
    """Whether to go on with a family, when there is another to try."""
    if level.grows:
        return gaps[-1] < 2 * tolerance or (_quickening(gaps) and gaps[-1] < 500 * tolerance)
    return gaps[-1] < 30 * tolerance / len(gaps) ** 2


class Integrator:
    """Integrates over θ. Rules are cached, and no answer depends on earlier questions."""

    def __init__(
        self, density: LogDensity, modes: list[Mode], prior: PriorRange | None, tolerance: float
    ) -> None:
        density = density.knowing(modes[0].value) if modes else density
        self.density, self.prior, self.tolerance = density, prior, tolerance
        self.basins = [Basin(density, modes, which) for which in range(len(modes))]
        self._made: dict[str, list[SobolSample]] = {}
        self._stages: dict[Level, Stage | None] = {}
        if modes and not modes[0].settled:
            distance = (modes[0].centre - density.start) / prior.width  # type: ignore[union-attr]
            if np.abs(distance).max() > 25:
                raise improper(density, distance)

    def levels(self, family: str) -> list[Level]:
        """The rules of one family, from coarse to fine."""
        size, sizes = self.density.dimension, list[float]([0])
        if family == "hermite":
            sizes = [3, 4, 5, 6] if self.basins[0].nearly_gaussian[1].any() else [3, 4, 6, 8]
            sizes = sizes if size <= GRID_AXES else [3, 4, 5]
        elif Level(family, 0).random:
            sizes = [2**k for k in range(7, self._longest.bit_length())]
        elif family != "states":
            sizes = [_COARSEST[size - 1] * _FINER**k for k in range(24)]
        return [Level(family, one) for one in sizes]

    def _families(self, smoothness: int) -> Iterator[tuple[str, bool]]:
        """The families to try in turn, and whether to give up soon on each."""
        density, size, alone = self.density, self.density.dimension, len(self.basins) == 1
        if not size:
            yield "states", False
        size *= not density.inner
        if 0 < size <= _HERMITE_AXES and alone and density.states == 1 and smoothness == 2:
            skewed = self.basins[0].nearly_gaussian[1].sum()
            if not skewed or (skewed < min(size, 3) and density.work > _COSTLY):
                yield "hermite", True
        if 0 < size <= GRID_AXES and smoothness:
            if density.logarithmic.sum() > 1:
                yield from [("trapezoid", True), ("ridge", False)]
            yield "trapezoid", False
        yield from [("sobol", True), ("defensive", False)]

    @property
    def _longest(self) -> int:
        return self.density.affordable(120, 2**14, 2**21 // self.density.repeats) // REPLICATES

    @property
    def is_random(self) -> bool:
        """Whether θ is integrated on Sobol points. With many axes that is known at once."""
        return self._needs_sobol or self.settled[0].level.random

    @property
    def _needs_sobol(self) -> bool:
        return self.density.dimension > _HERMITE_AXES or bool(self.density.inner)

    @cached_property
    def rough(self) -> Nodes:
        """Nodes that show where the mass lies, without waiting for a Sobol rule to settle."""
        if self._needs_sobol:
            return Nodes.joined([sample.pilot for sample in self.samples()])
        return self.settled[0].rule

    def samples(self, level: Level = Level("sobol", 0)) -> list[SobolSample]:
        """The Sobol sequences behind a level, one for each basin."""
        if level.family not in self._made:
            self._made[level.family] = [
                SobolSample(p, level.family == "defensive") for p in self.basins
            ]
        return self._made[level.family]

    @cached_property
    def _ridge(self) -> Ridge:
        spacing = _COARSEST[self.density.dimension - 1] * _FINER
        if (rough := self.stage(Level("trapezoid", spacing))) is None:
            raise TooLargeError
        return Ridge(Basin(self.density, [self.basins[0].mode], 0), rough.rule)

    def stage(self, level: Level) -> Stage | None:
        """The nodes of a level, or None if they would be too many."""
        if level not in self._stages:
            self._stages[level] = self._build(level)
        return self._stages[level]

    def _build(self, level: Level) -> Stage | None:
        density, made = self.density, list[Grid]()
        if level.family == "states":
            u = np.zeros((1, 0))
            return Stage(level, Nodes.of_points(u, density.by_state(u), 350.0), [])
        if level.random:
            rules = [sample.rule(int(level.size)) for sample in self.samples(level)]
            return Stage(level, Nodes.joined(rules), [])
        if level.family == "hermite":
            made.append(Hermite(self.basins[0], int(level.size)))
        else:
            most = density.affordable(30, 20_000, 300_000)
            try:
                maps: list[tuple[Basin, Map]] = [(basin, basin.mapping) for basin in self.basins]
                if level.family == "ridge":  # one grid for the whole density
                    maps = [(self._ridge.basin, self._ridge)]
                made += [Trapezoid(*pair, level.size, level.depth, most) for pair in maps]
            except TooLargeError:
                return None
            if level.family == "ridge" and any(
                p.mode.distance(made[0].rule.u).min() > 3 for p in self.basins
            ):
                return None  # a mode lies off the ridge
        return Stage(level, Nodes.joined([grid.rule for grid in made]), made)

    @cached_property
    def tails(self) -> Tails | None:
        return Tails(self.density, self.prior, self.basins[0].mode) if self.prior else None

    def expect(
        self,
        quantities: Quantities,
        names: str,
        smoothness: int = 2,
        diverging: Divergent = ALL_EXIST,
        depth: float = 0.0,
        first: str | None = None,
    ) -> tuple[Stage, Moments]:
        """Means and sds to the tolerance. Those that do not exist are inf or NaN.

        `smoothness` is 1 if the quantities may have kinks in θ, and 0 if they may jump.
        `diverging` has the moments that are already known not to exist, and `depth` is how many
        nats below the mode the others have weight. `first` is the family to start with.
        """
        smoothness = min(smoothness, 1 + self.density.smooth)
        diverging = diverging | (of_powers(self.tails.heavy, quantities) if self.tails else False)
        first = self.settled[0].level.family if first is None else first
        best, depth = np.inf, next((deep for deep in DEPTHS if deep >= depth), 0.0)
        for stage, moments in (
            self._estimates(smoothness, quantities, diverging, first, depth) if depth else ()
        ):
            if moments.error <= self.tolerance:
                return stage, moments
            if not np.isfinite(moments.means[:, stage.rule.weight.argmax()]).all():
                raise InvalidModelError(
                    f"{names} is NaN or infinite at likely values of the unknowns, so it "
                    "has no moments. Check the data that it is computed from."
                )
            best = min(best, moments.error)
        reached = f"only to {best:.2g} sd" if best < np.inf else "to no known accuracy"
        larger = "Pass a larger `tolerance`, narrow" if best < 1 else "Narrow"
        raise AccuracyError(
            f"The moments of {names} could be integrated over {quoted(self.density.names)} "
            f"{reached}, and the tolerance is {self.tolerance:g}. {larger} their priors, "
            "fix some with pm.do, or use pm.sample."
        )

    def _estimates(
        self,
        smoothness: int,
        quantities: Quantities,
        diverging: Divergent,
        first: str,
        depth: float,
    ) -> Iterator[tuple[Stage, Moments]]:
        """Those of each family in turn, unless a tail proves too deep for any."""
        families = list(self._families(smoothness))
        if first in ("ridge", "defensive") and smoothness:
            families.insert(0, (first, False))
        with suppress(_TooDeepError):
            for family, impatient in dict.fromkeys(families):
                if depth == DEPTHS[0] or Level(family, 0).grows:
                    yield from self._refine(
                        family, impatient, smoothness, quantities, diverging, depth
                    )

    def _refine(
        self,
        family: str,
        impatient: bool,
        smoothness: int,
        quantities: Quantities,
        diverging: Divergent,
        depth: float,
    ) -> Iterator[tuple[Stage, Moments]]:
        """Estimates with their errors, for as long as the family shows promise."""
        previous: Moments | None = None
        gaps = list[float]()
        for level in self.levels(family):
            if (found := self._deep_enough(level, depth, quantities, diverging)) is None:
                return
            stage, moments, divergent = found
            depth, earlier, previous = stage.level.depth, previous, moments
            if level.random:
                gaps.append(moments.largest(moments.scatter(), divergent))
                crowded = moments.rule.weight @ moments.rule.weight < 1 / (
                    300 if smoothness else 20_000
                )
                moments.error = gaps[-1] if crowded else np.inf
            elif earlier is not None:
                gaps.append(moments.largest(moments.gaps(earlier), divergent))
                moments.error = _error(level, gaps, smoothness == 2)
            elif family != "states":
                continue
            bound = 2e-3 if self.density.dimension <= GRID_AXES else 1e-2
            if moments.error <= self.tolerance and any(g.misfit > bound for g in stage.grids):
                moments.error = np.inf  # draws and quantiles would be off
            if moments.error <= self.tolerance:
                moments.mark(divergent)
            yield stage, moments
            if level.random:
                longest = min(self._longest, 2**14) if impatient and smoothness else self._longest
                reachable = min(gaps[-3:]) * np.sqrt(level.size / longest)
                if gaps[5 - impatient :] and reachable > 1.5 * self.tolerance:
                    return
            elif impatient and not _promising(level, gaps, self.tolerance):
                return

    def _deep_enough(
        self,
        level: Level,
        depth: float,
        quantities: Quantities,
        diverging: Divergent,
    ) -> tuple[Stage, Moments, Divergent] | None:
        """The level, reaching as far into the tails as these quantities need."""
        for deeper in DEPTHS[DEPTHS.index(depth) :] if level.grows else DEPTHS[:1]:
            if (stage := self.stage(Level(level.family, level.size, deeper))) is None:
                return None
            moments = Moments(stage.rule, *quantities(stage.rule))
            above, below, square = np.broadcast_to(diverging, (3, len(moments.mean)))
            first, second = moments.boundary_shares()
            if deeper >= _DIVERGED and self.tails and (boundary := stage.rule.boundary).any():
                gaps = moments.means[:, boundary] - moments.means[:, [stage.rule.weight.argmax()]]
                sds = np.sqrt(moments.variances[:, boundary])
                worst = (np.hypot(gaps, sds) ** 2 * stage.rule.weight[boundary]).argmax(axis=1)
                allowed = self.tails.allow(stage.rule.u[boundary][worst])
                square, divergent = square | (allowed & (second > 0.05)), allowed & (first > 0.05)
                up, down = (
                    (np.maximum(s * gaps, 0) + sds) @ stage.rule.weight[boundary] for s in (1, -1)
                )
                above = above | (divergent & (up > 1e-3 * down))
                below = below | (divergent & (down > 1e-3 * up))
            shares = np.where(square, np.where(above | below, 0, first), second)
            if not level.grows or not (shares > self.tolerance / 5).any():
                return stage, moments, np.array([above, below, square])
        if (shares > self.tolerance / 5)[~moments.overflowed[1]].any():
            raise _TooDeepError  # Sobol points would only overlook such a tail
        return None

    @cached_property
    def settled(self) -> tuple[Stage, Moments]:
        """The first stage that is accurate for the hyperparameters and the evidence."""

        def natural(rule: Nodes) -> tuple[Array, Array]:
            values = self.density.natural(rule.u, rule.state)
            return values, np.broadcast_to(0.0, values.shape)

        return self.expect(natural, "the hyperparameters", first="")

    def log_total(self, on_a_grid: float, at_random: float) -> float:
        """The log integral alone, to one tolerance if its error is systematic, else another."""
        stage, moments = self.settled
        tolerance = at_random if stage.level.random else on_a_grid
        if moments.error > tolerance:
            finer = copy.copy(self)
            finer.tolerance = tolerance
            stage = finer.expect(lambda rule: (np.zeros((0, len(rule))),) * 2, "the evidence")[0]
        return stage.rule.log_total

    @cached_property
    def detailed(self) -> Stage:
        """A finer stage if one is cheap, since a density needs more nodes than a moment."""
        stage, size = self.settled[0], self.density.dimension
        if size >= GRID_AXES or self.density.inner:
            return stage
        family = stage.level.family if stage.level.grows else "trapezoid"
        spacing = stage.level.size if stage.level.grows else 0.9
        spacing *= (0.35, 0.6)[size - 1]
        if (12 / spacing) ** size > self.density.affordable(0.03, 0, 10**5):
            return stage
        return self.stage(Level(family, spacing)) or stage
