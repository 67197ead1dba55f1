"""Points placed by the posterior of θ: random draws, and closely packed nodes."""

from collections.abc import Iterator

import numpy as np
from scipy.stats.qmc import Sobol

from pymc_exact.quadrature import grids, qmc
from pymc_exact.quadrature.grids import Grid
from pymc_exact.quadrature.integrate import Integrator
from pymc_exact.quadrature.levels import Stage
from pymc_exact.quadrature.rejection import by_rejection
from pymc_exact.quadrature.types import REPLICATES, Nodes
from pymc_exact.utils.arrays import Array


def parts(
    integrator: Integrator, stage: Stage, by_state: bool = True
) -> Iterator[tuple[Grid, int | None, int, float]]:
    """Each grid and state with mass: the grid, its key and number, and the mass."""
    for grid in stage.grids:
        weight = np.exp(grid.rule.log_weight - stage.rule.log_total)
        masses = np.bincount(grid.rule.state * by_state, weight)
        for state in np.flatnonzero(masses > 1e-9).tolist():
            yield (
                grid,
                state if by_state and integrator.density.states > 1 else None,
                state,
                masses[state],
            )


def _placed(integrator: Integrator, choice: Array, uniforms: Array) -> tuple[Array, Array]:
    listed = list(parts(integrator, integrator.resolved))
    levels = np.cumsum([mass for *_, mass in listed])
    chosen = levels.searchsorted(choice * levels[-1])
    u, state = np.empty((len(choice), integrator.density.dimension)), np.empty_like(chosen)
    for k in np.unique(chosen):
        grid, key, state[chosen == k], _ = listed[k]
        u[chosen == k] = grids.place(grid, key, uniforms[chosen == k])
    return u, state


def draw(integrator: Integrator, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
    """Independent draws of θ, from a continuous distribution: points and states."""
    if integrator.is_random:
        return by_rejection(integrator, rng, count)
    stage, size = integrator.settled[0], integrator.density.dimension
    if stage.grids:
        u, state, todo = np.empty((count, size)), np.empty(count, int), np.arange(count)
        while len(todo):  # the interpolant may reach a little past a wall in the prior
            uniforms = rng.random((len(todo), size + 2))
            u[todo], state[todo] = _placed(integrator, uniforms[:, 0], uniforms[:, 1:])
            todo = todo[np.isinf(integrator.density.log_prior(u[todo], state[todo]))]
        return u, state
    nodes = rng.choice(len(stage.rule), count, p=stage.rule.weight)
    return stage.rule.u[nodes], stage.rule.state[nodes]


def likely(integrator: Integrator, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
    """A few values of θ to test something at. They are cheaper than draws, and may repeat."""
    if not integrator.is_random:
        return draw(integrator, rng, count)
    chosen = rng.choice(len(nodes := integrator.rough), count, p=nodes.weight)
    return nodes.u[chosen], nodes.state[chosen]


def dense_nodes(integrator: Integrator, count: int) -> Nodes:
    """About `count` or more closely packed nodes, for what a rule is too coarse for."""
    stage, size = integrator.settled[0], integrator.density.dimension
    if not size:
        return stage.rule
    if not stage.grids:
        length = 2 ** max(6, (count // (REPLICATES * integrator.density.repeats) - 1).bit_length())
        return qmc.rule(integrator.stages.samples, length, stage.level.refits)
    uniforms = Sobol(size + 2, rng=0).random_base2((count - 1).bit_length())
    u, state = _placed(integrator, uniforms[:, -1], uniforms[:, :-1])
    return Nodes.equal(u, state)
