"""One mode's share of the density, in coordinates where it looks standard normal."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_exact.errors import InvalidModelError
from pymc_exact.quadrature.newton import Mode
from pymc_exact.quadrature.types import LogDensity, log_sum
from pymc_exact.utils.arrays import Array

_DEEP = 16.0  # nats by which every profile must fall
_MOST_ROUNDS = 60  # each goes 7 times further, since a wall can make a mode look very narrow
_DEGREES_OF_FREEDOM = 10
_EXCESS = 3.0  # nats above every mode's approximation, past which the density is a plateau
_ABRUPTNESS = 4.0  # with which a plateau is claimed, so that no claim reaches another mode
_TABULATED = np.linspace(-100, 100, 4001)
_RATES = np.geomspace(0.12, 1.6, 24)


def improper(density: LogDensity, direction: Array) -> InvalidModelError:
    """The refusal of a density that does not fall away in some direction."""
    axis = int(np.abs(direction).argmax())
    towards = "grows" if direction[axis] > 0 else "falls"
    if density.logarithmic[axis] and direction[axis] < 0:
        towards = "approaches its lower bound"
    return InvalidModelError(
        f"The posterior is improper: its mass does not run out as "
        f"'{density.names[axis]}' {towards}. Give '{density.names[axis]}' a proper prior "
        "that falls off on that side, and check that the model cannot fit the data "
        "exactly."
    )


def _ramp(rate: Array, z: Array) -> Array:
    return np.expm1(rate * z) / (2 * rate)


@dataclass(frozen=True)
class SinhMap:
    """u = centre + root @ s(z), where each s grows at its own rate on either side."""

    centre: Array
    root: Array
    up: Array
    down: Array

    def __call__(self, z: Array) -> Array:
        return self.centre + (_ramp(self.up, z) - _ramp(self.down, -z)) @ self.root.T

    def inverse(self, u: Array) -> Array:
        """By interpolation, which is enough to tell a grid's cell."""
        z, steps = _TABULATED[:, None], np.linalg.solve(self.root, (u - self.centre).T)
        curves = (_ramp(self.up, z) - _ramp(self.down, -z)).T
        pairs = zip(steps, curves, strict=True)
        return np.stack([np.interp(step, curve, _TABULATED) for step, curve in pairs], axis=1)

    def log_jacobian(self, z: Array) -> Array:
        slopes = np.logaddexp(self.up * z, -self.down * z) - np.log(2)
        return slopes.sum(axis=-1) + np.linalg.slogdet(self.root)[1]


