"""Whether the posterior is proper, and which of its moments exist."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from pymc_exact.quadrature.moments import Divergent
from pymc_exact.quadrature.newton import Mode, PriorRange
from pymc_exact.quadrature.profiles import improper
from pymc_exact.quadrature.types import LogDensity, Nodes
from pymc_exact.utils.arrays import Array

type Quantities = Callable[[Nodes], tuple[Array, Array]]
"""Conditional means and variances of some quantities at a rule's nodes."""

type Function = Callable[[Array, Array], Array]
"""Some values, (elements, points), at points u in some states."""

ALL_EXIST = np.zeros((3, 1), bool)

_FOLDS = np.array([13.0, 17.0])  # log distances at which a tail is in its asymptotic form
_FARTHEST = np.array([300.0, 304.0])  # only a prior can be evaluated here
_RUNG = 0.5  # between the log distances of a ladder
_LEVEL = -0.04  # the fall between two distant nodes, above which an integral diverges


class Tails:
    """Pairs of very distant nodes, on either side of each axis.

    A rule stops where the mass does. These show whether it comes back, and whether
    a moment outgrows it.
    """

    def __init__(self, density: LogDensity, prior: PriorRange, mode: Mode) -> None:
        self.density, self.centre, size = density, mode.centre, density.dimension
        self.axes, self.signs = np.repeat(np.arange(size), 2), np.tile([1.0, -1.0], size)
        width = np.maximum(np.linalg.norm(mode.root, axis=1), prior.width)
        self.width = np.maximum(width, np.abs(mode.centre - density.start))[self.axes, None]
        self.volume = np.where(density.logarithmic[self.axes, None], 0, _FOLDS)
        self.state = np.full(4 * size, prior.state)
        points = self._points(np.append(_FOLDS, _FARTHEST)).reshape(-1, size)
        heights = density.log_prior(points, np.tile(self.state, 2)).reshape(-1, 2, 2)
        near, far = np.diff(heights)[:, :, 0].T / 4 + np.diff(self.volume).T / 4
        self.light = (near < -50) | (np.isfinite(far) & (far < np.minimum(2 * near, -1e-3)))
        """The sides where the prior falls faster than any power."""
        self.slope = np.where(self.light, -np.inf, near)
        self.grows = self._growth(density.natural) > 0.75
        heavy = (self.slope > -0.02) | (self.grows & (self.slope > -2.5))
        self.heavy = self._pairs(heavy, -4 * 4.5)[1]

    def _growth(self, function: Function) -> Array:
        """On each side, the highest power with which a function grows."""
        points = self._points(_FOLDS).reshape(len(self.state), -1)
        sizes = np.log(np.abs(function(points, self.state))).reshape(-1, len(self.axes), 2)
        return np.fmax.reduce(np.diff(sizes)[:, :, 0], initial=0) / 4

    def allow(self, u: Array) -> Array:
        """Whether the prior lets a moment diverge in the direction of each point."""
        steps = (u - self.centre) / self.width[::2, 0]
        return ~self.light[(steps[:, self.axes] * self.signs).argmax(axis=1)]

    def _points(self, folds: Array) -> Array:
        """(sides, folds, axes), at distances of about exp(folds) in the natural value."""
        axes, signs, start = self.axes, self.signs, self.density.start
        edge = signs * np.maximum(signs * self.centre[axes], signs * start[axes])
        steps = np.where(self.density.logarithmic[axes, None], folds, self.width * np.exp(folds))
        u = np.tile(self.centre, (len(axes), len(folds), 1))
        u[np.arange(len(axes)), :, axes] = edge[:, None] + signs[:, None] * steps
        return u

    def _pairs(self, chosen: Array, steepest: float) -> tuple[Array, Nodes]:
        """Those of some sides whose density falls by less than `steepest`, and their nodes."""
        density, sides = self.density, np.flatnonzero(chosen)
        u = self._points(_FOLDS)[sides]
        heights = density.by_state(u.reshape(-1, density.dimension))
        heights = heights.reshape(len(sides), 2, density.states)
        state = heights[:, 1].argmax(axis=1)
        heights = heights[np.arange(len(sides)), :, state] + self.volume[sides]
        for side in sides[np.diff(heights)[:, 0] > _LEVEL]:
            raise improper(density, np.eye(density.dimension)[self.axes[side]] * self.signs[side])
        kept = np.diff(heights)[:, 0] > steepest
        u, state = u[kept].reshape(-1, density.dimension), np.repeat(state[kept], 2)
        return sides[kept], Nodes(u, state, heights[kept].ravel(), np.zeros(len(state), bool))

    @cached_property
    def _unbounded(self) -> tuple[Array, Nodes]:
        return self._pairs(self.grows, -np.inf)

    def outgrown(self, functions: Sequence[Function]) -> Nodes:
        """Like `heavy`, on the sides where some functions of θ may outgrow the prior."""
        growth = np.max([self._growth(function) for function in functions], axis=0)
        sides = (growth > 0.01) & (2 * growth + self.slope > -0.5)
        return self._pairs(sides, -8 * float(growth.max()) - 2)[1]

    def of_exponentials(self, exponents: Quantities) -> Divergent:
        """For the exponentials of quantities that are Gaussian given θ."""
        far = self._unbounded[1]
        means, variances = exponents(far) if len(far) else np.zeros((2, 1, 0))
        above = _outgrows(far, means + variances / 2)
        return np.array([above, np.zeros_like(above), _outgrows(far, 2 * (means + variances))])

    def depth_needed(
        self, log_moments: Callable[[Nodes], Array], divergent: Divergent, negligible: float
    ) -> float:
        """How far below the mode, in nats, some moments that exist still have weight.

        That of an exponential may fall away from the mode, and then rise again up to a prior's
        bound. `log_moments` gives the first and second, (2, quantities, nodes).
        """
        folds = np.arange(-_FOLDS[0], _FOLDS[0], _RUNG)
        size = self.density.dimension
        steps = np.where(
            self.density.logarithmic[:, None], folds, self.width[::2] * np.sinh(folds / 3)
        )
        u = (self.centre + steps[:, :, None] * np.eye(size)[:, None]).reshape(-1, size)
        values = self.density.by_state(u)
        possible = np.isfinite(values).any(axis=1)
        u, state, values = (
            u[possible],
            values.argmax(axis=1)[possible],
            values.max(axis=1)[possible],
        )
        terms = values + log_moments(Nodes.equal(u, state))
        exist = ~np.stack([divergent[:2].any(axis=0), divergent[2]])
        matters = (
            (terms > terms[..., [values.argmax()]] + np.log(negligible))
            & exist[..., None]
            & (terms < np.inf)
        )
        return float(np.where(matters.any(axis=(0, 1)), values.max() - values, 0).max())

    def of_overflows(self, function: Function) -> Divergent:
        """For functions of θ that overflow before the distant nodes.

        Their logs are extrapolated as powers, from the last three rungs of a ladder. That is
        only good to a few percent, so a near tie goes to the density.
        """
        sides, far = self._unbounded
        folds, found = np.arange(-4, _FOLDS[0], _RUNG), ALL_EXIST
        for k, ladder in enumerate(self._points(folds)[sides]):
            values = function(ladder, np.full(len(folds), far.state[2 * k]))
            last = np.isfinite(values).argmin(axis=1) - 1
            rungs = np.take_along_axis(values, last[:, None] + np.arange(-2, 1), axis=1)
            earlier, later = np.diff(np.log(np.abs(rungs))).T
            power = np.log(later / earlier) / _RUNG
            logs = later / (1 - earlier / later) * np.exp(power * (_FOLDS[1] - folds[last]))
            fall = 1.1 * (far.log_weight[2 * k] - far.log_weight[2 * k + 1])
            logs = np.where((last > 1) & (later > 50) & (power > 0.1), logs, 0)
            up = rungs[:, 2] > 0
            found = found | [(logs > fall) & up, (logs > fall) & ~up, 2 * logs > fall]
        return found


def of_powers(far: Nodes, quantities: Quantities) -> Divergent:
    """What some distant pairs show of quantities that grow no faster than a power."""
    if not len(far):
        return ALL_EXIST
    means, variances = quantities(far)
    # A mean that crosses zero between two nodes is not growing.
    steady = np.repeat(np.sign(means[:, ::2]) == np.sign(means[:, 1::2]), 2, axis=1)
    means = np.where(steady, means, 0)
    sizes = [np.maximum(sign * means, 0) + np.sqrt(variances) for sign in (1, -1)]
    return np.array([_outgrows(far, np.log(s)) for s in (*sizes, means**2 + variances)])


def _outgrows(far: Nodes, logs: Array) -> Array:
    terms = (logs + far.log_weight).reshape(len(logs), len(far) // 2, 2)
    return (np.diff(terms)[:, :, 0] > _LEVEL).any(axis=1)
