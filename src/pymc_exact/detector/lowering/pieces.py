"""Continuous changepoints: a scalar that is compared with constants, so that the density steps.

Between two neighbouring constants every such comparison is settled and the density is smooth.
So the scalar is given a discrete coordinate for its piece, and a continuous one within it.
"""

from collections.abc import Mapping, Sequence

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact import limits
from pymc_exact.detector.distributions.base import family
from pymc_exact.detector.distributions.hyperpriors import Hyperparameter, bounds, piece_of
from pymc_exact.detector.graph import Expr, Value
from pymc_exact.detector.graph.expr import rewritten
from pymc_exact.detector.graph.linearity import is_linear
from pymc_exact.detector.trace import Tracer
from pymc_exact.utils.arrays import Array

# An outer piece may be unbounded only where every moment exists, since tails are tested in one.
_LIGHT_TAILED = ("Normal", "HalfNormal", "TruncatedNormal", "Exponential", "Gamma")


def _steps(node: Expr, variable: Expr) -> Array | None:
    """Where a comparison changes, if it is one of a constant with a line in this scalar alone."""
    if not (node.op.orders and node.deps == variable.deps):
        return None
    gap = gr.subtract(*node.args)
    if not is_linear(gap, variable.deps):
        return None
    at_zero, at_one = gr.Program([gap])(
        {variable.info: np.arange(2.0).reshape(2, *variable.shape)}, 2
    )[0]
    roots = at_zero / (at_zero - at_one)
    return roots[np.isfinite(roots)]


def edges(
    tracer: Tracer, sources: Sequence[Value], variables: Sequence[Hyperparameter]
) -> dict[str, Array]:
    """For each scalar at which these values step: the ends of its pieces."""
    comparisons = [node for node in gr.ancestry(sources) if node.op.orders]
    states = sum(h.value.size * np.log(np.ptp(h.support) + 1) for h in variables if h.support)
    found = {}
    for h in variables if comparisons else ():
        every = [] if h.support or h.value.size > 1 else [_steps(n, h.value) for n in comparisons]
        steps = [roots for roots in every if roots is not None]
        if not steps or (ends := bounds(tracer, h)) is None:
            continue
        cuts = np.unique(np.concatenate(steps))
        cuts = cuts[(cuts > ends[0]) & (cuts < ends[1])]
        light = np.isfinite(ends).all() or (family(h.rv) in _LIGHT_TAILED and _is_fixed(tracer, h))
        # One cut is as likely to be a check of a parameter, and costs a rule little.
        if (
            light
            and len(cuts) > 1
            and states + np.log(len(cuts) + 1) < np.log(limits.MAX_DISCRETE_STATES)
        ):
            found[h.name], states = np.r_[ends[0], cuts, ends[1]], states + np.log(len(cuts) + 1)
    return found


def _is_fixed(tracer: Tracer, h: Hyperparameter) -> bool:
    return not gr.symbolic(*map(tracer, h.rv.owner.inputs[2:]))


def settled(values: Sequence[Value], pieces: Mapping[Expr, Array]) -> list[Value]:
    """The values, with each comparison that a piece settles made with that piece's middle."""

    def replaced(node: Expr, operands: list[Value]) -> Value | None:
        for variable, ends in pieces.items():
            if (roots := _steps(node, variable)) is not None:
                inside = roots[(roots > ends[0]) & (roots < ends[-1])]
                if np.isin(inside, ends).all():
                    middle = gr.variable(piece_of(variable.info), variable.shape, 0)
                    return gr.substituted([node], {variable.info: middle})[0]
        return None

    return rewritten(values, replaced) if pieces else list(values)
