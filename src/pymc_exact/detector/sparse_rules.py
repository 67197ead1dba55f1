"""Rules for sparse matrices. A constant one stays sparse; one with unknowns is dense."""

from typing import Any

import scipy.sparse
from pytensor.graph.basic import Apply
from pytensor.sparse import basic as sparse_basic
from pytensor.sparse import math as sparse_math

from pymc_exact.detector import algebra as al
from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Value, symbolic
from pymc_exact.detector.rules import Rule, perform, rule


def _dense(value: Value) -> Value:
    return value.toarray().astype(float) if scipy.sparse.issparse(value) else value


def _if_unknown(translate: Rule) -> Rule:
    def wrapped(node: Apply, *args: Value) -> Any:
        return translate(node, *args) if symbolic(*args) else perform(node, *args)

    return wrapped


@rule(sparse_math.StructuredDot, sparse_math.Dot, sparse_math.TrueDot)
@_if_unknown
def _sparse_dot(node: Apply, a: Value, b: Value) -> Value:
    lengths = a.shape[:-1] + b.shape[1:]
    rows, columns = (a.shape[0] if a.ndim > 1 else 1), (b.shape[1:] or (1,))[0]
    if scipy.sparse.issparse(a):
        return al.linear(scipy.sparse.kron(a, scipy.sparse.eye(columns)), b, lengths)
    if scipy.sparse.issparse(b):
        return al.linear(scipy.sparse.kron(scipy.sparse.eye(rows), b.T), a, lengths)
    product = al.matmul(ex.reshape(a, (rows, -1)), ex.reshape(b, (-1, columns)))
    return ex.reshape(product, lengths)


def _rebuilt(node: Apply, data: Value, *layout: Value) -> Value:
    move = lambda *a: perform(node, *a)[0].toarray()  # noqa: E731
    return ex.rearrange(move, [data], layout)


def _sparse_slice(node: Apply, x: Value, *bounds: Any) -> Value:
    return ex.index(x, (slice(*bounds[:3]), slice(*bounds[3:])))


_SPARSE: dict[type, Rule] = {
    sparse_basic.DenseFromSparse: lambda node, x: x,
    sparse_basic.SparseFromDense: lambda node, x: x,
    sparse_basic.Remove0: lambda node, x: x,
    sparse_basic.Transpose: lambda node, x: al.swap(x),
    sparse_basic.Diag: lambda node, x: al.diagonal(x),
    sparse_basic.CSM: _rebuilt,
    sparse_basic.GetItem2d: _sparse_slice,
    sparse_basic.GetItemList: lambda node, x, i: ex.index(x, i),
    sparse_basic.GetItem2Lists: lambda node, x, i, j: ex.index(x, (i, j)),
    sparse_basic.GetItemScalar: lambda node, x, i, j: ex.index(x, (i, j)),
    sparse_basic.HStack: lambda node, *parts: ex.concatenate(parts, 1),
    sparse_basic.VStack: lambda node, *parts: ex.concatenate(parts, 0),
    sparse_basic.ColScaleCSC: lambda node, x, s: al.multiply(x, s),
    sparse_basic.RowScaleCSC: lambda node, x, s: al.multiply(x, ex.reshape(s, (-1, 1))),
    sparse_math.SpSum: lambda node, x: al.total(
        x, None if node.op.axis is None else [node.op.axis]
    ),
    type(sparse_math.add_s_s): lambda node, a, b: al.add(a, b),
    type(sparse_math.add_s_d): lambda node, a, b: al.add(a, b),
    type(sparse_math.mul_s_s): lambda node, a, b: al.multiply(a, b),
    type(sparse_math.mul_s_d): lambda node, a, b: al.multiply(a, b),
    type(sparse_math.mul_s_v): lambda node, a, b: al.multiply(a, b),
}


@rule(*_SPARSE)
@_if_unknown
def _sparse(node: Apply, *args: Value) -> Value:
    return _SPARSE[type(node.op)](node, *map(_dense, args))
