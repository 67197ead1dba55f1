"""Extending a fit to new groups or time steps, which have a prior but no data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_exact.detector import expr as ex
from pymc_exact.detector.equations import Equations, Share
from pymc_exact.detector.expr import Value
from pymc_exact.detector.reading import Reading
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted
from pymc_exact.posterior import growth, relabelling
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.problem import Problem


def extend(fit: Fit, asked: Reading, data: Mapping[str, Any]) -> tuple[Problem, dict[str, Value]]:
    """A problem that has all the fitted and the asked unknowns; the asked ones in it."""
    fitted = fit.problem.reading
    free = fitted.snapshot.free
    in_priors = set(ancestors([v for rv in free for v in rv.owner.inputs], free))
    touched = [name for name in data if fitted.snapshot.data[name] in in_priors]
    relabelling.require_extensions(fitted, asked, data)
    whole = _union(fitted, asked, in_priors)
    moved, picked = growth.positions(fitted, whole), growth.positions(asked, whole)
    problem = fit.problem
    if moved or touched:
        growth.require_growable(fitted, moved)
        problem = _enlarged(fit, whole, moved, touched)
    inputs = {name: unknown.value for name, unknown in problem.reading.unknowns.items()}
    return problem, inputs | {k: ex.gather([inputs[k]], at) for k, at in picked.items()}


def _union(fitted: Reading, asked: Reading, in_priors: set[Variable]) -> Reading:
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
    whole = Reading(new.with_data(data, coords))
    whole.require_shapes()
    for dim in coords:
        relabelling.require_next_steps(whole.snapshot, dim, len(old.coords[dim]))
    return whole


def _enlarged(fit: Fit, whole: Reading, moved: dict[str, Any], touched: list[str]) -> Problem:
    """New priors with the old likelihood, provided that the old posterior is kept."""
    old, fitted = fit.problem, fit.problem.reading
    grown = sum(fitted.unknowns[name].bit for name in moved)
    for density in fitted.densities:
        if density.role == "potential" and density.deps & grown:
            raise UnsupportedModelError(
                f"The Potential '{density.name}' involves {quoted(moved)}, so the prior of "
                "their new elements is not defined. Declare those elements before fitting."
            )
    whole.read_like(fitted, [(rv, "prior") for rv in fitted.snapshot.free])
    evidence = old.evidence()

    def carried(equations: Equations) -> dict[str, Share]:
        return evidence.on(equations.table, growth.indices(old.equations, equations, moved))

    new = Problem(whole, carried)
    rule = fit.rule
    probes = np.unique(np.argsort(-rule.log_weight)[[0, len(rule) // 8, len(rule) // 3]])
    values = old.space(rule.u[probes], rule.state[probes])[0]
    before, after = [
        p.log_likelihood(p.at(values, len(probes))) + p.space.log_prior(values, len(probes))
        for p in (old, new)
    ]
    if not np.allclose(before, after, rtol=1e-12, atol=1e-4):
        raise UnsupportedModelError(
            f"The new values for {quoted([*touched, *moved])} change the prior of unknowns "
            "that are already fitted, or give the new ones no proper prior. Keep the fitted "
            "entries as they were, or declare the new elements before fitting."
        )
    return new
