"""Primitives that work along axes: sums, matrix products, solves and other functions."""

import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from pymc_exact.detector.graph import elementwise, moves
from pymc_exact.detector.graph.expr import (
    JUMPS,
    KINKS,
    SMOOTH,
    Expr,
    Pick,
    Primitive,
    Value,
    rewritten,
    symbolic,
)
from pymc_exact.detector.graph.moves import Adjoints
from pymc_exact.gaussian import stacked
from pymc_exact.limits import MAX_COEFFICIENTS
from pymc_exact.utils.arrays import Array, distinct

_SHORT = 32  # terms of a sum of functions of θ that may each be a coefficient
_LARGE_PRODUCT = 1000  # elements, past which a matrix product beats forming them
_FLOPS = 30  # that LAPACK does in a nanosecond


class Batched(Primitive):
    """A function of each operand's last `core[0]` axes, with `core[1]` axes in its result."""

    def __init__(
        self, name: str, function: Callable[..., Array], core: tuple[int, int], **traits: Any
    ) -> None:
        self.name, self.function, self.core, self.smoothness = name, function, core, SMOOTH
        vars(self).update(traits)

    def __call__(self, x: Value) -> Value:
        if not symbolic(x):
            return np.asarray(self.function(x))
        return Expr(self, [x], x.shape[: x.ndim - self.core[0] + self.core[1]])

    def value(self, node: Expr, *operands: Array) -> Array:
        return self.function(*operands)

    def work(self, node: Expr) -> float:
        size = node.args[0].size
        return size + (size * node.args[0].shape[-1] / _FLOPS if self.core[0] == 2 else 0)

    def _cores(self, node: Expr, arg: Value, batches: Array) -> Array:
        """An operand's positions for some members of the batch, (batches, *core shape)."""
        depth = arg.ndim - self.core[0]
        core = np.arange(math.prod(arg.shape[depth:]))
        own = moves.before_broadcast(batches, node.shape[:depth], arg.shape[:depth])
        return (own[:, None] * len(core) + core).reshape(len(batches), *arg.shape[depth:])

    def _result_size(self, node: Expr) -> int:
        return math.prod(node.shape[node.ndim - self.core[1] :])

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        size = self._result_size(node)
        batches = at[:1] * 0 if size == node.size else at // size
        return self._cores(node, node.args[operand], batches).reshape(len(batches), -1)

    def select(self, node: Expr, at: Array, pick: Pick) -> tuple[Value, Array]:
        size = self._result_size(node)
        batches, place = distinct(at // size)
        operands = [pick(arg, self._cores(node, arg, batches)) for arg in node.args]
        shape = len(batches), *node.shape[node.ndim - self.core[1] :]
        found = Expr(self, operands, shape) if symbolic(*operands) else self.function(*operands)
        return found, place * size + at % size


def _is_regression(factors: Sequence[Value], inner: int) -> bool:
    """Whether a product is of data and one vector of unknowns."""
    return [value.size for value in factors if symbolic(value)] == [inner]


class _Sum(Primitive):
    """`info` has the axes that are summed."""

    name, passes, smoothness, keeps_positive, keeps_nonzero = "a total", 2, SMOOTH, True, True

    def value(self, node: Expr, *operands: Array) -> Array:
        return operands[0].sum(tuple(axis + 1 for axis in node.info))

    def work(self, node: Expr) -> float:
        return node.args[0].size

    def worth_following(self, node: Expr) -> bool:
        (x,), inner = node.args, node.args[0].shape[node.info[0]]
        long = x.op is elementwise.multiply and _is_regression(x.args, inner)
        return bool(node.shape) and inner <= (MAX_COEFFICIENTS if long else _SHORT)

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.summed(node.args[0], node.info)

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        (x,) = node.args
        kept = [1 if axis in node.info else n for axis, n in enumerate(x.shape)]
        yield x, moves.broadcast(moves.reshape(weight, kept), x.shape)

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        shape = node.args[0].shape
        kept = [1 if axis in node.info else n for axis, n in enumerate(shape)]
        summed = [n if axis in node.info else 1 for axis, n in enumerate(shape)]
        first = np.ravel_multi_index(np.unravel_index(at, kept), shape)
        return first[:, None] + np.ravel_multi_index(np.indices(summed), shape).reshape(-1)

    def select(self, node: Expr, at: Array, pick: Pick) -> tuple[Value, Array]:
        return total(pick(node.args[0], self.reads(node, 0, at)), [1]), np.arange(len(at))


class _Contraction(Primitive):
    """A total of products, for evaluation alone. `info` has the subscripts for einsum."""

    def value(self, node: Expr, *operands: Array) -> Array:
        return np.einsum(node.info, *operands, optimize=True)

    def work(self, node: Expr) -> float:
        return 3 * (node.size + sum(arg.size for arg in node.args if symbolic(arg)))


def contracted(values: Sequence[Value]) -> list[Value]:
    """The same values, without the large products that are only formed to be summed."""

    def fused(node: Expr, operands: list[Value]) -> Value | None:
        if node.op is not SUM or (x := operands[0]).op is not elementwise.multiply:
            return None
        if x.size < _LARGE_PRODUCT or min(arg.size for arg in x.args) == 1:
            return None
        letters = string.ascii_lowercase[: x.ndim]
        own = [
            "N" * symbolic(a) + "".join(itertools.compress(letters, np.array(a.shape) > 1))
            for a in x.args
        ]
        kept = [c for k, c in enumerate(letters) if k not in node.info and x.shape[k] > 1]
        squeezed = [moves.reshape(a, [n for n in a.shape if n > 1]) for a in x.args]
        squeezed = [a if symbolic(a) else a.astype(float) for a in squeezed]
        shape = [n for n in node.shape if n > 1]
        found = Expr(_Contraction(), squeezed, shape, f"{','.join(own)}->N{''.join(kept)}")
        return None if all(map(symbolic, x.args)) else moves.reshape(found, node.shape)

    return rewritten(values, fused)


class _Cumsum(Batched):
    def form(self, node: Expr, affine: Any) -> Any:
        return affine.accumulated(node.args[0])


class _MatMul(Primitive):
    name, passes, multiplies = "a matrix product of unknowns", 2, True
    smoothness, keeps_nonzero = SMOOTH, True

    def value(self, node: Expr, *operands: Array) -> Array:
        a, b = operands
        if a.shape[-1] == 1:
            return a * b
        if a.ndim == 2 and b.ndim == 3 and b.shape[-1] == 1:
            return (b[:, :, 0] @ a.T)[:, :, None]  # one product for the whole batch
        return a @ b

    def work(self, node: Expr) -> float:
        return node.size * (1 + 2 * node.args[0].shape[-1] / _FLOPS)

    def worth_following(self, node: Expr) -> bool:
        inner = node.args[0].shape[-1]
        return inner <= (MAX_COEFFICIENTS if _is_regression(node.args, inner) else _SHORT)

    def form(self, node: Expr, affine: Any) -> Any:
        a, b = node.args
        if affine.is_factor(a, b):
            return affine.premultiplied(a, affine.operand(b))
        return affine.premultiplied(moves.swap(b), affine.operand(a).swapped()).swapped()

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        a, b = node.args
        yield (b, matmul(moves.swap(a), weight)) if held[0] else (a, matmul(weight, moves.swap(b)))

    def factors(self, node: Expr, weight: Value) -> tuple[Value, Value, Value]:
        left, right = node.args[0], moves.swap(node.args[1])
        return (
            moves.reshape(weight, (*weight.shape, 1)),
            moves.reshape(left, (*left.shape[:-1], 1, left.shape[-1])),
            moves.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:])),
        )

    def _lines(self, node: Expr, at: Array) -> tuple[Array, Array]:
        """The row of the left operand, and the column of the right, behind each element."""
        (a, b), (rows, columns) = node.args, node.shape[-2:]
        batch, inner = at // (rows * columns), np.arange(a.shape[-1])
        left, right = (moves.before_broadcast(batch, node.shape[:-2], v.shape[:-2]) for v in (a, b))
        return (
            (left * rows + at // columns % rows)[:, None] * len(inner) + inner,
            (right[:, None] * len(inner) + inner) * columns + (at % columns)[:, None],
        )

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        other = node.args[1 - operand]
        alike = node.args[operand].size == node.args[0].shape[-1]  # it is a single line
        if alike and (symbolic(other) or other.all()):
            return self._lines(node, at[:1])[operand]
        lines = self._lines(node, at)
        if symbolic(other):
            return lines[operand]
        # A constant zero, as in a matrix of indicators, reads nothing.
        used = scipy.sparse.csr_array(other.reshape(-1)[lines[1 - operand]] != 0)
        columns = moves.padded_columns(used)
        return np.where(columns < 0, -1, np.take_along_axis(lines[operand], columns, axis=1))

    def select(self, node: Expr, at: Array, pick: Pick) -> tuple[Value, Array]:
        lines, every = self._lines(node, at), np.arange(len(at))
        for own, other in ((0, 1), (1, 0)):
            if not symbolic(node.args[other]):
                weights = node.args[other].reshape(-1)[lines[other]]
                if weights.all() and (lines[own] == lines[own][0]).all():
                    return matmul(weights, pick(node.args[own], lines[own][:1].T)), every
                rows, terms = np.nonzero(weights)
                used, place = distinct(lines[own][rows, terms])
                matrix = scipy.sparse.coo_array(
                    (weights[rows, terms], (rows, place)), (len(at), len(used))
                )
                return moves.linear(matrix, pick(node.args[own], used), [len(at)]), every
        return total(elementwise.multiply(*map(pick, node.args, lines, strict=True)), [1]), every


class _Solve(Batched):
    def form(self, node: Expr, affine: Any) -> Any:
        return affine.solved(self, *node.args)

    def __call__(self, a: Value, b: Value) -> Value:  # type: ignore[override]
        if not symbolic(a, b):
            return self.function(a, b)
        if self is recur:
            return Expr(self, [a, b], b.shape)
        a, b, shape = _stacked(a, b)
        return Expr(self, [a, b], shape)


SUM, MATMUL = _Sum(), _MatMul()


def total(x: Value, axes: Sequence[int] | None = None) -> Value:
    """The sum over some axes, or over all."""
    axes = tuple(range(x.ndim) if axes is None else sorted(a % x.ndim for a in axes))
    if not symbolic(x):
        return np.asarray(x.sum(axes))
    shape = [n for axis, n in enumerate(x.shape) if axis not in axes]
    if all(x.shape[axis] == 1 for axis in axes):
        return moves.reshape(x, shape)
    return Expr(SUM, [x], shape, axes)


def reduced(op: Batched, x: Value, axes: Sequence[int]) -> Value:
    """A reduction of the last axis, applied to any axes."""
    gone = [axis % x.ndim for axis in axes]
    kept = [axis for axis in range(x.ndim) if axis not in gone]
    shape = *(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in gone)
    return op(moves.reshape(moves.transpose(x, kept + gone), shape))


def _stacked(a: Value, b: Value) -> tuple[Value, Value, tuple[int, ...]]:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} do not align")
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*stack, a.shape[-2], b.shape[-1])
    return moves.padded(a, len(shape)), moves.padded(b, len(shape)), shape


