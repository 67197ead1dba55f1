"""The bias of a coin. There is no Gaussian block, and the posterior is a Beta."""

import pymc as pm

ALPHA, BETA, TOSSES, HEADS = 2.0, 2.0, 20, 4


def build() -> pm.Model:
    with pm.Model() as model:
        bias = pm.Beta("bias", ALPHA, BETA)
        pm.Binomial("heads", TOSSES, bias, observed=HEADS)
    return model
