"""Draws at many nodes from one factor, for precisions that are costly to factor.

Adding standard normal noise to the whitened rows and solving their least-squares problem
gives an exact draw. Conjugate gradients solve it in a few steps, since the factor at the
mode of θ is almost the right one.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse

from pymc_exact.gaussian.factor import Conditional, Factor
from pymc_exact.gaussian.precision import Precision
from pymc_exact.gaussian.rows import Linear, Rows
from pymc_exact.gaussian.sparse import cholesky
from pymc_exact.utils.arrays import Array, distinct, distinct_pairs

_ERROR = 5e-4  # the length of a draw's error in posterior sds, over all directions together
_RANGE = 30.0  # how far a diagonal entry or a weight may move from its value at the centre
_USUAL_STEPS = 5


class PerturbAndSolve:
    """Preconditioned conjugate gradients, with a lane for each draw."""

    def __init__(
        self,
        parts: Sequence[Rows],
        precision: Precision,
        centre: Array,
        factor: Factor,
        condition: Callable[[Array], Conditional],
    ) -> None:
        """`factor` is for the table `centre`. `condition` factors any other table."""
        self.parts, self.precision = parts, precision
        self.factor, self.condition = factor, condition
        self.start, self.size = self.factor.mean(), len(precision.pattern.order)
        self.weights = distinct(np.concatenate([rows.weight for rows in parts]))[0]
        self.centre = centre[self.weights]
        self.most_steps = min(int(precision.work / _step_work(precision)), 40)
        self.product = _as_operator(precision)
        self.gathers = [_gather(rows, self.size) for rows in parts]
        self.lanes = int(np.clip(2**23 // max(map(len, parts)), 8, 32))

    @staticmethod
    def pays(parts: Sequence[Rows], precision: Precision) -> bool:
        """Whether a few steps, and the noise, cost clearly less than a factorisation."""
        noise = sum(3 * len(rows) + int(rows.widths.sum()) / 4 for rows in parts)
        steps = _USUAL_STEPS * _step_work(precision)
        return 1e5 + 1.5 * (noise + steps) < precision.work

    def draw(self, table: Array, rng: np.random.Generator) -> Array | None:
        """A draw at each node, or None if some lie too far from the centre."""
        products = self.precision.products(table)
        spread = (self.factor.gross / (self.precision.gross @ np.abs(products)))[
            self.precision.pattern.rank
        ]
        spread[0] = 1
        for ratios in (spread, table[self.weights] / self.centre):
            if not (ratios.min() > 1 / _RANGE and ratios.max() < _RANGE):
                return None
        noise = self._noise(table, rng)
        x = self._solve(np.vstack([table[:1], products]), np.sqrt(spread), noise)
        if x is None:  # keep the noise, which had a say in the failure
            conditional = self.condition(table)
            return conditional.mean() + conditional.solve(noise)
        return x

    def _noise(self, table: Array, rng: np.random.Generator) -> Array:
        """Vectors whose covariances are the precisions."""
        total = np.zeros((self.size, table.shape[1]))
        for rows, gather in zip(self.parts, self.gathers, strict=True):
            white = cholesky.normals(rng, (len(rows), table.shape[1]), np.inf)
            roots = np.sqrt(table[rows.weight])
            if len(roots) == 1:
                total += roots * gather(table, rows.matrix.T @ white)
            else:
                total += gather(table, rows.matrix.T @ (roots * white))
        return total

    def _solve(self, products: Array, scale: Array, noise: Array) -> Array | None:
        x = self.start * scale
        residual = noise - self.product(products, x)
        direction, before = np.zeros(x.shape), np.ones(x.shape[1])
        for _ in range(self.most_steps):
            step = self.factor.solve(residual * scale) * scale
            length = np.einsum("ik,ik->k", residual, step)
            if length.max() < _ERROR**2:
                return x + step
            direction = step + length / before * direction
            pushed = self.product(products, direction)
            rate = length / np.einsum("ik,ik->k", direction, pushed)
            x += rate * direction
            residual -= rate * pushed
            before = length
        return None


def _step_work(precision: Precision) -> float:
    """Roughly the nanoseconds that one step takes for one draw."""
    pattern = precision.pattern
    sparse = len(pattern.row) + len(precision.terms[0]) * (1 if pattern.lead else 0.2)
    return sparse / 2 + pattern.tail**2 / 10 + 10 * len(pattern.order)


def _as_operator(precision: Precision) -> Linear:
    """x ↦ Q x, on a table that holds 1 and then the precision's products."""
    i, j, product, value = precision.terms
    off, size = i != j, len(precision.pattern.order)
    row, column = np.concatenate([i, j[off]]), np.concatenate([j, i[off]])
    coefficient, index, monomial = distinct_pairs(np.append(product, product[off]) + 1, column)
    matrix = scipy.sparse.csr_array(
        (np.append(value, value[off]), (row, monomial)), (size, len(index))
    )
    dense = 8 * matrix.nnz > size * len(index)
    return Linear(matrix.toarray() if dense else matrix, coefficient, index)


def _gather(rows: Rows, size: int) -> Linear:
    """From a number for each monomial to their sums by index, each times its coefficient."""
    monomials = np.arange(len(rows.index))
    matrix = scipy.sparse.csr_array(
        (np.ones(len(monomials)), (rows.index, monomials)), (size, len(monomials))
    )
    return Linear(matrix, rows.coefficient, monomials)
