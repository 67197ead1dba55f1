"""A standard normal on an interval, with its digits kept far into the tails."""

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from pymc_exact.utils.arrays import LOG_2PI, Array

_EXPONENTIAL = 50.0  # sds out, past which a tail is exponential to 1e-3 and its variance cancels


class Truncated:
    """Many intervals at once. Each is mirrored, if need be, to lie mostly below zero."""

    def __init__(self, low: Array, high: Array) -> None:
        self.mirrored = low + high > 0
        self.low = np.where(self.mirrored, -high, low)
        self.high = np.where(self.mirrored, -low, high)
        self.log_mass = log_ndtr(self.high)
        self._below: Array | None = None
        if self.low.max(initial=-np.inf) != -np.inf:
            self._below = log_ndtr(self.low)
            self.log_mass = self.log_mass + np.log(-np.expm1(self._below - self.log_mass))

    def quantile(self, level: Array) -> Array:
        logs = np.log(np.where(self.mirrored, 1 - level, level)) + self.log_mass
        z = ndtri_exp(logs if self._below is None else np.logaddexp(logs, self._below))
        return np.where(self.mirrored, -z, z)

    def moments(self) -> tuple[Array, Array]:
        """The mean and variance."""
        low, high = self.low.clip(-1e150), self.high.clip(max=1e150)
        at_low, at_high = (np.exp(-(z**2 + LOG_2PI) / 2 - self.log_mass) for z in (low, high))
        mean, width = at_low - at_high, high - low
        variance = 1 + low * at_low - high * at_high - mean**2
        far = high < -_EXPONENTIAL
        mean = np.where(far, high - np.minimum(-1 / high, width / 2), mean)
        variance = np.where(far, np.minimum(high**-2, width**2 / 12), variance)
        return np.where(self.mirrored, -mean, mean), variance
