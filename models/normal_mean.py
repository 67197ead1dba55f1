"""Repeated readings of one quantity, with known noise.

With prior precision φ0 and n readings of precision φ, the posterior precision is
φ0 + nφ and the posterior mean is (φ0·μ0 + nφ·ȳ) / (φ0 + nφ).
"""

import numpy as np
import pymc as pm

PRIOR_MEAN, PRIOR_SD, NOISE_SD = 10.0, 2.0, 1.5
READINGS = np.array([12.1, 11.4, 13.0, 10.2, 12.6, 11.9])


def build(readings=READINGS) -> pm.Model:
    with pm.Model() as model:
        mu = pm.Normal("mu", PRIOR_MEAN, PRIOR_SD)
        y = pm.Data("readings", readings)
        pm.Normal("y", mu, NOISE_SD, observed=y)
    return model
