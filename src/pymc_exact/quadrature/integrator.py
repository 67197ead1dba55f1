"""A fixed sequence of ever finer rules, followed until an integral has settled."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_exact.errors import AccuracyError, InvalidModelError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.quadrature.grids import Grid, Hermite, Lattice, Map, TooLargeError
from pymc_exact.quadrature.moments import Endless, Moments
from pymc_exact.quadrature.peaks import Peak, improper
from pymc_exact.quadrature.ridges import Ridge
from pymc_exact.quadrature.search import Mode, PriorRange
from pymc_exact.quadrature.sobol import Cloud
from pymc_exact.quadrature.tails import ALL_EXIST, Quantities, Tails, of_powers
from pymc_exact.quadrature.target import REPLICATES, Rule, Target

GRID_AXES = 3
_HERMITE_AXES = 4
_DEAR = 2e5  # nanoseconds a node, past which a lattice is slow
_COARSEST = (0.5, 0.8, 1.1)
DEPTHS = (15.0, 30.0, 60.0, 120.0)


def default_tolerance(dimension: int) -> float:
    """The promised accuracy, in posterior sds and in nats."""
    return 1e-3 if dimension <= GRID_AXES else 1e-2


class _TooDeepError(Exception):
    """A moment rests on nodes beyond the deepest lattice."""


@dataclass(frozen=True)
class Level:
    """One rule: its family, and its nodes an axis, spacing, or sequence length."""

    family: str
    size: float
    depth: float = DEPTHS[0]

    @property
    def random(self) -> bool:
        """Whether the rule is made of Sobol points."""
        return self.family in ("sobol", "blended")

    @property
    def grows(self) -> bool:
        """Whether the rule follows the mass outwards, down to its depth."""
        return self.family in ("lattice", "ridge")


@dataclass(frozen=True)
class Stage:
    level: Level
    rule: Rule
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
        self, target: Target, modes: list[Mode], prior: PriorRange | None, tolerance: float
    ) -> None:
        self.target, self.prior, self.tolerance = target, prior, tolerance
        self.peaks = [Peak(target, modes, which) for which in range(len(modes))]
        self._made: dict[str, list[Cloud]] = {}
        self._stages: dict[Level, Stage | None] = {}
        if modes and not modes[0].settled:
            distance = (modes[0].centre - target.start) / prior.width  # type: ignore[union-attr]
            if np.abs(distance).max() > 25:
                raise improper(target, distance)

    def levels(self, family: str) -> list[Level]:
        """The rules of one family, from coarse to fine."""
        size, sizes = self.target.dimension, list[float]([0])
        if family == "hermite":
            sizes = [3, 4, 5, 6] if self.peaks[0].nearly_gaussian[1].any() else [3, 4, 6, 8]
            sizes = sizes if size <= GRID_AXES else [3, 4, 5]
        elif Level(family, 0).random:
            sizes = [2**k for k in range(7, self._longest.bit_length())]
        elif family != "states":
            sizes = [_COARSEST[size - 1] * 0.72**k for k in range(24)]
        return [Level(family, one) for one in sizes]

    def _families(self, smoothness: int) -> Iterator[tuple[str, bool]]:
        """The families to try in turn, and whether to give up soon on each."""
        target, size, alone = self.target, self.target.dimension, len(self.peaks) == 1
        if not size:
            yield "states", False
        if 0 < size <= _HERMITE_AXES and alone and target.states == 1 and smoothness == 2:
            skewed = self.peaks[0].nearly_gaussian[1].sum()
            if not skewed or (skewed < min(size, 3) and target.work > _DEAR):
                yield "hermite", True
        if 0 < size <= GRID_AXES and smoothness:
            if target.logarithmic.sum() > 1:
                yield from [("lattice", True), ("ridge", False)]
            yield "lattice", False
        yield from [("sobol", True), ("blended", False)]

    @property
    def _longest(self) -> int:
        return self.target.affordable(120, 2**14, 2**21) // REPLICATES

    def clouds(self, level: Level) -> list[Cloud]:
        """The Sobol sequences behind a level, one for each peak."""
        if level.family not in self._made:
            self._made[level.family] = [Cloud(p, level.family == "blended") for p in self.peaks]
        return self._made[level.family]

    @cached_property
    def _ridge(self) -> Ridge:
        spacing = _COARSEST[self.target.dimension - 1] * 0.72
        if (rough := self.stage(Level("lattice", spacing))) is None:
            raise TooLargeError
        return Ridge(Peak(self.target, [self.peaks[0].mode], 0), rough.rule)

    def stage(self, level: Level) -> Stage | None:
        """The nodes of a level, or None if they would be too many."""
        if level not in self._stages:
            self._stages[level] = self._build(level)
        return self._stages[level]

    def _build(self, level: Level) -> Stage | None:
        target, made = self.target, list[Grid]()
        if level.family == "states":
            u = np.zeros((1, 0))
            return Stage(level, Rule.of_points(u, target.by_state(u), 350.0), [])
        if level.random:
            rules = [cloud.rule(int(level.size)) for cloud in self.clouds(level)]
            return Stage(level, Rule.joined(rules), [])
        if level.family == "hermite":
            made.append(Hermite(self.peaks[0], int(level.size)))
        else:
            most = target.affordable(30, 20_000, 300_000)
            try:
                maps: list[tuple[Peak, Map]] = [(peak, peak.stretch) for peak in self.peaks]
                if level.family == "ridge":  # one lattice for the whole density
                    maps = [(self._ridge.peak, self._ridge)]
                made += [Lattice(*pair, level.size, level.depth, most) for pair in maps]
            except TooLargeError:
                return None
            if level.family == "ridge" and any(
                p.mode.distance(made[0].rule.u).min() > 3 for p in self.peaks
            ):
                return None  # a mode lies off the ridge
        return Stage(level, Rule.joined([grid.rule for grid in made]), made)

    @cached_property
    def tails(self) -> Tails | None:
        return Tails(self.target, self.prior, self.peaks[0].mode) if self.prior else None

    def expect(
        self,
        quantities: Quantities,
        names: str,
        smoothness: int = 2,
        diverging: Endless = ALL_EXIST,
    ) -> tuple[Stage, Moments]:
        """Means and sds to the tolerance. Those that do not exist are inf or NaN.

        `smoothness` is 1 if the quantities may have kinks in θ, and 0 if they may jump.
        `diverging` has the moments that are already known not to exist.
        """
        smoothness = min(smoothness, 1 + self.target.smooth)
        diverging = diverging | (of_powers(self.tails.heavy, quantities) if self.tails else False)
        best = np.inf
        for stage, moments in self._estimates(smoothness, quantities, diverging):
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
            f"The moments of {names} could be integrated over {quoted(self.target.names)} "
            f"{reached}, and the tolerance is {self.tolerance:g}. {larger} their priors, "
            "fix some with pm.do, or use pm.sample."
        )

    def _estimates(
        self, smoothness: int, quantities: Quantities, diverging: Endless
    ) -> Iterator[tuple[Stage, Moments]]:
        """Those of each family in turn, unless a tail proves too deep for any."""
        families = list(self._families(smoothness))
        if (
            "settled" in vars(self)
            and self.settled[0].level.family in ("ridge", "blended")
            and smoothness
        ):
            families.insert(0, (self.settled[0].level.family, False))
        with suppress(_TooDeepError):
            for family, impatient in dict.fromkeys(families):
                yield from self._refine(family, impatient, smoothness, quantities, diverging)

    def _refine(
        self,
        family: str,
        impatient: bool,
        smoothness: int,
        quantities: Quantities,
        diverging: Endless,
    ) -> Iterator[tuple[Stage, Moments]]:
        """Estimates with their errors, for as long as the family shows promise."""
        previous: Moments | None = None
        depth, gaps = DEPTHS[0], list[float]()
        for level in self.levels(family):
            if (found := self._deep_enough(level, depth, quantities, diverging)) is None:
                return
            stage, moments, endless = found
            depth, earlier, previous = stage.level.depth, previous, moments
            if level.random:
                gaps.append(moments.largest(moments.scatter(), endless))
                crowded = moments.rule.weight @ moments.rule.weight < 1 / (
                    300 if smoothness else 20_000
                )
                moments.error = gaps[-1] if crowded else np.inf
            elif earlier is not None:
                gaps.append(moments.largest(moments.gaps(earlier), endless))
                moments.error = _error(level, gaps, smoothness == 2)
            elif family != "states":
                continue
            bound = 2e-3 if self.target.dimension <= GRID_AXES else 1e-2
            if moments.error <= self.tolerance and any(g.misfit > bound for g in stage.grids):
                moments.error = np.inf  # draws and quantiles would be off
            if moments.error <= self.tolerance:
                moments.mark(endless)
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
        diverging: Endless,
    ) -> tuple[Stage, Moments, Endless] | None:
        """The level, reaching as far into the tails as these quantities need."""
        for deeper in DEPTHS[DEPTHS.index(depth) :] if level.grows else DEPTHS[:1]:
            if (stage := self.stage(Level(level.family, level.size, deeper))) is None:
                return None
            moments = Moments(stage.rule, *quantities(stage.rule))
            above, below, square = np.broadcast_to(diverging, (3, len(moments.mean)))
            first, second = moments.rim_shares()
            if deeper == DEPTHS[-1] and self.tails and (rim := stage.rule.rim).any():
                gaps = moments.means[:, rim] - moments.means[:, [stage.rule.weight.argmax()]]
                sds = np.sqrt(moments.variances[:, rim])
                worst = (np.hypot(gaps, sds) ** 2 * stage.rule.weight[rim]).argmax(axis=1)
                allowed = self.tails.allow(stage.rule.u[rim][worst])
                square, endless = square | (allowed & (second > 0.05)), allowed & (first > 0.05)
                up, down = (
                    (np.maximum(s * gaps, 0) + sds) @ stage.rule.weight[rim] for s in (1, -1)
                )
                above = above | (endless & (up > 1e-3 * down))
                below = below | (endless & (down > 1e-3 * up))
            shares = np.where(square, np.where(above | below, 0, first), second)
            if not level.grows or not (shares > self.tolerance / 5).any():
                return stage, moments, np.array([above, below, square])
        if (shares > self.tolerance / 5)[~moments.overflowed[1]].any():
            raise _TooDeepError  # Sobol points would only overlook such a tail
        return None

    @cached_property
    def settled(self) -> tuple[Stage, Moments]:
        """The first stage that is accurate for the hyperparameters and the evidence."""

        def natural(rule: Rule) -> tuple[Array, Array]:
            values = self.target.natural(rule.u, rule.state)
            return values, np.broadcast_to(0.0, values.shape)

        return self.expect(natural, "the hyperparameters")

    @cached_property
    def detailed(self) -> Stage:
        """A finer stage if one is cheap, since a density needs more nodes than a moment."""
        stage, size = self.settled[0], self.target.dimension
        if size >= GRID_AXES:
            return stage
        family = stage.level.family if stage.level.grows else "lattice"
        spacing = stage.level.size if stage.level.grows else 0.9
        spacing *= (0.35, 0.6)[size - 1]
        if (12 / spacing) ** size > self.target.affordable(0.03, 0, 10**5):
            return stage
        return self.stage(Level(family, spacing)) or stage
