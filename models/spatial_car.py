"""A conditional autoregression on a 6 × 6 grid of areas, on simulated data."""

import numpy as np
import pymc as pm

_rows, _columns = np.divmod(np.arange(36), 6)
_steps = abs(_rows[:, None] - _rows) + abs(_columns[:, None] - _columns)
NEIGHBOURS = (_steps == 1).astype(int)
NOISE_SD = 0.4
Y = np.random.default_rng(5).normal(np.sin(_rows) + np.cos(_columns / 2), NOISE_SD)


def build() -> pm.Model:
    with pm.Model(coords={"area": range(36)}) as model:
        alpha = pm.Beta("alpha", 2, 2)
        tau = pm.Gamma("tau", 2, 1)
        field = pm.CAR("field", np.zeros(36), NEIGHBOURS, alpha, tau, dims="area")
        pm.Normal("y", field, NOISE_SD, observed=Y, dims="area")
    return model
