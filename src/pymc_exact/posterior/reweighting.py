"""Predictive densities without some data, from the nodes of a fit that has them.

Over θ, 1 / p(y_g | rest) is the posterior mean of 1 / p(y_g | rest, θ).
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from pymc_exact.posterior.fit import PartFit
from pymc_exact.quadrature.levels import Stage
from pymc_exact.quadrature.types import Nodes
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array, log_sum

type Holdouts = Callable[[Array, Nodes], tuple[Array, Array]]
"""For some of a block's units: log densities (units, nodes) without and with their own data."""

TOLERANCE = 3e-3  # nats a unit
_STAGES = 4
_FEW_REFITS = 4  # which cost less than a finer rule for every unit


def reweighted(rule: Nodes, without: Array, within: Array) -> tuple[Array, Array, Array]:
    """Log predictive densities without and with each unit, and a bound on the first's error."""
    log_weight = rule.log_weight - rule.log_total
    # Where nothing else informs a unit, its density is lost in rounding.
    lost = np.isnan(without) @ rule.weight
    terms = np.where(np.isnan(without), -np.inf, log_weight - without)
    total = log_sum(terms, 1)
    error = np.zeros(len(total))
    if rule.boundary.any():
        error = 3 * np.exp(terms[:, rule.boundary] - total[:, None]).sum(axis=1)
    if rule.replicate is not None:
        error = (np.exp(terms - total[:, None]) @ rule.replicates).std(axis=1) / 2
    error[~(lost < 1e-4)] = np.inf
    return -total, log_sum(np.nan_to_num(within, nan=-np.inf) + log_weight, 1), error


def stages(fit: PartFit) -> Iterator[Stage]:
    """A few ever finer rules. A grid's first is coarser than the fit's, to compare that with."""
    integrator, settled = fit.integrator, fit.integrator.settled[0].level
    family = integrator.stages.levels(settled.family, settled.refits)
    first = max([level.size for level in family].index(settled.size) - (not settled.random), 0)
    for step, level in enumerate(family[first : first + _STAGES]):
        depth = settled.depth * (2 if step > 1 and level.grows else 1)
        if (stage := integrator.stages.at(dataclasses.replace(level, depth=depth))) is None:
            return
        yield stage


def integrate(fit: PartFit, holdouts: Holdouts, count: int) -> tuple[Array, Array, Array]:
    """As `_reweighted`, on rules that are fine enough, and whether each unit is still unsure."""
    integrator, todo = fit.integrator, np.arange(count)
    if not integrator.basins and count:
        left_out, within, error = reweighted(fit.nodes, *holdouts(todo, fit.nodes))
        return left_out, within, ~(error <= TOLERANCE)
    left_out, within = np.full((2, count), np.nan)
    for step, stage in enumerate(stages(fit)):
        level = stage.level
        unsure = []
        for at in parallel.pieces(len(todo), 2**24 // len(stage.rule)):
            some = todo[at]
            found, within[some], error = reweighted(stage.rule, *holdouts(some, stage.rule))
            if not level.random:
                error = np.maximum(error, np.abs(found - left_out[some]))
            left_out[some] = found
            unsure.append(some[~(error <= TOLERANCE)])
        todo = np.concatenate(unsure) if unsure else todo
        if len(todo) <= (_FEW_REFITS if step > 1 else 0) or (
            level.random and len(todo) < 2 ** (step + 1)
        ):
            break
    return left_out, within, np.isin(np.arange(count), todo)
