"""Draws, labels and printing, and the use that ArviZ and PyMC make of them."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from checks import example
from numpy.testing import assert_allclose, assert_array_equal
from oracles.dense import flat, noise
from scipy import stats

import pymc_exact as pe
from pymc_exact.utils import parallel


@pytest.fixture(scope="module")
def model():
    coords = {"site": ["north", "south", "<b>"], "day": pd.date_range("2024-01-01", periods=30)}
    with pm.Model(coords=coords) as model:
        site = pm.Data("site_of", np.arange(30) % 3, dims="day")
        level = pm.Normal("level", 0, pm.HalfNormal("tau", 2), dims="site")
        mu = pm.Deterministic("mu", pm.Normal("a", 0, 3) + level[site], dims="day")
        pm.Deterministic("odds", np.exp(level), dims="site")
        pm.Normal(
            "y", mu, pm.HalfNormal("sigma"), observed=noise(30) + np.arange(30) % 3, dims="day"
        )
    return model


@pytest.fixture(scope="module")
def tree(model):
    return pe.sample(model=model, random_seed=1, log_likelihood=True, tune=5, target_accept=0.9)


def test_groups_are_those_of_pymc(model, tree):
    assert set(tree.children) == {
        "posterior",
        "sample_stats",
        "log_likelihood",
        "observed_data",
        "constant_data",
    }
    assert set(tree["posterior"].data_vars) == {"level", "tau", "a", "sigma", "mu", "odds"}
    assert tree["posterior"]["level"].dims == ("chain", "draw", "site")
    assert not tree["sample_stats"]["diverging"].any()
    assert_allclose(tree["posterior"]["odds"], np.exp(tree["posterior"]["level"]))
    draws = tree["posterior"]
    expected = stats.norm.logpdf(
        tree["observed_data"]["y"], draws["mu"], draws["sigma"].values[..., None]
    )
    assert_allclose(tree["log_likelihood"]["y"], expected)


def test_arviz_and_pymc_accept_the_tree(model, tree, tmp_path):
    names = ["a", "level", "mu", "tau"]
    sampled, exact = (
        az.summary(tree, var_names=names, round_to="none"),
        pe.solve(model).summary(names),
    )
    assert list(sampled.columns[:4]) == list(exact.columns)
    assert list(sampled.index) == list(exact.index)
    assert_allclose((sampled[exact.columns] - exact).div(exact["sd"], axis=0), 0, atol=0.2)
    assert sampled["ess_bulk"].min() > 3000
    az.plot_trace(tree, var_names=["tau"]), az.plot_forest(tree, var_names=["level"])
    plt.close("all")
    assert_allclose(az.loo(tree).elpd, pe.solve(model).loo().elpd, atol=0.3)
    tree.to_netcdf(tmp_path / "draws.nc")
    assert_array_equal(
        xr.open_datatree(tmp_path / "draws.nc")["posterior"]["a"], tree["posterior"]["a"]
    )
    with model:
        predicted = pm.sample_posterior_predictive(
            tree.sel(draw=slice(4)), progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
        )
    assert predicted["posterior_predictive"]["y"].shape == (4, 5, 30)


@pytest.mark.parametrize(
    "name", ["regression", "eight_schools", "local_level", "trajectory", "correlated_slopes"]
)
def test_draws_have_the_exact_covariance(name):
    posterior = pe.solve(example(name).build())
    names = list(posterior.mean())
    draws = posterior.sample(20_000, chains=1, random_seed=0)["posterior"]
    rows = np.concatenate([draws[k].to_numpy().reshape(20_000, -1) for k in names], axis=1)
    sd = flat(posterior.std())
    assert_allclose((rows.mean(axis=0) - flat(posterior.mean())) / sd, 0, atol=0.035)
    assert_allclose((np.cov(rows.T) - posterior.cov()) / np.outer(sd, sd), 0, atol=0.08)
    assert len(np.unique(rows[:, -1])) == 20_000


def test_repeatable_whatever_the_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        level = pm.Normal("level", 0, pm.HalfNormal("tau"), shape=1500)
        pm.Normal(
            "y", level[rng.integers(1500, size=6000)], pm.HalfNormal("s"), observed=noise(6000)
        )
    first = pe.sample(100, model=model, random_seed=3)["posterior"]
    monkeypatch.setattr(parallel, "cores", lambda: 1)
    again = pe.solve(model).sample(100, random_seed=3)["posterior"]
    assert first.dataset.equals(again.dataset)
    assert not first.dataset.equals(pe.sample(100, model=model, random_seed=4)["posterior"].dataset)


def test_a_posterior_is_a_snapshot():
    model = example("trajectory").build()
    posterior, fresh = pe.solve(model), pe.solve(model).mean("path")
    pm.set_data({"t": np.zeros(3), "heights": np.ones(3)}, model=model)
    assert posterior.mean("path").equals(fresh)
    assert posterior.sample(5)["constant_data"]["t"].size == 50


def test_arguments_are_checked(model):
    posterior = pe.solve(model)
    with pytest.raises(TypeError, match="tuning"):
        pe.sample(model=model, tuning=5)
    with pytest.raises(KeyError, match="levle"):
        posterior.mean(["levle"])
    with pytest.raises(ValueError, match="from 0 to 1"):
        posterior.quantile(95)
    assert list(posterior.sample(2, var_names=["odds"])["posterior"].data_vars) == ["odds"]


def test_pdf_of_an_array_or_one_element(model):
    posterior, x = pe.solve(model), np.linspace(-12, 12, 2001)
    density = posterior.pdf("level", x)
    assert_allclose(
        np.trapezoid(density * x[:, None], x, axis=0), posterior.mean()["level"], atol=1e-3
    )
    assert_allclose(posterior.pdf("level[south]", x[::200]), density[::200, 1])


def test_printing_keeps_text_as_text(model):
    posterior = pe.solve(model)
    assert "level[<b>]" in repr(posterior)
    assert "level[&lt;b&gt;]" in posterior._repr_html_()
    assert "hyperparameter" in repr(pe.detect(model))


def test_untidy_data_give_the_same_posterior():
    x, y = np.array([3, 100, -120, 7, 90]), np.array([10, 200, -30, 25, 170])

    def solve(x, y):
        with pm.Model():
            pm.Normal("y", pm.Normal("b", 0, 5) * x, pm.HalfNormal("s", 50), observed=y)
            return pe.solve().summary()

    clean = solve(x.astype(float), y.astype(float))
    for convert in (np.int8, np.float32, lambda v: pd.Series(v, index=[4, 2, 0, 1, 3])):
        assert_allclose(solve(convert(x), pd.Series(y.astype("float32"))), clean, rtol=1e-9)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_prior_that_reads_the_response_is_not_taken_as_changed():
    y = 5 + noise(50)
    with pm.Model():
        response = pm.Data("response", y)
        pm.Normal("y", pm.Normal("mu", response.mean(), 100), 1, observed=response)
        draws = pe.sample(100, random_seed=0)
        pm.sample_posterior_predictive(draws, progressbar=False, extend_inferencedata=True)
    assert_allclose(draws["constant_data"]["response"], y)
    assert_allclose(draws["posterior_predictive"]["y"].std(), 1, atol=0.05)


def test_the_density_of_a_label_switching_mean_is_not_smeared_across_the_gap():
    y = np.random.default_rng(0).normal(np.repeat([-2, 2], [30, 20]), 0.5)
    with pm.Model():
        mu = pm.Normal("mu", 0, 5, shape=2)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), mu, pm.HalfNormal("sd"), observed=y)
        posterior = pe.solve()
    centre = y[:30].mean()
    slope = np.diff(posterior.cdf("mu", [centre - 0.03, centre + 0.03]), axis=0)[0] / 0.06
    assert_allclose(posterior.pdf("mu", centre), slope, rtol=0.12)


def test_quantiles_under_separation_are_symmetric():
    x = np.linspace(-2, 2, 20)
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 2) + pm.Cauchy("b", 0, 2.5) * x, observed=x > 0)
        below = pe.solve().cdf("a", [-2.4, 0, 2.4])
    assert_allclose([below[0] + below[2], 2 * below[1]], 1, atol=1e-3)
