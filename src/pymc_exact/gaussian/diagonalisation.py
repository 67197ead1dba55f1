"""Draws at many nodes from one eigendecomposition, as in a regression with unknown noise.

If Q(θ) = u(θ)·A + v(θ)·B, one change of basis makes both A and B diagonal, and a draw
needs no factorisation of its own.
"""

from dataclasses import dataclass

import numpy as np

from pymc_exact.gaussian import stacked
from pymc_exact.gaussian.factor import Factor
from pymc_exact.gaussian.precision import Precision
from pymc_exact.utils.arrays import Array

_RANGE = 1e4  # how far u / v may move from its value at the centre


@dataclass(frozen=True)
class Diagonalisation:
    precision: Precision
    products: Array
    """Which of the precision's products are u and v."""
    centre: Array
    shares: Array
    """Each direction's precision at the centre, split between u and v."""
    basis: Array
    pulls: Array
    """The constant's column of Q in that basis, for each product."""

    @classmethod
    def around(cls, precision: Precision, table: Array) -> Diagonalisation | None:
        pattern, size = precision.pattern, precision.pattern.tail
        entries = precision.map.tocoo()
        column, row = np.divmod(entries.row, size)
        inner = row < size - 1
        products = np.unique(entries.col[inner])
        if not 0 < len(products) <= 2:
            return None
        factor = Factor(pattern, *precision(table))
        centre = precision.products(table)[products]
        if not (factor.loss[0] < 1e-8 and (centre > 0).all()):
            return None
        first, mine = np.zeros((size - 1, size - 1)), inner & (entries.col == products[0])
        first[row[mine], column[mine]] = first[column[mine], row[mine]] = entries.data[mine]
        inverse = stacked.solve_lower(factor.lower[0, :-1, :-1], np.eye(size - 1))
        share, vectors = np.linalg.eigh(inverse @ (centre[0] * first) @ inverse.T)
        basis = inverse.T @ vectors
        border = precision.map[np.arange(size - 1) * size + size - 1]
        shares = np.stack([share, 1 - share], axis=1)[:, : len(products)]
        return cls(precision, products, centre, shares, basis, basis.T @ border)

    def draw(self, table: Array, rng: np.random.Generator) -> Array | None:
        """A draw at each node, or None if some lie too far from the centre."""
        products = self.precision.products(table)
        ratios = products[self.products] / self.centre
        if not (ratios.max(axis=0) < _RANGE * ratios.min(axis=0)).all():
            return None
        root = np.sqrt(self.shares @ ratios)
        white = rng.standard_normal(root.shape) - self.pulls @ products / root
        x = np.ones((len(root) + 1, root.shape[1]))
        x[self.precision.pattern.order[:-1]] = self.basis @ (white / root)
        return x
