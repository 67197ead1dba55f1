"""A thrown ball: X_i = Θ0 + Θ1·t_i + Θ2·t_i² + W_i, with independent Normal priors.

The MAP estimate solves three linear equations, and equals the posterior mean.
"""

import numpy as np
import pymc as pm

PRIOR_SDS, NOISE_SD = np.array([300.0, 100.0, 20.0]), 10.0
TIMES = np.linspace(0, 10, 50)
HEIGHTS = np.random.default_rng(0).normal(200 + 50 * TIMES - 4.9 * TIMES**2, NOISE_SD)


def build(times=TIMES, heights=HEIGHTS) -> pm.Model:
    with pm.Model(coords={"term": ["height", "speed", "curvature"]}) as model:
        t = pm.Data("t", times)
        theta = pm.Normal("theta", 0, PRIOR_SDS, dims="term")
        path = pm.Deterministic("path", theta[0] + theta[1] * t + theta[2] * t**2)
        pm.Normal("x", path, NOISE_SD, observed=pm.Data("heights", heights))
    return model
