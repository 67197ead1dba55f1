"""The walk over a PyTensor graph that turns its variables into values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.sparse
from pymc.data import MinibatchOp
from pymc.distributions.multivariate import CARRV
from pymc.logprob.utils import CheckParameterValue
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.printing import Print
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape as ShapeOp
from pytensor.tensor.shape import Shape_i

import pymc_exact.detector.graph as gr
from pymc_exact.detector import named_dims
from pymc_exact.detector.graph import Shape, Value, symbolic
from pymc_exact.detector.rules import scan
from pymc_exact.detector.rules.linalg import BATCHED
from pymc_exact.detector.rules.registry import RULES, black_box, dtype_of

_SHAPES = (ShapeOp, Shape_i)

STRAY = 1
"""The bit of `deps` that marks randomness which is not a variable of the model."""


class Tracer:
    """Translates variables, each once. `known` holds those given or done so far."""

    def __init__(self, shared: dict[Variable, Any]) -> None:
        """`shared` has the values of shared variables. Others are added as met."""
        self.shared = shared
        self.known: dict[Variable, Value] = {}
        self.aliases: dict[Variable, Variable] = {}
        self.given: list[Variable] = []

    def __call__(self, root: Variable) -> Value:
        known, stack = self.known, [root]
        while stack:
            var = stack[-1]
            if var in known:
                stack.pop()
            elif var in self.aliases:
                known[var] = self(self.aliases[var])
            elif (node := var.owner) is None:
                known[var] = self._leaf(var)
            elif isinstance(var.type, RandomType):
                known[var] = None
            elif is_random(node):
                known[var] = gr.variable(str(node.op), self.shape_of(var), STRAY)
            elif type(node.op) is IfElse and (branch := self._branch(var)) is not None:
                known[var] = self(branch)
            elif missing := [arg for arg in node.inputs if arg not in known]:
                stack.extend(missing)
            else:
                outputs = self._apply(node, [known[arg] for arg in node.inputs])
                for out, value in zip(node.outputs, outputs, strict=True):
                    known.setdefault(out, _widened(value))
        return known[root]

    def _branch(self, var: Variable) -> Variable | None:
        """The only branch of an `ifelse` that is run, if its condition is known."""
        node, condition = var.owner, self(var.owner.inputs[0])
        if symbolic(condition):
            return None
        return node.inputs[1 + var.index + (0 if condition else node.op.n_outs)]

    def inner(self, inputs: Mapping[Variable, Value], outputs: Sequence[Variable]) -> list[Value]:
        """Translate another graph, given the values of its inputs."""
        tracer = Tracer(self.shared)
        tracer.known.update(inputs)
        return [tracer(output) for output in outputs]

    def placeholder(self, like: Variable, value: Value) -> Variable:
        """A new variable that stands for a value."""
        var = like.type.clone(shape=value.shape)()
        self.known[var] = value
        return var

    def shape_of(self, rv: Variable) -> Shape:
        """The shape of a random variable's draws."""
        if None not in rv.type.shape:
            return tuple(rv.type.shape)
        rv, axes = named_dims.plain(rv)
        node, op = rv.owner, rv.owner.op
        size = self(op.size_param(node)) if isinstance(op, RandomVariable) else None
        if size is not None and op.ndim_supp == 0:
            lengths = list(size)
        elif isinstance(op, CARRV):  # the general route would make a sparse W dense
            mean = self(op.dist_params(node)[0]).shape
            lengths = [*(mean[:-1] if size is None else size), mean[-1]]
        else:
            shapes = [_symbolic_shape(var) for var in node.inputs]
            lengths = [self(n) for n in op.infer_shape(node, shapes)[rv.index]]
        if symbolic(*lengths):
            raise NotImplementedError("its shape depends on an unknown")
        return tuple(int(lengths[axis]) for axis in axes)

    def _leaf(self, var: Variable) -> Value:
        if isinstance(var.type, RandomType):
            return None
        if isinstance(var, Constant):
            return _widened(self.shared.get(var, var.data))
        if not isinstance(var, SharedVariable):
            raise NotImplementedError(f"the symbolic input {var} has no value")
        if var not in self.shared:
            self.shared[var] = var.get_value(borrow=True)
        return _widened(self.shared[var])

    def _apply(self, node: Apply, args: list[Value]) -> list[Value]:
        op = node.op
        if type(op) not in _SHAPES and any(
            dtype_of(v).kind == "c" for v in (*node.inputs, *node.outputs)
        ):
            return black_box(node, *args)  # no rule covers complex numbers
        if rule := RULES.get(type(op)):
            result = rule(node, *args)
            return result if isinstance(result, list) else [result]
        if isinstance(op, CheckAndRaise):
            return [_check(op, *args)]
        if isinstance(op, TypeCastingOp | DeepCopyOp | Print | MinibatchRandomVariable):
            return args[:1]
        if type(op) is Blockwise:
            return self._blockwise(node, args)
        if type(op) is IfElse:
            condition, pairs = args[0], zip(args[1:], args[1 + op.n_outs :], strict=False)
            if any(
                a.shape != b.shape for a, b in zip(args[1:], args[1 + op.n_outs :], strict=False)
            ):
                raise NotImplementedError("the shape of an ifelse depends on an unknown")
            return [gr.where(gr.reshape(condition, ()), a, b) for a, b in pairs]
        if isinstance(op, MinibatchOp):
            raise NotImplementedError("pm.Minibatch makes its log density random")
        if isinstance(op, OpFromGraph):
            return self.inner(dict(zip(op.inner_inputs, args, strict=True)), op.inner_outputs)
        if type(op) is Scan:
            return scan.translate(self.inner, node, args)
        if named_dims.is_named(op):
            inputs, outputs = named_dims.lowered(node)
            return self.inner({new: self(old) for new, old in inputs.items()}, outputs)
        return black_box(node, *args)

    def _blockwise(self, node: Apply, args: list[Value]) -> list[Value]:
        core = node.op.core_op
        if type(core) in BATCHED:
            result = RULES[type(core)](node, *args)
            return result if isinstance(result, list) else [result]
        depth = node.op.batch_ndim(node)
        batch = np.broadcast_shapes(*(arg.shape[:depth] for arg in args))
        types = [var.type.clone(shape=var.type.shape[depth:]) for var in node.inputs]
        single = core.make_node(*(kind() for kind in types))
        args = [gr.broadcast(arg, batch + arg.shape[depth:]) for arg in args]
        results = [
            self._apply(single, [gr.index(arg, at) for arg in args]) for at in np.ndindex(batch)
        ]
        columns = zip(*results, strict=True)
        return [gr.reshape(gr.stack(c), batch + c[0].shape) for c in columns]


def _symbolic_shape(var: Variable) -> tuple[Variable, ...] | None:
    if not hasattr(var.type, "shape"):
        return None
    lengths = enumerate(var.type.shape)
    return tuple(var.shape[k] if n is None else pt.constant(n, dtype="int64") for k, n in lengths)


def is_random(node: Apply) -> bool:
    """Whether a node draws random numbers."""
    op = node.op
    return hasattr(op, "ndim_supp") or named_dims.is_draw(op)


def _check(op: CheckAndRaise, value: Value, *conditions: Value) -> Value:
    for holds in conditions:
        if symbolic(holds):
            rejects = isinstance(op, CheckParameterValue)
            value = (gr.rejected_unless if rejects else gr.nan_unless)(value, holds)
        elif not np.all(holds):
            raise ValueError(f"the requirement that {op.msg} is not met")
    return value


def _widened(value: Any) -> Value:
    """Constants as arrays, with all floating-point work in double precision."""
    if value is None or symbolic(value) or scipy.sparse.issparse(value):
        return value
    value = np.asarray(value)
    return value.astype(float, copy=False) if value.dtype.kind == "f" else value
