"""Sensors of different quality measure one quantity: X_i = Θ + W_i.

The posterior mean is Σ(x_i / σ_i²) / Σ(1 / σ_i²) over i = 0..n, where the prior counts
as reading 0.
"""

import numpy as np
import pymc as pm

PRIOR_MEAN, PRIOR_SD = 20.0, 5.0
SENSORS = ["mercury", "thermistor", "infrared", "strip"]
SENSOR_SDS = np.array([0.2, 0.5, 1.0, 2.5])
READINGS = np.array([21.3, 20.6, 22.4, 18.9])


def build() -> pm.Model:
    with pm.Model(coords={"sensor": SENSORS}) as model:
        theta = pm.Normal("theta", PRIOR_MEAN, PRIOR_SD)
        pm.Normal("x", theta, SENSOR_SDS, observed=READINGS, dims="sensor")
    return model
