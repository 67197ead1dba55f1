"""Rules for the scalar operations inside an `Elemwise`."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar.basic as ps
import pytensor.scalar.math as special
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import Elemwise

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, linalg, symbolic
from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.rules.registry import black_box, cast, dtype_of, rule


def _power(base: Value, exponent: Value) -> Value:
    if symbolic(exponent):
        return el.exponential(base, exponent)
    return gr.square(base) if exponent.size == 1 and exponent == 2 else el.power(base, exponent)


_rounding_guard = gr.Function("a squared distance", el.clip.function, positive=True)


def _clip(x: Value, low: Value, high: Value) -> Value:
    """PyMC's kernels clip -2ab + (a² + b²) at zero, which only rounding can reach."""
    guards = not symbolic(low, high) and not low.any() and np.isposinf(high).all()
    if guards and symbolic(x) and x.op is el.add and x.ndim == 2:
        cross = x.args[0].args if symbolic(x.args[0]) else ()
        products = [v for v in cross if symbolic(v) and v.op is linalg.MATMUL]
        if products and any(not symbolic(v) and (v == -2).all() for v in cross):
            return _rounding_guard(x, low, high)
    return el.clip(x, low, high)


# Operations on real numbers that have a primitive of their own.
_REAL: dict[type, Callable[..., Value]] = {
    ps.Add: lambda *a: functools.reduce(gr.add, a),
    ps.Mul: lambda *a: functools.reduce(gr.multiply, a),
    ps.Sub: gr.subtract,
    ps.TrueDiv: gr.divide,
    ps.Neg: gr.negative,
    ps.Sqr: gr.square,
    ps.Identity: lambda a: a,
    ps.Conj: lambda a: a,
    ps.Pow: _power,
    ps.Clip: _clip,
    ps.Abs: el.absolute,
    ps.Sign: el.sign,
    ps.Reciprocal: el.reciprocal,
    ps.Sqrt: el.sqrt,
    ps.Exp: el.exp,
    ps.Expm1: el.expm1,
    ps.Log: gr.log,
    ps.Log1p: gr.log1p,
    special.Erf: el.erf,
    special.Erfc: el.erfc,
    special.Sigmoid: el.sigmoid,
    special.Softplus: el.softplus,
    special.Log1mexp: el.log1mexp,
}

# What is known of the other real functions. One that is not listed may jump and oscillate.
_SMOOTH = (
    *(ps.Log2, ps.Log10, ps.Tanh, ps.ArcTan, ps.ArcSin, ps.ArcCos, ps.ArcSinh, ps.ArcCosh),
    *(ps.ArcTanh, special.Erfinv, special.Erfcinv, special.Psi, special.TriGamma, special.Ive),
    *(special.Kve, special.GammaInc, special.GammaIncC, special.BetaInc, special.Owens_t),
)
_EXPLODING = ps.Exp2, ps.Sinh, ps.Cosh, special.Gamma, special.I0, special.I1, special.Erfcx
_OSCILLATING = ps.Sin, ps.Cos, ps.Tan, special.J0, special.J1
_KINKED = ps.Maximum, ps.Minimum, ps.ScalarMaximum, ps.ScalarMinimum
_TRAITS: dict[type, dict[str, Any]] = {
    **{kind: {} for kind in _SMOOTH},
    **{kind: {"explodes": True} for kind in _EXPLODING},
    **{kind: {"oscillates": True} for kind in _OSCILLATING},
    **{kind: {"smoothness": gr.KINKS} for kind in _KINKED},
    special.GammaLn: {"cancels": True},
}
_UNLISTED = {"smoothness": gr.JUMPS, "oscillates": True}
_LOGICAL: dict[type, gr.Function] = {
    ps.EQ: el.equal,
    ps.AND: el.logical_and,
    ps.Mul: el.logical_and,
}


@functools.cache
def _function(op: Any, dtype: np.dtype) -> gr.Function:
    """The NumPy or SciPy function that PyTensor names for a scalar Op, or else its own code."""
    if hasattr(op, "nfunc_spec") and op.nfunc_spec:
        module, _, name = op.nfunc_spec[0].rpartition(".")
        function = getattr(importlib.import_module(module or "numpy"), name)
    else:
        function = np.vectorize(op.impl, otypes=[float if dtype.kind == "f" else dtype])
    name = type(op).__name__.lower()
    if dtype.kind == "f":
        return gr.Function(name, function, **_TRAITS.get(type(op), _UNLISTED))
    return gr.Function(
        f"a comparison ({name})" if dtype.kind == "b" else f"{name} on {dtype}",
        lambda *a: np.asarray(function(*a)).astype(dtype, copy=False),
        smoothness=gr.JUMPS,
        compares=dtype.kind == "b",
        orders=isinstance(op, ps.LT | ps.GT | ps.LE | ps.GE),
    )


@rule(Elemwise)
def _elemwise(node: Apply, *args: Value) -> Any:
    op, dtype = node.op.scalar_op, dtype_of(node.outputs[0])
    if len(node.outputs) > 1 or isinstance(op, ps.ScalarInnerGraphOp):
        return black_box(node, *args)
    if len(args) > 1 and len({arg.shape for arg in args}) > 1:
        _check_broadcast(node, args)
    if type(op) is ps.Second:
        return gr.broadcast(args[1], np.broadcast_shapes(args[0].shape, args[1].shape))
    if type(op) is ps.Switch:
        return gr.where(args[0], *(cast(args[k], node.inputs[k], dtype) for k in (1, 2)))
    if type(op) is ps.Cast:
        return cast(args[0], node.inputs[0], dtype)
    if dtype.kind == "b" and type(op) in _LOGICAL:
        return functools.reduce(_LOGICAL[type(op)], args)
    if dtype.kind != "b":
        args = tuple(cast(arg, var, dtype) for arg, var in zip(args, node.inputs, strict=True))
    if dtype.kind == "f" and type(op) in _REAL:
        return _REAL[type(op)](*args)
    if type(op) in (ps.Add, ps.Mul):
        return functools.reduce(_function(op, dtype), args)
    return _function(op, dtype)(*args)


def _check_broadcast(node: Apply, args: Sequence[Value]) -> None:
    """PyTensor stretches only the axes that are declared to have length one."""
    for axis in range(args[0].ndim):
        pairs = zip(args, node.inputs, strict=True)
        if len({arg.shape[axis] for arg, var in pairs if var.type.shape[axis] != 1}) > 1:
            shapes = " and ".join(dict.fromkeys(str(arg.shape) for arg in args))
            raise ValueError(f"arrays of shapes {shapes} do not match")
