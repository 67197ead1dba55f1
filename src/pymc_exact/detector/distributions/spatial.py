"""The CAR density as sparse sums of squares over the edges of its graph."""

import functools
import threading
from collections.abc import Callable

import numpy as np
import scipy.sparse
from numpy.polynomial import Chebyshev
from pytensor.graph.basic import Variable
from pytensor.sparse.basic import DenseFromSparse
from pytensor.tensor.elemwise import DimShuffle
from scipy.special import expit

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, symbolic
from pymc_exact.detector.graph.elementwise import is_above
from pymc_exact.detector.graph.quadratic import Quadratic
from pymc_exact.detector.trace import Tracer
from pymc_exact.gaussian.rows import Rows
from pymc_exact.gaussian.system import System
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_EIGENVALUES = 1200  # areas up to which one dense eigendecomposition is quicker
_LAST_PIECE = 6  # at whose centre 1 - |α| is 1e-10


def adjacency(tracer: Tracer, var: Variable) -> scipy.sparse.csr_array | None:
    """W as a sparse matrix, if it is one known matrix of non-negative weights."""
    while var.owner and isinstance(var.owner.op, DimShuffle | DenseFromSparse):
        var = var.owner.inputs[0]  # W is symmetric, so a transpose changes nothing
    weights = tracer(var)
    if symbolic(weights) or weights.ndim != 2:
        return None
    matrix = scipy.sparse.csr_array(weights, dtype=float)
    if abs(matrix - matrix.T).max() > 1e-12 * abs(matrix).max():
        raise ValueError("its adjacency matrix W is not symmetric")
    if not (matrix.sum(axis=0) > 0).all():
        raise ValueError("every area in its adjacency matrix W needs a neighbour")
    return None if matrix.min() < 0 else matrix


def car(adjacency: scipy.sparse.csr_array, alpha: Value, tau: Value, residual: Value) -> Quadratic:
    """With D - αW = ½(1 + α)(D - W) + ½(1 - α)(D + W), both sums of squares."""
    for value, holds, need in (
        (alpha, lambda a: np.abs(a) < 1, "-1 < alpha < 1"),
        (tau, lambda t: t > 0, "tau > 0"),
    ):
        if not symbolic(value) and not holds(value):
            raise ValueError(f"it needs {need}")
    size, edges = adjacency.shape[0], scipy.sparse.triu(adjacency, format="coo")
    root = np.sqrt(np.where(edges.row == edges.col, 0.5, 1) * edges.data)
    ends = np.tile(np.arange(edges.nnz), 2), np.concatenate([edges.row, edges.col])
    fields, result, sides = residual.size // size, Quadratic(), []
    for sign in (1.0, -1.0):
        entries = np.concatenate([root, -sign * root]), ends
        sides.append(scipy.sparse.csr_array(entries, (edges.nnz, size)))
        every = scipy.sparse.kron(scipy.sparse.eye_array(fields), sides[-1])
        contrast = gr.linear(every, residual, [fields * edges.nnz])
        weight = gr.multiply(tau, gr.add(gr.multiply(alpha, -sign / 4), -0.25))
        result.products.append((gr.reshape(weight, (1,)), contrast, contrast))
    log_determinant = _log_determinant(adjacency, sides)
    label = f"CAR determinant {hash((edges.row.tobytes(), edges.col.tobytes(), root.tobytes()))}"
    valid = is_above(tau, 0.0)
    result.constants += [
        (np.array(fields / 2), gr.Function(label, log_determinant)(alpha)),
        (np.array(fields * size / 2), gr.where(valid, gr.log(tau), np.array(-np.inf))),
    ]
    return result


def _log_determinant(
    adjacency: scipy.sparse.csr_array, sides: list[scipy.sparse.csr_array]
) -> Callable[[Array], Array]:
    """α ↦ log det(D - αW) - log det D."""
    size, degree = adjacency.shape[0], adjacency.sum(axis=0)
    if size <= _EIGENVALUES:
        spectrum = np.linalg.eigvalsh(adjacency.toarray() / np.sqrt(np.outer(degree, degree)))

        def dense(alpha: Array) -> Array:
            terms = np.log1p(-np.multiply.outer(alpha, spectrum.clip(-1, 1)))
            return np.where(np.abs(alpha) < 1, terms.sum(axis=-1), -np.inf)

        return dense

    monomials = np.zeros(size, int), np.arange(1, size + 1)
    system = System([Rows(m, *monomials, np.array([k + 1])) for k, m in enumerate(sides)], size + 1)
    offset = size * np.log(2 * np.pi) - np.log(degree).sum()

    def exact(y: Array) -> Array:
        table = np.stack([np.ones(len(y)), expit(2 * y), expit(-2 * y)])
        # No repair: Cholesky loses no more than the rounding of α itself does.
        parts = parallel.run(
            lambda at: system.condition(table[:, at], np.inf).log_mass,
            parallel.pieces(len(y), system.lanes),
        )
        return offset - 2 * np.concatenate(parts)

    # In y = atanh α it is analytic within π/2 of the real line, so that on a piece of
    # width 2 this many Chebyshev points give it to rounding. Outer pieces are almost straight.
    @functools.cache
    def piece(k: int) -> Chebyshev:
        return Chebyshev.interpolate(exact, 23 if abs(k) < 2 else 15, (2 * k - 1, 2 * k + 1))

    def sparse(alpha: Array) -> Array:
        y = np.arctanh(alpha)
        inner = np.clip(y, -2 * _LAST_PIECE, 2 * _LAST_PIECE)
        found, pieces = np.full(np.shape(y), -np.inf), np.round(inner / 2)
        for k in np.unique(pieces[np.isfinite(y)]):
            with lock:
                curve, mine = piece(int(k)), (pieces == k) & np.isfinite(y)
            # Further out only the eigenvalues that vanish still move, each as exp(-2|y|).
            slope = 2 * np.round((curve(2 * k + 1) - curve(2 * k - 1)) / 4)
            found[mine] = curve(inner[mine]) + slope * (y - inner)[mine]
        return found

    lock = threading.Lock()
    return sparse
