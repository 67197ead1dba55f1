"""Primitives that only move elements, and the constant sparse map that undoes a gather."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from pymc_exact.detector.graph.black_boxes import opaque
from pymc_exact.detector.graph.expr import JUMPS, SMOOTH, Expr, Pick, Primitive, Value, symbolic
from pymc_exact.limits import MAX_COEFFICIENTS
from pymc_exact.utils.arrays import Array, distinct

type Adjoints = Iterator[tuple[Value, Value]]

_SHORT_TABLE = (
    MAX_COEFFICIENTS + 1
)  # elements that may all be coefficients, however few are looked up


class Move(Primitive):
    """Each element of the result is a copy of one element of an operand."""

    passes, smoothness, keeps_positive, keeps_nonzero = 2, SMOOTH, True, True

    def origins(self, node: Expr, at: Array) -> Array:
        """The position of some elements among the flattened, joined operands."""
        raise NotImplementedError

    def worth_following(self, node: Expr) -> bool:
        return bool(node.shape)

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        own = self.origins(node, at) - sum(arg.size for arg in node.args[:operand])
        return np.where((own >= 0) & (own < node.args[operand].size), own, -1)[:, None]

    def select(self, node: Expr, at: Array, pick: Pick) -> tuple[Value, Array]:
        used, place = distinct(self.origins(node, at))
        ends = np.cumsum([0] + [arg.size for arg in node.args])
        cuts = used.searchsorted(ends)
        parts = [
            pick(arg, used[first:last] - start)
            for arg, start, first, last in zip(node.args, ends, cuts, cuts[1:], strict=False)
            if last > first
        ]
        return gather(parts, place), np.arange(len(at))


class _Reshape(Move):
    name = "a reshape"

    def value(self, node: Expr, *operands: Array) -> Array:
        return operands[0].reshape(len(operands[0]), *node.shape)

    def work(self, node: Expr) -> float:
        return 0

    def origins(self, node: Expr, at: Array) -> Array:
        return at

    def worth_following(self, node: Expr) -> bool:
        return True

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.operand(node.args[0]).reshape(node.shape)

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        yield node.args[0], reshape(weight, node.args[0].shape)

    def rebuilt(self, node: Expr, operands: Sequence[Value]) -> Value:
        return reshape(operands[0], node.shape)


class _Transpose(Move):
    name = "a transpose"

    def value(self, node: Expr, *operands: Array) -> Array:
        return operands[0].transpose(0, *(axis + 1 for axis in node.info))

    def origins(self, node: Expr, at: Array) -> Array:
        index = np.unravel_index(at, node.shape)
        return np.ravel_multi_index([index[k] for k in np.argsort(node.info)], node.args[0].shape)

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.operand(node.args[0]).transpose(node.info)

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        yield node.args[0], transpose(weight, np.argsort(node.info).tolist())

    def rebuilt(self, node: Expr, operands: Sequence[Value]) -> Value:
        return transpose(operands[0], node.info)


class _Broadcast(Move):
    name = "a broadcast"

    def value(self, node: Expr, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], (len(operands[0]), *node.shape))

    def work(self, node: Expr) -> float:
        return 0

    def origins(self, node: Expr, at: Array) -> Array:
        return before_broadcast(at, node.shape, node.args[0].shape)

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.operand(node.args[0]).broadcast(node.shape)

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        yield node.args[0], weight

    def rebuilt(self, node: Expr, operands: Sequence[Value]) -> Value:
        return broadcast(operands[0], node.shape)


class _Gather(Move):
    """`info` has each element's position among the flattened, joined operands."""

    name = "a lookup"

    def value(self, node: Expr, *operands: Array) -> Array:
        if len(operands) == 1:
            return operands[0].reshape(len(operands[0]), -1).take(node.info, axis=1)
        count = next(len(a) for v, a in zip(node.args, operands, strict=True) if symbolic(v))
        rows = [
            a.reshape(count, -1) if symbolic(v) else np.broadcast_to(a.ravel(), (count, v.size))
            for v, a in zip(node.args, operands, strict=True)
        ]
        return np.concatenate(rows, axis=1).take(node.info, axis=1)

    def origins(self, node: Expr, at: Array) -> Array:
        return node.info.reshape(-1)[at]

    def worth_following(self, node: Expr) -> bool:
        return sum(arg.size for arg in node.args) <= max(_SHORT_TABLE, 2 * node.size)

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.joined(node.args).take(node.info)

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        ends = np.cumsum([0] + [arg.size for arg in node.args])
        flat = scatter(weight, node.info, [ends[-1]])
        for arg, start, end in zip(node.args, ends, ends[1:], strict=False):
            yield arg, reshape(index(flat, np.s_[start:end]), arg.shape)

    def rebuilt(self, node: Expr, operands: Sequence[Value]) -> Value:
        return gather(operands, node.info)


