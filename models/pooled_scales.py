"""Twenty instruments, each with its own bias and noise scale. The scales are pooled.

Given `typical` and `spread` the instruments are independent, so each is integrated by itself.
"""

import numpy as np
import pymc as pm

INSTRUMENTS, READINGS = 20, 15


def build() -> pm.Model:
    rng = np.random.default_rng(0)
    bias, noise = rng.normal(size=INSTRUMENTS), rng.lognormal(0, 0.5, INSTRUMENTS)
    readings = rng.normal(bias, noise, (READINGS, INSTRUMENTS))
    with pm.Model(coords={"instrument": range(INSTRUMENTS)}) as model:
        typical, spread = pm.Normal("typical"), pm.HalfNormal("spread")
        sigma = pm.LogNormal("sigma", typical, spread, dims="instrument")
        pm.Normal("y", pm.Normal("bias", 0, 2, dims="instrument"), sigma, observed=readings)
    return model
