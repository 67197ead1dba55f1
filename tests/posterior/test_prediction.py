"""Prediction, cross-validation, evidence and the estimator, each against brute force."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from checks import example
from numpy.testing import assert_allclose, assert_array_equal
from oracles.dense import (
    flat,
    half_normal,
    interval_axis,
    log_axis,
    noise,
    quadratic_posterior,
    spd,
)
from scipy import optimize, special, stats

import pymc_exact as pe

GROUP, X = np.arange(18) % 3, noise(18)
Y = GROUP + X + noise(18, seed=1) / 2


def hierarchy(x=X, group=GROUP, y=Y, labels="abc", known=False, u=None, family=pm.Normal):
    with pm.Model(coords={"g": list(labels), "row": range(len(x))}) as model:
        tau, sigma = (1.0, 0.5) if known else (pm.HalfNormal("tau"), pm.HalfNormal("sigma"))
        u = pm.Data("u", np.arange(len(labels)) / 2 if u is None else u, dims="g")
        a = pm.Normal("a", pm.Normal("c") * u, tau, dims="g")
        mu = a[pm.Data("group", group, dims="row")] + pm.Normal("b") * pm.Data("x", x, dims="row")
        mu = pm.Deterministic("mu", mu, dims="row")
        family("y", mu, sigma, observed=pm.Data("response", y, dims="row"), dims="row")
    return model


class Reference:
    """`hierarchy` by dense algebra on a fine grid of (tau, sigma), with room for a fourth group."""

    def __init__(self, known, y=Y):
        axes = interval_axis(0, 16, 150), log_axis(0.05, 100, 700)
        (tau, sigma), volume = np.ix_(axes[0][0], axes[1][0]), np.outer(axes[0][1], axes[1][1])
        self.log_prior = half_normal(tau, 1) + half_normal(sigma, 1) + np.log(volume)
        self.tau, self.sigma, self.y = tau.ravel(), sigma.ravel(), y
        if known:
            self.tau, self.sigma, self.log_prior = np.ones(1), np.full(1, 0.5), np.zeros((1, 1))

    def _signal(self, x, group):
        """The covariance of mu at each tau."""
        shared = np.outer(group, group) / 4 + np.outer(x, x)
        return shared + self.tau[:, None, None] ** 2 * np.equal.outer(group, group)

    def _heights(self, kept):
        spectrum, self.vectors = np.linalg.eigh(self._signal(X[kept], GROUP[kept]))
        self.variance = spectrum[:, None] + self.sigma[:, None] ** 2
        self.rotated = (self.y[kept] @ self.vectors)[:, None]
        terms = stats.norm.logpdf(self.rotated, 0, np.sqrt(self.variance))
        return self.log_prior + terms.sum(axis=2)

    def log_evidence(self, kept):
        return special.logsumexp(self._heights(kept))

    def future(self, x, group):
        """The summary of new observations, and their covariance."""
        weight = special.softmax(self._heights(slice(None)))
        joint = self._signal(np.append(X, x), np.append(GROUP, group))
        cross = joint[:, 18:, :18] @ self.vectors
        means = np.einsum("tik,tsk->tsi", cross, self.rotated / self.variance)
        within = joint[:, None, 18:, 18:] + self.sigma[:, None, None] ** 2 * np.eye(len(x))
        within -= np.einsum("tik,tsk,tjk->tsij", cross, 1 / self.variance, cross)
        mean, sds = np.tensordot(weight, means), np.sqrt(np.einsum("tsii->tsi", within))
        between = (means - mean)[..., None] * (means - mean)[..., None, :]
        covariance = np.tensordot(weight, within + between)

        def quantile(level, k):
            def excess(q):
                return np.sum(weight * special.ndtr((q - means[..., k]) / sds[..., k])) - level

            return optimize.brentq(excess, -50, 50)

        ends = [[quantile(level, k) for k in range(len(x))] for level in (0.055, 0.945)]
        return np.column_stack([mean, np.sqrt(covariance.diagonal()), *ends]), covariance


def assert_same(found, expected, tolerance=3e-3):
    assert_allclose((found.to_numpy() - expected) / expected[:, 1:2], 0, atol=tolerance)


@pytest.mark.parametrize("known", [True, False])
def test_predict_new_rows(known):
    model, new = hierarchy(known=known), {"x": [0.0, 1, 2, -3], "group": [2, 0, 0, 1]}
    predictive = pe.solve(model).predict(new)
    summary, covariance = Reference(known).future(new["x"], new["group"])
    assert_same(predictive.summary(), summary)
    tree = predictive.sample(5000, random_seed=0)
    assert set(tree["predictions"].data_vars) == {"y", "mu"}
    assert_array_equal(tree["predictions_constant_data"]["x"], new["x"])
    draws = tree["predictions"]["y"].to_numpy().reshape(-1, 4)
    assert_allclose(np.cov(draws.T), covariance, atol=0.03)
    assert model["x"].get_value().shape == (18,)


@pytest.mark.parametrize(
    ("labels", "u", "group"),
    [
        ("abcd", [0, 0.5, 1, 1.5], [3, 0]),
        ("dcba", [1.5, 1, 0.5, 0], [0, 3]),
        ("ad", [0, 1.5], [1, 0]),
    ],
)
def test_predict_a_new_group(labels, u, group):
    predictive = pe.solve(hierarchy()).predict(
        {"x": [1.0, 2], "group": group, "u": u}, coords={"g": list(labels)}
    )
    assert_same(predictive.summary(), Reference(False).future([1.0, 2], [3, 0])[0])


@pytest.mark.parametrize("steps", [20, 300])
@pytest.mark.parametrize("native", [True, False])
def test_forecast(native, steps):
    with pm.Model(coords={"time": range(steps)}) as model:
        if native:
            level = pm.GaussianRandomWalk(
                "level", sigma=0.3, init_dist=pm.Normal.dist(), dims="time"
            )
        else:
            level = pm.Deterministic(
                "level", 0.3 * pm.Normal("z", dims="time").cumsum(), dims="time"
            )
        pm.Normal("y", level, 0.5, observed=noise(steps), dims="time")
    posterior = pe.solve(model)
    forecast = posterior.predict({}, coords={"time": range(steps + 3)}).summary("y")[-3:]
    mean, sd = posterior.summary("level").iloc[-1, :2]
    assert_allclose(forecast["mean"], mean)
    assert_allclose(forecast["sd"] ** 2, sd**2 + 0.09 * np.arange(1, 4) + 0.25)


def test_predict_lognormal_and_binomial():
    new = {"x": [0.5], "group": [1]}
    logs = pe.solve(hierarchy(known=True)).predict(new).summary().iloc[0]
    found = (
        pe.solve(hierarchy(y=np.exp(Y), known=True, family=pm.LogNormal))
        .predict(new)
        .summary()
        .iloc[0]
    )
    truth = stats.lognorm(logs["sd"], scale=np.exp(logs["mean"]))
    assert_allclose(found, [truth.mean(), truth.std(), *truth.ppf([0.055, 0.945])])
    with pm.Model():
        pm.Binomial("k", pm.Data("n", 10), pm.Beta("p", 1, 1), observed=3)
        draws = pe.solve().predict({"n": 30}).sample(random_seed=0)["predictions"]["k"]
    assert_allclose(draws.mean(), 10, atol=0.3)


@pytest.mark.parametrize(
    ("data", "coords", "message"),
    [
        ({"z": [1.0]}, None, "no pm.Data called 'z'"),
        ({"response": Y}, None, "affects no prediction"),
        ({"x": [[1.0]], "group": [0]}, None, "shape"),
        ({"x": [1.0, 2], "group": [0]}, None, "along 'row'"),
        ({"x": [1.0, 2]}, None, "cannot be predicted"),
        ({"x": [1.0], "group": [3]}, None, "out of bounds"),
        ({"x": [np.nan], "group": [0]}, None, "NaN.*'x'"),
        ({"x": [1.0], "group": [0.5]}, None, "integers"),
        ({"u": [9.0, 9, 9]}, None, "change the prior"),
        ({}, {"h": [1]}, "no dimension 'h'"),
    ],
)
def test_predict_refuses(data, coords, message):
    with pytest.raises(pe.SolveError, match=message):
        pe.solve(hierarchy(known=True)).predict(data, coords=coords)


def assert_loo(model, log_evidence, count, groups=None):
    """`log_evidence(kept)` is that of only some observations."""
    labels = np.arange(count) if groups is None else groups
    without = np.array([log_evidence(labels != k) for k in np.unique(labels)])
    expected = log_evidence(np.ones(count, bool)) - without
    assert_allclose(pe.solve(model).loo(groups).elpd_i, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("groups", [None, GROUP, np.arange(18) // 4])
@pytest.mark.parametrize("outlier", [0, 300])
@pytest.mark.parametrize("known", [True, False])
def test_loo_of_a_hierarchy(known, outlier, groups):
    y = Y + outlier * (np.arange(18) == 5)
    assert_loo(hierarchy(y=y, known=known), Reference(known, y).log_evidence, 18, groups)


def test_loo_with_one_observation_in_each_group():
    m, (tau, volume) = example("eight_schools"), log_axis(1e-6, 1e4, 200)
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", theta, m.ERRORS, observed=m.EFFECTS)

    def log_evidence(kept):
        covariances = (25 + np.diag(t**2 + m.ERRORS[kept] ** 2) for t in tau)
        heights = [stats.multivariate_normal.logpdf(m.EFFECTS[kept], cov=c) for c in covariances]
        return special.logsumexp(heights, b=volume * stats.halfcauchy.pdf(tau, scale=5))

    assert_loo(model, log_evidence, 8)


@pytest.mark.parametrize("groups", [None, np.arange(10) % 3])
def test_loo_with_correlated_rows(groups):
    x = np.linspace(0, 5, 10)[:, None]
    y = np.sin(x[:, 0]) + noise(10) / 4
    with pm.Model() as model:
        covariance = pm.gp.cov.ExpQuad(1, ls=pm.Gamma("length", 4, 3))
        gp = pm.gp.Marginal(mean_func=pm.gp.mean.Constant(pm.Normal("m")), cov_func=covariance)
        gp.marginal_likelihood("y", x, y, sigma=pm.HalfNormal("s"))
    (length, by_length), (s, by_s) = log_axis(0.02, 12, 150), log_axis(1e-5, 6, 200)
    prior = np.outer(by_length * stats.gamma.pdf(length, 4, scale=1 / 3), by_s * stats.norm.pdf(s))

    def log_evidence(kept):
        kernel = 1 + np.exp(-(((x[kept] - x[kept].T) / length[:, None, None]) ** 2) / 2)
        spectrum, vectors = np.linalg.eigh(kernel)
        sds = np.sqrt(spectrum[:, None] + s[:, None] ** 2 + 1e-6)  # with PyMC's jitter
        heights = stats.norm.logpdf((y[kept] @ vectors)[:, None], 0, sds).sum(axis=2)
        return special.logsumexp(heights, b=prior)

    assert_loo(model, log_evidence, 10, groups)


def test_loo_by_group_in_a_large_model():
    group = np.arange(600) % 200
    y = noise(600) + noise(200, seed=1)[group]
    with pm.Model():
        pm.Normal("y", pm.Normal("a", shape=200)[pm.Data("group", group)], 1, observed=y)
        result = pe.solve().loo("group")
    assert_allclose(
        result.elpd_i, stats.multivariate_normal.logpdf(y.reshape(3, 200).T, cov=1 + np.eye(3))
    )


def test_loo_with_many_hyperparameters():
    group, y = np.arange(12) % 4, Y[:12]
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), pm.Gamma("sigma", 8, 8, shape=4)[group], observed=y)
    (mu, by_mu), (sigma, by_sigma) = interval_axis(-5, 5, 200), log_axis(0.02, 8, 200)
    rows = stats.norm.pdf(y[:, None, None], mu[:, None], sigma)
    prior = by_sigma * stats.gamma.pdf(sigma, 8, scale=1 / 8)

    def log_evidence(kept):  # given mu, the four scales are independent
        each = [rows[kept & (group == k)].prod(axis=0) @ prior for k in range(4)]
        return np.log(np.prod(each, axis=0) @ (by_mu * stats.norm.pdf(mu)))

    assert_loo(model, log_evidence, 12)


def test_compare_takes_loo_and_copies_have_equal_evidence():
    first, second = pe.solve(hierarchy()), pe.solve(hierarchy(x=noise(18, seed=7)))
    assert list(az.compare({"noise": second.loo(), "signal": first.loo()}).index) == [
        "signal",
        "noise",
    ]
    assert first.log_evidence() == pe.solve(hierarchy()).log_evidence()


def test_evidence_with_a_two_dimensional_response():
    y = noise(4, 3)
    with pm.Model():
        pm.MvNormal("y", pm.Normal("mu", 0, 2, shape=3), spd(3), observed=y)
        evidence = pe.solve().log_evidence()
    covariance = np.kron(np.ones((4, 4)), 4 * np.eye(3)) + np.kron(np.eye(4), spd(3))
    assert_allclose(evidence, stats.multivariate_normal.logpdf(y.ravel(), cov=covariance))


def test_the_estimator_is_the_posterior_mean_for_any_observations():
    m = example("linear_normal")
    posterior = pe.solve(m.build())
    rule, others = posterior.estimator(), noise(2, 5, 3)
    assert_allclose(rule.offset + rule.weights @ m.OBSERVED, flat(posterior.mean()))
    assert_allclose(rule.mse, flat(posterior.std()) ** 2)
    assert_allclose(rule({"x": others})["w"][1, 3], quadratic_posterior(m.build(others[1, 3]))[0])
    with pytest.raises(pe.SolveError, match=r"ends in \(3,\)"):
        rule({"x": np.zeros(4)})
    hierarchical = pe.solve(hierarchy(known=True)).estimator()
    assert_allclose(
        flat(hierarchical({"y": -Y})), quadratic_posterior(hierarchy(y=-Y, known=True))[0]
    )


def test_the_estimator_is_refused_where_the_mean_is_not_linear():
    with pm.Model() as lagged:
        series = pm.Data("series", Y)
        pm.Normal("y", pm.Normal("b") * series[::-1], 1, observed=series)
    for model in (hierarchy(), hierarchy(y=np.exp(Y), known=True, family=pm.LogNormal), lagged):
        with pytest.raises(pe.UnsupportedModelError, match="not linear in the observations"):
            pe.solve(model).estimator()


def test_a_prediction_keeps_its_own_inputs_and_checks_its_scale():
    with pm.Model():
        x = pm.Data("x", [1.0, 2, 3])
        pm.Normal("y", pm.Normal("b") * x, pm.HalfNormal("s") * x, observed=[1.0, 3, 2])
        posterior, buffer = pe.solve(), np.ones(1)
    predictive = posterior.predict({"x": buffer})
    buffer[0] = -2
    assert_allclose(flat(predictive.mean()), posterior.mean()["b"], atol=1e-3)
    with pytest.raises(pe.SolveError, match="must be positive"):
        posterior.predict({"x": buffer})


@pytest.mark.parametrize("x", [np.inf, 0.0])
def test_an_infinite_predictor_is_refused_at_once(x):
    with pm.Model():
        mu = pm.Deterministic("mu", pm.Normal("b") * pm.math.log(pm.Data("x", [1.0, 2, 3])))
        pm.Normal("y", mu, pm.HalfNormal("s"), observed=[1.0, 3, 2])
        with pytest.raises(pe.InvalidModelError, match=r"infinity in .*'x'"):
            pe.solve().predict({"x": [x, 2]})


def test_dates_are_not_taken_for_numbers():
    with pytest.raises(pe.InvalidModelError, match=r"'x' must hold numbers.*dates"):
        pe.solve(hierarchy()).predict({"x": pd.date_range("2020", periods=1), "group": [0]})


def test_loo_groups_lie_along_their_own_dimension():
    with pm.Model(coords={"r": range(4), "c": range(4)}):
        pm.Data("half", [0, 0, 1, 1], dims="c")
        pm.Normal("y", pm.Normal("a"), 1, observed=(y := noise(4, 4)), dims=("r", "c"))
        found = pe.solve().loo("half").elpd_i
    whole, left, right = (
        stats.multivariate_normal.logpdf(part.ravel(), cov=1 + np.eye(part.size))
        for part in (y, y[:, :2], y[:, 2:])
    )
    assert_allclose(found, [whole - right, whole - left])


@pytest.mark.parametrize(
    ("prior", "finite"), [(0.4, [True, True]), (1, [True, False]), (2, [False] * 2)]
)
def test_lognormal_predictions_have_only_the_moments_that_exist(prior, finite):
    # The mean has exp(s² / 2) in it, and the variance exp(2s²).
    with pm.Model():
        mu = pm.Normal("b") * pm.Data("x", X)
        pm.LogNormal("y", mu, pm.HalfNormal("s", prior), observed=np.exp(X + noise(18, seed=1) / 2))
        found = pe.solve().predict({"x": [0.0]}).summary()
    assert list(np.isfinite(found.iloc[0])) == [*finite, True, True]
