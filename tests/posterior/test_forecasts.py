"""Forecasts and backtests, against dense formulas."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from checks import assert_moments
from numpy.testing import assert_allclose
from oracles.dense import BruteForce, half_normal, interval_axis, log_axis, noise
from scipy import special, stats

import pymc_exact as pe

X, NEW = np.linspace(0, 8, 20), np.array([-1.0, 3.3, 4.0, 9.5])
Y = np.sin(X) + 0.3 * noise(20)


def process(kind, inputs=lambda x: x, dims=None):
    with pm.Model(coords={"point": range(20)}) as model:
        x = inputs(pm.Data("x", X[:, None], dims=dims and (dims, None)))
        kernel = pm.gp.cov.Matern32(1, ls=pm.HalfNormal("length", 2))
        mean, named = pm.gp.mean.Constant(pm.Normal("level")), {"dims": dims} if dims else {}
        if kind == "marginal":
            pm.gp.Marginal(mean_func=mean, cov_func=kernel).marginal_likelihood(
                "y", x, Y, 0.3, **named
            )
        else:
            f = pm.gp.Latent(mean_func=mean, cov_func=kernel).prior(
                "f", x, reparameterize=kind == "latent", **named
            )
            pm.Normal("y", f, 0.3, observed=Y, **named)
    return model


def process_given(count):
    def system(length):
        gaps = np.sqrt(3) * np.abs(np.r_[NEW, X][:, None] - np.r_[NEW, X]) / length
        kernel = 1 + (1 + gaps) * np.exp(-gaps) + 1e-6 * np.eye(24)
        return (
            half_normal(length, 2),
            np.eye(24)[4 : 4 + count],
            kernel,
            0.09 * np.eye(count),
            Y[:count],
        )

    return BruteForce(system, log_axis(1e-3, 15, 150))


@pytest.mark.parametrize("dims", [None, "point"])
@pytest.mark.parametrize("kind", ["marginal", "latent", "centred"])
def test_a_process_at_new_inputs(kind, dims, monkeypatch):
    posterior, truth = pe.solve(process(kind, dims=dims)), process_given(20)
    monkeypatch.setattr("pymc_exact.posterior.fit.find_modes", None)  # nothing is solved again
    found = posterior.predict({"x": NEW[:, None]})
    assert_moments(found, 1e-3, y=(truth.mean[1:5], np.hypot(truth.sd[1:5], 0.3)))
    draws = found.sample(random_seed=0)["predictions"]["y"]
    assert_allclose(draws.std(("chain", "draw")), found.std()["y"], rtol=0.05)
    if kind != "marginal":
        assert_moments(found, 1e-3, f=(truth.mean[1:5], truth.sd[1:5]))


@pytest.mark.parametrize("kind", ["marginal", "latent", "centred"])
def test_new_inputs_that_change_the_fitted_covariance_are_refused(kind):
    with pytest.raises(pe.UnsupportedModelError, match="fitted"):
        pe.solve(process(kind, lambda x: x / x.std())).predict({"x": NEW[:, None]}).mean()


SERIES = np.array([0.3, 0.9, 1.4, 0.8, 0.1, -0.5, 0.2, 1.0, 1.9, 1.5, 1.1, 1.6])


def autoregression(rho):
    with pm.Model(coords={"time": range(12)}) as model:
        pm.AR(
            "y", rho(), 0.5, constant=True, init_dist=pm.Normal.dist(), observed=SERIES, dims="time"
        )
    return model


def test_an_ar_with_a_bounded_coefficient_is_forecast_exactly():
    posterior = pe.solve(autoregression(lambda: pt.stack([0.2, pm.Uniform("rho", -1, 1), -0.1])))
    rho, volume = interval_axis(-1, 1, 200)
    means = 0.2 + rho[:, None] * SERIES[1:-1] - 0.1 * SERIES[:-2]
    weight = special.softmax(np.log(volume) + stats.norm.logpdf(SERIES[2:], means, 0.5).sum(1))
    path, response = [SERIES[-2], SERIES[-1]], [0 * rho, 1 + 0 * rho]
    for _ in range(3):
        path.append(0.2 + rho * path[-1] - 0.1 * path[-2])
        response.append(rho * response[-1] - 0.1 * response[-2])
    means, variances = np.array(path[2:]), 0.25 * np.cumsum(np.square(response[1:4]), axis=0)
    truth = means @ weight, np.sqrt((means**2 + variances) @ weight - (means @ weight) ** 2)
    future = posterior.predict(coords={"time": [12, 13, 14]})
    assert_moments(future, 1e-3, y=truth)
    assert_allclose(
        future.sample(5000, random_seed=0)["predictions"]["y"].std(("chain", "draw")),
        truth[1],
        rtol=0.03,
    )
    whole = posterior.predict({}, coords={"time": range(15)}).summary()
    assert_allclose(whole["mean"], np.r_[SERIES, truth[0]], atol=1e-3)
    assert_allclose(whole["eti89_ub"][:12], SERIES)


def lag_paths(design, steps, count=400_000):
    """Draws of a constant and a lag's coefficient under N(0, 0.5²), and paths that follow."""
    rng = np.random.default_rng(0)
    covariance = np.linalg.inv(design.T @ design / 0.25 + 4 * np.eye(2))
    beta = rng.multivariate_normal(covariance @ design.T @ SERIES[1:] / 0.25, covariance, count)
    path = [SERIES[-1]]
    for _ in range(steps):
        path.append(rng.normal(beta[:, 0] + beta[:, 1] * path[-1], 0.5))
    return np.mean(path[1:], axis=1), np.std(path[1:], axis=1)


