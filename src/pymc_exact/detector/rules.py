"""How each PyTensor Op is translated into steps that the detector understands.

A rule takes the Op and its operands' values and returns the output value, or a list of
them. Rules are looked up by the Op's exact class, since a subclass may compute something
else. An Op without a rule is evaluated as a black box, and is linear in nothing.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar.basic as ps
from pytensor.graph.basic import Apply
from pytensor.tensor import basic, elemwise, extra_ops, fft, subtensor
from pytensor.tensor import math as tensor_math
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_exact.detector import algebra as al
from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Value, symbolic
from pymc_exact.gaussian.arrays import Array
from pymc_exact.limits import require_room

type Rule = Callable[..., Any]

RULES: dict[type, Rule] = {}


def rule(*classes: type) -> Callable[[Rule], Rule]:
    """Register `function(node, *operands)` for some Op classes."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(classes, function))
        return function

    return register


def perform(node: Apply, *args: Any) -> list[Any]:
    """Run a node on concrete values, without compiling it."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, list(args), storage)
    return [cell[0] for cell in storage]


def black_box(node: Apply, *args: Value) -> list[Value]:
    """The outputs of an Op about which nothing is proven."""
    dtypes = [getattr(var.type, "dtype", float) for var in node.inputs]
    return ex.opaque(str(node.op), functools.partial(perform, node), args, dtypes)


def _fixed(node: Apply, *values: Value) -> None:
    if symbolic(*values):
        raise NotImplementedError(f"the shape of {node.op} depends on an unknown")


# Elementwise operations

_ARITHMETIC: dict[type, Any] = {
    ps.Add: lambda *a: functools.reduce(al.add, a),
    ps.Mul: lambda *a: functools.reduce(al.multiply, a),
    ps.Sub: al.subtract,
    ps.TrueDiv: al.divide,
    ps.Neg: lambda a: al.multiply(a, np.array(-1)),
    ps.Sqr: al.square,
    ps.Identity: lambda a: a,
    ps.Conj: lambda a: a,
}

_VECTORISED: dict[str, Callable[..., Array]] = {
    "Clip": np.clip,
    "Softplus": lambda a: np.logaddexp(0, a),
    "Log1mexp": lambda a: np.where(a < -0.7, np.log1p(-np.exp(a)), np.log(-np.expm1(a))),
    "Reciprocal": lambda a: 1 / a,
}


def _numpy_function(op: Any, dtype: np.dtype) -> Callable[..., Array]:
    function = _VECTORISED.get(type(op).__name__)
    if function is None and (spec := getattr(op, "nfunc_spec", None)):
        module, _, name = spec[0].rpartition(".")
        function = getattr(importlib.import_module(module or "numpy"), name)
    function = function or np.vectorize(op.impl, otypes=[dtype])
    if dtype.kind == "f":
        return lambda *a: function(*[np.asarray(x, float) for x in a])
    return lambda *a: np.asarray(function(*a)).astype(dtype, copy=False)


@rule(elemwise.Elemwise)
def _elemwise(node: Apply, *args: Value) -> Any:
    op = node.op.scalar_op
    if len(node.outputs) > 1:
        return black_box(node, *args)
    if len(args) > 1 and len({arg.shape for arg in args}) > 1:
        _check_broadcast(node, args)
    dtype = np.dtype(node.outputs[0].dtype)
    real = dtype.kind == "f"
    if type(op) is ps.Switch:
        return al.where(*args)
    if type(op) is ps.Cast:
        if real and np.dtype(node.inputs[0].dtype).kind == "f":
            return args[0]
        target = float if real else dtype
        return al.apply(f"a cast to {dtype}", lambda a: a.astype(target), *args)
    if type(op) is ps.Second:
        return ex.broadcast(args[1], np.broadcast_shapes(args[0].shape, args[1].shape))
    if real and type(op) is ps.Pow and not symbolic(args[1]) and args[1].size == 1 and args[1] == 2:
        return al.square(_real(args[0], node.inputs[0]))
    if real and type(op) in _ARITHMETIC:
        return _ARITHMETIC[type(op)](*map(_real, args, node.inputs))
    if type(op) in (ps.Add, ps.Mul):
        function = _numpy_function(op, dtype)
        step = lambda a, b: function(np.asarray(a, dtype), b)  # noqa: E731
        return functools.reduce(functools.partial(al.apply, str(op), step), args)
    return al.apply(str(op).lower(), _numpy_function(op, dtype), *args)


def _real(value: Value, var: Any) -> Value:
    if not symbolic(value):
        return np.asarray(value, float)
    if var.dtype.startswith("float"):
        return value
    return al.apply("a cast to float", lambda a: a.astype(float), value)


def _check_broadcast(node: Apply, args: Sequence[Value]) -> None:
    """PyTensor stretches only the axes that are declared to have length one."""
    free = [
        {arg.shape[axis] for arg, var in zip(args, node.inputs, strict=True)
         if var.type.shape[axis] != 1}
        for axis in range(args[0].ndim)
    ]  # fmt: skip
    if any(len(lengths) > 1 for lengths in free):
        shapes = " and ".join(dict.fromkeys(str(arg.shape) for arg in args))
        raise ValueError(f"arrays of shapes {shapes} do not match")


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
        x = ex.transpose(x, kept + [a for a in range(x.ndim) if a not in kept])
    return ex.reshape(x, lengths)


@rule(Reshape)
def _reshape(node: Apply, x: Value, lengths: Value) -> Value:
    _fixed(node, lengths)
    return ex.reshape(x, lengths.reshape(-1))


@rule(basic.Alloc)
def _alloc(node: Apply, x: Value, *lengths: Value) -> Value:
    _fixed(node, *lengths)
    return ex.broadcast(x, lengths)


@rule(basic.AllocEmpty)
def _empty(node: Apply, *lengths: Value) -> Value:
    _fixed(node, *lengths)
    return np.zeros(tuple(map(int, lengths)), node.op.dtype)


# Moving data


@rule(basic.Join)
def _join(node: Apply, *parts: Value) -> Value:
    return ex.concatenate(parts, node.op.axis)


@rule(basic.MakeVector)
def _vector(node: Apply, *parts: Value) -> Value:
    return ex.stack(parts) if parts else np.zeros(0, node.op.dtype)


def _key(node: Apply, indices: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(subtensor.unflatten_index_variables(indices, node.op.idx_list))


@rule(subtensor.Subtensor, subtensor.AdvancedSubtensor)
def _subtensor(node: Apply, x: Value, *indices: Value) -> Value:
    return ex.rearrange(lambda a, *at: a[_key(node, at)], [x], indices)


@rule(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
def _write(node: Apply, x: Value, y: Value, *indices: Value) -> Any:
    def assign(a: Array, b: Array, *at: Array) -> Array:
        a = a.astype(np.result_type(a, b))
        a[_key(node, at)] = b
        return a

    if node.op.set_instead_of_inc:
        return ex.rearrange(assign, [x, y], indices)
    if not symbolic(x, y, *indices):
        return perform(node, x, y, *indices)
    repeats = not getattr(node.op, "ignore_duplicates", True)
    if not repeats:
        blank = np.zeros(x.shape, int)
        return al.add(x, ex.rearrange(lambda *a: assign(blank, *a), [y], indices))
    if symbolic(*indices):
        return black_box(node, x, y, *indices)
    positions = np.arange(x.size).reshape(x.shape)[_key(node, indices)]
    return al.add(x, al.scatter(y, positions, x.shape))


def moves(count: int | None) -> Rule:
    """The rule for an Op that only moves its first `count` operands' elements."""

    def translate(node: Apply, *args: Value) -> list[Value]:
        def output(which: int) -> Value:
            move = lambda *a: perform(node, *a)[which]  # noqa: E731
            return ex.rearrange(move, args[:count], args[count or len(args) :])

        return [output(which) for which in range(len(node.outputs))]

    return translate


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
    return ex.rearrange(move, [choices], [which])


