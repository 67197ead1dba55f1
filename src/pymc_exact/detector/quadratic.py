"""Splitting a proven quadratic into weighted products of affine factors.

The sum of a graph's output is pushed down through its linear steps, as in reverse-mode
differentiation, until it reaches squares, products, affine terms and constants.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from pymc_exact.detector import algebra as al
from pymc_exact.detector import expr as ex
from pymc_exact.detector.degree import degrees
from pymc_exact.detector.expr import Expr, Value, deps, symbolic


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
            weights[value] = al.add(weights[value], weight) if value in weights else weight

    receive(root, np.ones(root.shape))
    for node in reversed(degree):
        if node not in weights:
            continue
        weight, held = weights[node], [not deps(a) & gaussian for a in node.args]
        if degree[node] == 1:
            result.products.append((weight, node, np.ones(())))
        elif node.op == "square":
            result.products.append((weight, node.args[0], node.args[0]))
        elif node.op == "multiply" and not any(held):
            result.products.append((weight, *node.args))
        elif node.op == "matmul" and not any(held):
            left, right = node.args
            outer = (*left.shape[:-1], 1, left.shape[-1])
            right = al.swap(right)
            right = ex.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
            weight = ex.reshape(weight, (*weight.shape, 1))
            result.products.append((weight, ex.reshape(left, outer), right))
        else:
            for value, share in _shares(node, weight, held):
                receive(value, share)
    return result


def _reduced(weight: Value, shape: tuple[int, ...]) -> Value:
    """The weight of an operand that was broadcast."""
    axes = [axis for axis, n in enumerate(shape) if n != weight.shape[axis]]
    return ex.reshape(al.total(weight, axes), shape) if axes else weight


def _shares(node: Expr, weight: Value, held: list[bool]) -> Iterator[tuple[Value, Value]]:
    """Each operand of a linear step, with the weight that falls on it."""
    a, *rest = node.args
    zero = np.zeros(())
    match node.op:
        case "add":
            yield from ((arg, weight) for arg in node.args)
        case "subtract":
            yield from [(a, weight), (rest[0], al.multiply(weight, -1.0))]
        case "multiply":
            factor, value = node.args if held[0] else node.args[::-1]
            yield value, al.multiply(weight, factor)
        case "divide":
            yield a, al.divide(weight, rest[0])
        case "matmul" if held[0]:
            yield rest[0], al.matmul(al.swap(a), weight)
        case "matmul":
            yield a, al.matmul(weight, al.swap(rest[0]))
        case "where":
            yield rest[0], al.where(a, weight, zero)
            yield rest[1], al.where(a, zero, weight)
        case "check":
            yield a, weight
            yield al.checked(zero, rest[0], node.info), np.ones(rest[0].shape)
        case "reshape":
            yield a, ex.reshape(weight, a.shape)
        case "transpose":
            yield a, ex.transpose(weight, np.argsort(node.info).tolist())
        case "broadcast":
            yield a, weight
        case "sum":
            kept = [1 if axis in node.info else n for axis, n in enumerate(a.shape)]
            yield a, ex.broadcast(ex.reshape(weight, kept), a.shape)
        case "linear":
            yield a, al.linear(node.info.T, weight, a.shape)
        case "gather":
            ends = np.cumsum([0] + [arg.size for arg in node.args])
            flat = al.scatter(weight, node.info, [ends[-1]])
            for arg, start, end in zip(node.args, ends, ends[1:], strict=False):
                yield arg, ex.reshape(ex.index(flat, np.s_[start:end]), arg.shape)


def weighted_sum(weight: Value, value: Value) -> tuple[float, Value]:
    """Σ weight·value as a multiple of a scalar. A zero weight silences any value."""
    if not symbolic(weight) and weight.size and (weight == weight.flat[0]).all():
        factor = float(weight.flat[0])
        return factor, al.total(value) if factor else np.zeros(())
    silenced = al.where(al.apply("neq", np.not_equal, weight, 0), value, np.zeros(()))
    return 1.0, al.total(al.multiply(weight, silenced))