def test_an_ar_with_normal_coefficients():
    posterior = pe.solve(autoregression(lambda: pm.Normal("rho", 0, 0.5, shape=2)))
    truth = lag_paths(np.column_stack([np.ones(11), SERIES[:-1]]), 3)
    assert_moments(posterior.predict(coords={"time": [12, 13, 14]}), 0.015, y=truth)
    whole = posterior.predict(coords={"time": range(15)}).summary()
    assert_allclose(whole["sd"], np.r_[np.zeros(12), truth[1]], atol=0.015)
    with pytest.raises(pe.UnsupportedModelError, match="longer coords"):
        posterior.predict({}).mean()


def test_a_random_walk_with_drift():
    days = pd.date_range("2020-01-01", periods=15)
    with pm.Model(coords={"day": days[:12]}) as model:
        pm.GaussianRandomWalk(
            "y", pm.Normal("drift"), 0.6, init_dist=pm.Normal.dist(), observed=SERIES, dims="day"
        )
    precision, ahead = 1 + 11 / 0.36, np.arange(1, 4)
    drift = (SERIES[-1] - SERIES[0]) / 0.36 / precision
    found = pe.solve(model).predict(coords={"day": days[12:]})
    assert_moments(
        found, 1e-9, y=(SERIES[-1] + ahead * drift, np.sqrt(ahead**2 / precision + 0.36 * ahead))
    )
    assert list(found.mean()["day"].values) == list(days[12:])


def test_a_vector_autoregression():
    data, known = np.column_stack([SERIES, noise(12)]), np.array([[0.5, 0.2], [-0.3, 0.4]])
    covariance = np.array([[0.3, 0.1], [0.1, 0.2]])
    with pm.Model(coords={"time": range(12), "series": ["a", "b"]}) as model:
        past = pm.Data("past", data, dims=("time", "series"))
        pm.MvNormal(
            "y", pm.Normal("c", shape=2) + past[:-1] @ known.T, covariance, observed=past[1:]
        )
    spread = np.linalg.inv(np.eye(2) + 11 * np.linalg.inv(covariance))
    c = spread @ np.linalg.solve(covariance, (data[1:] - data[:-1] @ known.T).sum(axis=0))
    mean, gain, shocks, truth = data[-1], np.zeros((2, 2)), np.zeros((2, 2)), []
    for _ in range(3):
        mean, gain = c + known @ mean, np.eye(2) + known @ gain
        shocks = covariance + known @ shocks @ known.T
        truth.append([mean, np.sqrt(np.diag(shocks + gain @ spread @ gain.T))])
    found = pe.solve(model).predict(coords={"time": [12, 13, 14]})
    assert_moments(found, 0.012, y=np.swapaxes(truth, 0, 1))
    assert found.mean()["y"].dims == ("time", "series")