def matmul(a: Value, b: Value) -> Value:
    """The product of two stacks of matrices."""
    if not symbolic(a, b):
        return a @ b
    a, b, shape = _stacked(a, b)
    return Expr(MATMUL, [a, b], shape)


def _solve_general(a: Array, b: Array) -> Array:
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        return stacked.or_nan(np.linalg.inv, a) @ b


def _recur(band: Array, drive: Array) -> Array:
    """y[i] = drive[i] + Σ_k band[i, k]·y[i - k - 1], for each column of the drive."""
    stack = np.broadcast_shapes(band.shape[:-2], drive.shape[:-2])
    bands = np.broadcast_to(band, (*stack, *band.shape[-2:]))
    out = np.array(np.broadcast_to(drive, (*stack, *drive.shape[-2:])), float)
    for at in np.ndindex(stack):
        upper = np.concatenate([-bands[at][:, ::-1], np.ones((band.shape[-2], 1))], 1)
        out[at] = scipy.linalg.lapack.dtbtrs(upper.T, out[at], trans="T", diag="U")[0]
    return out


def _logsumexp(x: Array) -> Array:
    top = x.max(axis=-1, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0)
    return np.log(np.exp(x - top[..., None]).sum(axis=-1)) + top


_LINEAR_SOLVE: dict[str, Any] = {"core": (2, 2), "passes": 1, "held": 0, "keeps_nonzero": True}
solve = _Solve("the matrix of a solve", _solve_general, **_LINEAR_SOLVE)
solve_lower = _Solve("the matrix of a triangular solve", stacked.solve_lower, **_LINEAR_SOLVE)
recur = _Solve("the coefficients of a recursion", _recur, **_LINEAR_SOLVE)

cumsum = _Cumsum("a running sum", lambda x: x.cumsum(-1), (1, 1), passes=1, keeps_nonzero=True)
cumprod = Batched("a running product", lambda x: x.cumprod(-1), (1, 1))
product = Batched("a product of elements", lambda x: x.prod(-1), (1, 0))
largest = Batched("a maximum", lambda x: x.max(-1), (1, 0), smoothness=KINKS)
smallest = Batched("a minimum", lambda x: x.min(-1), (1, 0), smoothness=KINKS)
all_true = Batched("all", lambda x: x.all(-1), (1, 0), smoothness=JUMPS, compares=True)
any_true = Batched("any", lambda x: x.any(-1), (1, 0), smoothness=JUMPS, compares=True)
logsumexp = Batched("logsumexp", _logsumexp, (1, 0))
cholesky = Batched("a Cholesky factor", stacked.cholesky, (2, 2), keeps_nonzero=True)
"""The lower factor, read from the lower triangle. NaN if there is none."""
inverse = Batched("a matrix inverse", lambda x: stacked.or_nan(np.linalg.inv, x), (2, 2))
determinant = Batched("a determinant", np.linalg.det, (2, 0))
