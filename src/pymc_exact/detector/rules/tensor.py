"""Rules for shapes, indexing, reductions and products."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor import basic, elemwise, extra_ops, fft, subtensor
from pytensor.tensor import math as tensor_math
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, linalg, symbolic
from pymc_exact.detector.graph.black_boxes import out_of_range
from pymc_exact.detector.rules.registry import (
    black_box,
    cast,
    dtype_of,
    linear_in,
    moves,
    on_reals,
    perform,
    rule,
)
from pymc_exact.utils.arrays import Array


def _fixed(node: Apply, *values: Value) -> None:
    if symbolic(*values):
        raise NotImplementedError(f"the shape of {node.op} depends on an unknown")


def _as_output(node: Apply, parts: Sequence[Value]) -> list[Value]:
    dtype = dtype_of(node.outputs[0])
    return [cast(part, var, dtype) for part, var in zip(parts, node.inputs, strict=False)]


# Shapes and views


@rule(
    SpecifyShape,
    basic.TensorFromScalar,
    basic.ScalarFromTensor,
    extra_ops.CpuContiguous,
)
def _view(node: Apply, x: Value, *lengths: Any) -> Value:
    for have, want in zip(x.shape, lengths, strict=False):
        if want is not None and not symbolic(want) and have != want:
            raise ValueError(f"an array of shape {x.shape} must have length {want}")
    return x


@rule(Shape)
def _shape(node: Apply, x: Value) -> Value:
    return np.array(x.shape, np.int64)


@rule(Shape_i)
def _length(node: Apply, x: Value) -> Value:
    return np.array(x.shape[node.op.i], np.int64)


@rule(elemwise.DimShuffle)
def _dimshuffle(node: Apply, x: Value) -> Value:
    order = node.op.new_order
    kept = [axis for axis in order if axis != "x"]
    lengths = [1 if axis == "x" else x.shape[axis] for axis in order]
    if kept != sorted(kept):
        x = gr.transpose(x, kept + [a for a in range(x.ndim) if a not in kept])
    return gr.reshape(x, lengths)


@rule(Reshape)
def _reshape(node: Apply, x: Value, lengths: Value) -> Value:
    _fixed(node, lengths)
    return gr.reshape(x, lengths.reshape(-1))


@rule(basic.Alloc)
def _alloc(node: Apply, x: Value, *lengths: Value) -> Value:
    _fixed(node, *lengths)
    return gr.broadcast(x, lengths)


@rule(basic.AllocEmpty)
def _empty(node: Apply, *lengths: Value) -> Value:
    _fixed(node, *lengths)
    return np.zeros(tuple(map(int, lengths)), node.op.dtype)


# Moving data


@rule(basic.Join)
def _join(node: Apply, *parts: Value) -> Value:
    return gr.concatenate(_as_output(node, parts), node.op.axis)


@rule(basic.MakeVector)
def _vector(node: Apply, *parts: Value) -> Value:
    return gr.stack(_as_output(node, parts)) if parts else np.zeros(0, node.op.dtype)


def _key(node: Apply, indices: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(subtensor.unflatten_index_variables(indices, node.op.idx_list))


def _within(length: int, at: Array) -> Array:
    if at.size and not -length <= at.min() <= at.max() < length:
        raise out_of_range(f"its length is {length}")
    return np.asarray(at, int) % length


@rule(subtensor.Subtensor, subtensor.AdvancedSubtensor)
def _subtensor(node: Apply, x: Value, *indices: Value) -> Value:
    dtypes = list(map(dtype_of, node.inputs[1:]))
    _fixed(node, *(at for at, dtype in zip(indices, dtypes, strict=True) if dtype.kind == "b"))
    if x.ndim == len(indices) == 1 and symbolic(*indices) and list(node.op.idx_list) == [0]:
        # Each element then reads only its own index.
        wrap = functools.partial(_within, x.size)
        within = gr.Function(f"an index below {x.size}", wrap, smoothness=gr.JUMPS)
        return gr.gather([x], within(indices[0]))
    return gr.rearrange(lambda a, *at: a[_key(node, at)], [x], indices, dtypes)


@rule(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
def _write(node: Apply, x: Value, y: Value, *indices: Value) -> Any:
    op, dtypes = node.op, list(map(dtype_of, node.inputs[2:]))
    if not symbolic(x, y, *indices):
        return perform(node, x.copy(), y, *indices)

    def assign(a: Array, b: Array, *at: Array) -> Array:
        a = a.astype(np.result_type(a, b))
        a[_key(node, at)] = b
        return a

    if op.set_instead_of_inc:
        return gr.rearrange(assign, _as_output(node, [x, y]), indices, dtypes)
    accumulates = isinstance(op, subtensor.AdvancedIncSubtensor) and not op.ignore_duplicates
    accumulates = accumulates and not all(dtype.kind == "b" for dtype in dtypes)
    if dtype_of(node.outputs[0]).kind != "f" or (accumulates and symbolic(*indices)):
        return black_box(node, x, y, *indices)
    x, y = _as_output(node, [x, y])
    if accumulates:
        positions = np.arange(x.size).reshape(x.shape)[_key(node, indices)]
        return gr.add(x, gr.scatter(y, np.asarray(positions), x.shape))
    blank = np.zeros(x.shape, int)
    return gr.add(x, gr.rearrange(lambda *a: assign(blank, *a), [y], indices, dtypes))


rule(
    basic.Split,
    basic.ExtractDiag,
    basic.PermuteRowElements,
    extra_ops.Repeat,
    JoinDims,
    SplitDims,
)(moves(1))
rule(extra_ops.FillDiagonal, extra_ops.FillDiagonalOffset)(moves(2))


@rule(basic.Choose)
def _choose(node: Apply, which: Value, choices: Value) -> Value:
    move = lambda a, at: np.choose(at, a, mode=node.op.mode)  # noqa: E731
    return gr.rearrange(move, [choices], [which], [int])


# Reductions and products


def _axes(node: Apply) -> Sequence[int]:
    return range(node.inputs[0].ndim) if node.op.axis is None else node.op.axis


@rule(tensor_math.Sum)
def _sum(node: Apply, x: Value) -> Any:
    dtype, given = dtype_of(node.outputs[0]), dtype_of(node.inputs[0])
    counts = dtype == node.op.acc_dtype == "int64" and given.kind != "f"  # these cannot wrap
    if not (counts or dtype.kind == np.dtype(node.op.acc_dtype).kind == "f"):
        return black_box(node, x)
    return gr.total(cast(x, node.inputs[0], dtype), _axes(node))


_REDUCTIONS = {
    tensor_math.All: linalg.all_true,
    tensor_math.Any: linalg.any_true,
    tensor_math.Max: linalg.largest,
    tensor_math.Min: linalg.smallest,
    tensor_math.Prod: linalg.product,
}


@rule(*_REDUCTIONS)
def _reduce(node: Apply, x: Value) -> Any:
    op, dtype = _REDUCTIONS[type(node.op)], dtype_of(node.outputs[0])
    extreme = op in (linalg.largest, linalg.smallest)
    if (op is linalg.product and dtype.kind != "f") or (extreme and not x.size):
        return black_box(node, x)
    return linalg.reduced(op, x if op.compares else cast(x, node.inputs[0], dtype), _axes(node))


@rule(extra_ops.CumOp)
@on_reals
def _accumulate(node: Apply, x: Value) -> Value:
    op = gr.cumsum if node.op.mode == "add" else linalg.cumprod
    return gr.moveaxis(op(gr.moveaxis(x, node.op.axis, -1)), -1, node.op.axis)


@rule(tensor_math.Dot)
@on_reals
def _dot(node: Apply, a: Value, b: Value) -> Value:
    return gr.matmul(a, b)


rule(fft.RFFTOp, fft.IRFFTOp)(linear_in(0))
