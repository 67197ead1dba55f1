"""The continuous distribution of one function of θ, from a grid's interpolant."""

import numpy as np

from pymc_exact.quadrature import grids, sampling
from pymc_exact.quadrature.integrate import Integrator
from pymc_exact.quadrature.types import AtNodes
from pymc_exact.utils.arrays import Array


def marginal(
    integrator: Integrator, function: AtNodes, by_state: bool
) -> tuple[Array, Array, Array]:
    """The weights, means and sds of a mixture of narrow normals.

    Without `by_state`, the function is the same in every discrete state.
    """
    weights, means, sds = [], [], []
    for grid, key, state, mass in sampling.parts(integrator, integrator.detailed, by_state):
        size = len(grid.bounds)
        probes = grid.placed(np.concatenate([np.eye(size), -np.eye(size), [[0] * size]]), key)
        values = function(probes, np.full(len(probes), state))
        axis = int(np.abs(values[:-1] - values[-1]).argmax()) % size
        u, weight = grids.lines(grid, key, axis)
        values = function(u.reshape(-1, size), np.full(weight.size, state))
        values = values.reshape(weight.shape)
        slope = np.gradient(values, axis=1)
        bend = np.gradient(slope, axis=1)
        kept = (weight > 1e-11 * weight.max()) & np.isfinite(bend)
        weights.append(mass * weight[kept])
        gentle = np.abs(bend) < np.abs(slope)
        means.append((values + grids.BLUR**2 / 2 * bend * gentle)[kept])
        sds.append(grids.BLUR * np.abs(slope[kept]))
    weight = np.concatenate(weights)
    return weight / weight.sum(), np.concatenate(means), np.concatenate(sds)
