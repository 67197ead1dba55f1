"""A fixed sequence of ever finer rules, followed until an integral has settled."""

import copy
import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np

from pymc_exact.errors import AccuracyError, InvalidModelError, quoted
from pymc_exact.quadrature.grids import (
    Aligned,
    AlignedTrapezoid,
    Grid,
    Hermite,
    Map,
    TooLargeError,
    Trapezoid,
)
from pymc_exact.quadrature.moments import Divergent, Moments
from pymc_exact.quadrature.newton import Mode, PriorRange
from pymc_exact.quadrature.profiles import Basin, improper
from pymc_exact.quadrature.qmc import REFITS, SobolSample
from pymc_exact.quadrature.ridges import Ridge
from pymc_exact.quadrature.tails import ALL_EXIST, Quantities, Tails, of_powers
from pymc_exact.quadrature.types import REPLICATES, LogDensity, Nodes
from pymc_exact.quadrature.walls import require_known
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

GRID_AXES = 3  # past which a grid that follows the mass has too many nodes
_HERMITE_AXES = 4  # and past which even three nodes an axis lose to Sobol points
_COSTLY = 2e5  # nanoseconds a node, past which a grid is slow
_COARSEST = (0.5, 0.8, 1.1)  # the first spacing of a grid on 1, 2 and 3 axes, in sds
_FINER = 0.72  # each grid's spacing over the last: about twice the nodes in two axes
DEPTHS = (15.0, 30.0, 60.0, 120.0, 240.0)  # nats below the mode to which a grid may grow
_DIVERGED = 120.0  # the depth at which a moment that is still growing is taken not to exist


_RESOLVED_FALL = 4  # the least by which a grid's error falls from one to the next, once resolved
_FASTEST_FALL = 20  # and the most that is believed
_HERMITE_REACH = 30  # tolerances: a first gap that more Gauss-Hermite nodes may still close
_LARGEST_GRID = 30, 20_000, 300_000  # seconds, and the bounds on nodes
_AT_BOUNDARY = 0.2  # of the tolerance: the share of a moment that the outermost nodes may hold
_GROWING = 0.05  # the share there, on the deepest grid, past which a moment does not exist
_ONE_SIDED = 1e-3  # of the other side's share, below which one side of a mean is finite
_RUNAWAY = 25.0  # prior widths from the start, past which a climb that has not settled never will
_SHORTEST = 2**7  # Sobol points in each sequence
_MOST_NODES = 2**22
_MOST_NUMBERS = 2**27  # in all the nodes of a rule
_SECONDS = 120.0  # that a Sobol rule may be projected to take; it is given up at four times that
_PATIENCE = 4.0  # seconds, after which the projection is believed
_FEWEST_EFFECTIVE = 300, 20_000  # nodes, for the scatter to be believed: smooth, and with jumps
_MARGIN = 1.25  # of the tolerance that a refusal names, over the error that was reached
_ALIASING = 0.1  # of the tolerance
_RESOLVING_STEPS = 4
_MISFIT = 2e-3, 1e-2  # of a grid's interpolant, in sds: on up to three axes, and on more

FINE_TOLERANCE, COARSE_TOLERANCE = 1e-3, 1e-2


def default_tolerance(dimension: int) -> float:
    """The promised accuracy, in posterior sds and in nats."""
    return FINE_TOLERANCE if dimension <= GRID_AXES else COARSE_TOLERANCE


class _TooDeepError(Exception):
    """A moment rests on nodes beyond the deepest grid."""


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


def _quickening(gaps: list[float]) -> bool:
    """Whether the last few gaps fall as fast as they should for a resolved density."""
    recent = gaps[-3:]
    return all(b < a / _RESOLVED_FALL for a, b in itertools.pairwise(recent))


def _error(level: Level, gaps: list[float], smooth: bool) -> float:
    """The error of a grid, from how far it and its forerunners each moved."""
    if not smooth:  # across a kink, two grids may agree by luck
        return 2 * max(gaps[-2:]) if gaps[1:] else np.inf
    if not level.grows:
        return 2 * gaps[-1]
    if not gaps[1:]:
        return _RESOLVED_FALL * gaps[-1]
    # A thin arm that the nodes keep missing shows as slow or erratic progress.
    if _quickening(gaps):
        return max(gaps[-1], gaps[-2] / _FASTEST_FALL)
    return 2 * max(gaps[-2:])


