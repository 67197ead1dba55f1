"""Turning a numerical failure into a refusal that names the variable at fault."""

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.part import Part
from pymc_exact.detector.lowering.plan import Plan
from pymc_exact.errors import AccuracyError, InvalidModelError, SolveError, quoted
from pymc_exact.utils.arrays import Array

_NO_DIGITS = 1e-2  # a rounding error at which nothing is left of an answer


def require_finite_data(plan: Plan) -> None:
    """Refuse if a density has NaN or infinity among its constants."""
    graph = plan.joint.graph
    for density in graph.densities:
        for node in gr.ancestry(value for value, *_ in density.demands()):
            arrays = (
                [] if node.op is gr.where else [a for a in node.args if isinstance(a, np.ndarray)]
            )
            if any((np.isnan(a) if a.size == 1 else ~np.isfinite(a)).any() for a in arrays):
                raise graph.bad_data(density.name)


def nowhere_finite(plan: Plan, part: Part, theta: Array) -> SolveError:
    """The refusal of a density that is zero or undefined wherever it was tried."""
    require_finite_data(plan)
    table = plan.joint.table(plan.typical, 1)
    bad = [
        k for k, factor in plan.joint.factors.items() if not np.isfinite(factor.log_terms(table))
    ]
    if not bad and np.isfinite(table).all():
        require_digits(plan, part, theta, 0.0, _NO_DIGITS)
    names = list(part.axes.names) or list(plan.typical)
    return InvalidModelError(
        f"The density of {quoted(bad or names)} is zero or undefined at every "
        f"value of {quoted(names) or 'the unknowns'} that was tried. "
        "Check that scales are positive, "
        "covariances positive definite, and observed values possible."
    )


def require_digits(
    plan: Plan, part: Part, theta: Array, allowed: float, most: float = _NO_DIGITS
) -> float:
    """The rounding error of a part's Gaussian block at one θ, if it is at most `most`."""
    conditional = part.block.condition(theta[None], allowed)[1]
    losses = conditional.losses()[:, 0]
    if losses.max() <= most:
        return float(losses.max())
    joint, slots = plan.joint, plan.joint.layout.slots
    weak = np.zeros(plan.size, bool)
    weak[slice(None) if part.block.indices is None else part.block.indices] = conditional.weakest()
    names = [name for name, at in slots.items() if weak[at].any()] or list(slots)
    table = joint.table(plan.typical, 1)
    convex = [
        k
        for k, f in joint.factors.items()
        if any((table[rows.weight] < 0).any() for rows in f.rows)
    ]
    if convex and not np.isfinite(losses).all():
        raise InvalidModelError(
            f"The posterior is improper: with {quoted(convex)}, the density does not fall "
            f"off in every direction of {quoted(names)}. Check its sign and size."
        )
    flat = [name for name in joint.graph.improper() if name in slots]
    if flat and not losses[1:].max(initial=0) < _NO_DIGITS:
        raise InvalidModelError(
            "The posterior is improper: the data do not determine "
            f"{quoted([k for k in names if k in flat] or flat)}, and "
            "the prior is flat. Give it a proper prior, or remove redundant predictors "
            "and levels without data."
        )
    if losses[1:].max(initial=0) <= most:
        observed = quoted(rv.name for rv in joint.graph.snapshot.observed)
        see = f" (see {quoted(part.axes.names)})" if len(theta) else ""
        raise AccuracyError(
            f"The noise in {observed} is too small beside its values for double "
            "precision. Subtract a baseline from the response, and check that the "
            f"model does not fit it exactly{see}."
        )
    raise lost_digits(names)


def lost_digits(names: list[str]) -> AccuracyError:
    return AccuracyError(
        f"Too many digits are lost in solving for {quoted(names)}: some combination is "
        "far less well determined than its parts. Centre the predictors, remove "
        "redundant ones, or narrow the priors."
    )
