"""Extending a fit to new groups or time steps, which have a prior but no data."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

import pymc_exact.detector.graph as gr
from pymc_exact.detector.analysis import reindex, relabelling
from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.distributions import gaussian, likelihood
from pymc_exact.detector.distributions.gaussian import Noise
from pymc_exact.detector.factor_graph import FactorGraph
from pymc_exact.detector.graph import Value
from pymc_exact.detector.lowering.joint import Joint
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.errors import InvalidModelError, SolveError, UnsupportedModelError, quoted
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils.arrays import Array

_SAME = 1e-6  # of the largest entry, within which two Cholesky factors differ only by rounding

type Probes = Callable[[], dict[str, Array]]
"""Gives a few likely values of every variable that is not Gaussian."""


def extend(
    model: CompiledModel, asked: FactorGraph, data: Mapping[str, Any], probes: Probes
) -> tuple[CompiledModel, dict[str, Value]]:
    """A model that has all the fitted and the asked unknowns; the asked ones in it."""
    fitted = model.graph
    free = fitted.snapshot.free
    in_priors = set(ancestors([v for rv in free for v in rv.owner.inputs], free))
    touched = [name for name in data if fitted.snapshot.data[name] in in_priors]
    relabelling.require_extensions(fitted, asked, data)
    whole = _union(fitted, asked, in_priors)
    moved, picked = reindex.positions(fitted, whole), reindex.positions(asked, whole)
    if moved or touched:
        reindex.require_growable(fitted, whole, moved)
        values = probes()
        same = None if picked else _with_later_rows(model, whole, moved, data, values)
        model = same or _enlarged(model, whole, moved, touched, values)
    inputs = model.unknowns
    return model, inputs | {k: gr.gather([inputs[k]], at) for k, at in picked.items()}


def _union(fitted: FactorGraph, asked: FactorGraph, in_priors: set[Variable]) -> FactorGraph:
    """`asked`, with the fitted labels put back in front wherever it has left some out."""
    old, new = fitted.snapshot, asked.snapshot
    dims = {dim for name in fitted.unknowns for dim in old.dims.get(name, ())}
    coords, data = {}, {}
    for dim in dims.intersection(old.coords, new.coords):
        before, after = old.coords[dim], new.coords[dim]
        if before is after or set(before) <= set(after):
            continue
        known = set(before)
        added = [k for k, label in enumerate(after) if label not in known]
        coords[dim] = [*before, *(after[k] for k in added)]
        for name, var in old.data.items():
            if var in in_priors and dim in old.dims.get(name, ()):
                axis, values = old.dims[name].index(dim), new.value_of(name)
                if added and (values is old.value_of(name) or values.shape[axis] != len(after)):
                    raise InvalidModelError(f"The new labels of '{dim}' need values for '{name}'.")
                data[name] = np.concatenate([old.value_of(name), values.take(added, axis)], axis)
    if not coords:
        return asked
    whole = FactorGraph(new.with_data(data, coords))
    whole.require_shapes()
    for dim in coords:
        relabelling.require_next_steps(whole.snapshot, dim, len(old.coords[dim]))
    return whole


def _enlarged(
    model: CompiledModel,
    whole: FactorGraph,
    moved: dict[str, Array],
    touched: list[str],
    values: dict[str, Array],
) -> CompiledModel:
    """New priors with the old likelihood, provided that the old posterior is kept."""
    old, fitted = model.joint, model.graph
    grown = sum(fitted.unknowns[name].bit for name in moved)
    for density in fitted.densities:
        if density.role == "potential" and density.deps & grown:
            raise UnsupportedModelError(
                f"The Potential '{density.name}' involves {quoted(moved)}, so the prior of "
                "their new elements is not defined. Declare those elements before fitting."
            )
    whole = whole.like(fitted, [(rv, "prior") for rv in fitted.snapshot.free])
    whole.conjugates = {k: v for k, v in whole.conjugates.items() if k in fitted.conjugates}
    statistics = old.statistics()

    def carried(layout: Layout) -> dict[str, GaussianFactor]:
        indices = reindex.indices(old.layout, layout, moved)
        return statistics.on(layout.table, indices, reindex.inputs(whole, moved))

    new = CompiledModel(whole, carried, model.streamed)
    new.structure.require()
    if not _keeps_posterior(model, new, moved, values):
        raise UnsupportedModelError(
            f"The new values for {quoted([*touched, *moved])} change the prior of unknowns "
            "that are already fitted, or give the new ones no proper prior. Keep the fitted "
            "entries as they were, or declare the new elements before fitting."
        )
    return new


def _keeps_posterior(
    old: CompiledModel, new: CompiledModel, moved: dict[str, Array], values: dict[str, Array]
) -> bool:
    """Whether the fitted hyperparameters have the same density, at some values of them."""
    count, larger = max([len(v) for v in values.values()], default=1), dict(values)
    for name in moved.keys() & values.keys():
        larger[name] = np.repeat(new.plan.typical[name], count, axis=0).astype(values[name].dtype)
        larger[name].reshape(count, -1)[:, moved[name].ravel()] = values[name].reshape(count, -1)
    before = _fitted_density(old.joint, values, count, {})
    return np.allclose(before, _fitted_density(new.joint, larger, count, moved), 1e-12, 1e-4)


def _with_later_rows(
    model: CompiledModel,
    whole: FactorGraph,
    moved: dict[str, Array],
    data: Mapping[str, Any],
    values: dict[str, Array],
) -> CompiledModel | None:
    """The longer model with its later responses missing, which keeps a running sum sparse.

    None unless the model has one, and the data only add rows to those that it still holds.
    """
    fitted, old, new = model.graph, model.snapshot, whole.snapshot
    plain = not (
        old.potentials or old.relabelled(new)[1] or fitted.predictors.intersection(old.observed)
    )
    extends = all(relabelling.starts_with(new.value_of(k), old.value_of(k)) for k in data)
    if not (model.joint.layout.affine.jacobians and plain and extends):
        return None
    with suppress(SolveError, ValueError, IndexError):  # the general route then says what is wrong
        densities = list(whole.like(fitted, [(rv, "prior") for rv in old.free]).densities)
        for rv, density in zip(old.observed, fitted.densities[len(old.free) :], strict=True):
            noise, y = gaussian.noise(whole.tracer, rv), fitted.response(rv)
            if noise is None or noise.correlated or density.power != 1:
                return None
            relabelling.require_same_past(rv, fitted, model.plan.typical, whole)
            shape = np.broadcast_shapes(noise.mean.shape, noise.scale.shape)
            margins = [(0, max(n - m, 0)) for n, m in zip(shape, y.shape, strict=True)]
            padded, kept = np.pad(y, margins), np.pad(np.ones(y.shape, bool), margins)
            densities.append(likelihood.partial(whole.tracer, density, rv, padded, kept))
        longer = CompiledModel(whole.with_densities(densities, fitted.proof))
        if not longer.structure.obstacles and _keeps_posterior(model, longer, moved, values):
            return longer
    return None


def require_same_process(
    model: CompiledModel, rv: Variable, longer: Noise, values: dict[str, Array]
) -> None:
    """Refuse unless the fitted points keep their mean and covariance beside the new ones."""
    fitted, rng = gaussian.noise(model.graph.tracer, rv), np.random.default_rng(0)
    assert fitted
    count = max([len(v) for v in values.values()], default=1)
    program = gr.Program([fitted.mean, longer.mean, fitted.scale, longer.scale])
    at_random = {node.info: rng.standard_normal((count, *node.shape)) for node in program.inputs}
    found = program(at_random | values, count)
    if not all(relabelling.starts_with(found[k + 1], found[k], _SAME) for k in (0, 2)):
        raise UnsupportedModelError(
            f"'{rv.name}' cannot be predicted at new points, because they change the mean or the "
            "covariance of the fitted ones. Centre and scale the inputs before they enter the "
            "model, and give each point its own row of every container."
        )


def _fitted_density(
    joint: Joint, values: dict[str, Array], count: int, moved: dict[str, Array]
) -> Array:
    """The density of the fitted hyperparameters. New Gaussian unknowns should integrate to one."""
    terms = []
    for name, own in joint.priors.items():
        for term in own:
            if name in moved:
                each = joint.graph.unknowns[name].value.size // term.size
                term = gr.gather([term], np.unique(moved[name] // each))
            terms.append(gr.total(term))
    return joint.log_likelihood(values, count) + sum(gr.Program(terms)(values, count))
