"""Which of three signal levels was sent, through a channel with an unknown offset."""

import numpy as np
import pymc as pm

PRIOR, STEP, OFFSET_SD = np.array([0.5, 0.3, 0.2]), 1.0, 0.6
READINGS = np.array([1.6, 0.9, 2.0, 1.3])


def build() -> pm.Model:
    with pm.Model() as model:
        signal = pm.Categorical("signal", PRIOR)
        offset = pm.Normal("offset", 0, OFFSET_SD)
        pm.Normal("x", STEP * signal + offset, 1, observed=READINGS)
    return model
