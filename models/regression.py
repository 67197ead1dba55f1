"""Linear regression with unknown noise, on simulated data."""

import numpy as np
import pymc as pm

_rng = np.random.default_rng(1)
X = _rng.normal(size=(40, 2))
Y = _rng.normal(1 + X @ [0.8, -0.4], 0.7)


def build() -> pm.Model:
    with pm.Model(coords={"predictor": ["dose", "age"]}) as model:
        x = pm.Data("x", X)
        intercept = pm.Normal("intercept", 0, 5)
        beta = pm.Normal("beta", 0, 2, dims="predictor")
        sigma = pm.HalfNormal("sigma", 2)
        pm.Normal("y", intercept + x @ beta, sigma, observed=pm.Data("response", Y))
    return model