class Basin:
    """The density times a smooth weight. The weights of all modes add up to one."""

    def __init__(self, density: LogDensity, modes: Sequence[Mode], which: int) -> None:
        self.density, self.modes, self.which = density, modes, which
        self.mode = modes[which]

    def by_state(self, u: Array) -> Array:
        values = self.density.by_state(u)
        if len(self.modes) == 1:
            return values
        share = self.log_share(u, log_sum(values, 1))[:, None]
        return np.where(np.isfinite(share), values + share, -np.inf)

    def log_share(self, u: Array, values: Array) -> Array:
        """At some points, where the log density has these values."""
        pulls = self.pulls(u)
        return pulls[self.which] - log_sum(pulls, 0)

    def pulls(self, u: Array) -> Array:
        """The log of each mode's Student t approximation to the density, (modes, points)."""
        power = (_DEGREES_OF_FREEDOM + self.density.dimension) / 2
        distances = np.array([mode.distance(u) for mode in self.modes])
        pulls = -power * np.log1p(distances**2 / _DEGREES_OF_FREEDOM)
        return pulls + np.array([[mode.value] for mode in self.modes])

    def along(self, axes: Array, steps: Array) -> Array:
        """The log density some steps, in sds, along whitened axes."""
        u = self.mode.centre + steps[:, None] * self.mode.root.T[axes]
        return log_sum(self.by_state(u), 1)

    @cached_property
    def _profiles(self) -> list[tuple[Array, Array]]:
        """For each axis and side: sqrt(2·fall) against the distance from the mode."""
        size, rungs = self.density.dimension, np.array([1.5, 3.0, 4.7, 7.0])
        top = float(self.along(np.zeros(1, int), np.zeros(1))[0]) if self.modes[1:] else None
        top = self.mode.value if top is None else top
        steps: list[list[float]] = [[0.0] for _ in range(2 * size)]
        falls: list[list[float]] = [[0.0] for _ in range(2 * size)]
        todo = dict.fromkeys(range(2 * size), rungs)
        for _ in range(_MOST_ROUNDS):
            sides = np.repeat(list(todo), len(rungs))
            distances = np.concatenate(list(todo.values()))
            values = top - self.along(sides // 2, distances * (1 - 2 * (sides % 2)))
            for side, step, fall in zip(sides, distances, values, strict=True):
                steps[side].append(step)
                falls[side].append(fall)
            todo = {}
            for side in np.unique(sides):
                step, fall = np.array(steps[side]), np.array(falls[side])
                if fall[step.argmax()] < _DEEP:
                    todo[side] = step.max() * np.array([1.4, 2, 3.5, 7])
                elif not ((fall > 0.1) & (fall < 6)).any():
                    far = step[fall >= 6].min()
                    near = step[step < far].max()
                    todo[side] = near + (far - near) * np.array([0.04, 0.15, 0.4, 0.7])
            if not todo:
                break
        profiles = []
        for side in range(2 * size):
            order = np.argsort(steps[side])
            step, fall = np.array(steps[side])[order], np.array(falls[side])[order]
            direction = self.mode.root[:, side // 2] * (1 - 2 * (side % 2))
            reach = np.abs(direction * self.density.logarithmic).max()
            # Beyond e²⁰⁰, a density that ends has only overflowed.
            if not (fall[step * reach < 200] > 3).any() or fall[-1] < _DEEP:
                raise improper(self.density, direction)
            lowest = np.minimum.accumulate(np.clip(fall, 0, 200)[::-1])[::-1]
            profiles.append((np.sqrt(2 * lowest) + 1e-9 * np.arange(len(step)), step))
        return profiles

    def reach(self, z: Array) -> Array:
        """How far each axis and side goes to fall by z²/2: (axes, sides, len(z))."""
        steps = [np.interp(z, *profile) for profile in self._profiles]
        return np.reshape(steps, (-1, 2, len(z)))

    @cached_property
    def nearly_gaussian(self) -> tuple[SinhMap, Array]:
        """A map that removes each axis's slight skew, and the axes where it is not slight."""
        reach = self.reach(np.array([3.0, 5.5]))
        rate = np.log(reach[:, 0, 0] / reach[:, 1, 0]) / 3 + 1e-9
        scale = reach[:, 0, 0] / (2 * _ramp(rate, np.array(3.0)))
        far = 2 * scale * np.abs(_ramp(rate, np.array([[5.5], [-5.5]])))
        misfit = np.abs(np.log(reach[:, :, 1] / far.T)).max(axis=1)
        skewed = ~((np.abs(rate) < 0.15) & (misfit < 0.08))
        parts = self.mode.root * scale, rate, -rate
        if skewed.any():
            others = self.mapping.root, self.mapping.up, self.mapping.down
            parts = map(np.where, [skewed] * 3, others, parts, strict=True)  # type: ignore[assignment]
        return SinhMap(self.mode.centre, *parts), skewed

    @cached_property
    def mapping(self) -> SinhMap:
        """A map that follows each profile, and reaches far tails in few steps."""
        z = np.array([1.5, 3.0, 5.0])
        wanted = np.log(self.reach(z).reshape(-1, 6))
        up, down = (r.reshape(-1, 1) for r in np.meshgrid(_RATES, _RATES))
        both = np.concatenate([z, -z])
        gaps = wanted[:, None] - np.log(np.abs(_ramp(up, both) - _ramp(down, -both)))
        best = gaps.var(axis=2).argmin(axis=1)
        scale = np.exp(gaps.mean(axis=2)[np.arange(len(best)), best])
        return SinhMap(self.mode.centre, self.mode.root * scale, up[best, 0], down[best, 0])


class GreedyBasin(Basin):
    """It also claims any plateau, which may lie beside its own mode but nearer to another.

    Such shares add up to more than one, so they only shape a proposal.
    """

    def log_share(self, u: Array, values: Array) -> Array:
        total = log_sum(pulls := self.pulls(u), 0)
        claim = _ABRUPTNESS * (values - total - _EXCESS)
        return np.logaddexp(pulls[self.which] - total, claim) - np.logaddexp(0, claim)
