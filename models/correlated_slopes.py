"""Subjects with correlated intercepts and slopes, on simulated data."""

import numpy as np
import pymc as pm

_rng = np.random.default_rng(2)
SUBJECT, DAY = np.repeat(np.arange(12), 5), np.tile(np.arange(-2.0, 3), 12)
_lines = _rng.multivariate_normal([2, 0.5], [[1, 0.2], [0.2, 0.25]], 12)[SUBJECT]
Y = _rng.normal(_lines[:, 0] + _lines[:, 1] * DAY)


def build() -> pm.Model:
    coords = {"subject": range(12), "term": ["intercept", "slope"]}
    with pm.Model(coords=coords) as model:
        beta = pm.Normal("beta", 0, 5, dims="term")
        spreads = pm.HalfNormal.dist(2)
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=spreads)
        z = pm.Normal("z", dims=("term", "subject"))
        line = pm.Deterministic("line", beta + (chol @ z).T, dims=("subject", "term"))
        mu = line[SUBJECT, 0] + line[SUBJECT, 1] * DAY
        pm.Normal("y", mu, pm.HalfNormal("sigma", 2), observed=Y)
    return model