class _Take(Primitive):
    """A lookup in a flat table, at positions that are themselves unknown."""

    name, passes, held, smoothness = "an index", 1, 1, JUMPS

    def value(self, node: Expr, *operands: Array) -> Array:
        table, at = operands
        table = np.broadcast_to(table, (len(at), node.args[0].size))
        flat = at.reshape(len(at), -1).astype(int)
        return np.take_along_axis(table, flat, axis=1).reshape(at.shape)

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.chosen(*node.args).reshape(node.shape)

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        return at[:, None] if operand else super().reads(node, operand, at)

    def select(self, node: Expr, at: Array, pick: Pick) -> tuple[Value, Array]:
        table, positions = node.args
        found = gather([pick(table, np.arange(table.size))], pick(positions, at))
        return found, np.arange(len(at))


class _SparseMap(Primitive):
    """`info` is a constant CSR matrix, which multiplies the flattened operand."""

    name, passes, smoothness, keeps_nonzero = "a sparse product", 2, SMOOTH, True

    def value(self, node: Expr, *operands: Array) -> Array:
        count = len(operands[0])
        return (node.info @ operands[0].reshape(count, -1).T).T.reshape(count, *node.shape)

    def worth_following(self, node: Expr) -> bool:
        return bool(node.shape)

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.operand(node.args[0]).mapped(node.info).reshape(node.shape)

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Adjoints:
        yield node.args[0], linear(node.info.T, weight, node.args[0].shape)

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        return padded_columns(node.info[at])

    def select(self, node: Expr, at: Array, pick: Pick) -> tuple[Value, Array]:
        rows = node.info[at]
        used, place = distinct(rows.indices)
        matrix = scipy.sparse.csr_array((rows.data, place, rows.indptr), (len(at), len(used)))
        return linear(matrix, pick(node.args[0], used), [len(at)]), np.arange(len(at))


RESHAPE, TRANSPOSE, BROADCAST, GATHER = _Reshape(), _Transpose(), _Broadcast(), _Gather()
_TAKE, _SPARSE_MAP = _Take(), _SparseMap()


def padded_columns(matrix: scipy.sparse.csr_array) -> Array:
    """The columns in use in each row, padded with -1."""
    counts = np.diff(matrix.indptr)
    filled = np.arange(counts.max(initial=1)) < counts[:, None]
    columns = np.full(filled.shape, -1)
    columns[filled] = matrix.indices
    return columns


def before_broadcast(at: Array, shape: Sequence[int], own: Sequence[int]) -> Array:
    """Flat positions in an array of shape `own`, given those after stretching it to `shape`."""
    if tuple(own) == tuple(shape):
        return at
    if math.prod(own) == 1:
        return np.zeros_like(at)
    return np.ravel_multi_index(np.unravel_index(at, shape), own, mode="clip")


