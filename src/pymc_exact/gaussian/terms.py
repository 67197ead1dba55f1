"""Some factors of a joint density: log p = constant + Σ count·g[c] - ½ Σ g[weight]·row²."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_exact.gaussian.rows import Rows, stack
from pymc_exact.utils.arrays import Array, distinct

type Renumber = Callable[[Array], Array]


@dataclass(frozen=True)
class GaussianFactor:
    """Rows, and terms that are free of x, in the numbering of one table and one layout."""

    rows: Sequence[Rows] = ()
    coefficients: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: Array = field(default_factory=lambda: np.zeros(0))
    constant: float = 0.0

    @classmethod
    def of_terms(cls, coefficients: Array, counts: Array | float) -> GaussianFactor:
        """Σ counts·g[coefficients], for arrays that broadcast."""
        coefficients, counts = np.broadcast_arrays(coefficients, np.asarray(counts, float))
        return cls((), coefficients.ravel(), counts.ravel())

    @classmethod
    def product(cls, factors: Iterable[GaussianFactor]) -> GaussianFactor:
        """The factor whose log is the sum of theirs. Each coefficient is listed once."""
        parts = [_ONE, *factors]
        ids, place = distinct(np.concatenate([part.coefficients for part in parts]))
        counts = np.bincount(place, np.concatenate([part.counts for part in parts]), len(ids))
        rows = [rows for part in parts for rows in part.rows]
        return cls(rows, ids[counts != 0], counts[counts != 0], sum(p.constant for p in parts))

    def numbers(self) -> Array:
        """The coefficients in use, with the constant's first."""
        used = [a for rows in self.rows for a in (rows.coefficient, rows.weight)]
        return distinct(np.concatenate([np.zeros(1, np.int64), self.coefficients, *used]))[0]

    def renumbered(self, coefficient: Renumber, index: Renumber | None = None) -> GaussianFactor:
        """The same factor, given the new number of each coefficient and each index."""
        rows = [
            Rows(
                r.matrix,
                coefficient(r.coefficient),
                index(r.index) if index else r.index,
                coefficient(r.weight),
            )
            for r in self.rows
        ]
        return GaussianFactor(rows, coefficient(self.coefficients), self.counts, self.constant)

    def compressed(self) -> GaussianFactor:
        """With a number of rows that does not depend on how many went in."""
        rows = [rows for rows in self.rows if len(rows) and len(rows.index)]
        return replace(self, rows=[stack(rows).compressed()] if rows else [])

    def log_terms(self, table: Array) -> Array:
        """The part of the log density that is free of x, at each node."""
        return self.constant + self.counts @ table[self.coefficients]

    def log_density(self, table: Array, x: Array) -> Array:
        """The whole of it, at a vector x for each node."""
        squares = [(table[rows.weight] * rows(table, x) ** 2).sum(axis=0) for rows in self.rows]
        return self.log_terms(table) - sum(squares) / 2


_ONE = GaussianFactor()
