"""Functions that we know nothing about, evaluated one point at a time."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_exact.detector.graph.expr import Expr, Primitive, Shape, Value, symbolic
from pymc_exact.errors import InvalidModelError, UnsupportedModelError
from pymc_exact.utils.arrays import Array

_CALL = 20_000  # nanoseconds for one call from Python


class _BlackBox(Primitive):
    oscillates = True

    def __init__(self, name: str, function: Callable[..., Any], dtypes: Sequence[Any]) -> None:
        self.name, self.function, self.dtypes = name, function, dtypes

    def work(self, node: Expr) -> float:
        return node.size + _CALL

    def value(self, node: Expr, *operands: Array) -> Array:
        unknown = [symbolic(arg) for arg in node.args]
        results = []
        for k in range(len(operands[unknown.index(True)])):
            point = [
                np.array(a[k], dtype) if flag else a
                for a, flag, dtype in zip(operands, unknown, self.dtypes, strict=True)
            ]
            try:
                results.append(np.array(self.function(*point)))
            except np.linalg.LinAlgError:
                results.append(np.full(node.shape, np.nan))
            except IndexError as error:
                raise out_of_range(str(error)) from None
            if results[-1].shape != node.shape:
                raise UnsupportedModelError(
                    f"The shape of the result of {self.name} depends on an unknown. "
                    "Keep shapes fixed, for instance with pm.math.switch."
                )
        return np.stack(results)


def out_of_range(how: str) -> InvalidModelError:
    return InvalidModelError(
        f"An index that depends on an unknown leaves its array: {how}. Clip the "
        "index, even in a branch that is not taken, or narrow its prior."
    )


def opaque(
    name: str, function: Callable[..., Sequence[Any]], args: Sequence[Value], dtypes: Sequence[Any]
) -> list[Value]:
    """The outputs of a function, which is called once on made-up inputs to learn their shapes."""
    if not symbolic(*args):
        return list(function(*args))
    examples = [
        _example(arg.shape, dtype) if symbolic(arg) else arg
        for arg, dtype in zip(args, dtypes, strict=True)
    ]

    def output(which: int, shape: Shape) -> Expr:
        op = _BlackBox(name, lambda *point: function(*point)[which], dtypes)
        return Expr(op, args, shape, uuid.uuid4())  # nothing shows that two of them are the same

    return [output(k, np.shape(out)) for k, out in enumerate(function(*examples))]


def _example(shape: Shape, dtype: Any) -> Array:
    """Zeros to index with, or numbers that are positive and, as a matrix, positive definite."""
    if np.dtype(dtype).kind not in "fc":
        return np.zeros(shape, dtype)
    square = len(shape) > 1 and shape[-1] == shape[-2]
    return np.asarray(np.full(shape, 0.25) + (0.5 * np.eye(shape[-1]) if square else 0), dtype)