def reshape(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(map(int, shape))
    if -1 in shape:
        rest = -math.prod(shape)
        shape = tuple(x.size // max(rest, 1) if n == -1 else n for n in shape)
    if shape == x.shape:
        return x
    if not symbolic(x):
        return x.reshape(shape)
    if math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {x.shape} into {shape}")
    return reshape(x.args[0], shape) if x.op is RESHAPE else Expr(RESHAPE, [x], shape)


def padded(x: Value, ndim: int) -> Value:
    """With leading axes of length one added."""
    return x if x.ndim >= ndim else reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    axes = tuple(axis % x.ndim for axis in axes)
    shape = [x.shape[axis] for axis in axes]
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Expr(TRANSPOSE, [x], shape, axes) if symbolic(x) else x.transpose(axes)


def moveaxis(x: Value, source: int, target: int) -> Value:
    axes = list(range(x.ndim))
    axes.insert(target % x.ndim, axes.pop(source))
    return transpose(x, axes)


def swap(x: Value) -> Value:
    """The matrix transpose."""
    return moveaxis(x, -1, -2)


def broadcast(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(map(int, shape))
    x = padded(x, len(shape))
    if x.shape == shape:
        return x
    if not symbolic(x):
        return np.broadcast_to(x, shape)
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    return Expr(BROADCAST, [x], shape)


def gather(sources: Sequence[Value], positions: Value) -> Value:
    """Pick elements by their positions in the flattened, joined sources."""
    if symbolic(positions):
        table = gather(sources, np.arange(sum(source.size for source in sources)))
        return Expr(_TAKE, [table, positions], positions.shape)
    if symbolic(*sources):
        sources, positions = _direct(sources, positions)
    if not symbolic(*sources):
        flat = [source.reshape(-1) for source in sources]
        return np.asarray((np.concatenate(flat) if flat[1:] else flat[0])[positions])
    whole = len(sources) == 1 and sources[0].size == positions.size
    if whole and (positions.reshape(-1) == np.arange(positions.size)).all():
        return reshape(sources[0], positions.shape)
    return Expr(GATHER, sources, positions.shape, positions)


def _direct(sources: Sequence[Value], positions: Array) -> tuple[list[Value], Array]:
    """Look through an earlier gather, and drop the sources that nothing is taken from.

    So an element of `stack([a, b])` depends on only one of them.
    """
    sources = [s.args[0] if symbolic(s) and s.op is RESHAPE else s for s in sources]
    if len(sources) == 1 and sources[0].op is GATHER:
        sources, positions = list(sources[0].args), sources[0].info.reshape(-1)[positions]
    if len(sources) > 1 and positions.size:
        sizes = np.array([source.size for source in sources])
        owner = sizes.cumsum().searchsorted(positions, side="right")
        used = np.bincount(owner.reshape(-1), minlength=len(sizes)) > 0
        positions = positions - np.cumsum(sizes * ~used)[owner]
        sources = list(itertools.compress(sources, used))
    return sources, np.asarray(positions)


def rearrange(
    move: Callable[..., Array],
    sources: Sequence[Value],
    indices: Sequence[Value] = (),
    dtypes: Sequence[Any] = (),
) -> Value:
    """Any function that only moves data: run it on positions, and gather.

    `move` takes the sources and then the indices, which have these `dtypes` if they are
    unknown. It may fill places with zeros.
    """
    if not symbolic(*sources, *indices):
        return np.asarray(move(*sources, *indices))
    ends = np.cumsum([1] + [source.size for source in sources])
    labels = [
        np.arange(start, start + source.size).reshape(source.shape)
        for start, source in zip(ends, sources, strict=False)
    ]
    zero = np.zeros(1, bool)  # which takes on the dtype of whatever it is joined to
    if symbolic(*indices):
        kinds = [int] * len(labels) + list(dtypes)
        (at,) = opaque("an index", lambda *a: [move(*a)], [*labels, *indices], kinds)
        if not at.size:
            raise NotImplementedError("the shape of a slice depends on an unknown")
        return gather([zero, *sources], at)
    at = np.asarray(move(*labels, *indices)).astype(np.intp, copy=False)
    if at.all():
        return gather(sources, np.asarray(at - 1))
    return gather([zero, *sources], at)


def index(x: Value, key: Any) -> Value:
    """`x[key]` for a constant key."""
    return rearrange(lambda a: a[key], [x])


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    return rearrange(lambda *a: np.concatenate(a, axis), values)


def stack(values: Sequence[Value]) -> Value:
    return rearrange(lambda *a: np.stack(a), values)


def diagonal(x: Value) -> Value:
    return rearrange(lambda a: a.diagonal(0, -2, -1), [x])


def linear(matrix: Any, x: Value, shape: Sequence[int]) -> Value:
    """A constant sparse matrix times the flattened value."""
    matrix = scipy.sparse.csr_array(matrix, dtype=float)
    if not symbolic(x):
        return (matrix @ x.reshape(-1)).reshape(shape)
    return Expr(_SPARSE_MAP, [x], shape, matrix)


def scatter(x: Value, positions: Array, shape: Sequence[int]) -> Value:
    """Zeros of a shape, with each element of x added at its flat position."""
    count = positions.size
    entries = np.ones(count), (positions.reshape(-1), np.arange(count))
    matrix = scipy.sparse.coo_array(entries, (math.prod(shape), count))
    return linear(matrix, broadcast(x, positions.shape), shape)


def unmoved(x: Value) -> tuple[list[Value], Array]:
    """The values that x merely rearranges, and each element's position among them, joined."""
    if not (symbolic(x) and isinstance(x.op, Move)):
        return [x], np.arange(x.size).reshape(x.shape)
    sources, positions, start = list[Value](), [], 0
    for found, at in map(unmoved, x.args):
        positions.append(start + at.reshape(-1))
        sources, start = sources + found, start + sum(source.size for source in found)
    return sources, np.concatenate(positions)[x.op.origins(x, np.arange(x.size))].reshape(x.shape)
