"""A closed-form model read again, with its observations as further unknowns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors

import pymc_exact.detector.graph as gr
from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.factor_graph import FactorGraph
from pymc_exact.detector.graph.linearity import Linearity
from pymc_exact.detector.lowering import forms
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.detector.trace import STRAY, is_random
from pymc_exact.errors import UnsupportedModelError, quoted
from pymc_exact.gaussian.factor import Conditional
from pymc_exact.gaussian.rows import Rows, stack
from pymc_exact.gaussian.system import System
from pymc_exact.utils.arrays import Array


@dataclass(frozen=True)
class LinearRule:
    """The rows A x + B y, with the constant in x. The estimate solves AᵀA x = -AᵀB y."""

    design: Any
    response: Any
    signs: Array
    conditional: Conditional
    report: Any
    """From x to the reported variables."""


def linear_rule(model: CompiledModel) -> LinearRule:
    structure, snapshot = model.structure, model.snapshot
    if others := structure.hyperparameters + structure.conjugate:
        raise UnsupportedModelError(
            "The posterior mean is not linear in the observations, because of the "
            f"hyperparameters {quoted(others)}. Fix them with pm.do."
        )
    graph = _with_unknown_responses(model.graph)
    layout, size = Layout(graph, substitute=False), model.plan.size
    rows = stack([rows for factor in layout.factors(graph.densities) for rows in factor.rows])
    reported = forms.join(
        [layout.affine(graph.trace(snapshot.stored[k])) for k in snapshot.main]
    ).linear()
    table = layout.table({}, 1)
    matrix = rows.at(table[:, 0], layout.size)
    conditional = model.plan.parts[0].block.condition(np.zeros((1, 0)), 0.0)[1]
    if model.joint.layout.affine.jacobians:  # then the fit's own x is another
        own = Rows(matrix[:, :size], np.zeros(size, int), np.arange(size), rows.weight)
        conditional = System([own], size).condition(table, 1e-9)
    signs = np.broadcast_to(table[rows.weight], (len(rows), 1))
    return LinearRule(
        matrix[:, :size], matrix[:, size:], signs, conditional, reported.at(table[:, 0], size)
    )


def _with_unknown_responses(fitted: FactorGraph) -> FactorGraph:
    snapshot = fitted.snapshot
    graph = FactorGraph(snapshot, responses_too=True)
    variables = [(rv, "prior") for rv in snapshot.free + snapshot.observed]
    variables += [(var, "potential") for var in snapshot.potentials]
    graph.densities = [graph.density(*pair) for pair in variables]
    everything = sum(unknown.bit for unknown in graph.unknowns.values())
    graph.proof = proof = Linearity(everything, graph.size)
    proof.require_all([demand for density in graph.densities for demand in density.demands()])
    culprits = graph.names(~proof.gaussian)
    # A container that holds a response must not also be a predictor.
    probe = FactorGraph(snapshot).tracer
    for var in set(ancestors([snapshot.values[rv] for rv in snapshot.observed])):
        if var in snapshot.shared:
            probe.known[var] = gr.variable(var.name, snapshot.shared[var].shape, STRAY)
    for rv in snapshot.observed + snapshot.free:
        probe.known[rv] = graph.unknowns[rv.name].value
    for var, _ in variables:
        inputs = [v for v in var.owner.inputs if not (v.owner and is_random(v.owner))]
        if any(gr.deps(probe(v)) & STRAY for v in inputs):
            culprits.append(var.name)
    if culprits:
        raise UnsupportedModelError(
            "The posterior mean is not linear in the observations: a response is on a log "
            f"scale or is also a predictor (see {quoted(culprits)}). Use solve() on each data set."
        )
    return graph
