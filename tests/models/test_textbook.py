"""Models as people write them, with the dtypes and labels that real data have."""

import inspect

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import textbook
from checks import assert_density_matches
from numpy.testing import assert_allclose
from oracles.dense import flat, noise
from scipy import stats

import pymc_exact as pe

BUILDERS = {k: f for k, f in inspect.getmembers(textbook, inspect.isfunction) if k[0] != "_"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BUILDERS)
def test_it_is_solved_and_arviz_reads_the_draws(name):
    posterior = assert_density_matches(BUILDERS[name]())
    exact = posterior.summary()
    tree = posterior.sample(500, random_seed=0, var_names=list(posterior.mean()))
    sampled = az.summary(tree, kind="stats", round_to="none").loc[exact.index]
    assert_allclose(
        ((sampled["mean"] - exact["mean"]) / exact["sd"])[exact["sd"] > 1e-9], 0, atol=0.12
    )


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2020", periods=4, tz="UTC"),
        pd.period_range("2020", periods=4, freq="M"),
        pd.interval_range(0, 4),
        pd.CategoricalIndex(list("dcba")),
    ],
)
def test_rows_keep_their_labels_in_arviz(labels):
    truth = np.arange(12.0).reshape(4, 3)
    with pm.Model(coords={"g": labels, "h": ["low", "mid", "high"]}):
        u = pm.Normal("u", pm.Normal("mu", dims="h"), 99, dims=("g", "h"))
        pm.Normal("y", u, 0.01, observed=truth)
        rows, summary = pe.solve().summary("u").index, az.summary(pe.sample(), round_to="none")
    assert_allclose(summary.loc[rows, "mean"], truth.ravel(), atol=0.01)


def test_an_unseen_category_is_not_taken_for_the_last_one():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", shape=2)[pm.Data("i", [0, 1])], 1, observed=[0.0, 5])
        with pytest.raises(pe.InvalidModelError, match="has not seen"):
            pe.solve().predict({"i": [-1]})


def test_a_long_simplex_with_mass_at_its_edges():
    alpha = np.array([30, 10, 0.7, 0.7, 1, 2])
    with pm.Model() as model:
        pm.Dirichlet("w", alpha)
    posterior, truth = pe.solve(model), stats.dirichlet(alpha)
    assert abs(posterior.log_evidence()) < 0.01
    assert_allclose((flat(posterior.mean()) - truth.mean()) / truth.var() ** 0.5, 0, atol=0.01)
    assert_allclose(flat(posterior.std()), truth.var() ** 0.5, rtol=0.01)


def test_a_hierarchy_of_scales():
    with pm.Model() as model:
        scales = pm.LogNormal("scales", pm.Normal("typical"), pm.HalfNormal("spread", 0.1), shape=5)
        pm.Normal("y", pm.Normal("mu"), scales, observed=noise(8, 5))
    assert_density_matches(model)
    with pm.Model() as prior:
        pm.StudentT("h", nu=50, mu=1, sigma=pm.HalfNormal("spread"), shape=2)
    posterior = pe.solve(prior)
    assert abs(posterior.log_evidence()) < 1e-3
    assert_allclose(posterior.std()["h"], np.sqrt(50 / 48), rtol=1e-3)