# Reductions and products


@rule(tensor_math.Sum)
def _sum(node: Apply, x: Value) -> Value:
    return al.total(x, node.op.axis)


_REDUCERS: dict[type, Any] = {
    tensor_math.All: np.all,
    tensor_math.Any: np.any,
    tensor_math.Max: np.max,
    tensor_math.Min: np.min,
    tensor_math.Prod: np.prod,
}


@rule(*_REDUCERS)
def _reduce(node: Apply, x: Value) -> Value:
    axes = range(x.ndim) if node.op.axis is None else node.op.axis
    behind = tuple(axis % x.ndim - x.ndim for axis in axes)
    kept = [n for axis, n in enumerate(x.shape) if axis - x.ndim not in behind]
    reducer = _REDUCERS[type(node.op)]
    label = f"{reducer.__name__} over axes {behind}"
    return al.function(label, lambda a: reducer(a, axis=behind), [x], kept)


@rule(extra_ops.CumOp)
def _accumulate(node: Apply, x: Value) -> Value:
    axis = node.op.axis
    x = ex.moveaxis(x, axis, -1)
    if node.op.mode == "add":
        return ex.moveaxis(al.cumsum(x), -1, axis)
    product = al.function("cumprod", lambda a: a.cumprod(-1), [x], x.shape)
    return ex.moveaxis(product, -1, axis)


@rule(tensor_math.Dot)
def _dot(node: Apply, a: Value, b: Value) -> Value:
    if node.outputs[0].dtype.startswith("float"):
        a, b = map(_real, (a, b), node.inputs)
    return al.matmul(a, b)


def linear_in(position: int) -> Rule:
    """The rule for an Op that is linear in one operand: tabulate its matrix."""

    def translate(node: Apply, *args: Value) -> Any:
        before, x, after = args[:position], args[position], args[position + 1 :]
        if symbolic(*before, *after) or not symbolic(x):
            return black_box(node, *args)
        require_room(2.0 * x.size**2, f"The matrix of {node.op}", "Use a shorter operand.")
        images = [perform(node, *before, e.reshape(x.shape), *after)[0] for e in np.eye(x.size)]
        return al.linear(np.reshape(images, (x.size, -1)).T, x, images[0].shape)

    return translate


rule(fft.RFFTOp, fft.IRFFTOp)(linear_in(0))
