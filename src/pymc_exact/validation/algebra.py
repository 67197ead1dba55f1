"""A second route to a block's log-determinant and variances, by SciPy alone.

The density check shows that the rows are the model's. This shows that our factor is theirs.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

from pymc_exact.blocks.gaussian import GaussianBlock
from pymc_exact.gaussian.rows import Linear
from pymc_exact.gaussian.variances import Variances
from pymc_exact.utils.arrays import EPS, LOG_2PI, Array

_DENSE = 2**22  # entries of the rows, up to which they are factored by a dense QR
_LONG_ROW = 600  # entries, past which a row is kept out of the sparse cross-product
_SCALARS = 16  # whose variances are compared
_ALLOWED = 1e-6  # in nats for each unknown, and relative for a variance
_SLACK = 100  # times the rounding error that the conditioning implies


def algebra_gap(block: GaussianBlock, theta: Array, rng: np.random.Generator) -> float:
    """The largest error of the log-determinant and of some variances, over what is allowed."""
    size = block.system.size
    if size == 1:
        return 0.0
    chosen = np.sort(rng.choice(np.arange(1, size), min(_SCALARS, size - 1), replace=False))
    variances = Variances(
        Linear(scipy.sparse.eye_array(len(chosen), format="csr"), 0 * chosen, chosen), size
    )
    table, conditional = block.condition(theta, 1e-9, block.system.holding(*variances.wanted))
    ours = variances.variances(conditional, table, np.array([1e-9]))[:, 0]
    rows = scipy.sparse.vstack(
        [rows.at(table[:, 0], size) for rows in block.system.parts], format="csr"
    )[:, 1:]
    weights = np.concatenate(
        [np.broadcast_to(table[r.weight, 0], len(r)) for r in block.system.parts]
    )
    rows = scipy.sparse.diags_array(np.sqrt(np.abs(weights))) @ rows
    lengths = np.sqrt(rows.power(2).sum(axis=0))
    rows = scipy.sparse.csr_array(rows @ scipy.sparse.diags_array(1 / lengths))
    units = np.zeros((size - 1, len(chosen)))
    units[chosen - 1, np.arange(len(chosen))] = 1
    dense = np.prod(rows.shape) <= _DENSE and (weights >= 0).all()
    log_determinant, theirs, loss = (
        _by_qr(rows, units) if dense else _by_lu(rows, np.sign(weights), units)
    )
    log_peak = log_determinant / 2 + np.log(lengths).sum() - (size - 1) * LOG_2PI / 2
    gaps = [
        abs(conditional.log_peak[0] - log_peak) / np.sqrt(size),
        *np.abs(ours * lengths[chosen - 1] ** 2 / theirs - 1),
    ]
    return float(np.nan_to_num(np.max(gaps), nan=np.inf)) / (_ALLOWED + _SLACK * loss)


def _by_qr(rows: scipy.sparse.csr_array, units: Array) -> tuple[float, Array, float]:
    """The log-determinant of the cross-product, some of its inverse's diagonal, and their error."""
    upper = np.linalg.qr(rows.toarray(), mode="r")
    inverse = scipy.linalg.solve_triangular(upper, np.eye(len(upper)))
    loss = EPS * float(np.linalg.norm(inverse))
    return (
        2 * np.log(np.abs(upper.diagonal())).sum(),
        np.square(units.T @ inverse).sum(axis=1),
        loss,
    )


def _by_lu(rows: scipy.sparse.csr_array, signs: Array, units: Array) -> tuple[float, Array, float]:
    """As `_by_qr`. Long rows border the cross-product of the others, which keeps it sparse."""
    long = np.diff(rows.indptr) > _LONG_ROW
    long &= long.sum() < rows.shape[1] / 3
    cross = rows[~long].T @ scipy.sparse.diags_array(signs[~long]) @ rows[~long]
    border = [[cross, rows[long].T], [rows[long], scipy.sparse.diags_array(-signs[long])]]
    matrix = scipy.sparse.block_array(border, format="csc")
    options = {} if long.any() else {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    factor = scipy.sparse.linalg.splu(matrix, permc_spec="COLAMD", **options)
    right = np.vstack([units, np.zeros((long.sum(), units.shape[1]))])
    variances = (right * factor.solve(right)).sum(axis=0)
    loss = EPS * len(units) * float(np.abs(variances).max() + 1 / np.abs(factor.U.diagonal()).min())
    return np.log(np.abs(factor.U.diagonal())).sum(), variances, loss
