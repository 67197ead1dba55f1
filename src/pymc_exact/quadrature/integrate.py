"""A fixed sequence of ever finer rules, followed until an integral has settled."""

import copy
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from pymc_exact.errors import AccuracyError, InvalidModelError, quoted
from pymc_exact.quadrature import qmc
from pymc_exact.quadrature.accuracy import GRID_AXES, grid_error, promising
from pymc_exact.quadrature.budget import Budget
from pymc_exact.quadrature.levels import DEPTHS, FINER, Level, Rule, Stage, Stages
from pymc_exact.quadrature.moments import Divergent, Moments
from pymc_exact.quadrature.newton import Mode, PriorRange
from pymc_exact.quadrature.profiles import Basin, improper
from pymc_exact.quadrature.tails import ALL_EXIST, Quantities, Tails, of_powers
from pymc_exact.quadrature.types import REPLICATES, LogDensity, Nodes
from pymc_exact.quadrature.walls import require_known
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_HERMITE_AXES = 4  # past which even three nodes an axis lose to Sobol points
_COSTLY = 2e5  # nanoseconds a node, past which a grid is slow
_DIVERGED = 120.0  # the depth at which a moment that is still growing is taken not to exist
_AT_BOUNDARY = 0.2  # of the tolerance: the share of a moment that the outermost nodes may hold
_GROWING = 0.05  # the share there, on the deepest grid, past which a moment does not exist
_ONE_SIDED = 1e-3  # of the other side's share, below which one side of a mean is finite
_RUNAWAY = 25.0  # prior widths from the start, past which a climb that has not settled never will
_FEWEST_EFFECTIVE = 300, 20_000  # nodes, for the scatter to be believed: smooth, and with jumps
_MARGIN = 1.25  # of the tolerance that a refusal names, over the error that was reached
_ALIASING = 0.1  # of the tolerance
_RESOLVING_STEPS = 4
_MISFIT = 2e-3, 1e-2  # of a grid's interpolant, in sds: on up to three axes, and on more


class _TooDeepError(Exception):
    """A moment rests on nodes beyond the deepest grid."""


class Integrator:
    """Integrates over θ. Rules are cached, and no answer depends on earlier questions."""

    def __init__(
        self, density: LogDensity, modes: list[Mode], prior: PriorRange | None, tolerance: float
    ) -> None:
        density = density.knowing(modes[0].value) if modes else density
        self.density, self.prior, self.tolerance = density, prior, tolerance
        self.basins = [Basin(density, modes, which) for which in range(len(modes))]
        self.stages = Stages(density, self.basins, lambda: self._powers)
        if modes and not modes[0].settled:
            distance = (modes[0].centre - density.start) / prior.width  # type: ignore[union-attr]
            if np.abs(distance).max() > _RUNAWAY:
                raise improper(density, distance)

    def _families(self, smoothness: int) -> Iterator[tuple[Rule, bool]]:
        """The families to try in turn, and whether to give up soon on each."""
        density, size, alone = self.density, self.density.dimension, len(self.basins) == 1
        if not size:
            yield Rule.ENUMERATION, False
        plain = alone and density.states == 1 and not density.inner
        if 0 < size <= _HERMITE_AXES and plain and smoothness == 2:
            skewed = self.basins[0].nearly_gaussian[1].sum()
            if not skewed or (skewed < min(size, 3) and density.work > _COSTLY):
                yield Rule.HERMITE, True
        if size and self._few_axes and smoothness:
            if density.peaks:
                yield Rule.ALIGNED, False
            elif density.logarithmic.sum() > 1:
                yield from [(Rule.TRAPEZOID, True), (Rule.RIDGE, False)]
            yield Rule.TRAPEZOID, False
        yield Rule.SOBOL, False

    @property
    def _few_axes(self) -> bool:
        return self.density.dimension <= GRID_AXES and not self.density.inner

    @cached_property
    def is_random(self) -> bool:
        """Whether θ is integrated on Sobol points. With many axes, none are placed to find out."""
        if self._few_axes:
            return self.settled[0].level.random
        smoothness = 1 + self.density.smooth
        if (Rule.HERMITE, True) not in self._families(smoothness):
            return True
        diverging = self._diverging(self._natural)
        estimates = self._refine(Rule.HERMITE, True, 2, self._natural, diverging, DEPTHS[0])
        return not any(moments.error <= self.tolerance for _, moments in estimates)

    @cached_property
    def rough(self) -> Nodes:
        """Nodes that show where the mass lies, without waiting for a Sobol rule to settle."""
        if not self._few_axes and self.is_random:
            return Nodes.joined(qmc.pilots(self.stages.samples))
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
    def tails(self) -> Tails | None:
        return Tails(self.density, self.prior, self.basins[0].mode) if self.prior else None

    def _diverging(self, quantities: Quantities) -> Divergent:
        return of_powers(self.tails.heavy, quantities) if self.tails else ALL_EXIST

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
        diverging = diverging | self._diverging(quantities)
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
        budget = Budget(self.density)
        for level in self.stages.levels(Rule.SOBOL, refits):
            if level.size < budget.least:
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
            if not budget.within_reach(level.size, gap / self.tolerance):
                return
            parallel.expect(2 * (time.monotonic() - began) * budget.projected / level.size)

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
        for level in self.stages.levels(family):
            if (found := self._deep_enough(level, depth, quantities, diverging)) is None:
                return
            stage, moments, divergent = found
            depth, earlier, previous = stage.level.depth, previous, moments
            if earlier is not None:
                gaps.append(moments.largest(moments.gaps(earlier), divergent))
                moments.error = grid_error(gaps, level.grows, smoothness == 2, not stage.grids[1:])
            elif family is not Rule.ENUMERATION:
                continue
            bound = _MISFIT[self.density.dimension > GRID_AXES]
            if moments.error <= self.tolerance and any(g.misfit > bound for g in stage.grids):
                moments.error = np.inf  # draws and quantiles would be off
            if moments.error <= self.tolerance:
                moments.mark(divergent)
            yield stage, moments
            if impatient and not promising(gaps, level.grows, self.tolerance):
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
            if (stage := self.stages.at(replace(level, depth=deeper))) is None:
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
            stage = self.stages.at(replace(stage.level, size=stage.level.size * FINER)) or stage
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
        return self.stages.at(Level(family, spacing)) or stage
