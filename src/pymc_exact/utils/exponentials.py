"""The exponential and the softplus of long arrays, in which likelihoods spend most of their time.

Except on processors with AVX-512, NumPy calls the C library once for each double. These loops
have no branch or call, so the compiler vectorises them. They are right to a few units in the
last place.
"""

import math

import numba
import numpy as np

from pymc_exact.utils.arrays import Array
from pymc_exact.utils.jit import compiled

_LOG_2 = (
    0.693147180369123816490,
    1.90821492927058770002e-10,
)  # whole multiples of the first are exact
_ROUNDER = 1.5 * 2.0**52  # adding it rounds to an integer, which is then in the lowest bits
_RANGE = -746.0, 710.0  # beyond which exp is 0 or infinite
_EXP_SERIES = tuple(1 / math.factorial(k) for k in reversed(range(14)))  # within ±log(2) / 2
_ARTANH_SERIES = tuple(1 / (2 * k + 1) for k in reversed(range(18)))  # in s², for s up to 1/3

_inline = numba.njit(inline="always", error_model="numpy")


@_inline
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Horner's rule on the odd and the even powers side by side. The highest comes first."""
    odd = even = 0.0
    for n in range(len(coefficients) // 2):
        odd = odd * (x * x) + coefficients[2 * n]
        even = even * (x * x) + coefficients[2 * n + 1]
    return odd * x + even


@_inline
def _power_of_two(k: float) -> float:
    """For a whole number k. Its bits are moved into a double's exponent."""
    return np.int64((np.float64(k + _ROUNDER).view(np.int64) + 1023) << 52).view(np.float64)


@_inline
def _exp(x: float) -> float:
    """As 2ᵏ·exp(r). The power comes in two halves, since it may not be a double itself."""
    x = _RANGE[0] if x < _RANGE[0] else _RANGE[1] if x > _RANGE[1] else x
    k = np.rint(x * (1 / _LOG_2[0]))
    r, half = x - k * _LOG_2[0] - k * _LOG_2[1], np.rint(k / 2)
    return _polynomial(_EXP_SERIES, r) * _power_of_two(half) * _power_of_two(k - half)


@compiled
def _exp_into(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = _exp(x[i])


@compiled
def _softplus_into(x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = _exp(-abs(x[i]))
    for i in range(len(x)):  # log(1 + e) is 2·artanh(s)
        s = out[i] / (2 + out[i])
        out[i] = 2 * s * _polynomial(_ARTANH_SERIES, s * s) + (x[i] if x[i] > 0 else 0.0)


def exp(x: Array) -> Array:
    out = np.empty(x.shape)
    _exp_into(np.ascontiguousarray(x, float).ravel(), out.ravel())
    return out


def softplus(x: Array) -> Array:
    """log(1 + exp(x))."""
    out = np.empty(x.shape)
    _softplus_into(np.ascontiguousarray(x, float).ravel(), out.ravel())
    return out
