"""An A/B/n test. Each arm's rate has a Beta posterior, and which is best is a Deterministic."""

import numpy as np
import pymc as pm

ARMS = ["control", "short form", "free shipping"]
VISITORS, SALES = np.array([4210, 4188, 4256]), np.array([127, 141, 166])


def build() -> pm.Model:
    with pm.Model(coords={"arm": ARMS}) as model:
        rate = pm.Beta("rate", 1, 1, dims="arm")
        pm.Binomial("sales", VISITORS, rate, observed=SALES, dims="arm")
        pm.Deterministic("best", pm.math.eq(rate, rate.max()), dims="arm")
    return model
