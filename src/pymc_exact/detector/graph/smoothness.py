"""How regular a function of θ is, which decides how it must be integrated."""

from collections.abc import Iterable

import numpy as np

from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.graph.expr import SMOOTH, Expr, Value, ancestry, deps, symbolic
from pymc_exact.detector.graph.logarithms import is_positive, log_scale, plain_log


def smoothness(values: Iterable[Value], continuous: int, positive: int) -> int:
    """`JUMPS`, `KINKS` or `SMOOTH`, as the `continuous` inputs move. Some are `positive`."""
    steps = ancestry(values, lambda node: node.deps & continuous)
    counted = _beyond_checks(steps)
    least = SMOOTH
    for node in steps:
        op = node.op
        moving = node if op.held is None else node.args[op.held]
        if op.smoothness < least and node in counted and deps(moving) & continuous:
            one_sided = op in (el.absolute, el.sign) and is_positive(node.args[0], positive)
            least = least if one_sided or _restates_support(node) else op.smoothness
    return least


def _restates_support(node: Expr) -> bool:
    """Whether a step is a check, or a switch that matters only on a boundary or beyond it."""
    if node.op is not el.where:
        return node.op in (el.rejected_unless, el.nan_unless)
    if any(not symbolic(b) and not np.isfinite(b).all() for b in node.args[1:]):
        return True
    return _needs_tie(node.args[0])


def _needs_tie(condition: Value) -> bool:
    """Whether a condition holds only where two smooth functions are equal."""
    if not symbolic(condition):
        return False
    if condition.op is el.equal:
        steps = ancestry(condition.args)
        return all(step.op.smoothness == SMOOTH for step in steps)
    return condition.op is el.logical_and and any(map(_needs_tie, condition.args))


def _beyond_checks(steps: list[Expr]) -> set[Expr]:
    """The steps that are used for more than the conditions that restate a support."""
    operands = {arg for node in steps for arg in node.args if symbolic(arg)}
    counted = {node for node in steps if node not in operands}
    for node in reversed(steps):
        if node in counted:
            skipped = node.op.held if _restates_support(node) else None
            counted.update(a for k, a in enumerate(node.args) if k != skipped and symbolic(a))
    return counted


def oscillates(values: Iterable[Value]) -> bool:
    """Whether the values may rise and fall many times along an axis."""
    return any(node.op.oscillates for node in ancestry(values))


def only_rescales(values: Iterable[Value]) -> bool:
    """Whether the values are built from powers, sums, logs and matrix factors alone."""
    powers = el.square, el.sqrt, el.power, el.reciprocal, el.absolute, el.sign, plain_log, log_scale
    steps = [node.op for node in ancestry(values) if isinstance(node.op, el.Function)]
    return all(op in powers or op.compares for op in steps)


def explodes(values: Iterable[Value]) -> bool:
    """Whether the values may grow faster than any power."""
    return any(node.op.explodes for node in ancestry(values))


def never_zero(value: Value) -> bool:
    """Whether a value vanishes with probability zero: no step or switch makes it."""
    return all(node.op.keeps_nonzero for node in ancestry([value]))