def _promising(level: Level, gaps: list[float], tolerance: float) -> bool:
    """Whether to go on with a family, when there is another to try."""
    if level.grows:
        return gaps[-1] < 2 * tolerance or (
            _quickening(gaps) and gaps[-1] < _FASTEST_FALL**2 * tolerance
        )
    return gaps[-1] < _HERMITE_REACH * tolerance / len(gaps) ** 2


class Integrator:
    """Integrates over θ. Rules are cached, and no answer depends on earlier questions."""

    def __init__(
        self, density: LogDensity, modes: list[Mode], prior: PriorRange | None, tolerance: float
    ) -> None:
        density = density.knowing(modes[0].value) if modes else density
        self.density, self.prior, self.tolerance = density, prior, tolerance
        self.basins = [Basin(density, modes, which) for which in range(len(modes))]
        self._stages: dict[Level, Stage | None] = {}
        if modes and not modes[0].settled:
            distance = (modes[0].centre - density.start) / prior.width  # type: ignore[union-attr]
            if np.abs(distance).max() > _RUNAWAY:
                raise improper(density, distance)

    def levels(self, family: Rule, refits: int = 0) -> list[Level]:
        """The rules of one family, from coarse to fine."""
        size, sizes = self.density.dimension, list[float]([0])
        if family is Rule.HERMITE:
            sizes = [3, 4, 5, 6] if self.basins[0].nearly_gaussian[1].any() else [3, 4, 6, 8]
            sizes = sizes if size <= GRID_AXES else [3, 4, 5]
        elif family is Rule.SOBOL:
            sizes = [
                _SHORTEST << k
                for k in range((self._length(4 * _SECONDS, 1) // _SHORTEST).bit_length())
            ]
        elif family is not Rule.ENUMERATION:
            sizes = [_COARSEST[size - 1] * _FINER**k for k in range(24)]
        return [
            Level(family, size, refits=max(refits, sum(size > at for at in REFITS)))
            for size in sizes
        ]

    def _families(self, smoothness: int) -> Iterator[tuple[Rule, bool]]:
        """The families to try in turn, and whether to give up soon on each."""
        density, size, alone = self.density, self.density.dimension, len(self.basins) == 1
        if not size:
            yield Rule.ENUMERATION, False
        size *= not density.inner
        if 0 < size <= _HERMITE_AXES and alone and density.states == 1 and smoothness == 2:
            skewed = self.basins[0].nearly_gaussian[1].sum()
            if not skewed or (skewed < min(size, 3) and density.work > _COSTLY):
                yield Rule.HERMITE, True
        if 0 < size <= GRID_AXES and smoothness:
            if density.peaks:
                yield Rule.ALIGNED, False
            elif density.logarithmic.sum() > 1:
                yield from [(Rule.TRAPEZOID, True), (Rule.RIDGE, False)]
            yield Rule.TRAPEZOID, False
        yield Rule.SOBOL, False

    def _length(self, seconds: float, share: float) -> int:
        """Of Sobol sequences that take about so long, within a share of the most nodes."""
        width = self.density.dimension + (self.density.inner.axes[1] if self.density.inner else 0)
        most = int(share * min(_MOST_NODES, _MOST_NUMBERS / width) / self.density.repeats)
        return self.density.sampled(seconds, min(most, int(share * 2**16)), most) // REPLICATES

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
            return Nodes.joined([sample.first.pilot.nodes() for sample in self.samples])
        return self.settled[0].rule

    @property
    def points(self) -> int:
        """How many each basin has on the settled Sobol rule."""
        return int(self.settled[0].level.size) * REPLICATES * self.density.repeats

    def _natural(self, rule: Nodes) -> tuple[Array, Array]:
        values = self.density.natural(rule.u, rule.state)
        return values, np.broadcast_to(0.0, values.shape)

    @cached_property
    def _powers(self) -> Array:
        """The highest moment of each hyperparameter that exists, up to the second."""
        assert self.tails
        count = len(self.density.natural(self.basins[0].mode.centre[None], np.zeros(1, int)))
        above, below, square = of_powers(self.tails.heavy, self._natural)
        return np.broadcast_to(np.where(above | below, 0, 2 - square), count)

    @cached_property
    def samples(self) -> list[SobolSample]:
        """The Sobol sequences of each basin."""
        return [SobolSample(basin, lambda: self._powers) for basin in self.basins]

    @cached_property
    def _ridge(self) -> Ridge:
        spacing = _COARSEST[self.density.dimension - 1] * _FINER
        if (rough := self.stage(Level(Rule.TRAPEZOID, spacing))) is None:
            raise TooLargeError
        return Ridge(Basin(self.density, [self.basins[0].mode], 0), rough.rule)

    def stage(self, level: Level) -> Stage | None:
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
            rules = [sample.rule(int(level.size), level.refits) for sample in self.samples]
            return Stage(level, Nodes.joined(rules), [])
        if level.family is Rule.HERMITE:
            made.append(Hermite(self.basins[0], int(level.size)))
        else:
            seconds, fewest, most = _LARGEST_GRID
            most = density.affordable(seconds, fewest, most) * 2 // max(len(self.basins), 2)
            try:
                maps: list[tuple[Basin, Map]] = [(basin, basin.mapping) for basin in self.basins]
                if level.family is Rule.RIDGE:  # one grid for the whole density
                    maps = [(self._ridge.basin, self._ridge)]
                if level.family is Rule.ALIGNED and density.peaks:
                    made = [
                        AlignedTrapezoid(
                            Aligned(density, *density.peaks), level.size, level.depth, most
                        )
                    ]
                else:
                    made += [Trapezoid(*pair, level.size, level.depth, most) for pair in maps]
            except TooLargeError:
                return None
            if level.family is Rule.RIDGE and any(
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
        first: Level | None = None,
    ) -> tuple[Stage, Moments]:
        """Means and sds to the tolerance. Those that do not exist are inf or NaN.

        `smoothness` is 1 if the quantities may have kinks in θ, and 0 if they may jump.
        `diverging` has the moments that are already known not to exist, and `depth` is how many
        nats below the mode the others have weight. `first` is the level to start like.
        """
        smoothness = min(smoothness, 1 + self.density.smooth)
        diverging = diverging | (of_powers(self.tails.heavy, quantities) if self.tails else False)
        first = first or self.settled[0].level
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
        reached, remedy = "to no known accuracy", "Narrow"
        if best < 1:
            unit = 10 ** np.floor(np.log10(_MARGIN * best))
            reached = f"only to {best:.2g} sd in reasonable time"
            remedy = f"Pass tolerance={np.ceil(_MARGIN * best / unit) * unit:g}, narrow"
        raise AccuracyError(
            f"The moments of {names} could be integrated over {quoted(self.density.names)} "
            f"{reached}, and the tolerance is {self.tolerance:g}. {remedy} their priors, "
            "fix some with pm.do, or use pm.sample."
        )

    def _estimates(
        self,
        smoothness: int,
        quantities: Quantities,
        diverging: Divergent,
        first: Level,
        depth: float,
    ) -> Iterator[tuple[Stage, Moments]]:
        """Those of each family in turn, unless a tail proves too deep for any."""
        families = list(self._families(smoothness))
        if first.family is Rule.RIDGE and smoothness:
            families.insert(0, (Rule.RIDGE, False))
        with suppress(_TooDeepError):
            for family, impatient in dict.fromkeys(families):
                if family is Rule.SOBOL and depth == DEPTHS[0]:
                    yield from self._sobol(smoothness, quantities, diverging, first.refits)
                elif depth == DEPTHS[0] or family.grows:
                    yield from self._refine(
                        family, impatient, smoothness, quantities, diverging, depth
                    )

    def _sobol(
        self, smoothness: int, quantities: Quantities, diverging: Divergent, refits: int
    ) -> Iterator[tuple[Stage, Moments]]:
        """Estimates on ever longer sequences, for as long as the tolerance is within reach."""
        longest, patience = self._length(_SECONDS, 1 / 2), self._length(_PATIENCE, 1 / 16)
        # Scales that compete lie on thin curved ridges. A short rule may not meet their mass at
        # all, and then its sequences agree with each other on too small a variance.
        projections = list[float]()
        least = 0.0 if self.density.inner else min(2 * REFITS[1], patience / 2)
        for level in self.levels(Rule.SOBOL, refits):
            if level.size < least:
                continue
            began = time.monotonic()  # for the progress bar alone
            found = self._deep_enough(level, DEPTHS[0], quantities, diverging)
            assert found
            stage, moments, divergent = found
            gap = moments.largest(moments.scatter(), divergent)
            effective = 1 / (stage.rule.weight @ stage.rule.weight)
            moments.error = gap if effective > _FEWEST_EFFECTIVE[not smoothness] else np.inf
            if moments.error <= self.tolerance:
                moments.mark(divergent)
            yield stage, moments
            # The error falls at least as 1/√length, and at best as 1/length.
            projections.append(level.size * (gap / self.tolerance) ** 2)
            least = min(level.size * gap / self.tolerance / 2, 4 * level.size, longest / 2)
            believed = level.size >= max(patience, 2 * REFITS[0]) or not np.isfinite(gap)
            if believed and not min(projections[-3:]) < longest * (1 + 3 * level.size / longest):
                return
            parallel.expect(2 * (time.monotonic() - began) * (min(projections[-2:]) / level.size))

    def _refine(
        self,
        family: Rule,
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
            if earlier is not None:
                gaps.append(moments.largest(moments.gaps(earlier), divergent))
                moments.error = _error(level, gaps, smoothness == 2)
            elif family is not Rule.ENUMERATION:
                continue
            bound = _MISFIT[self.density.dimension > GRID_AXES]
            if moments.error <= self.tolerance and any(g.misfit > bound for g in stage.grids):
                moments.error = np.inf  # draws and quantiles would be off
            if moments.error <= self.tolerance:
                moments.mark(divergent)
            yield stage, moments
            if impatient and not _promising(level, gaps, self.tolerance):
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
            if (stage := self.stage(replace(level, depth=deeper))) is None:
                return None
            moments = Moments(stage.rule, *quantities(stage.rule))
            above, below, square = np.broadcast_to(diverging, (3, len(moments.mean)))
            first, second = moments.boundary_shares()
            if deeper >= _DIVERGED and self.tails and (boundary := stage.rule.boundary).any():
                gaps = moments.means[:, boundary] - moments.means[:, [stage.rule.weight.argmax()]]
                sds = np.sqrt(moments.variances[:, boundary])
                worst = (np.hypot(gaps, sds) ** 2 * stage.rule.weight[boundary]).argmax(axis=1)
                allowed = self.tails.allow(stage.rule.u[boundary][worst])
                square, divergent = (
                    square | (allowed & (second > _GROWING)),
                    allowed & (first > _GROWING),
                )
                up, down = (
                    (np.maximum(s * gaps, 0) + sds) @ stage.rule.weight[boundary] for s in (1, -1)
                )
                above = above | (divergent & (up > _ONE_SIDED * down))
                below = below | (divergent & (down > _ONE_SIDED * up))
            shares = np.where(square, np.where(above | below, 0, first), second)
            if not level.grows or not (shares > _AT_BOUNDARY * self.tolerance).any():
                return stage, moments, np.array([above, below, square])
        if (shares > _AT_BOUNDARY * self.tolerance)[~moments.overflowed[1]].any():
            raise _TooDeepError  # Sobol points would only overlook such a tail
        return None

    @cached_property
    def settled(self) -> tuple[Stage, Moments]:
        """The first stage that is accurate for the hyperparameters and the evidence."""
        stage, moments = self.expect(
            self._natural, "the hyperparameters", first=Level(Rule.HERMITE, 0)
        )
        require_known(
            self.density, [basin.mode for basin in self.basins], stage.rule, self.tolerance
        )
        return stage, moments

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
    def resolved(self) -> Stage:
        """A grid that can be interpolated. A thin arm may be integrated well before it can."""
        stage = self.settled[0]
        for _ in range(_RESOLVING_STEPS if self.density.smooth else 0):
            masses = [np.exp(grid.rule.log_total - stage.rule.log_total) for grid in stage.grids]
            aliasing = np.dot(masses, [grid.aliasing for grid in stage.grids])
            if aliasing <= _ALIASING * self.tolerance:
                break
            stage = self.stage(replace(stage.level, size=stage.level.size * _FINER)) or stage
        return stage

    @cached_property
    def detailed(self) -> Stage:
        """A finer stage if one is cheap, since a density needs more nodes than a moment."""
        stage, size = self.resolved, self.density.dimension
        if size >= GRID_AXES or self.density.inner:
            return stage
        family = stage.level.family if stage.level.grows else Rule.TRAPEZOID
        spacing = stage.level.size if stage.level.grows else 0.9
        spacing *= (0.35, 0.6)[size - 1]
        if (12 / spacing) ** size > self.density.affordable(0.03, 0, 10**5):
            return stage
        return self.stage(Level(family, spacing)) or stage
