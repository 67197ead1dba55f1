"""How regular a function of θ is, which decides how it must be integrated."""

from collections.abc import Iterable

import numpy as np

from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Expr

_KINKS = ("abs", "maximum", "minimum", "clip", "max over", "min over")
_JUMPS = ("floor", "ceil", "round", "trunc", "mod", "int_div", "a cast to int", "a cast to bool")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "neq")
_OF_SCALES = ("exp", "sqrt", "pow", "log", "abs", "sign", "reciprocal", "clip")


def _is_positive(node: Expr, positive: int) -> bool:
    """Whether a value is built from positive variables by products and powers alone."""
    keeps = ("input", "reshape", "broadcast", "gather", "multiply", "divide", "square")
    steps = ex.ancestry([node])
    return not node.deps & ~positive and all(
        step.op in keeps or step.label in ("exp", "sqrt", "pow") for step in steps
    )


def _jumps(node: Expr, positive: int, comparisons: bool) -> bool:
    if node.op == "where":  # a switch to -inf only restates a support
        endless = any(not ex.symbolic(b) and not np.isfinite(b).all() for b in node.args[1:])
        return ex.symbolic(node.args[0]) and not endless
    if node.label == "sign":
        return not _is_positive(node.args[0], positive)
    if node.label in _COMPARISONS:
        return comparisons
    return node.op in ("opaque", "take") or node.label.startswith(_JUMPS)


def order(steps: Iterable[Expr], continuous: int, positive: int, comparisons: bool = True) -> int:
    """0 if the steps may jump as a continuous variable moves, 1 if they may kink, else 2.

    Without `comparisons`, those are taken for checks of a support unless a switch uses them.
    """
    least = 2
    for node in steps:
        moving = (
            (node.args[0] if node.op == "where" else node.args[1])
            if node.op in ("where", "take")
            else node
        )
        if ex.deps(moving) & continuous:
            if _jumps(node, positive, comparisons):
                return 0
            harmless = node.label == "abs" and _is_positive(node.args[0], positive)
            least = 1 if node.label.startswith(_KINKS) and not harmless else least
    return least


def only_scales(steps: Iterable[Expr]) -> bool:
    """Whether the steps are of the kind that scales and covariance kernels are made of."""
    return all(
        node.op != "opaque"
        and (
            node.op != "map"
            or node.label in _OF_SCALES
            or (
                node.size <= 32
                and not node.label.startswith(("sin", "cos", "tan", *_KINKS, *_JUMPS))
            )
        )
        for node in steps
    )


def exponential(steps: Iterable[Expr]) -> bool:
    """Whether the steps may grow faster than any power."""
    fast = ("exp", "expm1", "exp2", "sinh", "cosh", "gamma")
    return any(n.label in fast or (n.label == "pow" and ex.symbolic(n.args[1])) for n in steps)
