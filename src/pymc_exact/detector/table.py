"""The table g(θ): every function of the hyperparameters that the rows refer to."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_exact.detector.expr import Expr, Program
from pymc_exact.gaussian.arrays import Array, distinct_pairs

DERIVED: dict[str, Callable[..., Array]] = {
    "product": np.multiply,
    "masked": lambda value, mask: np.where(mask == 0, 0, value),
    "reciprocal": lambda value, _: 1 / value,
    "negative": lambda value, _: -value,
    "log": lambda value, _: np.log(value),
}

_REMEMBERED = 4096


@dataclass(frozen=True)
class _Block:
    """Consecutive coefficients: an expression's elements, or functions of earlier ones."""

    start: int
    stop: int
    kind: str
    operands: tuple[Any, ...]


class Table:
    """Grows as coefficients are asked for. Coefficient 0 is the constant 1."""

    def __init__(self) -> None:
        self.size = 1
        self._blocks: list[_Block] = []
        self._sources: dict[Expr | bytes, int] = {}
        self._derived: dict[tuple[str, int, int], int] = {}
        self._program: Program | None = None

    def copy(self) -> Table:
        """A table that can grow without slowing this one."""
        other = Table()
        other.size, other._blocks = self.size, list(self._blocks)
        other._sources, other._derived = dict(self._sources), dict(self._derived)
        other._program = self._program
        return other

    def _append(self, kind: str, count: int, *operands: Any) -> int:
        self._blocks.append(_Block(self.size, self.size + count, kind, operands))
        self.size += count
        return self.size - count

    def source(self, value: Expr) -> Array:
        """The coefficients that hold the elements of an expression."""
        if value not in self._sources:
            key = value.digest() if value.size <= _REMEMBERED else value
            if key not in self._sources:
                self._sources[key] = self._append("source", value.size, value)
                self._program = None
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
        at = bisect.bisect(self._blocks, coefficient, key=lambda block: block.start)
        block = self._blocks[at - 1]
        offset = coefficient - block.start
        if block.kind == "source":
            return block.kind, block.operands[0], offset
        return block.kind, int(block.operands[0][offset]), int(block.operands[1][offset])

    def adopt(self, other: Table) -> Array:
        """Add all of another table's coefficients; return the place of each here."""
        places = np.zeros(other.size, np.int64)
        for block in other._blocks:
            if block.kind == "source":
                ids = self.source(*block.operands).reshape(-1)
            else:
                ids = self.derive(block.kind, *(places[o] for o in block.operands))
            places[block.start : block.stop] = ids
        return places

    @property
    def sources(self) -> list[Expr]:
        return [b.operands[0] for b in self._blocks if b.kind == "source"]

    @property
    def program(self) -> Program:
        if self._program is None:
            self._program = Program(self.sources)
        return self._program

    def __call__(self, values: Mapping[str, Array], count: int) -> Array:
        """The table, (coefficients, nodes), at the hyperparameters' values."""
        table = np.empty((self.size, count))
        table[0] = 1
        results = iter(self.program(values, count))
        for block in self._blocks:
            if block.kind == "source":
                result = next(results).reshape(count, -1).T
            else:
                result = DERIVED[block.kind](*(table[o] for o in block.operands))
            table[block.start : block.stop] = result
        return table
