"""The table of rules, and the pieces that rules are made from."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.sparse.type import SparseTensorType

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, symbolic
from pymc_exact.limits import require_room

type Rule = Callable[..., Any]

RULES: dict[type, Rule] = {}


def rule(*classes: type) -> Callable[[Rule], Rule]:
    """Register `function(node, *operands)` for some Op classes, and not for their subclasses."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(classes, function))
        return function

    return register


def dtype_of(var: Variable) -> np.dtype:
    """A variable's dtype. Slices, None and the like have that of Python objects."""
    return np.dtype(var.type.dtype if hasattr(var.type, "dtype") else object)


def perform(node: Apply, *args: Any) -> list[Any]:
    """Run a node on concrete values, without compiling it."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, list(args), storage)
    return [cell[0] for cell in storage]


def black_box(node: Apply, *args: Value) -> list[Value]:
    """The outputs of an Op about which nothing is proven."""
    if symbolic(*args) and any(
        isinstance(v.type, SparseTensorType) for v in (*node.inputs, *node.outputs)
    ):
        raise NotImplementedError(f"{node.op} has no rule for a sparse matrix of these unknowns")
    dtypes = list(map(dtype_of, node.inputs))
    return gr.opaque(str(node.op), functools.partial(perform, node), args, dtypes)


def cast(value: Value, var: Variable, target: np.dtype) -> Value:
    """The value of a variable in another dtype. Every real dtype is double precision."""
    if target.kind == "f":
        return value if dtype_of(var).kind == "f" else gr.to_float(value)
    if dtype_of(var) == target:
        return value
    return gr.Function(f"a cast to {target}", lambda a: a.astype(target), smoothness=gr.JUMPS)(
        value
    )


def on_reals(translate: Rule, count: int | None = None) -> Rule:
    """A rule for arithmetic on its first `count` operands. Integers wrap, so it skips those."""

    def guarded(node: Apply, *args: Value) -> Any:
        if (dtype := dtype_of(node.outputs[0])).kind != "f":
            return black_box(node, *args)
        numbers = [cast(a, var, dtype) for a, var in zip(args[:count], node.inputs, strict=False)]
        return translate(node, *numbers, *args[len(numbers) :])

    return guarded


def moves(count: int | None) -> Rule:
    """The rule for an Op that only moves the elements of its first `count` operands."""

    def translate(node: Apply, *args: Value) -> list[Value]:
        sources = args[:count]
        # The Op is run on positions, which a narrower dtype might not hold.
        if {dtype_of(var).name for var in node.inputs[:count]} - {"float64", "int64"}:
            return black_box(node, *args)
        dtypes = list(map(dtype_of, node.inputs[len(sources) :]))

        def output(which: int) -> Value:
            def move(*operands: Any) -> Any:
                return perform(node, *operands)[which]

            kind = dtype_of(node.outputs[which])
            moved = [cast(s, var, kind) for s, var in zip(sources, node.inputs, strict=False)]
            return gr.rearrange(move, moved, args[len(sources) :], dtypes)

        return [output(which) for which in range(len(node.outputs))]

    return translate


def linear_in(position: int) -> Rule:
    """The rule for an Op that is linear in one operand: tabulate its matrix."""

    def translate(node: Apply, *args: Value) -> Any:
        before, x, after = args[:position], args[position], args[position + 1 :]
        real = dtype_of(node.inputs[position]).kind == dtype_of(node.outputs[0]).kind == "f"
        if symbolic(*before, *after) or not symbolic(x) or not real:
            return black_box(node, *args)
        require_room(2.0 * x.size**2, f"The matrix of {node.op}", "Use a shorter operand.")
        images = [perform(node, *before, e.reshape(x.shape), *after)[0] for e in np.eye(x.size)]
        return gr.linear(np.reshape(images, (x.size, -1)).T, x, images[0].shape)

    return translate
