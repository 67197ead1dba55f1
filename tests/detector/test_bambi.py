"""Bambi models mean what `model.fit()` makes of them."""

import bambi
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles.dense import noise

import pymc_exact as pe

FRAME = pd.DataFrame({"x": 20 + noise(60), "kind": list("pq") * 30, "g": list("abcde") * 12})
FRAME["y"] = FRAME["x"] + noise(60, seed=1) + np.arange(60) % 5 / 2


@pytest.fixture(scope="module")
def fits():
    model = bambi.Model("y ~ x + kind + (1 | g)", FRAME)
    exact = pe.sample(model=model, random_seed=0)
    options = {"random_seed": 0, "chains": 4, "target_accept": 0.98, "progressbar": False}
    return model, exact, model.fit(inference_method="nutpie", **options)


def test_draws_predictions_and_interpretation_match_a_real_fit(fits):
    model, exact, sampled = fits
    assert set(exact["posterior"].data_vars) == set(sampled["posterior"].data_vars)
    means = [
        model.predict(t, data=FRAME[:5], inplace=False)["posterior"]["mu"].mean(["chain", "draw"])
        for t in fits[1:]
    ]
    assert_allclose(*means, atol=0.05)
    slopes = [
        bambi.interpret.slopes(model, tree, "x", average_by="all") for tree in (exact, sampled)
    ]
    assert_allclose(*(s.summary["estimate"] for s in slopes), atol=0.02)
    assert pe.validate(model, idata=sampled, random_seed=0).worst == []


def test_the_intercept_is_uncentred():
    model = bambi.Model("y ~ x", FRAME)
    assert pe.detect(model).hyperparameters == ("sigma",)
    mean = pe.solve(model).mean()
    assert_allclose(mean["Intercept"] + mean["x"] * FRAME["x"].mean(), FRAME["y"].mean(), atol=1e-3)
    assert (
        pe.validate(model, nuts_sampler="nutpie", random_seed=0, progressbar=False).verdict
        == "agree"
    )
