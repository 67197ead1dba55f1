"""The distributions that a scalar may have once θ is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from pymc_exact.utils.arrays import Array


@dataclass(frozen=True)
class Family:
    """A distribution by its parameters. Those of the two normal ones are a mean and a variance."""

    moments: Callable[..., tuple[Array, Array]]
    """The mean and variance."""
    scipy: Callable[..., Any] | None = None
    """SciPy's distribution, for a family that is not normal on some scale."""
    discrete: bool = False


def _lognormal(mean: Array, variance: Array) -> tuple[Array, Array]:
    centre = np.exp(mean + variance / 2)
    return centre, centre**2 * np.expm1(variance)


def _beta(a: Array, b: Array) -> tuple[Array, Array]:
    return a / (a + b), a / (a + b) * b / (a + b) / (a + b + 1)


def _student(nu: Array, mean: Array, scale: Array) -> tuple[Array, Array]:
    return np.where(nu > 1, mean, np.nan), np.where(nu > 2, scale**2 * nu / (nu - 2), np.inf)


NORMAL = Family(lambda mean, variance: (mean, variance))
LOGNORMAL = Family(_lognormal)
BETA = Family(_beta, stats.beta)
GAMMA = Family(
    lambda a, rate: (a / rate, a / rate**2), lambda a, rate: stats.gamma(a, scale=1 / rate)
)
STUDENT_T = Family(_student, stats.t)
POISSON = Family(lambda mean: (mean, mean), stats.poisson, discrete=True)
BINOMIAL = Family(lambda n, p: (n * p, n * p * (1 - p)), stats.binom, discrete=True)
GEOMETRIC = Family(lambda p: (1 / p, (1 - p) / p**2), stats.geom, discrete=True)
NEGATIVE_BINOMIAL = Family(
    lambda n, p: (n * (1 - p) / p, n * (1 - p) / p**2), stats.nbinom, discrete=True
)

UNINFORMED = 1e-8  # 1 - leverage, below which too few digits are left


def _left_out(white: Array, leverage: Array, base: Array, gain: Array) -> tuple[Array, Array]:
    slack = np.where(1 - leverage > UNINFORMED, 1 - leverage, np.nan)
    without = base + (np.log(slack) - white**2 / slack) / 2
    return without, base + gain - (np.log1p(leverage) + white**2 / (1 + leverage)) / 2


LEFT_OUT = Family(_left_out)
"""In place of moments: an observation's log predictive density without and with its own data.

Its parameters are the mean and variance of its whitened residual, the rest of its log density,
and what that rest gains from its own data.
"""
