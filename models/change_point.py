"""A mean that shifts at an unknown time, on simulated data."""

import numpy as np
import pymc as pm

TIME = np.arange(40)
Y = np.random.default_rng(4).normal(np.where(TIME < 25, 0.0, 1.5), 1)


def build() -> pm.Model:
    with pm.Model() as model:
        change = pm.DiscreteUniform("change", 1, 39)
        before = pm.Normal("before", 0, 3)
        after = pm.Normal("after", 0, 3)
        mu = pm.math.switch(change > TIME, before, after)
        pm.Normal("y", mu, pm.HalfNormal("sigma", 2), observed=Y)
    return model
