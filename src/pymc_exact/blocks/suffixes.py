"""Leaving out every suffix of some Gaussian observations at once, given θ.

With the latest first, each suffix is a leading block of the I - H of `groups`. So one Cholesky
factor gives all their predictive densities.
"""

import numpy as np
import scipy.linalg

from pymc_exact.blocks.families import UNINFORMED
from pymc_exact.blocks.readout import Reader
from pymc_exact.gaussian import stacked
from pymc_exact.utils.arrays import Array

_NEGLIGIBLE = 1e-24  # a row's squared length, beside the identity


def suffix_densities(reader: Reader, points: Array, allowed: Array) -> Array:
    """Of the first 1, 2, ... rows given all other data, (rows, nodes). The family is `LEFT_OUT`."""
    if not reader.random:
        white, _, base, _ = reader(points, allowed)
        return np.cumsum(base - white**2 / 2, axis=0)
    out, linear = np.empty((reader.size, len(points))), reader.linear
    assert linear
    support = linear.support[0]
    block = reader.block

    def fill(at: slice) -> None:
        table = reader.table(points[at])
        conditional = block.condition(points[at], allowed[at])[1]
        means, base = linear(table, conditional.mean()), table[reader.parameters[2]]
        for k, rows in enumerate(linear.dense_at(table)):
            root = conditional.root_of(k, block.system.size, support, rows.T)
            root = root[np.vecdot(root, root) > _NEGLIGIBLE]  # it dies away along a chain
            lower = _leading_factor(np.eye(reader.size) - root.T @ root)
            white = stacked.solve_lower(lower, means[: len(lower), [k]])[:, 0]
            terms = base[: len(lower), k] + np.log(lower.diagonal()) - white**2 / 2
            out[:, at.start + k] = np.append(terms.cumsum(), [np.nan] * (reader.size - len(lower)))

    block.run(fill, block.batches(len(points), reader.table.width + reader.size * len(support)))
    return out


def _leading_factor(matrix: Array) -> Array:
    """The Cholesky factor, as far as its pivots keep enough digits."""
    lower, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    sound = np.square(lower.diagonal()[: failed - 1 if failed else None]) > UNINFORMED
    size = int(np.append(sound, False).argmin())
    return lower[:size, :size]
