"""Splitting a proven quadratic into weighted products of affine factors.

The sum of a graph's output is pushed down through its linear steps, as in reverse-mode
differentiation, until it reaches squares, products, affine terms and constants.
"""

from dataclasses import dataclass, field

import numpy as np

from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.graph import linalg, moves
from pymc_exact.detector.graph.expr import Expr, Value, deps, symbolic
from pymc_exact.detector.graph.linearity import degrees


@dataclass
class Quadratic:
    """Σ weight·left·right over `products`, plus Σ weight·value over `constants`."""

    products: list[tuple[Value, Value, Value]] = field(default_factory=list)
    constants: list[tuple[Value, Value]] = field(default_factory=list)


def split(root: Value, gaussian: int) -> Quadratic:
    """The sum of all the elements of `root`."""
    result, degree = Quadratic(), degrees(root, gaussian)
    weights: dict[Expr, Value] = {}

    def receive(value: Value, weight: Value) -> None:
        weight = _reduced(weight, value.shape)
        if not deps(value) & gaussian:
            result.constants.append((weight, value))
        else:
            weights[value] = el.add(weights[value], weight) if value in weights else weight

    receive(root, np.ones(root.shape))
    for node in reversed(degree):
        if node not in weights:
            continue
        weight, held = weights[node], [not deps(a) & gaussian for a in node.args]
        if degree[node] == 1:
            result.products.append((weight, node, np.ones(())))
        elif node.op.multiplies and not any(held):
            result.products.append(node.op.factors(node, weight))
        else:
            for value, share in node.op.adjoint(node, weight, held):
                receive(value, share)
    return result


def _reduced(weight: Value, shape: tuple[int, ...]) -> Value:
    """The weight of an operand that was broadcast."""
    axes = [axis for axis, n in enumerate(shape) if n != weight.shape[axis]]
    return moves.reshape(linalg.total(weight, axes), shape) if axes else weight


def weighted_sum(weight: Value, value: Value) -> tuple[float, Value]:
    """Σ weight·value as a multiple of a scalar. A zero weight silences any value."""
    if not symbolic(weight) and weight.size and (weight == weight.flat[0]).all():
        factor = float(weight.flat[0])
        return factor, linalg.total(value) if factor else np.zeros(())
    silenced = el.where(el.not_equal(weight, 0), value, np.zeros(()))
    return 1.0, linalg.total(el.multiply(weight, silenced))
