"""Extending a fit to new groups or time steps, which have a prior but no data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

import pymc_exact.detector.graph as gr
from pymc_exact.detector.analysis import reindex, relabelling
from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.factor_graph import FactorGraph
from pymc_exact.detector.graph import Value
from pymc_exact.detector.lowering.joint import Joint
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils.arrays import Array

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
        model = _enlarged(model, whole, moved, touched, probes())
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
    count, larger = max([len(v) for v in values.values()], default=1), dict(values)
    for name in moved.keys() & values.keys():
        larger[name] = np.repeat(new.plan.typical[name], count, axis=0).astype(values[name].dtype)
        larger[name].reshape(count, -1)[:, moved[name].ravel()] = values[name].reshape(count, -1)
    before = _fitted_density(old, values, count, {})
    if not np.allclose(
        before, _fitted_density(new.joint, larger, count, moved), rtol=1e-12, atol=1e-4
    ):
        raise UnsupportedModelError(
            f"The new values for {quoted([*touched, *moved])} change the prior of unknowns "
            "that are already fitted, or give the new ones no proper prior. Keep the fitted "
            "entries as they were, or declare the new elements before fitting."
        )
    return new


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