def structural(count, walk="cumsum"):
    y = 0.2 * noise(count).cumsum() + np.sin(np.arange(count)) + 0.5 * noise(count, seed=1)
    with pm.Model(coords={"time": range(count)}) as model:
        x, step = pm.Data("x", np.sin(np.arange(count)), dims="time"), pm.HalfNormal("step")
        if walk == "cumsum":
            level = (step * pm.Normal("z", dims="time")).cumsum()
        else:
            level = pm.GaussianRandomWalk(
                "z", 0, step, init_dist=pm.Normal.dist(0, step), dims="time"
            )
        level = pm.Deterministic("level", level, dims="time")
        pm.Normal("y", level + pm.Normal("beta") * x, 0.5, observed=y, dims="time")
    return model, y


def structural_given(y, length):
    t = np.arange(length)

    def system(step):
        prior = step**2 * (1 + np.minimum.outer(t, t)) + np.outer(np.sin(t), np.sin(t))
        return half_normal(step, 1), np.eye(length)[: len(y)], prior, 0.25 * np.eye(len(y)), y

    return BruteForce(system, log_axis(1e-5, 6, 200))


@pytest.mark.parametrize(("count", "walk"), [(15, "cumsum"), (60, "cumsum"), (60, "walk")])
def test_a_structural_model_from_the_future_rows_alone(count, walk):
    (model, y), later = structural(count, walk), np.arange(count, count + 4)
    posterior, truth = pe.solve(model), structural_given(y, count + 4)
    found = posterior.predict({"x": np.sin(later)}, coords={"time": later})
    assert_moments(found, 1e-3, y=(truth.mean[-4:], np.hypot(truth.sd[-4:], 0.5)))
    assert list(found.sample(5)["predictions"]["level"]["time"]) == list(later)
    with pytest.raises(pe.SolveError, match="skip steps"):
        posterior.predict({"x": np.sin(later)}, coords={"time": later + 2})


def test_a_long_running_sum_is_forecast_sparsely():
    later = np.arange(30_000, 30_010)  # a dense factor would be past the limit on memory
    found = pe.solve(structural(30_000)[0]).predict({"x": np.sin(later)}, coords={"time": later})
    assert (np.diff(found.std("level")["level"]) > 0).all()


@pytest.mark.parametrize(("start", "horizon", "walk"), [(2, 1, "walk"), (35, 3, "cumsum")])
def test_lfo_of_a_structural_model(start, horizon, walk):
    model, y = structural(45, walk)
    evidence = np.array([structural_given(y[:t], t).log_evidence for t in range(start, 46)])
    found = pe.solve(model).lfo(start, horizon=horizon)
    assert_allclose(found.elpd_i, evidence[horizon:] - evidence[:-horizon], atol=0.005)
    assert found.n_refits < 10
    assert list(found.elpd_i["time"]) == list(range(start, 46 - horizon))


def test_lfo_of_a_process_goes_to_compare():
    evidence = [process_given(count).log_evidence for count in range(14, 21)]
    found = {kind: pe.solve(process(kind)).lfo(14) for kind in ("marginal", "latent")}
    for one in found.values():
        assert_allclose(one.elpd_i, np.diff(evidence), atol=0.005)
    assert len(az.compare(found)) == 2
    assert "6 origins" in str(found["latent"])


def test_lfo_of_an_ar_is_what_loo_points_to():
    posterior = pe.solve(autoregression(lambda: pm.Normal("rho", 0, 0.5, shape=2)))
    design = np.column_stack([np.ones(11), SERIES[:-1]])
    covariance = 0.25 * (design @ design.T + np.eye(11))
    evidence = [
        stats.multivariate_normal.logpdf(SERIES[1:t], cov=covariance[: t - 1, : t - 1])
        for t in range(2, 13)
    ]
    assert_allclose(posterior.lfo(2).elpd_i, np.diff(evidence), atol=1e-8)
    with pytest.raises(pe.UnsupportedModelError, match="lfo"):
        posterior.loo()


