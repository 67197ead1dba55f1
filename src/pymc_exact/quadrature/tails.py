"""Whether the posterior is proper, and which of its moments exist."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from pymc_exact.gaussian.arrays import Array
from pymc_exact.quadrature.moments import Endless
from pymc_exact.quadrature.peaks import improper
from pymc_exact.quadrature.search import Mode, PriorRange
from pymc_exact.quadrature.target import Rule, Target

type Quantities = Callable[[Rule], tuple[Array, Array]]
"""Conditional means and variances of some quantities at a rule's nodes."""

ALL_EXIST = np.zeros((3, 1), bool)

_FOLDS = np.array([13.0, 17.0])
_RUNG = 0.5


class Tails:
    """Pairs of very distant nodes, on either side of each axis.

    A rule stops where the mass does. These show whether it comes back, and whether
    a moment outgrows it.
    """

    def __init__(self, target: Target, prior: PriorRange, mode: Mode) -> None:
        self.target, self.centre, size = target, mode.centre, target.dimension
        self.axes, self.signs = np.repeat(np.arange(size), 2), np.tile([1.0, -1.0], size)
        width = np.maximum(np.linalg.norm(mode.root, axis=1), prior.width)
        self.width = np.maximum(width, np.abs(mode.centre - target.start))[self.axes, None]
        self.volume = np.where(target.logarithmic[self.axes, None], 0, _FOLDS)
        flat, state = self._points(_FOLDS).reshape(-1, size), np.full(4 * size, prior.state)
        slope = np.diff(target.log_prior(flat, state).reshape(-1, 2) + self.volume)[:, 0] / 4
        values = np.abs(target.natural(flat, state)).reshape(-1, 2 * size, 2)
        self.grows = (values[:, :, 1] > 20 * values[:, :, 0]).any(axis=0)
        self.heavy = self._pairs((slope > -0.02) | (self.grows & (slope > -2.5)), -4 * 4.5)[1]

    def _points(self, folds: Array) -> Array:
        """(sides, folds, axes), at distances of about exp(folds) in the natural value."""
        axes, signs, start = self.axes, self.signs, self.target.start
        edge = signs * np.maximum(signs * self.centre[axes], signs * start[axes])
        steps = np.where(self.target.logarithmic[axes, None], folds, self.width * np.exp(folds))
        u = np.tile(self.centre, (len(axes), len(folds), 1))
        u[np.arange(len(axes)), :, axes] = edge[:, None] + signs[:, None] * steps
        return u

    def _pairs(self, chosen: Array, steepest: float) -> tuple[Array, Rule]:
        """Those of some sides whose density falls by less than `steepest`, and their nodes."""
        target, sides = self.target, np.flatnonzero(chosen)
        u = self._points(_FOLDS)[sides]
        heights = target.by_state(u.reshape(-1, target.dimension))
        heights = heights.reshape(len(sides), 2, target.states)
        state = heights[:, 1].argmax(axis=1)
        heights = heights[np.arange(len(sides)), :, state] + self.volume[sides]
        for side in sides[np.diff(heights)[:, 0] > -0.04]:
            raise improper(target, np.eye(target.dimension)[self.axes[side]] * self.signs[side])
        kept = np.diff(heights)[:, 0] > steepest
        u, state = u[kept].reshape(-1, target.dimension), np.repeat(state[kept], 2)
        return sides[kept], Rule(u, state, heights[kept].ravel(), np.zeros(len(state), bool))

    @cached_property
    def _unbounded(self) -> tuple[Array, Rule]:
        return self._pairs(self.grows, -np.inf)

    def of_powers(self, quantities: Quantities) -> Endless:
        """For quantities that grow no faster than a power."""
        if not len(self.heavy):
            return ALL_EXIST
        means, variances = quantities(self.heavy)
        # A mean that crosses zero between two nodes is not growing.
        steady = np.repeat(np.sign(means[:, ::2]) == np.sign(means[:, 1::2]), 2, axis=1)
        means = np.where(steady, means, 0)
        sizes = [np.maximum(sign * means, 0) + np.sqrt(variances) for sign in (1, -1)]
        return np.array([_outgrows(self.heavy, np.log(s)) for s in (*sizes, means**2 + variances)])

    def of_exponentials(self, exponents: Quantities) -> Endless:
        """For the exponentials of quantities that are Gaussian given θ."""
        far = self._unbounded[1]
        means, variances = exponents(far) if len(far) else np.zeros((2, 1, 0))
        above = _outgrows(far, means + variances / 2)
        return np.array([above, np.zeros_like(above), _outgrows(far, 2 * (means + variances))])

    def of_overflows(self, function: Callable[[Array, Array], Array]) -> Endless:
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


def _outgrows(far: Rule, logs: Array) -> Array:
    terms = (logs + far.log_weight).reshape(len(logs), len(far) // 2, 2)
    return (np.diff(terms)[:, :, 0] > -0.04).any(axis=1)
