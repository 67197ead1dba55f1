"""Which elements interact: what each one depends on, and an expression for only some.

Both follow from the `reads` of each primitive, so they are proofs and try no values.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.graph import linalg, moves
from pymc_exact.detector.graph.expr import COORDINATES, Expr, Value, ancestry, rewritten, symbolic
from pymc_exact.utils.arrays import Array, distinct, distinct_in_rows

TIED = np.iinfo(np.int32).max
"""Stands for the scalars of an element that depends on too many to list."""
_MOST_LISTED = 2**27  # entries in one step's lists


def dependence(values: Sequence[Value], most: int) -> list[Array]:
    """For each element, the positions that it depends on in the one input, padded with -1.

    Each result is (size, any), or (1, any) if all its elements depend on the same. An element
    that depends on more than `most` has `TIED` alone.
    """
    found: dict[Expr, Array] = {}
    for node in ancestry(values):
        if node.args:
            found[node] = _through(node, found, most)
    none = np.full((1, 1), -1, np.int32)
    return [found.get(v, none) if symbolic(v) else none for v in values]


def _through(node: Expr, found: dict[Expr, Array], most: int) -> Array:
    operands = [(k, arg) for k, arg in enumerate(node.args) if symbolic(arg)]
    selective = node.op is moves.GATHER or node.op is el.where
    at, lists = None, []
    for k, arg in operands:
        own = found.get(arg)
        if own is not None and len(own) == 1 and not (selective and len(operands) > 1):
            lists.append(own)
            continue
        if (
            own is not None
            and isinstance(node.op, el.Elementwise)
            and arg.shape == node.shape
            and not selective
        ):
            lists.append(own)
            continue
        at = np.arange(node.size) if at is None else at
        reads = node.op.reads(node, k, at)
        if own is None:
            lists.append(reads.astype(np.int32))
        elif reads.size * own.shape[1] > _MOST_LISTED:
            return np.full((1, 1), TIED, np.int32)
        else:
            listed = np.where(reads[..., None] < 0, -1, own.take(reads, axis=0, mode="clip"))
            listed = listed.reshape(len(reads), reads.shape[1] * own.shape[1])
            lists.append(listed if reads.shape[1] == 1 else united([listed], most))
    return lists[0] if len(lists) == 1 else united(lists, most)


def united(lists: Sequence[Array], most: int) -> Array:
    """The union of some lists for each element, in the form that `dependence` gives."""
    if len(lists) == 2 and np.array_equal(lists[0], lists[1]):
        return lists[0]
    rows = max(map(len, lists)) if all(map(len, lists)) else 0
    joined = distinct_in_rows(np.hstack([np.broadcast_to(a, (rows, a.shape[1])) for a in lists]))
    if joined.shape[1] > most:
        tied = joined[:, most] >= 0
        joined[tied], joined[tied, 0] = -1, TIED
        return distinct_in_rows(joined)
    return joined


def selected(
    wanted: Sequence[tuple[Value, Array]], source: Callable[[Array], Value] = np.zeros_like
) -> list[Value]:
    """Some elements of each value, as flat expressions that compute no others.

    `source` gives the elements of the coordinates at some positions.
    """
    nodes = ancestry(value for value, _ in wanted)
    asked: dict[Expr, list[Array]] = {}
    for value, at in wanted:
        if symbolic(value):
            asked.setdefault(value, []).append(at)
    needed: dict[Expr, Array] = {}
    for node in reversed(nodes):
        at = np.concatenate([np.zeros(0, int), *(a.reshape(-1) for a in asked.pop(node, ()))])
        if node.args and (at := distinct(at[at >= 0])[0]).size:
            needed[node] = at
            for k, arg in enumerate(node.args):
                if symbolic(arg):
                    asked.setdefault(arg, []).append(node.op.reads(node, k, at))
    made: dict[Expr, tuple[Value, Array]] = {}

    def pick(value: Value, at: Array) -> Value:
        if not symbolic(value):
            return value.reshape(-1)[at]
        if not value.args:
            return source(at) if value.op is COORDINATES else moves.gather([value], at)
        if value not in made:  # only a branch that is not taken is picked without being read
            return np.zeros(at.shape)
        result, places = made[value]
        return moves.gather([result], places.take(needed[value].searchsorted(at), mode="clip"))

    for node in nodes:
        if node in needed:
            made[node] = node.op.select(node, needed[node], pick)
    return [pick(value, at) for value, at in wanted]


def summands(value: Value, weight: float = 1.0) -> list[tuple[Value, float]]:
    """Arrays and weights such that the total of a value is Σ weight·total(array)."""
    found, stack = [], [(value, weight)]
    while stack:
        value, weight = stack.pop()
        op, args = (value.op, list(value.args)) if symbolic(value) else (None, [])
        constants = [arg for arg in args if not symbolic(arg) and arg.size == 1]
        if op is linalg.SUM or op is moves.RESHAPE:
            stack.append((args[0], weight))
        elif value.size == 1 and (op is el.add or op is el.subtract):
            stack += [(args[0], weight), (args[1], weight if op is el.add else -weight)]
        elif value.size == 1 and op is el.multiply and constants and constants[0].item():
            stack.append((next(filter(symbolic, args)), weight * constants[0].item()))
        else:
            found.append((value, weight))
    return found


def with_local_checks(log_densities: Sequence[Value]) -> list[Value]:
    """The same terms, each rejected by its own parameters and not by those of any other.

    PyMC rejects every term if one is invalid, which ties them all. The total is the same.
    """

    def localised(node: Expr, operands: list[Value]) -> Value | None:
        if node.op is not el.rejected_unless:
            return None
        value = operands[0]
        for condition in _conditions(operands[1]):
            if condition.ndim > value.ndim:
                condition = linalg.reduced(
                    linalg.all_true, condition, range(value.ndim, condition.ndim)
                )
            lengths = zip(condition.shape[::-1], value.shape[::-1], strict=False)
            if not all(n in (1, m) for n, m in lengths):
                return None
            value = el.rejected_unless(value, condition)
        return value

    return rewritten(log_densities, localised)


def _conditions(holds: Value) -> list[Value]:
    """The arrays whose elements must all be true for a condition to be."""
    if not symbolic(holds):
        return [] if holds.all() else [holds]
    if holds.op is linalg.all_true or holds.op is moves.RESHAPE:
        return _conditions(holds.args[0])
    if holds.op is moves.GATHER and np.array_equal(
        holds.info, np.arange(sum(a.size for a in holds.args))
    ):
        return [condition for arg in holds.args for condition in _conditions(arg)]
    return [holds]
