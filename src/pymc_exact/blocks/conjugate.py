"""Conjugate pairs: beta-binomial, gamma-Poisson and Dirichlet-multinomial.

The data add counts to the prior's parameters. So a conjugate variable is integrated out by a
ratio of normalising constants, and its marginals are Beta or Gamma.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from pymc_exact.blocks import families
from pymc_exact.blocks.families import Family
from pymc_exact.utils.arrays import Array

_STIRLING = 1e4  # past which two terms of Stirling's series keep more digits than gammaln


def log_rising(a: Array, count: Array) -> Array:
    """log Γ(a + count) - log Γ(a), without cancellation when `a` is huge."""
    direct = gammaln(a + count) - gammaln(a)
    if not (a > _STIRLING).any():
        return direct
    series = (a - 0.5) * np.log1p(count / a) + count * (np.log(a + count) - 1)
    return np.where(a > _STIRLING, series - count / (12 * a * (a + count)), direct)


def _beta(a: Array, b: Array, successes: Array, failures: Array) -> Array:
    ratio = (
        log_rising(a, successes) + log_rising(b, failures) - log_rising(a + b, successes + failures)
    )
    return np.where((a > 0) & (b > 0), ratio, -np.inf)


def _gamma(shape: Array, rate: Array, events: Array, exposure: Array) -> Array:
    ratio = (
        log_rising(shape, events)
        - shape * np.log1p(exposure / rate)
        - events * np.log(rate + exposure)
    )
    return np.where((shape > 0) & (rate > 0), ratio, -np.inf)


def _dirichlet(a: Array, counts: Array) -> Array:
    whole = log_rising(a.sum(axis=-1, keepdims=True), counts.sum(axis=-1, keepdims=True))
    return np.where(a > 0, log_rising(a, counts) - whole / a.shape[-1], -np.inf)


def _draw_dirichlet(rng: np.random.Generator, a: Array) -> Array:
    """In logs, since a Gamma variate of a small shape underflows."""
    logs = np.log(rng.standard_gamma(a + 1)) + np.log1p(-rng.random(a.shape)) / a
    shares = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


@dataclass(frozen=True)
class Pair:
    """A prior, with any of the likelihoods that it is conjugate to."""

    log_marginal: Callable[..., Array]
    """From the prior's parameters and then the counts: terms that add up to the log evidence."""
    draw: Callable[..., Array]
    """From a generator and the posterior's parameters."""
    marginal: Family
    simplex: bool = False
    """Whether the last axis is one variable, whose shares are Beta against all the others."""


BETA = Pair(_beta, lambda rng, a, b: rng.beta(a, b), families.BETA)
GAMMA = Pair(_gamma, lambda rng, shape, rate: rng.standard_gamma(shape) / rate, families.GAMMA)
DIRICHLET = Pair(_dirichlet, _draw_dirichlet, families.BETA, simplex=True)
