"""Arithmetic and linear algebra on values that may be constants or expressions.

The `op` of a step says what the detector may assume about it. "map", "function" and
"opaque" steps are not linear in anything; their `info` names them for the modeller.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Expr, Value, symbolic
from pymc_exact.gaussian import arrays
from pymc_exact.gaussian.arrays import Array


def _elementwise(op: str, fn: Any, args: Sequence[Value], label: Any = None) -> Value:
    if not symbolic(*args):
        return np.asarray(fn(*args))
    args = [arg if symbolic(arg) else np.asarray(arg) for arg in args]
    shapes = {arg.shape for arg in args}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()
    return Expr(op, [ex.padded(arg, len(shape)) for arg in args], shape, fn, label)


def add(a: Value, b: Value) -> Value:
    return _elementwise("add", np.add, [a, b])


def subtract(a: Value, b: Value) -> Value:
    return _elementwise("subtract", np.subtract, [a, b])


def multiply(a: Value, b: Value) -> Value:
    return square(a) if a is b else _elementwise("multiply", np.multiply, [a, b])


def divide(a: Value, b: Value) -> Value:
    return _elementwise("divide", np.true_divide, [a, b])


def square(a: Value) -> Value:
    return apply("a square", np.square, a, op="square")


def where(condition: Value, a: Value, b: Value) -> Value:
    return _elementwise("where", np.where, [condition, a, b], "a switch")


def checked(value: Value, holds: Value, otherwise: float) -> Value:
    """The value where a scalar condition holds, and `otherwise` where it does not."""

    def check(a: Array, condition: Array) -> Array:
        return np.where(condition, a, otherwise)

    return _elementwise("check", check, [value, holds], otherwise)


def apply(label: str, fn: Callable[..., Array], *args: Value, op: str = "map") -> Value:
    """A nonlinear elementwise function."""
    unknown = [arg for arg in args if symbolic(arg)]
    if len(unknown) == 1 and all(symbolic(arg) or np.size(arg) == 1 for arg in args):
        # f(x[i]) is f(x)[i], which is shorter and does not vary with the data rows.
        (x,) = unknown
        moved = x.op in ("gather", "broadcast") and len(x.args) == 1
        moved = moved and x.args[0].size <= max(x.size, 32)
        if moved and all(arg is x or np.ndim(arg) <= x.ndim for arg in args):
            inner = [x.args[0] if arg is x else np.reshape(arg, ()) for arg in args]
            return Expr(x.op, [apply(label, fn, *inner, op=op)], x.shape, x.fn, x.info)
    return _elementwise(op, fn, args, label)


def log(a: Value) -> Value:
    return apply("log", np.log, a)


def function(label: str, fn: Any, args: Sequence[Value], shape: Sequence[int]) -> Value:
    """A nonlinear function that broadcasts over leading axes."""
    if not symbolic(*args):
        return np.asarray(fn(*args))
    return Expr("function", args, shape, fn, label)


def total(x: Value, axes: Sequence[int] | None = None) -> Value:
    """The sum over some axes, or over all."""
    axes = tuple(range(x.ndim) if axes is None else sorted(a % x.ndim for a in axes))
    if not symbolic(x):
        return np.asarray(x.sum(axes))
    shape = [n for axis, n in enumerate(x.shape) if axis not in axes]
    if all(x.shape[axis] == 1 for axis in axes):
        return ex.reshape(x, shape)
    batched = tuple(axis + 1 for axis in axes)
    return Expr("sum", [x], shape, lambda a: a.sum(batched), axes)


def cumsum(x: Value) -> Value:
    """The running sum along the last axis."""
    if not symbolic(x):
        return x.cumsum(-1)
    return Expr("cumsum", [x], x.shape, lambda a: a.cumsum(-1))


def swap(x: Value) -> Value:
    """The matrix transpose."""
    return ex.moveaxis(x, -1, -2)


def diagonal(x: Value) -> Value:
    return ex.rearrange(lambda a: a.diagonal(0, -2, -1), [x])


def _stacked(a: Value, b: Value) -> tuple[Value, Value, tuple[int, ...]]:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} do not align")
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*stack, a.shape[-2], b.shape[-1])
    return ex.padded(a, len(shape)), ex.padded(b, len(shape)), shape


def _product(a: Array, b: Array) -> Array:
    if a.shape[-1] == 1:
        return a * b
    if a.ndim == 2 and b.ndim == 3 and b.shape[-1] == 1:
        return (b[:, :, 0] @ a.T)[:, :, None]  # one product for the whole batch
    return a @ b


def matmul(a: Value, b: Value) -> Value:
    """The product of two stacks of matrices."""
    if not symbolic(a, b):
        return a @ b
    a, b, shape = _stacked(a, b)
    return Expr("matmul", [a, b], shape, _product)


def linear(matrix: Any, x: Value, shape: Sequence[int]) -> Value:
    """A constant sparse matrix times the flattened value."""
    matrix = scipy.sparse.csr_array(matrix, dtype=float)
    if not symbolic(x):
        return (matrix @ x.reshape(-1)).reshape(shape)

    def evaluate(a: Array) -> Array:
        return (matrix @ a.reshape(len(a), -1).T).T.reshape(len(a), *shape)

    return Expr("linear", [x], shape, evaluate, matrix)


def scatter(x: Value, positions: Array, shape: Sequence[int]) -> Value:
    """Zeros of a shape, with each element of x added at its flat position."""
    count = positions.size
    entries = np.ones(count), (positions.reshape(-1), np.arange(count))
    matrix = scipy.sparse.coo_array(entries, (int(np.prod(shape)), count))
    return linear(matrix, ex.broadcast(x, positions.shape), shape)


def cholesky(x: Value) -> Value:
    """The lower factor, read from the lower triangle. NaN if there is none."""
    return function("Cholesky", arrays.cholesky, [x], x.shape)


def inverse(x: Value) -> Value:
    invert = lambda a: arrays.or_nan(np.linalg.inv, a)  # noqa: E731
    return function("a matrix inverse", invert, [x], x.shape)


def solve(a: Value, b: Value, kind: str = "general") -> Value:
    """A⁻¹B. A is "general", "lower", or the "band" of a recurrence (see below)."""
    solver = _SOLVERS[kind]
    if not symbolic(a, b):
        return solver(a, b)
    if kind == "band":
        return Expr("solve", [a, b], b.shape, solver, kind)
    a, b, shape = _stacked(a, b)
    return Expr("solve", [a, b], shape, solver, kind)


def _solve_general(a: Array, b: Array) -> Array:
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        return arrays.or_nan(np.linalg.inv, a) @ b


def _recur(band: Array, drive: Array) -> Array:
    """y[i] = drive[i] + Σ_k band[i, k]·y[i - k - 1], for each column of the drive."""
    stack = np.broadcast_shapes(band.shape[:-2], drive.shape[:-2])
    bands = np.broadcast_to(band, (*stack, *band.shape[-2:]))
    out = np.array(np.broadcast_to(drive, (*stack, *drive.shape[-2:])), float)
    for at in np.ndindex(stack):
        upper = np.concatenate([-bands[at][:, ::-1], np.ones((band.shape[-2], 1))], 1)
        out[at] = scipy.linalg.lapack.dtbtrs(upper.T, out[at], trans="T", diag="U")[0]
    return out


_SOLVERS: dict[str, Callable[[Array, Array], Array]] = {
    "general": _solve_general,
    "lower": arrays.solve_lower,
    "band": _recur,
}
