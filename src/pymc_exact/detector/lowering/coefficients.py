"""The table g(θ): every function of the hyperparameters that the rows refer to."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.detector.distributions.conjugate import Statistic
from pymc_exact.detector.graph import Expr, Program, Value, substituted, symbolic, unmoved
from pymc_exact.detector.graph.moves import Move
from pymc_exact.gaussian.stacked import log_scale
from pymc_exact.utils.arrays import Array, distinct, distinct_pairs

DERIVED: dict[str, Callable[..., Array]] = {
    "product": np.multiply,
    "masked": lambda value, mask: np.where(mask == 0, 0, value),
    "reciprocal": lambda value, _: 1 / value,
    "negative": lambda value, _: -value,
    "log": lambda value, _: log_scale(value),
}

_STEPS: dict[str, Callable[[Value, Value], Value]] = {
    "product": gr.multiply,
    "masked": lambda value, mask: gr.where(mask, value, np.zeros(())),
    "reciprocal": lambda value, _: gr.divide(np.ones(()), value),
    "negative": lambda value, _: gr.negative(value),
    "log": lambda value, _: gr.log_scale(value),
}
"""The same, on expressions."""

_REMEMBERED = 4096  # coefficients, up to which repeats are recognised by hashing


@dataclass(frozen=True)
class Run:
    """Consecutive coefficients: an expression's elements, or functions of earlier ones."""

    start: int
    stop: int
    kind: str
    operands: tuple[Any, ...]


class Coefficients:
    """Grows as coefficients are asked for. Coefficient 0 is the constant 1."""

    def __init__(self) -> None:
        self.size = 1
        self.runs: list[Run] = []
        self._sources: dict[Expr | bytes, int] = {}
        self._derived: dict[tuple[str, int, int], int] = {}

    def copy(self) -> Coefficients:
        """A table that can grow without slowing this one."""
        other = Coefficients()
        other.size, other.runs = self.size, list(self.runs)
        other._sources, other._derived = dict(self._sources), dict(self._derived)
        return other

    def _append(self, kind: str, count: int, *operands: Any) -> int:
        self.runs.append(Run(self.size, self.size + count, kind, operands))
        self.size += count
        return self.size - count

    def source(self, value: Value) -> Array:
        """The coefficients that hold the elements of an expression."""
        if not symbolic(value):
            return self._append("source", value.size, value) + np.arange(value.size).reshape(
                value.shape
            )
        if (
            isinstance(value.op, Move)
            and len(value.args) == 1
            and isinstance(value.args[0].op, Statistic)
        ):
            return self.source(value.args[0]).ravel()[unmoved(value)[1]]
        if value not in self._sources:
            key = (
                value.digest()
                if value.size <= _REMEMBERED or isinstance(value.op, Statistic)
                else value
            )
            if key not in self._sources:
                self._sources[key] = self._append("source", value.size, value)
            self._sources[value] = self._sources[key]
        return self._sources[value] + np.arange(value.size).reshape(value.shape)

    def derive(self, kind: str, left: Array, right: Array | None = None) -> Array:
        """The coefficients that hold a function of others, element by element."""
        if right is None:
            right = np.zeros(1, np.int64)
        elif kind == "product":
            left, right = np.maximum(left, right), np.minimum(left, right)
        a, b, place = distinct_pairs(*np.broadcast_arrays(left, right))
        trivial = {"product": b == 0, "reciprocal": a == 0}.get(kind, False)
        ids = np.where(trivial, a, -1)
        small = len(a) <= _REMEMBERED
        if small:
            for k in np.flatnonzero(ids < 0):
                ids[k] = self._derived.get((kind, a[k], b[k]), -1)
        if (new := np.flatnonzero(ids < 0)).size:
            ids[new] = self._append(kind, len(new), a[new], b[new]) + np.arange(len(new))
            if small:
                self._derived.update({(kind, a[k], b[k]): ids[k] for k in new})
        return np.asarray(ids[place])

    def recipe(self, coefficient: int) -> tuple[str, Any, int]:
        """("source", expression, element), or (kind, left, right)."""
        at = bisect.bisect(self.runs, coefficient, key=lambda run: run.start)
        run = self.runs[at - 1]
        offset = coefficient - run.start
        if run.kind == "source":
            return run.kind, run.operands[0], offset
        return run.kind, int(run.operands[0][offset]), int(run.operands[1][offset])

    def expression(self, ids: Array) -> Value:
        """Some coefficients, which are sorted, as one flat expression."""
        which, parts = np.searchsorted([run.start for run in self.runs], ids, side="right") - 1, []
        for k in np.unique(which).tolist():
            run = self.runs[k]
            offsets = ids[which == k] - run.start
            if k < 0:
                parts.append(np.ones(1))
            elif run.kind == "source":
                parts.append(gr.gather([run.operands[0]], offsets))
            else:
                listed = [distinct(operand[offsets]) for operand in run.operands]
                operands = [gr.gather([self.expression(own)], at) for own, at in listed]
                parts.append(_STEPS[run.kind](*operands))
        return gr.concatenate(parts)

    def adopt(self, other: Coefficients, inputs: Mapping[str, Value] | None = None) -> Array:
        """Add all of another table's coefficients; return the place of each here.

        `inputs` says what has become of any of its variables that have gained elements.
        """
        places = np.zeros(other.size, np.int64)
        sources = iter(substituted(other.sources, inputs) if inputs else other.sources)
        for run in other.runs:
            if run.kind == "source":
                ids = self.source(next(sources)).reshape(-1)
            else:
                ids = self.derive(run.kind, *(places[o] for o in run.operands))
            places[run.start : run.stop] = ids
        return places

    @property
    def sources(self) -> list[Expr]:
        return [b.operands[0] for b in self.runs if b.kind == "source"]

    def __call__(self, values: Mapping[str, Array], count: int) -> Array:
        """The table, (coefficients, nodes), at the hyperparameters' natural values."""
        return filled(self.runs, Program(self.sources)(values, count), self.size, count)


def filled(runs: Sequence[Run], sources: Iterable[Array], size: int, count: int) -> Array:
    """A table, given the values of its sources."""
    table, results = np.empty((size, count)), iter(sources)
    table[0] = 1
    for run in runs:
        if run.kind == "source":
            table[run.start : run.stop] = next(results).reshape(count, run.stop - run.start).T
        else:
            operands = (table.take(numbers, axis=0) for numbers in run.operands)
            table[run.start : run.stop] = DERIVED[run.kind](*operands)
    return table
