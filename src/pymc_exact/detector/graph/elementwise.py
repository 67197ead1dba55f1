"""Primitives that work element by element: arithmetic, switches and nonlinear functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from pymc_exact.detector.graph import moves
from pymc_exact.detector.graph.expr import (
    COORDINATES,
    JUMPS,
    KINKS,
    SMOOTH,
    Expr,
    Pick,
    Primitive,
    Value,
    symbolic,
)
from pymc_exact.detector.graph.moves import Adjoints
from pymc_exact.utils import exponentials
from pymc_exact.utils.arrays import Array

_FEW = 32  # elements that may all be mapped, however few of them are then looked up
_NO_OVERFLOW = 700.0  # of exp
_LONG = 2_000  # elements for each node
_CALL = 8  # nanoseconds for one element of a transcendental function


class Elementwise(Primitive):
    """Each element of the result depends on the same element of each broadcast operand."""

    def __init__(self, name: str, function: Callable[..., Array], **traits: Any) -> None:
        """`traits` set the attributes of `Primitive`."""
        self.name, self.function, self.smoothness = name, function, SMOOTH
        vars(self).update(traits)

    def __call__(self, *args: Value) -> Value:
        if not symbolic(*args):
            return np.asarray(self.function(*args))
        operands = [arg if isinstance(arg, Expr) else np.asarray(arg) for arg in args]
        shapes = {arg.shape for arg in operands}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()
        return Expr(self, [moves.padded(arg, len(shape)) for arg in operands], shape)

    def value(self, node: Expr, *operands: Array) -> Array:
        return self.function(*operands)

    def worth_following(self, node: Expr) -> bool:
        return bool(node.shape) and self.passes > 0

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        return moves.before_broadcast(at, node.shape, node.args[operand].shape)[:, None]

    def select(self, node: Expr, at: Array, pick: Pick) -> tuple[Value, Array]:
        operands = [
            pick(arg, moves.before_broadcast(at if arg.size > 1 else at[:1], node.shape, arg.shape))
            for arg in node.args
        ]
        return moves.broadcast(self(*operands), at.shape), np.arange(len(at))

    def rebuilt(self, node: Expr, operands: Sequence[Value]) -> Value:
        return self(*operands)


class Function(Elementwise):
    """A nonlinear function."""

    def __call__(self, *args: Value) -> Value:
        unknown = [k for k, arg in enumerate(args) if isinstance(arg, Expr)]
        if len(unknown) == 1 and all(isinstance(a, Expr) or np.size(a) == 1 for a in args):
            # f(x[i]) is f(x)[i], which is shorter and does not vary with the data rows.
            x = args[unknown[0]]
            moved = isinstance(x.op, moves.Move) and len(x.args) == 1
            if moved and self._goes_first(x) and all(a is x or np.ndim(a) <= x.ndim for a in args):
                inner = [x.args[0] if arg is x else np.reshape(arg, ()) for arg in args]
                return x.op.rebuilt(x, [self(*inner)])
        return super().__call__(*args)

    def _goes_first(self, move: Expr) -> bool:
        return move.args[0].size <= max(move.size, _FEW) and move.args[0].op is not COORDINATES

    def work(self, node: Expr) -> float:
        return node.size * (1 if self.compares else _CALL)

    def worth_following(self, node: Expr) -> bool:
        return False


class _Vectorised(Function):
    """A function with a compiled form, for arrays that are long enough to be worth the wait."""

    compiled: Callable[[Array], Array]

    def value(self, node: Expr, *operands: Array) -> Array:
        return (self.compiled if node.size >= _LONG else self.function)(*operands)


class _Add(Elementwise):
    def form(self, node: Expr, affine: Any) -> Any:
        left, right = map(affine.operand, node.args)
        return left + (right if self is add else -right)

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        yield node.args[0], weight
        yield node.args[1], weight if self is add else negative(weight)


class _Multiply(Elementwise):
    def __call__(self, *args: Value) -> Value:
        return square(args[0]) if args[0] is args[1] else super().__call__(*args)

    def form(self, node: Expr, affine: Any) -> Any:
        value, factor = node.args[::-1] if affine.is_factor(*node.args) else node.args
        return affine.times(affine.operand(value), factor)

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        factor, value = node.args if held[0] else node.args[::-1]
        yield value, multiply(weight, factor)

    def factors(self, node: Expr, weight: Value) -> tuple[Value, Value, Value]:
        return weight, node.args[0], node.args[1]


class _Square(Function):
    def factors(self, node: Expr, weight: Value) -> tuple[Value, Value, Value]:
        return weight, node.args[0], node.args[0]

    def work(self, node: Expr) -> float:
        return node.size


class _Divide(Elementwise):
    def form(self, node: Expr, affine: Any) -> Any:
        return affine.over(affine.operand(node.args[0]), node.args[1])

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        yield node.args[0], divide(weight, node.args[1])


class _Where(Elementwise):
    def __call__(self, *args: Value) -> Value:
        condition = args[0]
        if not symbolic(condition) and symbolic(*args) and condition.all() == condition.any():
            shape = np.broadcast_shapes(*(a.shape if symbolic(a) else np.shape(a) for a in args))
            taken = args[1 if condition.any() else 2]
            return moves.broadcast(taken if symbolic(taken) else np.asarray(taken), shape)
        return super().__call__(*args)

    def worth_following(self, node: Expr) -> bool:
        return bool(node.shape) and not symbolic(node.args[0])

    def form(self, node: Expr, affine: Any) -> Any:
        condition, a, b = node.args
        return affine.masked(a, condition) + affine.masked(b, logical_not(condition))

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        condition, a, b = node.args
        yield a, where(condition, weight, np.zeros(()))
        yield b, where(condition, np.zeros(()), weight)

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        positions, condition = super().reads(node, operand, at), node.args[0]
        if symbolic(condition):
            return positions
        chosen = condition.reshape(-1)[super().reads(node, 0, at)] != 0
        return np.where(chosen == (operand == 1), positions, -1)


class _Check(Elementwise):
    """The value where a condition holds, and `otherwise` where it does not."""

    def __init__(self, otherwise: float, name: str) -> None:
        super().__init__(name, lambda value, holds: np.where(holds, value, otherwise))
        self.passes, self.held, self.keeps_nonzero = 2, 1, True

    def value(self, node: Expr, *operands: Array) -> Array:
        value, holds = operands
        if holds.all() and symbolic(node.args[0]) and value.shape[1:] == node.shape:
            return value
        return self.function(value, holds)

    def worth_following(self, node: Expr) -> bool:
        return False

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.times(affine.operand(node.args[0]), nan_unless(np.ones(()), node.args[1]))

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        yield node.args[0], weight
        yield self(np.zeros(()), node.args[1]), np.ones(node.args[1].shape)


_KEEPS = {"keeps_positive": True, "keeps_nonzero": True}
_POSITIVE = {"positive": True, "keeps_nonzero": True}

add = _Add("a sum", np.add, passes=2, **_KEEPS)
subtract = _Add("a difference", np.subtract, passes=2, keeps_nonzero=True)
multiply = _Multiply("a product of unknowns", np.multiply, passes=2, multiplies=True, **_KEEPS)
square = _Square("a square", np.square, multiplies=True, **_POSITIVE)
divide = _Divide("a denominator", np.true_divide, passes=2, held=1, **_KEEPS)
where = _Where("the condition of a switch", np.where, passes=2, held=0, smoothness=JUMPS)
rejected_unless = _Check(-np.inf, "a parameter check")
nan_unless = _Check(np.nan, "an assertion")


def _softplus(x: Array) -> Array:
    if np.max(x, initial=0) < _NO_OVERFLOW:
        return np.log1p(np.exp(x))
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _log1mexp(x: Array) -> Array:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _clip(x: Array, low: Array, high: Array) -> Array:
    """Unlike NumPy's, PyTensor's lower bound wins where the two cross."""
    if np.all(low <= high):
        return np.clip(x, low, high)
    return np.where(x < low, low, np.where(x > high, high, x))


def _comparison(name: str, function: Callable[..., Array]) -> Function:
    orders = function in (np.greater, np.greater_equal, np.less, np.less_equal)
    return Function(name, function, smoothness=JUMPS, compares=True, positive=True, orders=orders)


exp = _Vectorised("exp", np.exp, compiled=exponentials.exp, explodes=True, **_POSITIVE)
expm1 = Function("expm1", np.expm1, explodes=True, keeps_nonzero=True)
sqrt = Function("sqrt", np.sqrt, **_POSITIVE)
power = Function("a power", np.power, **_KEEPS)
exponential = Function("an unknown power", np.power, explodes=True, **_KEEPS)
reciprocal = Function("reciprocal", lambda x: 1 / x, **_KEEPS)
sigmoid = Function("sigmoid", special.expit, **_POSITIVE)
softplus = _Vectorised("softplus", _softplus, compiled=exponentials.softplus, **_POSITIVE)
log1mexp = Function("log1mexp", _log1mexp)
logaddexp = Function("logaddexp", np.logaddexp)
tanh = Function("tanh", np.tanh)
erf = Function("erf", special.erf)
erfc = Function("erfc", special.erfc, **_POSITIVE)
absolute = Function("abs", np.abs, smoothness=KINKS, **_POSITIVE)
sign = Function("sign", np.sign, smoothness=JUMPS, keeps_positive=True)
clip = Function("clip", _clip, smoothness=KINKS)
to_float = Function("a cast to float", lambda x: x.astype(float), keeps_positive=True)
to_integer = Function("a cast to an integer", lambda x: x.astype(np.int64), smoothness=JUMPS)
equal = _comparison("a test of equality", np.equal)
not_equal = _comparison("a test of inequality", np.not_equal)
is_above = _comparison("a comparison", np.greater)
logical_not = _comparison("not", np.logical_not)
logical_and = _comparison("and", np.logical_and)


def negative(x: Value) -> Value:
    return multiply(x, np.array(-1))
