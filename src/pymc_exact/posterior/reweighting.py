"""Predictive densities without some data, from the nodes of a fit that has them.

Over θ, 1 / p(y_g | rest) is the posterior mean of 1 / p(y_g | rest, θ).
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from pymc_exact.posterior.fit import PartFit
from pymc_exact.quadrature.levels import Stage
from pymc_exact.quadrature.types import REPLICATES, Nodes
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array, log_sum

type Holdouts = Callable[[Array, Nodes], tuple[Array, Array]]
"""For some of a block's units: log densities (units, nodes) without and with their own data."""

TOLERANCE = 3e-3  # nats a unit
_STAGES = 4
_FEW_REFITS = 4  # which cost less than a finer rule for every unit
_BATCH = 2**20  # units times nodes that are held at once
_FEWEST_NODES = 64  # in a batch, so that setting it up costs little
_MOST_NUMBERS = 2**24  # in such a batch of very many units
_FIRST_POINTS = 2**9  # of each Sobol sequence, which do for a unit that barely moves the posterior
_LOST = 1e-4  # the weight of nodes that may be without a value
STANDARD_ERRORS = 3.0, 1.3  # within the tolerance: on a rule shorter than the fit's, and on others


def reweighted(
    rule: Nodes, densities: Callable[[slice], tuple[Array, Array]], units: int
) -> tuple[Array, Array, Array]:
    """Log predictive densities without and with each unit, and the first's error.

    `densities` gives them at some of the nodes. On a grid the error is a bound on what lies
    beyond it, and on Sobol points it is one standard error.
    """
    log_weight, weight = rule.log_weight - rule.log_total, rule.weight
    subsets = rule.boundary[:, None] if rule.replicate is None else rule.replicates
    subsets = np.column_stack([np.ones(len(rule)), subsets])

    def batch(at: slice) -> tuple[Array, Array, Array]:
        without, within = densities(at)
        return (
            _log_sums(log_weight[at] - without, subsets[at]),
            _log_sums(log_weight[at] + within, subsets[at, :1])[:, 0],
            np.isnan(without) @ weight[at],  # where nothing else informs a unit, it is lost
        )

    batches = parallel.pieces(len(rule), max(_BATCH // max(units, 1), _FEWEST_NODES))
    sums, within, lost = map(np.array, zip(*parallel.run(batch, batches, 2), strict=True))
    sums = log_sum(sums, 0)
    shares = np.exp(sums[:, 1:] - sums[:, :1])
    error = 3 * shares[:, 0]
    if rule.replicate is not None:  # each replicate's own total cancels in a ratio
        error = (shares - weight @ subsets[:, 1:]).std(axis=1) / np.sqrt(REPLICATES - 1)
    error[~(lost.sum(axis=0) < _LOST)] = np.inf
    return -sums[:, 0], log_sum(within, 0), error


def _log_sums(terms: Array, subsets: Array) -> Array:
    """log(exp(terms) @ subsets), leaving out any NaN. `terms` is overwritten."""
    terms[np.isnan(terms)] = -np.inf
    top = terms.max(axis=1, keepdims=True, initial=-1e300)
    terms -= top
    return np.log(np.exp(terms, terms) @ subsets) + top


def stages(fit: PartFit, wide: bool = False) -> Iterator[Stage]:
    """A few ever finer rules. A grid's first is coarser than the fit's, to compare that with.

    With `wide`, Sobol rules run from well below the fit's length up to the longest.
    """
    integrator, settled = fit.integrator, fit.integrator.settled[0].level
    family = integrator.stages.levels(settled.family, settled.refits)
    first = max([level.size for level in family].index(settled.size) - (not settled.random), 0)
    shorter = [k for k in family[:first] if k.size * integrator.density.repeats >= _FIRST_POINTS]
    levels = family[first : first + _STAGES]
    if wide and settled.random:
        levels = shorter[::2] + family[first:]
    for step, level in enumerate(levels):
        depth = settled.depth * (2 if step > 1 and level.grows else 1)
        if (stage := integrator.stages.at(dataclasses.replace(level, depth=depth))) is None:
            return
        yield stage


def integrate(fit: PartFit, holdouts: Holdouts, count: int) -> tuple[Array, Array, Array]:
    """As `reweighted`, on rules that are fine enough, and whether each unit is still unsure."""

    def on(rule: Nodes, units: Array) -> tuple[Array, Array, Array]:
        return reweighted(rule, lambda at: holdouts(units, rule[at]), len(units))

    todo = np.arange(count)
    if not fit.integrator.basins and count:
        left_out, within, error = on(fit.nodes, todo)
        return left_out, within, ~(error <= TOLERANCE)
    (left_out, within), settled = np.full((2, count), np.nan), fit.integrator.settled[0].level
    for step, stage in enumerate(stages(fit, wide=True) if count else ()):
        level, error = stage.level, np.empty(len(todo))
        for at in parallel.pieces(len(todo), _MOST_NUMBERS // min(len(stage.rule), _FEWEST_NODES)):
            some = todo[at]
            found, within[some], error[at] = on(stage.rule, some)
            if not level.random:
                error[at] = np.maximum(error[at], np.abs(found - left_out[some]))
            left_out[some] = found
        if level.random:
            error *= STANDARD_ERRORS[level.size >= settled.size]
        todo = todo[~(error <= TOLERANCE)]
        # A refit costs a few times as much as the fit's own rule.
        few = level.size / settled.size / 2 if level.random else _FEW_REFITS * (step > 1)
        if len(todo) <= few:
            break
    return left_out, within, np.isin(np.arange(count), todo)
