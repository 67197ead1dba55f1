"""Distant places that hold next to none of the mass, but much of a variance.

Where the likelihood levels off, as when a precision grows without bound, the posterior follows
the prior. Its second moment then has a peak of its own, which is given a basin like a mode.
"""

from dataclasses import replace

import numpy as np

from pymc_exact.quadrature.accuracy import GRID_AXES
from pymc_exact.quadrature.modes import Search
from pymc_exact.quadrature.newton import Mode, PriorRange, climb
from pymc_exact.quadrature.types import AtNodes, LogDensity
from pymc_exact.utils.arrays import Array

_LADDER = np.arange(-20, 20.1, 0.5)  # along a logarithmic axis
_APART = 5.0  # sds from every mode, within which a rule finds a tail by itself
_NEGLIGIBLE = 0.05  # of the tolerance, as a share of a variance
_ADAPTING = 8.0  # nats that the other axes may gain, once they are let go


def shoulders(
    density: LogDensity, prior: PriorRange, search: Search, natural: AtNodes, tolerance: float
) -> list[Mode]:
    """The peaks of the density times the square of some hyperparameter's distance."""
    modes = search.modes
    best, axes = modes[0], np.flatnonzero(density.logarithmic)
    if not (best.settled and len(axes)):
        return []
    ladders = best.centre + _LADDER[:, None] * np.eye(density.dimension)[axes, None]
    points = np.vstack([best.centre, best.centre + best.root.T, *ladders])
    state, first = np.full(len(points), prior.state), 1 + density.dimension
    values = natural(points, state)
    centre = values[:, :1]
    sds = np.linalg.norm(values[:, 1:first] - centre, axis=1, keepdims=True)

    def log_square(values: Array) -> Array:
        return np.log1p(np.fmax.reduce(np.square((values - centre) / sds), axis=0, initial=0))

    # On a level likelihood, the second moment peaks where the prior's does.
    squares = log_square(values[:, first:]).reshape(len(axes), -1)
    heights = squares + density.log_prior(points[first:], state[first:]).reshape(squares.shape)
    rung = np.nan_to_num(heights, nan=-np.inf, posinf=-np.inf).argmax(axis=1)
    inner = np.flatnonzero((rung > 0) & (rung < len(_LADDER) - 1))  # `tails` has the others
    starts, squares = ladders[inner, rung[inner]], squares[inner, rung[inner]]
    far = np.min([mode.distance(starts) for mode in modes], axis=0) > _APART
    least = np.log(_NEGLIGIBLE * tolerance)
    far[far] = density(starts[far]) + squares[far] > best.value + least - _ADAPTING

    def evaluate(u: Array, state: Array, highest: float) -> Array:
        return density.evaluate(u, state, best.value) + log_square(natural(u, state))

    tilted, starts, found = replace(density, evaluate=evaluate), starts[far], list[Mode]()
    # Where the noise takes over from a scale, both move. A grid would grow along that ridge.
    if density.dimension > GRID_AXES and len(axes) > 1 and not density.inner:
        for returns in search.returns:
            flat = returns.points.reshape(-1, density.dimension)
            tilt = log_square(natural(flat, np.full(len(flat), prior.state)))
            tilt = tilt.reshape(returns.values.shape)
            summits = np.arange(len(tilt)), returns.summits(tilt)
            rivals, heights = returns.points[summits], (returns.values + tilt)[summits]
            far = np.min([mode.distance(rivals) for mode in modes], axis=0) > _APART
            starts = np.vstack([starts, rivals[far & (heights > best.value + least - _ADAPTING)]])
    for start in starts:
        for peak in climb(tilted, start[None], best.root):
            apart = all(mode.distance(peak.centre[None])[0] > _APART for mode in modes + found)
            if peak.settled and apart and peak.log_mass > best.log_mass + least:
                # Its height decides its share of the density, which must take in the plateau.
                found.append(replace(peak, value=best.value, shoulder=True))
    return found
