"""A smooth curve under a Hilbert-space Gaussian process, on simulated data."""

import numpy as np
import pymc as pm

X = np.linspace(0, 10, 40)
Y = np.random.default_rng(6).normal(np.sin(X), 0.6)


def build() -> pm.Model:
    with pm.Model() as model:
        length = pm.InverseGamma("length", 6, 8)
        height = pm.HalfNormal("height", 1.5)
        covariance = height**2 * pm.gp.cov.Matern52(1, ls=length)
        curve = pm.gp.HSGP(m=[15], c=1.5, cov_func=covariance).prior("curve", X[:, None])
        pm.Normal("y", curve, pm.HalfNormal("sigma", 1), observed=Y)
    return model
