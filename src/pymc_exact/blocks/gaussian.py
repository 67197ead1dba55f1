"""The linear-Gaussian block: given θ, one triangular factor integrates it out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse

from pymc_exact.blocks.base import Block, Functions, Table
from pymc_exact.errors import AccuracyError
from pymc_exact.gaussian import dual
from pymc_exact.gaussian.diagonalisation import Diagonalisation
from pymc_exact.gaussian.factor import Conditional, Factor
from pymc_exact.gaussian.perturbation import PerturbAndSolve
from pymc_exact.gaussian.rows import Rows
from pymc_exact.gaussian.system import System
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import EPS, LOG_2PI, Array, Grouping, summing

type Shortcut = Diagonalisation | PerturbAndSolve | None

_EXACT = 1e-8  # the rounding error let pass in a closed form before QR is used instead
_CACHE = 2**18  # numbers in a batch of nodes that a core's cache holds


@dataclass(frozen=True)
class Copies:
    """Which copy each term, row and unknown of a block belongs to."""

    count: int
    terms: Array
    rows: Array
    indices: Array


@dataclass(frozen=True, eq=False)
class GaussianBlock(Block):
    """Rows in some Gaussian unknowns x, with terms that are free of them."""

    table: Table
    factor: GaussianFactor
    system: System
    coordinates: Array | None
    """Those of the model that make up its points, or None for all."""
    indices: Array | None
    """Those of the model that make up its x, or None for all."""
    copies: Copies | None = None

    @classmethod
    def of(
        cls,
        functions: Functions,
        factor: GaussianFactor,
        size: int,
        coordinates: Array | None = None,
        indices: Array | None = None,
        copies: Copies | None = None,
        last: Array | None = None,
    ) -> GaussianBlock:
        """The block for a factor, with a table of only the functions that it uses."""
        numbers = factor.numbers()
        factor = factor.renumbered(
            numbers.searchsorted, None if indices is None else indices.searchsorted
        )
        rows = [rows for rows in factor.rows if len(rows.index)]
        plain = copies or last is not None
        system = (
            System(rows, size, apart=bool(copies), last=last) if plain else dual.system(rows, size)
        )
        return cls(
            functions.table(numbers, coordinates), factor, system, coordinates, indices, copies
        )

    def by_qr(self) -> GaussianBlock:
        return replace(self, system=self.system.by_qr())

    @cached_property
    def work(self) -> float:  # type: ignore[override]
        entries = sum(int(rows.widths.sum()) for rows in self.system.parts) if self.copies else 0
        return self.system.work + 2 * (self.table.work + entries)

    def batches(self, count: int, extra: int = 0, factored: bool = True) -> list[slice]:
        """Nodes in batches that fit the cache, given `extra` more numbers for each."""
        system, width = self.system, self.table.width + extra
        if count == 1 or not factored:
            return parallel.pieces(count, max(8, 2 * _CACHE // (width + system.size)))
        width += system.width
        lanes = max(
            (1 if system.threaded else 4) * _CACHE // width, min(system.lanes, 2**25 // width)
        )
        if system.threaded:
            lanes = min(lanes, max(parallel.share(count, self.work), system.lanes))
        return parallel.pieces(count, lanes)

    def run[T, R](self, function: Callable[[T], R], batches: Sequence[T]) -> list[R]:
        """Work through batches of nodes, on all cores if that helps and memory allows."""
        if len(batches) < 2 or not self.system.threaded:
            return parallel.run(function, batches, 1)
        room = 2**26 // (self.system.width * self.system.lanes)
        return parallel.run(function, batches, min(max(room, 2), 8))

    @cached_property
    def _without_theta(self) -> tuple[Array, Conditional]:
        """With no θ there is one factor, so it can afford to be the most accurate one."""
        table, system = self.table(np.zeros((1, 0))), self.system
        if system.small and system.repairable(table).all():
            return table, system.by_qr().condition(table, _EXACT)
        conditional = system.condition(table, _EXACT)
        if not conditional.losses().max() <= _EXACT:
            conditional = system.condition(table, 0.0)
        return table, conditional

    def condition(
        self, theta: Array, allowed: Array | float, system: System | None = None
    ) -> tuple[Array, Conditional]:
        """The table and the distribution of x. A query may bring a system with a wider pattern."""
        system = system or self.system
        if not theta.size and system is self.system:
            return self._without_theta
        table = self.table(theta)
        return table, system.condition(
            table, np.inf if self.copies else allowed if theta.size else _EXACT
        )

    def log_marginal(self, theta: Array, allowed: Array | float) -> tuple[Array, Array]:
        limits = np.broadcast_to(allowed, len(theta))
        evaluate = self._by_copy if self.copies else self._in_all
        parts = self.run(lambda at: evaluate(theta[at], limits[at]), self.batches(len(theta)))
        values, losses = zip(*parts, strict=True)
        return (np.hstack(values), np.hstack(losses)) if parts[1:] else parts[0]

    def _in_all(self, theta: Array, allowed: Array) -> tuple[Array, Array]:
        table, cancelled = self.table.with_loss(theta)
        conditional = (
            self.system.condition(table, allowed) if theta.size else self._without_theta[1]
        )
        terms = self.factor.log_terms(table)
        value = np.where(terms == -np.inf, terms, terms + conditional.log_mass)
        possible = np.isfinite(terms) & np.isfinite(table).all(axis=0)
        return value[None], np.where(possible, conditional.loss + cancelled, 0)[None]

    @cached_property
    def _sums(self) -> list[scipy.sparse.csr_array]:
        """The matrices that add up terms, rows and the columns of the factor, by copy."""
        assert self.copies
        count, columns = self.copies.count, self.copies.indices[self.system.pattern.order[:-1] - 1]
        terms = summing(self.copies.terms, count, self.factor.counts)
        return [terms, summing(self.copies.rows, count), summing(columns, count)]

    def _by_copy(self, theta: Array, allowed: Array) -> tuple[Array, Array]:
        """The factor is block diagonal, and the squares are summed afresh at the mean."""
        (terms, rows, columns), table = self._sums, self.table(theta)
        value = terms @ table[self.factor.coefficients]
        loss, x = np.zeros(value.shape), np.ones((1, len(theta)))
        if self.system.size > 1:
            factor = self.system.condition(table, np.inf)
            assert isinstance(factor, Factor)
            x, pivots = factor.mean(), factor.pivots
            loss = EPS * (columns @ (factor.gross[:-1] / pivots**2))
            value += columns @ (LOG_2PI / 2 - np.log(pivots))
        for part in self.system.parts:
            value -= rows @ (table[part.weight] * part(table, x) ** 2) / 2
        return value, loss

    def log_density(self, theta: Array) -> Array:
        """The factor's value, if it has no Gaussian unknowns."""
        return self.factor.log_density(self.table(theta), np.ones((1, len(theta))))

    def shortcut(self, centre: Array, allowed: float) -> Shortcut:
        """A way to draw at many values of θ near one, without a factor for each."""
        plain = not centre.size or self.system.size == 1
        return None if plain else self.system.shortcut(self.table(centre[None]), allowed)

    def draw(
        self, theta: Array, allowed: float, rng: np.random.Generator, shortcut: Shortcut = None
    ) -> Array:
        """A draw of x at each θ, (indices, nodes)."""
        if self.system.size == 1:
            return np.ones((1, len(theta)))
        if not theta.size:
            return self._without_theta[1].draw(rng, len(theta))
        if shortcut and (x := shortcut.draw(self.table(theta), rng)) is not None:
            return x
        parts = []
        for at in self.batches(len(theta)):
            parts.append(self.condition(theta[at], allowed)[1].draw(rng, at.stop - at.start))
            if np.isnan(parts[-1].sum()):
                raise AccuracyError(
                    "The density vanishes abruptly for some values of the hyperparameters. "
                    "Give them priors whose support is the range of valid values."
                )
        return np.hstack(parts) if parts[1:] else parts[0]


@dataclass(frozen=True, eq=False)
class Factors:
    """A model's terms and rows, sorted into *units*: copies of plates, and shared remainders."""

    functions: Functions
    factor: GaussianFactor
    """It has one set of sparse rows."""
    terms: Grouping
    rows: Grouping
    indices: Grouping

    def block(self, units: Array, coordinates: Array, apart: bool) -> GaussianBlock:
        """The block for some units, which are its copies if they are kept `apart`."""
        factor, (every,) = self.factor, self.factor.rows
        (terms, of_term), (rows, of_row) = self.terms.members(units), self.rows.members(units)
        indices, of_index = self.indices.members(units)
        order, some = indices.argsort(), every.take(rows).pruned()
        matrix = some.matrix
        if not apart and 4 * matrix.nnz > np.prod(matrix.shape):
            matrix = matrix.toarray()
        part = Rows(matrix, some.coefficient, some.index, every.weight[rows])
        own = GaussianFactor(
            [part] if len(rows) else [], factor.coefficients[terms], factor.counts[terms]
        )
        copies = Copies(len(units), of_term, of_row, of_index[order]) if apart else None
        indices = np.append(0, indices[order])
        return GaussianBlock.of(self.functions, own, len(indices), coordinates, indices, copies)
