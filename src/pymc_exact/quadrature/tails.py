"""Whether the posterior is proper, and which of its moments exist."""

import numpy as np

from pymc_exact.gaussian.arrays import Array
from pymc_exact.quadrature.moments import Endless
from pymc_exact.quadrature.peaks import improper
from pymc_exact.quadrature.search import Mode, PriorRange
from pymc_exact.quadrature.target import Rule, Target


def far_nodes(target: Target, prior: PriorRange, mode: Mode) -> Rule:
    """Pairs of very distant nodes, on each side where the prior has a heavy tail.

    A rule stops where the mass does. These show whether it comes back, and whether
    a moment outgrows it.
    """
    size = target.dimension
    axes, signs = np.repeat(np.arange(size), 2), np.tile([1.0, -1.0], size)
    edge = signs * np.maximum(signs * mode.centre[axes], signs * target.start[axes])
    width = np.maximum(np.linalg.norm(mode.root, axis=1), prior.width)
    width = np.maximum(width, np.abs(mode.centre - target.start))[axes, None]
    folds, logarithmic = np.array([13.0, 17.0]), target.logarithmic[axes, None]
    u = np.tile(mode.centre, (2 * size, 2, 1))
    steps = np.where(logarithmic, folds, width * np.exp(folds))
    u[np.arange(2 * size), :, axes] = edge[:, None] + signs[:, None] * steps
    volume = np.where(logarithmic, 0, folds)
    flat, state = u.reshape(-1, size), np.full(4 * size, prior.state)
    slope = np.diff(target.log_prior(flat, state).reshape(-1, 2) + volume)[:, 0] / 4
    values = np.abs(target.natural(flat, state)).reshape(-1, 2 * size, 2)
    grows = (values[:, :, 1] > 20 * values[:, :, 0]).any(axis=0)
    probed = np.flatnonzero((slope > -0.02) | (grows & (slope > -2.5)))
    heights = target.by_state(u[probed].reshape(-1, size)).reshape(len(probed), 2, target.states)
    state = heights[:, 1].argmax(axis=1)
    heights = heights[np.arange(len(probed)), :, state] + volume[probed]
    for side in probed[np.diff(heights)[:, 0] > -0.04]:
        raise improper(target, np.eye(size)[axes[side]] * signs[side])
    kept = np.diff(heights)[:, 0] > -4 * 4.5
    u, heights, state = u[probed][kept], heights[kept], np.repeat(state[kept], 2)
    return Rule(u.reshape(-1, size), state, heights.ravel(), np.zeros(len(state), bool))


def diverging(far: Rule, means: Array, variances: Array) -> Endless:
    """Whether each one's upper half, lower half, and square have no expectation."""
    sds = np.sqrt(variances)

    def outgrows(size: Array) -> Array:
        terms = (np.log(size) + far.log_weight).reshape(len(size), -1, 2)
        return (np.diff(terms)[:, :, 0] > -0.04).any(axis=1)

    # A mean that crosses zero between two nodes is not growing.
    steady = np.repeat(np.sign(means[:, ::2]) == np.sign(means[:, 1::2]), 2, axis=1)
    means = np.where(steady, means, 0)
    halves = [outgrows(np.maximum(sign * means, 0) + sds) for sign in (1, -1)]
    return halves[0], halves[1], outgrows(means**2 + variances)
