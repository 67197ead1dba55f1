"""Unconstrained coordinates, for the cases where PyMC's own are hard to integrate in.

Each function takes the unconstrained value, and gives the natural one and a log Jacobian.
"""

import numpy as np
from scipy.special import erf, log_ndtr

from pymc_exact.detector import algebra as al
from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Value
from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.factor import LOG_2PI

_TOTAL_SD = 0.01


def by_spread_and_angle(free: Value) -> list[Value]:
    """A packed Cholesky factor from log sds and atanh partial correlations; log Jacobian.

    In PyMC's own coordinates the off-diagonal entries form a funnel with the sds.
    """
    rows, columns = np.tril_indices(int(np.sqrt(2 * free.size)))
    on = rows == columns
    log_sech = al.apply("log sech", lambda y: np.log(2) - np.logaddexp(y, -y), free)
    logs = al.where(on, free, log_sech)
    # Each entry has its row's sd, times the sech of each angle to its left.
    factors = (rows[:, None] == rows) & (on | (columns < columns[:, None]))
    length = al.apply("exp", np.exp, al.linear(factors, logs, free.shape))
    packed = al.multiply(length, al.where(on, np.ones(()), al.apply("tanh", np.tanh, free)))
    return [packed, al.total(al.multiply(logs, np.where(on, rows + 1.0, rows - columns)))]


def by_log_shares(free: Value) -> list[Value]:
    """A simplex from the logs of all its shares, so that each edge lies along an axis.

    That is one axis too many. The log of their total gets a narrow, normalised density.
    """
    shares = al.apply("exp", np.exp, free)
    total = al.total(shares)
    simplex = al.divide(shares, total)
    spare = al.multiply(al.square(al.log(total)), -0.5 / _TOTAL_SD**2)
    spare = al.add(spare, -np.log(_TOTAL_SD) - LOG_2PI / 2)
    return [simplex, al.add(al.total(al.log(simplex)), spare)]


def non_centred(free: Value, location: Value, scale: Value, logarithmic: bool) -> list[Value]:
    """location + scale·free, or its exponential. Centred, the density has no mode."""
    value = al.add(location, al.multiply(scale, free))
    slopes = al.total(ex.broadcast(al.log(scale), free.shape))
    if logarithmic:
        return [al.apply("exp", np.exp, value), al.add(slopes, al.total(value))]
    return [value, slopes]


def by_normal_score(free: Value, location: Value, scale: Value) -> list[Value]:
    """A Laplace variable from a standard normal one, whose density has no kink."""
    size = al.apply("Laplace quantile", _laplace_size, free)
    standard = al.apply("copysign", np.copysign, size, free)
    value, slopes = non_centred(standard, location, scale, logarithmic=False)
    bend = al.add(al.add(size, al.multiply(al.square(free), -0.5)), np.log(2) - LOG_2PI / 2)
    return [value, al.add(slopes, al.total(bend))]


def _laplace_size(score: Array) -> Array:
    """-log P(|Z| > |score|), in the form that keeps its digits."""
    size = np.abs(score)
    return np.where(size < 1, -np.log1p(-erf(size / np.sqrt(2))), -np.log(2) - log_ndtr(-size))