def test_lfo_of_conjugate_pairs():
    y = np.random.default_rng(0).poisson([2, 7], (8, 2))
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1, shape=2), observed=y)
    seen = np.arange(3, 8)[:, None]
    truth = stats.nbinom.logpmf(y[3:], 2 + y.cumsum(0)[2:-1], (1 + seen) / (2 + seen)).sum(1)
    assert_allclose(pe.solve(model).lfo(3).elpd_i, truth, atol=1e-9)


def test_lfo_of_a_plate():
    y = noise(7, 6) * np.exp(0.5 * noise(6, seed=1))
    with pm.Model() as model:
        pm.Normal("y", 0, pm.LogNormal("sd", pm.Normal("typical"), 0.5, shape=6), observed=y)
    grid = np.linspace(-5, 5, 201)
    own = stats.norm.logpdf(y[..., None], 0, np.exp(grid)).cumsum(axis=0)
    groups = np.log(np.exp(own) @ stats.norm.pdf(grid[:, None], grid, 0.5)).sum(axis=1)
    evidence = special.logsumexp(groups - grid**2 / 2, axis=1)
    assert_allclose(pe.solve(model).lfo(4).elpd_i, np.diff(evidence[3:]), atol=0.005)


def test_lfo_finds_the_mode_that_later_data_rule_out():
    x, y = (
        np.r_[np.zeros(6), np.full(6, 3.0)],
        0.3 * noise(12) + np.r_[np.full(6, 4.0), np.full(6, 10.0)],
    )
    with pm.Model() as model:
        a = pm.Normal("a", 0, 2)
        pm.Normal("y", a**2 + a * x, 0.3, observed=y)
    grid = np.linspace(-6, 6, 20_001)[:, None]
    height = stats.norm.logpdf(y, grid**2 + grid * x, 0.3).cumsum(axis=1) - grid**2 / 8
    assert_allclose(
        pe.solve(model).lfo(3).elpd_i, np.diff(special.logsumexp(height, 0)[2:]), atol=0.005
    )


@pytest.mark.parametrize(
    ("start", "horizon", "error"),
    [(12, 1, "from 1 to 11"), (-1, 1, "start"), (3, 0, "horizon"), (2.5, 1, "whole")],
)
def test_lfo_refuses_origins_outside_the_data(start, horizon, error):
    with pytest.raises((pe.InvalidModelError, TypeError), match=error):
        pe.solve(autoregression(lambda: pm.Normal("rho", shape=2))).lfo(start, horizon=horizon)


def test_slips_in_a_forecast_are_named():
    days = pd.date_range("2020-01-01", periods=12)

    def fitted(**length):
        with pm.Model(coords={"day": days, "shop": ["a", "b"]}):
            level = pm.GaussianRandomWalk("level", init_dist=pm.Normal.dist(), dims="day", **length)
            effect = pm.Data("x", noise(12, 2), dims=("day", "shop")) @ pm.Normal(
                "beta", dims="shop"
            )
            pm.Normal(
                "y",
                level + effect + pm.Data("offset", noise(12), dims="day"),
                observed=SERIES,
                dims="day",
            )
            return pe.solve()

    data, coords = (
        {"x": pd.DataFrame({"b": [1.0], "a": [0.0]}), "offset": [0.0]},
        {"day": ["2020-01-13"]},
    )
    assert fitted().predict(data, coords=coords).mean()["y"].size == 1
    with pytest.raises(pe.InvalidModelError, match="steps="):
        fitted(steps=11).predict(data, coords=coords)
    with pytest.raises(pe.InvalidModelError, match="values of 'offset'"):
        fitted().predict({"x": data["x"]}, coords=coords)
    with pytest.raises(pe.InvalidModelError, match="extra column 'y'"):
        fitted().predict(data | {"x": data["x"].assign(y=1)}, coords=coords)
