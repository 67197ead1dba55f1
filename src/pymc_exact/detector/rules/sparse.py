"""Rules for sparse matrices. A constant one stays sparse; one with unknowns is dense."""

from typing import Any

import numpy as np
import scipy.sparse
from pytensor.graph.basic import Apply, Variable
from pytensor.sparse import basic as sparse_basic
from pytensor.sparse import math as sparse_math
from pytensor.sparse.type import SparseTensorType

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, symbolic
from pymc_exact.detector.rules.registry import Rule, cast, dtype_of, perform, rule


def _dense(value: Value) -> Value:
    return value.toarray().astype(float) if scipy.sparse.issparse(value) else value


def _as_declared(value: Value, var: Variable) -> Value:
    """A constant in its variable's sparse format, if it has one."""
    is_sparse = isinstance(var.type, SparseTensorType)
    return (
        scipy.sparse.coo_matrix(value).asformat(var.type.format)
        if is_sparse and isinstance(value, np.ndarray)
        else value
    )


def _if_unknown(translate: Rule) -> Rule:
    def wrapped(node: Apply, *args: Value) -> Any:
        if not symbolic(*args):
            return perform(node, *map(_as_declared, args, node.inputs, strict=True))
        if dtype_of(node.outputs[0]).kind != "f":
            raise NotImplementedError("a sparse matrix of unknown integers has no rule")
        pairs = zip(args, node.inputs, strict=True)
        operands = [cast(a, var, np.dtype(float)) if symbolic(a) else a for a, var in pairs]
        return translate(node, *operands)

    return wrapped


@rule(sparse_math.StructuredDot, sparse_math.Dot, sparse_math.TrueDot)
@_if_unknown
def _sparse_dot(node: Apply, a: Value, b: Value) -> Value:
    lengths = a.shape[:-1] + b.shape[1:]
    rows, columns = (a.shape[0] if a.ndim > 1 else 1), (b.shape[1:] or (1,))[0]
    if scipy.sparse.issparse(a):
        return gr.linear(scipy.sparse.kron(a, scipy.sparse.eye(columns)), b, lengths)
    if scipy.sparse.issparse(b):
        return gr.linear(scipy.sparse.kron(scipy.sparse.eye(rows), b.T), a, lengths)
    product = gr.matmul(gr.reshape(a, (rows, -1)), gr.reshape(b, (-1, columns)))
    return gr.reshape(product, lengths)


def _rebuilt(node: Apply, data: Value, *layout: Value) -> Value:
    """Entries that are listed twice add up."""
    if symbolic(*layout):
        raise NotImplementedError("the layout of a sparse matrix depends on an unknown")
    entries = perform(node, np.arange(1.0, data.size + 1), *layout)[0].tocoo()
    positions = np.ravel_multi_index((entries.row, entries.col), entries.shape)
    return gr.scatter(gr.gather([data], entries.data.astype(int) - 1), positions, entries.shape)


def _sparse_slice(node: Apply, x: Value, *bounds: Any) -> Value:
    return gr.index(x, (slice(*bounds[:3]), slice(*bounds[3:])))


_SPARSE: dict[type, Rule] = {
    sparse_basic.DenseFromSparse: lambda node, x: x,
    sparse_basic.SparseFromDense: lambda node, x: x,
    sparse_basic.Remove0: lambda node, x: x,
    sparse_basic.Transpose: lambda node, x: gr.swap(x),
    sparse_basic.Diag: lambda node, x: gr.diagonal(x),
    sparse_basic.CSM: _rebuilt,
    sparse_basic.GetItem2d: _sparse_slice,
    sparse_basic.GetItemList: lambda node, x, i: gr.index(x, i),
    sparse_basic.GetItem2Lists: lambda node, x, i, j: gr.index(x, (i, j)),
    sparse_basic.GetItemScalar: lambda node, x, i, j: gr.index(x, (i, j)),
    sparse_basic.HStack: lambda node, *parts: gr.concatenate(parts, 1),
    sparse_basic.VStack: lambda node, *parts: gr.concatenate(parts, 0),
    sparse_basic.ColScaleCSC: lambda node, x, s: gr.multiply(x, s),
    sparse_basic.RowScaleCSC: lambda node, x, s: gr.multiply(x, gr.reshape(s, (-1, 1))),
    sparse_math.SpSum: lambda node, x: gr.total(
        x, None if node.op.axis is None else [node.op.axis]
    ),
    type(sparse_math.add_s_s): lambda node, a, b: gr.add(a, b),
    type(sparse_math.add_s_d): lambda node, a, b: gr.add(a, b),
    type(sparse_math.mul_s_s): lambda node, a, b: gr.multiply(a, b),
    type(sparse_math.mul_s_d): lambda node, a, b: gr.multiply(a, b),
    type(sparse_math.mul_s_v): lambda node, a, b: gr.multiply(a, b),
}


@rule(*_SPARSE)
@_if_unknown
def _sparse(node: Apply, *args: Value) -> Value:
    return _SPARSE[type(node.op)](node, *map(_dense, args))
