"""Unknowns Θ and observations X that are linear functions of independent Normals W.

Θ = A·W and X = B·W + noise. The joint MAP, each marginal MAP and the mean coincide, and
the posterior variance does not depend on the observed values.
"""

import numpy as np
import pymc as pm

A = np.array([[1.0, 0.5, 0.0, -1.0], [0.0, 2.0, 1.0, 0.3]])
B = np.array([[1.0, 1.0, 0.0, 0.0], [0.0, 1.0, -1.0, 0.5], [2.0, 0.0, 0.4, 1.0]])
MEANS, SDS = np.array([1.0, 0.0, -1.0, 0.5]), np.array([1.0, 2.0, 0.5, 1.5])
NOISE_SD = 0.8
OBSERVED = np.array([2.4, 1.1, 3.9])


def build(observed=OBSERVED) -> pm.Model:
    with pm.Model() as model:
        w = pm.Normal("w", MEANS, SDS)
        pm.Deterministic("theta", A @ w)
        pm.Normal("x", B @ w, NOISE_SD, observed=observed)
    return model
