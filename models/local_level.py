"""A random walk seen through noise, with both scales unknown, on simulated data."""

import numpy as np
import pymc as pm

_rng = np.random.default_rng(3)
Y = _rng.normal(_rng.normal(0, 0.6, 60).cumsum(), 1)


def build() -> pm.Model:
    with pm.Model(coords={"time": range(len(Y))}) as model:
        step = pm.HalfNormal("step", 1)
        noise = pm.HalfNormal("noise", 2)
        start = pm.Normal.dist(0, 10)
        level = pm.GaussianRandomWalk("level", sigma=step, init_dist=start, dims="time")
        pm.Normal("y", level, noise, observed=Y, dims="time")
    return model
