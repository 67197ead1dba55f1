"""Cholesky, QR and triangular solves on stacks of dense matrices."""

import ctypes
import functools
from typing import Any

import numpy as np
import scipy.linalg
from numba.extending import get_cython_function_address

from pymc_exact.utils.arrays import Array

_LARGE = 64  # columns past which a call to LAPACK for each matrix beats NumPy's own loop


def or_nan(function: Any, matrices: Array) -> Array:
    """Apply a NumPy factorisation or inverse to a stack; NaN where it fails."""
    try:
        return function(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full(matrices.shape, np.nan)
        if len(matrices) == 1:
            return or_nan(function, matrices[0])[None]
        halves = np.array_split(matrices, 2)
        return np.concatenate([or_nan(function, half) for half in halves])


@functools.cache
def _routine(name: str) -> Any:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(address)


@functools.lru_cache(4)
def _below(size: int) -> Array:
    return np.tri(size, k=-1, dtype=bool)


def _in_place(name: str, matrices: Array) -> Array:
    """A LAPACK routine on a copy of each lower triangle; NaN where it fails.

    SciPy's own wrappers hold the GIL, and NumPy's copy each matrix three times.
    """
    out = np.array(matrices.mT, float, order="C")
    size, status = ctypes.byref(ctypes.c_int(out.shape[-1])), ctypes.c_int()
    for one in out.reshape(-1, *out.shape[-2:]):
        _routine(name)(b"L", size, one.ctypes.data, size, ctypes.byref(status))
        if status.value:
            one[...] = np.nan
    return out.mT


def _across_the_stack(matrices: Array) -> Array:
    """Cholesky a column at a time, which does not stop at the first matrix that fails."""
    lower = np.tril(matrices).astype(float)
    with np.errstate(all="ignore"):
        for j in range(lower.shape[-1]):
            column = lower[..., j:, j]
            column -= np.einsum("...ik,...k->...i", lower[..., j:, :j], lower[..., j, :j])
            column /= np.sqrt(column[..., :1])
    lower[np.isnan(lower).any(axis=(-2, -1))] = np.nan
    return lower


def cholesky(matrices: Array) -> Array:
    """Lower Cholesky factors of a stack; NaN for one that is not positive definite."""
    if matrices.shape[-1] < _LARGE:
        try:
            return np.linalg.cholesky(matrices)
        except np.linalg.LinAlgError:
            return _across_the_stack(matrices)
    lower = _in_place("dpotrf", matrices)
    np.copyto(lower.mT, 0.0, where=_below(lower.shape[-1]))
    return lower


def solve_lower(lower: Array, right: Array, transposed: bool = False) -> Array:
    """Solve L X = B, or Lᵀ X = B, for broadcast stacks (..., n, n) and (..., n, c)."""
    stack = np.broadcast_shapes(lower.shape[:-2], right.shape[:-2])
    size = lower.shape[-1]
    out = np.empty((*stack, *right.shape[-2:]))
    out[...] = right
    if not out.size:
        return out
    if size * size * right.shape[-1] > 8000 or np.prod(stack) < size:
        lower = np.broadcast_to(lower, (*stack, size, size))
        for at in np.ndindex(stack):
            one = lower[at]
            by_columns = one.strides[0] <= one.strides[1]  # spare BLAS a transposed copy
            out[at] = scipy.linalg.blas.dtrsm(
                1.0, one if by_columns else one.T, out[at].T, side=1,
                lower=by_columns, trans_a=transposed != by_columns,
            ).T  # fmt: skip
        return out
    # Many small systems: substitute one row at a time, across the whole stack.
    for j in reversed(range(size)) if transposed else range(size):
        done = slice(j + 1, None) if transposed else slice(j)
        row = lower[..., done, j] if transposed else lower[..., j, done]
        out[..., j, :] -= np.einsum("...k,...kc->...c", row, out[..., done, :])
        out[..., j, :] /= lower[..., j, j, None]
    return out


def inverse_from_lower(lower: Array) -> Array:
    """(L Lᵀ)⁻¹ for a stack (K, n, n). Only the lower triangle is meaningful."""
    size = lower.shape[-1]
    if size < 24:
        inverse = solve_lower(lower, np.eye(size))
        return inverse.mT @ inverse
    return _in_place("dpotri", lower)


def triangle(rows: Array) -> Array:
    """The square R of a QR factorisation of (..., m, n), with a diagonal >= 0."""
    count, size = rows.shape[-2:]
    upper = np.linalg.qr(rows, mode="r")
    if count < size:
        padding = np.zeros((*rows.shape[:-2], size - count, size))
        upper = np.concatenate([upper, padding], axis=-2)
    return upper * np.where(upper.diagonal(0, -2, -1) < 0, -1.0, 1.0)[..., None]


def log_scale(scale: Array) -> Array:
    """The log of a scale. An invalid one gets +inf, so that its density is zero as in PyMC."""
    logs = np.log(scale)
    return logs if logs.max(initial=0) < np.inf else np.where(scale >= 0, logs, np.inf)
