"""A mean that is known to lie in a range. Its posterior is a truncated Normal."""

import numpy as np
import pymc as pm

LOW, HIGH, NOISE_SD = 4.0, 10.0, 1.0
READINGS = np.array([9.9, 8.7, 10.3])


def build() -> pm.Model:
    with pm.Model() as model:
        theta = pm.Uniform("theta", LOW, HIGH)
        pm.Normal("x", theta, NOISE_SD, observed=READINGS)
    return model
