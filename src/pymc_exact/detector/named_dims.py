"""`pymc.dims` graphs, reduced to ordinary tensors by PyTensor's own lowering.

PyTensor's `xtensor` package is imported only for a model that already uses it.
"""

from typing import Any

from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.type_other import MakeSlice


def is_named(op: Any) -> bool:
    """Whether an Op works on named dimensions."""
    return type(op).__module__.startswith("pytensor.xtensor")


def is_cast(op: Any) -> bool:
    """Whether an Op only adds, drops or changes the names of dimensions."""
    return isinstance(op, TypeCastingOp)


def is_draw(op: Any) -> bool:
    """Whether an Op is a random variable with named dimensions."""
    return is_named(op) and type(op).__name__ == "XRV"


def is_custom(op: Any) -> bool:
    """Whether an Op is a `pymc.dims.CustomDist`."""
    return type(op).__base__.__name__ == "DimSymbolicRandomVariable"  # type: ignore[union-attr]


def lowered(node: Apply) -> tuple[dict[Variable, Variable], list[Variable]]:
    """Tensor Ops that do what the node does: what each input stands for, and the outputs."""
    from pytensor.xtensor.rewriting.utils import lower_xtensor_db

    inputs: dict[Variable, Variable] = {}

    def stand_in(var: Variable) -> Variable:
        if isinstance(var, Constant):
            return var
        if var.owner and isinstance(var.owner.op, MakeSlice):  # the lowering reads its bounds
            return var.owner.op(*map(stand_in, var.owner.inputs))
        inputs[new := var.type()] = var
        return new

    outputs = node.op.make_node(*map(stand_in, node.inputs)).outputs
    graph = FunctionGraph(outputs=outputs, clone=False)
    lower_xtensor_db.query(RewriteDatabaseQuery(["minimum_compile"])).rewrite(graph)
    if graph.outputs[-1] is outputs[-1]:
        raise NotImplementedError(f"PyTensor cannot lower {node.op}")
    return inputs, list(graph.outputs)


def plain(rv: Variable) -> tuple[Variable, tuple[int, ...]]:
    """A random variable as a tensor, and which of its axes each of `rv`'s axes is."""
    if not is_named(rv.owner.op):
        return rv, tuple(range(rv.ndim))
    draw = rv
    while not is_draw(draw.owner.op) and is_named(draw.owner.op):
        names, draw = draw.type.dims, draw.owner.inputs[0]
    if is_named(draw.owner.op):
        names = draw.type.dims
        actual, outputs = lowered(draw.owner)
        draw = graph_replace(outputs[-1], actual, strict=False).owner.inputs[0]
    axes = [names.index(name) for name in rv.type.dims]
    while isinstance(draw.owner.op, DimShuffle):
        axes = [draw.owner.op.new_order[axis] for axis in axes]
        draw = draw.owner.inputs[0]
    return draw, tuple(axes)
