"""A logistic regression. Its four coefficients are integrated numerically."""

import numpy as np
import pymc as pm

ROWS, EFFECTS = 300, np.array([1.0, -0.5, 0.0])


def build() -> pm.Model:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, len(EFFECTS)))
    with pm.Model() as model:
        logit = pm.Normal("intercept", 0, 3) + x @ pm.Normal("beta", 0, 2, shape=len(EFFECTS))
        pm.Bernoulli("y", logit_p=logit, observed=rng.logistic(x @ EFFECTS) > 0.5)
    return model
