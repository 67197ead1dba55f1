"""Logarithms and complements that keep their digits.

A density is written with probabilities that round to 0 or 1 long before their logs lose a
digit. So `log` is pushed inside whatever it is applied to, for as long as that is provably
positive. This does the work of PyTensor's stabilising rewrites, and never compiles.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special

from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.graph import linalg, moves
from pymc_exact.detector.graph.expr import Expr, Value, ancestry, symbolic
from pymc_exact.gaussian import stacked

_DEEPEST = 24  # steps that a logarithm is pushed through, which keeps shared graphs small


class _Log(el.Function):
    def rebuilt(self, node: Expr, operands: Sequence[Value]) -> Value:
        return log(operands[0]) if self is plain_log else log1p(operands[0])


plain_log, _plain_log1p = _Log("log", np.log), _Log("log1p", np.log1p)
_log_erfc = el.Function("log erfc", lambda x: np.log(2) + special.log_ndtr(-np.sqrt(2) * x))


def is_positive(value: Value, positive_inputs: int = 0) -> bool:
    """Whether a value is provably never negative, given the bits of such inputs."""
    if not symbolic(value):
        return bool((value >= 0).all())
    for node in ancestry([value], lambda node: not node.op.positive):
        operands = _signed_operands(node)
        if operands is None and (node.args or node.deps & ~positive_inputs or not node.deps):
            return False
        if not all(symbolic(arg) or (arg >= 0).all() for arg in operands or ()):
            return False
    return True


def _signed_operands(node: Expr) -> Sequence[Value] | None:
    """The operands that make a step positive if they are, or None if none do."""
    if node.op is el.where:
        return node.args[1:]
    if node.op is el.power:
        return node.args[:1]
    return node.args if node.op.keeps_positive else None


def _is(value: Value, number: float) -> bool:
    return not symbolic(value) and np.size(value) == 1 and bool(np.all(value == number))


def _op(value: Value) -> object:
    return value.op if symbolic(value) else None


def _negated(x: Value) -> Value | None:
    """y, if x is -y."""
    return x.args[0] if _op(x) is el.multiply and _is(x.args[1], -1) else None


def argument_of(function: el.Function, value: Value) -> Value | None:
    """x, if the value is function(x)."""
    if isinstance(op := _op(value), moves.Move) and len(value.args) == 1:
        inner = argument_of(function, value.args[0])
        return None if inner is None else op.rebuilt(value, [inner])
    return value.args[0] if op is function else None


def complement(x: Value) -> Value | None:
    """1 - x in a form that does not cancel, if x has one."""
    op = _op(x)
    if op is el.sigmoid:
        return el.sigmoid(el.negative(x.args[0]))
    if op is el.erf:
        return el.erfc(x.args[0])
    if op is el.exp:
        return el.negative(el.expm1(x.args[0]))
    if isinstance(op, moves.Move) and len(x.args) == 1:
        inner = complement(x.args[0])
        return None if inner is None else op.rebuilt(x, [inner])
    if op is el.multiply:  # Φ(z) is erfc(-z / √2) / 2
        half, tail = x.args if _is(x.args[0], 0.5) else x.args[::-1]
        if _is(half, 0.5) and _op(tail) is el.erfc:
            return el.multiply(half, el.erfc(el.negative(tail.args[0])))
    return None


def add(a: Value, b: Value) -> Value:
    """a + b, in a stable form if one of them is 1."""
    for one, x in ((a, b), (b, a)):
        if _is(one, 1) and symbolic(x) and np.ndim(one) <= x.ndim:
            if x.op is el.erf:
                return el.erfc(el.negative(x.args[0]))
            if (y := _negated(x)) is not None and (stable := complement(y)) is not None:
                return stable
    return el.add(a, b)


def subtract(a: Value, b: Value) -> Value:
    """a - b, in a stable form if one of them is 1."""
    if _is(a, 1) and symbolic(b) and np.ndim(a) <= b.ndim and (stable := complement(b)) is not None:
        return stable
    if _is(b, 1) and symbolic(a) and np.ndim(b) <= a.ndim and (stable := complement(a)) is not None:
        return el.negative(stable)
    return el.subtract(a, b)


def divide(a: Value, b: Value) -> Value:
    """a / b, with the logistic function recognised, since its exponentials overflow."""
    if _op(b) is el.add and a.ndim <= b.ndim:
        one, odds = b.args if _is(b.args[0], 1) else b.args[::-1]
        if _is(one, 1) and _op(odds) is el.exp:
            if _op(a) is el.exp and a.digest() == odds.digest():
                return el.sigmoid(odds.args[0])
            share = el.sigmoid(el.negative(odds.args[0]))
            return share if _is(a, 1) else el.multiply(a, share)
    return el.divide(a, b)


def log1p(x: Value) -> Value:
    if (y := _negated(x)) is not None and (stable := complement(y)) is not None:
        return log(stable)
    if _op(x) is el.exp:
        return el.softplus(x.args[0])
    return _plain_log1p(x)


def log(x: Value) -> Value:
    stable = _pushed(x, _DEEPEST) if symbolic(x) else None
    return plain_log(x) if stable is None else moves.broadcast(stable, x.shape)


def _pushed(x: Expr, depth: int) -> Value | None:
    """log x by way of its operands, or None if none of them would gain by it."""
    op, (a, *_) = x.op, (*x.args, None)
    if op is el.exp:
        return a
    if op is el.sigmoid:
        return el.negative(el.softplus(el.negative(a)))
    if op is el.erfc:
        return _log_erfc(a)
    if op.compares:
        return el.where(x, np.zeros(()), np.array(-np.inf))
    if (inner := _negated(x)) is not None and _op(inner) is el.expm1:
        return el.log1mexp(inner.args[0])
    operands = x.args if op is el.sqrt or isinstance(op, moves.Move) else _signed_operands(x)
    if not depth or not operands or op is el.sign:
        return None
    needs_sign = len(operands) > 1 and op is not el.where and not isinstance(op, moves.Move)
    if (needs_sign or op in (linalg.SUM, el.power, el.exponential)) and not is_positive(x):
        return None
    pushed = [
        _pushed(v, depth - 1 - needs_sign * 2) if symbolic(v) and depth > 2 else None
        for v in operands
    ]
    if all(found is None for found in pushed) and (op is not el.where or symbolic(*operands)):
        return None
    logs = [
        plain_log(v) if found is None else moves.broadcast(found, v.shape)
        for v, found in zip(operands, pushed, strict=True)
    ]
    return _combined(x, logs)


def _combined(x: Expr, logs: list[Value]) -> Value | None:
    """log x from the logs of its operands."""
    op = x.op
    if isinstance(op, moves.Move):
        return op.rebuilt(x, logs)
    if op is linalg.SUM:
        return linalg.reduced(linalg.logsumexp, logs[0], x.info)
    if op is el.where:
        return el.where(x.args[0], *logs)
    if op is el.power and (x.args[1] != 0).all():
        return el.multiply(logs[0], x.args[1])
    if op is el.sqrt or op is el.reciprocal:
        return el.multiply(logs[0], np.array(0.5 if op is el.sqrt else -1.0))
    rules = {el.add: el.logaddexp, el.multiply: el.add, el.divide: el.subtract}
    return logs[0] if op is el.to_float else rules[op](*logs) if op in rules else None


log_scale = el.Function("the log of a scale", stacked.log_scale)
