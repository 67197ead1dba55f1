"""Awkward integrals over the hyperparameters."""

import numpy as np
import pymc as pm
import pytest
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal
from oracles.dense import BruteForce, flat, half_normal, interval_axis, log_axis, noise
from scipy import stats

import pymc_exact as pe


def flat_mean_and_noise(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
    return model


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_student_t_marginal_in_any_units(unit):
    y = unit * (5 + noise(9))
    squares = np.sum((y - y.mean()) ** 2)
    truth = stats.t(7, y.mean(), np.sqrt(squares / 9 / 7))
    posterior = pe.solve(flat_mean_and_noise(y))
    expected = [truth.mean(), truth.std(), *truth.ppf([0.025, 0.975])]
    for kind in ("eti", "hdi"):
        found = posterior.summary("mu", 0.95, kind).iloc[0]
        assert_allclose(found, expected, rtol=0, atol=1e-3 * truth.std())
    assert_allclose(posterior.mode()["sigma"], np.sqrt(squares / 8), rtol=1e-3)
    variance = stats.invgamma(3.5, scale=squares / 2)
    assert_allclose(posterior.quantile(0.9)["sigma"], np.sqrt(variance.ppf(0.9)), rtol=1e-3)


def test_moments_that_do_not_exist():
    four, three = (pe.solve(flat_mean_and_noise(noise(n))).summary() for n in (4, 3))
    assert np.isfinite(four["mean"]).all()
    assert (four["sd"] == np.inf).all()
    assert np.isnan(three.loc["mu", "mean"])
    assert three.loc["sigma", "mean"] == np.inf
    cauchy = stats.t(1, noise(3).mean(), noise(3).std())
    assert_allclose(three.loc["mu"].iloc[2:], cauchy.ppf([0.055, 0.945]), rtol=5e-3)


def test_a_deterministic_gets_the_tails_that_it_needs():
    with pm.Model() as model:
        sigma = pm.LogNormal("sigma", 0, 1)
        pm.Deterministic("cube", sigma**3)
        pm.Deterministic("wild", pm.HalfCauchy("free", 1) * pm.Normal("z"))
    posterior = pe.solve(model)
    assert_allclose(posterior.std("cube")["cube"], stats.lognorm(3).std(), rtol=1e-3)
    assert posterior.std("wild")["wild"] == np.inf
    assert_allclose(posterior.std("z")["z"], 1)


def test_two_modes_of_a_product():
    y = 2 * noise(8)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("gain", 0.2, 1) * pm.Normal("pattern", shape=8), 0.3, observed=y)
    reference = BruteForce(
        lambda g: (stats.norm.logpdf(g, 0.2), g * np.eye(8), np.eye(8), 0.09 * np.eye(8), y),
        interval_axis(-7, 7, 500),
    )
    posterior = pe.solve(model)
    reference.check(posterior, ["gain", "pattern"])
    draws = posterior.sample(random_seed=1)["posterior"]
    assert_allclose((draws["gain"] < 0).mean(), reference.weight[:250].sum(), atol=0.03)
    assert (np.sign(draws["gain"] * draws["pattern"][..., 6]) == np.sign(y[6])).all()


def test_prior_and_data_in_conflict_give_two_modes():
    y = 9.6 + 0.3 * noise(14)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 1), pm.HalfNormal("s", 20), observed=y)
    reference = BruteForce(
        lambda s: (half_normal(s, 20), np.ones((14, 1)), np.eye(1), s**2 * np.eye(14), y),
        log_axis(0.03, 150, 500),
    )
    assert 0.01 < reference.weight[reference.theta[:, 0] < 1.5].sum() < 0.99
    reference.check(pe.solve(model), ["s", "mu"])


def test_a_narrow_peak_among_many():
    t = np.sort(np.random.default_rng(0).uniform(0, 400, 50))
    y = np.sin(2.3 * t) + 0.25 * noise(50)
    with pm.Model() as model:
        mean = pm.Normal("a") * pm.math.sin(pm.Uniform("f", 0.1, 6) * t)
        pm.Normal("y", mean, pm.HalfNormal("s"), observed=y)
    assert_allclose(pe.solve(model).mean()["f"], 2.3, atol=2e-3)


def test_a_kink_in_the_prior():
    x, y = noise(12), noise(12, seed=1)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Laplace("b", 0, 0.2) * x, 1, observed=y)
    halves = zip(interval_axis(-2, 0, 80), interval_axis(0, 2, 80), strict=True)
    reference = BruteForce(
        lambda b: (
            stats.laplace.logpdf(b, 0, 0.2),
            np.ones((12, 1)),
            np.eye(1),
            np.eye(12),
            y - b * x,
        ),
        tuple(map(np.concatenate, halves)),
    )
    reference.check(pe.solve(model), ["b", "a"])


def test_a_coefficient_that_is_tied_to_a_hyperparameter_has_smooth_quantiles():
    x = 1000 + noise(30)
    y = noise(30, seed=1)
    with pm.Model() as model:
        a = pm.Normal("a", 0, 1e4)
        pm.Normal("y", a + pm.Uniform("b", -50, 50) * x, 1, observed=y)
    design = np.column_stack([np.ones(30), x])
    covariance = np.linalg.inv(design.T @ design + np.diag([1e-8, 0]))
    truth = stats.norm((covariance @ design.T @ y)[0], np.sqrt(covariance[0, 0]))
    posterior = pe.solve(model)
    assert_allclose(
        posterior.quantile([0.1, 0.6])["a"], truth.ppf([0.1, 0.6]), atol=2e-3 * truth.std()
    )
    assert_allclose(posterior.pdf("a", truth.mean()), truth.pdf(truth.mean()), rtol=0.03)


@pytest.mark.parametrize("count", [5, 32])
def test_many_hyperparameters(count):
    y = noise(count, 8) * np.linspace(0.5, 2, count)[:, None]
    with pm.Model() as model:
        variance = pm.InverseGamma("variance", 3, 2, shape=(count, 1))
        pm.Normal("y", pm.Normal("mu", 0, variance**0.5), variance**0.5, observed=y)
    truth = stats.invgamma(7, scale=2 + ((y**2).sum(1) - y.sum(1) ** 2 / 9) / 2)
    posterior = pe.solve(model)
    assert_allclose((flat(posterior.mean("variance")) - truth.mean()) / truth.std(), 0, atol=0.01)
    assert_allclose(flat(posterior.std("variance")), truth.std(), rtol=0.01)
    evidence = stats.multivariate_t.logpdf(y, shape=(1 + np.eye(8)) * 2 / 3, df=6).sum()
    assert_allclose(posterior.log_evidence(), evidence, atol=0.01)
    draws = posterior.sample(random_seed=0)["posterior"]["variance"].to_numpy()
    assert stats.kstest(truth.cdf(draws[..., 0]).ravel(), "uniform").pvalue > 1e-3


def test_a_tighter_tolerance_is_met():
    y = noise(6)
    with pm.Model() as model:
        pm.Normal("y", 0, pm.InverseGamma("v", 3, 2) ** 0.5, observed=y)
    posterior, truth = pe.solve(model, tolerance=1e-7), stats.invgamma(6, scale=2 + y @ y / 2)
    assert posterior.error <= 1e-7
    assert_allclose(flat(posterior.std()), truth.std(), rtol=1e-7)


def test_mass_beyond_double_precision_is_refused():
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu"), pm.Gamma("tau", 0.01, 1), shape=5)
        pm.Normal("y", effect, 2, observed=noise(5))
    with pytest.raises(pe.SolveError, match="tau"):
        pe.solve(model)


def test_every_sign_of_a_square():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("t", 0, 2, shape=3) ** 2, 0.1, observed=[2.0, 2, 2])
    assert_allclose(flat(pe.solve(model).mean()), 0, atol=1e-3)


def test_labels_that_can_be_switched():
    y = np.repeat([-5.0, 0, 5], 6) + noise(18) / 2
    with pm.Model() as model:
        centres = pm.Normal("centres", 0, 5, shape=3)
        pm.Potential("mixture", pm.math.logsumexp(-2 * (y[:, None] - centres) ** 2, axis=1))
    assert np.ptp(flat(pe.solve(model).mean())) < 4e-3


def test_spikes_on_a_broad_prior():
    y, sds = np.array([2.5, 3, 2]), np.array([0.01, 5])
    with pm.Model() as model:
        pm.Normal("y", pm.NormalMixture("b", [0.5, 0.5], [0, 0], sds, shape=3), 1, observed=y)
    shares = stats.norm.pdf(y[:, None], 0, np.hypot(sds, 1))
    mean = y * (shares @ (sds**2 / (1 + sds**2))) / shares.sum(axis=1)
    assert_allclose(flat(pe.solve(model).mean()), mean, atol=2e-3)


def test_discrete_states_with_modes_of_their_own():
    shifts = 6 * noise(6, 4)
    with pm.Model() as model:
        shift = pm.math.constant(shifts)[pm.Categorical("k", np.ones(6) / 6)]
        pm.Normal(
            "y", pm.StudentT("t", nu=50, sigma=20, shape=4) + shift, 0.01, observed=np.zeros(4)
        )
    mass = stats.t.pdf(shifts, 50, scale=20).prod(axis=1)
    assert_allclose(pe.solve(model).pdf("k", range(6)), mass / mass.sum(), atol=3e-3)


def test_a_gap_in_the_support():
    with pm.Model() as model:
        pm.Mixture(
            "x", [0.5, 0.5], [pm.Uniform.dist(0, 1), pm.Uniform.dist(5, 6)], default_transform=None
        )
    assert_allclose(flat(pe.solve(model).mean()), 3, atol=3e-3)


def test_a_truncated_count_is_enumerated():
    with pm.Model() as model:
        pm.Normal("y", pm.Truncated("k", pm.Geometric.dist(0.5), upper=4), 1, observed=1)
    k = np.arange(1, 5)
    assert_allclose(
        flat(pe.solve(model).mean()), np.average(k, weights=0.5**k * stats.norm.pdf(k - 1))
    )


def test_a_deterministic_that_jumps():
    with pm.Model() as model:
        b = pm.StudentT("b", nu=10)
        pm.Deterministic("negligible", abs(b) < 0.05)
        pm.Deterministic("large", b > 1)
    shares = np.array([2 * stats.t.cdf(0.05, 10) - 1, stats.t.sf(1, 10)])
    found = flat(pe.solve(model).mean(["negligible", "large"]))
    assert_allclose((found - shares) / np.sqrt(shares * (1 - shares)), 0, atol=1e-3)


def test_only_the_sum_of_two_variances_is_known():
    y = noise(400)
    with pm.Model() as model:
        pm.Normal(
            "y", pm.HalfNormal("a") * pm.Normal("z", shape=400), pm.HalfNormal("b"), observed=y
        )
    # In polar coordinates the angle is uniform, and independent of the radius.
    radius = np.linspace(0.7, 1.4, 2001)
    log_weight = -399 * np.log(radius) - y @ y / radius**2 / 2 - radius**2 / 2
    weight = np.exp(log_weight - log_weight.max())
    mean = np.average(radius, weights=weight) * 2 / np.pi
    sd = np.sqrt(np.average(radius**2, weights=weight) / 2 - mean**2)
    posterior = pe.solve(model)
    assert_allclose(posterior.summary(["a", "b"])[["mean", "sd"]], [[mean, sd]] * 2, atol=1e-3 * sd)
    draws = posterior.sample(random_seed=0)["posterior"]
    angle = np.arctan2(draws["a"], draws["b"]).to_numpy().ravel()
    assert stats.kstest(angle * 2 / np.pi, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_draws_and_quantiles_of_correlated_hyperparameters(seed):
    shocks = noise(150, seed=seed) / 6
    y = scipy.signal.lfilter([1, -0.05], [1, -0.95], shocks)
    with pm.Model() as model:
        mean = pm.Normal("phi", 0, 2) * np.append(0, y[:-1])
        moving = np.eye(150) + pm.Normal("theta", 0, 2) * np.eye(150, k=-1)
        pm.MvNormal("y", mean, chol=pm.HalfCauchy("sigma", 2.5) * moving, observed=y)
    posterior = pe.solve(model)
    draws, sd = posterior.sample(5000, random_seed=0)["posterior"].dataset, flat(posterior.std())
    assert_allclose((flat(draws.mean()) - flat(posterior.mean())) / sd, 0, atol=0.03)
    assert_allclose(flat(draws.std()), sd, rtol=0.03)
    assert_allclose((flat(posterior.quantile(0.5)) - flat(posterior.mean())) / sd, 0, atol=0.15)


def test_a_wall_is_integrated_and_never_crossed():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("wall", pm.math.switch(x < 0.3, 0, -np.inf))
    posterior, truth = pe.solve(model), stats.truncnorm(-np.inf, 0.3)
    assert_allclose(
        posterior.summary().iloc[0, :2], [truth.mean(), truth.std()], atol=1e-3 * truth.std()
    )
    assert posterior.sample(20_000, random_seed=0)["posterior"]["x"].max() < 0.3


def test_four_well_determined_scales():
    y = noise(300, 4) * [0.5, 1, 2, 4]
    with pm.Model() as model:
        pm.Normal("y", 0, pm.InverseGamma("v", 2, 1, shape=4) ** 0.5, observed=y)
    posterior, truth = pe.solve(model), stats.invgamma(152, scale=1 + (y**2).sum(axis=0) / 2)
    expected = np.column_stack([truth.mean(), truth.std(), truth.ppf(0.055), truth.ppf(0.945)])
    assert_allclose((posterior.summary() - expected).div(truth.std(), axis=0), 0, atol=2e-3)
    draws = posterior.sample(5000, random_seed=0)["posterior"]["v"].to_numpy()
    assert stats.kstest(truth.cdf(draws).ravel(), "uniform").pvalue > 1e-3


def test_moments_that_an_exponential_makes_infinite():
    with pm.Model() as model:
        x = pm.Exponential("x", 1)
        for name, rate in (("mild", 0.2), ("wild", 0.7), ("endless", 2)):
            pm.Deterministic(name, 3 - 5 * pm.math.exp(rate * x))
        pm.Deterministic("undefined", pm.math.log(-x))
    posterior = pe.solve(model)
    names = ["mild", "wild", "endless"]
    assert_allclose(flat(posterior.mean(names)), [3 - 5 / 0.8, 3 - 5 / 0.3, -np.inf], rtol=1e-3)
    assert_allclose(
        flat(posterior.std(names)), [5 * (1 / 0.6 - 1 / 0.64) ** 0.5, np.inf, np.inf], 1e-3
    )
    with pytest.raises(pe.InvalidModelError, match="'undefined' is NaN"):
        posterior.mean("undefined")


def test_exponentials_that_multiply_the_gaussian_block_or_the_noise():
    y = noise(200)
    with pm.Model() as model:
        a, sigma = pm.Normal("a"), pm.HalfCauchy("sigma", 1)
        pm.Deterministic("scaled", pm.math.stack([a * pm.math.exp(sigma), a * pm.math.exp(-sigma)]))
        widened = sigma * pm.math.exp(sigma * pm.Data("stress", np.zeros(200)))
        pm.Normal("y", a, widened, observed=y)
    posterior = pe.solve(model)
    assert_array_equal(np.isnan(posterior.mean("scaled")["scaled"]), [True, False])
    assert_array_equal(np.isfinite(posterior.std("scaled")["scaled"]), [False, True])
    new = posterior.predict({"stress": [1.0, 0.0]})
    assert_array_equal(np.isfinite(new.std()["y"]), [False, True])
    assert_allclose(new.quantile(0.5)["y"], y.mean(), atol=1e-2)


@pytest.mark.parametrize("tolerance", [None, 0.02])
@pytest.mark.parametrize("centred", [True, False])
def test_the_inverse_of_a_scale_that_may_be_zero_has_no_moments(centred, tolerance):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        level = pm.Normal("x", mu, tau, shape=8) if centred else mu + tau * pm.Normal("x", shape=8)
        pm.Normal("y", level, 10, observed=10 * noise(8))
        for name, value in {"inverse": 1 / tau, "precision": tau**-2, "ratio": mu / tau}.items():
            pm.Deterministic(name, value)
    posterior, names = pe.solve(model, tolerance=tolerance), ["inverse", "precision", "ratio"]
    assert_array_equal(flat(posterior.mean(names)), [np.inf, np.inf, np.nan])
    assert_array_equal(flat(posterior.std(names)), np.inf)
    with pytest.raises(ValueError, match="strictly"):
        posterior.quantile(1)


def test_a_lognormal_prior_has_every_moment():
    with pm.Model() as model:
        pm.Deterministic("cube", pm.LogNormal("s", 0, 3) ** 3)
    posterior = pe.solve(model)
    assert_allclose(posterior.std()["s"], stats.lognorm(3).std(), rtol=1e-3)
    # This rests on mass 18 sds out.
    assert_allclose(posterior.std("cube")["cube"], stats.lognorm(9).std(), rtol=1e-3)


def test_a_lognormal_prediction_with_a_mean_and_no_sd():
    logs, s = noise(5) / 2, np.geomspace(1e-2, 50, 4000)
    with pm.Model() as model:
        mean = pm.Normal("mu") * pm.Data("x", np.ones(5))
        pm.LogNormal("y", mean, pm.HalfNormal("s", 0.8), observed=np.exp(logs))
    precision = 1 + 5 / s**2
    centre = logs.sum() / s**2 / precision
    misfit = logs @ logs / s**2 - precision * centre**2 + s**2 / 0.64
    height = -4 * np.log(s) - (np.log(precision) + misfit) / 2
    expected = np.exp(height + centre + (1 / precision + s**2) / 2).sum() / np.exp(height).sum()
    new = pe.solve(model).predict({"x": [1.0]})
    assert_allclose(new.mean()["y"], expected, rtol=1e-3)
    assert new.std()["y"] == np.inf


def test_an_underflow_in_a_tail_is_never_averaged():
    with pm.Model() as model:
        scale = pm.math.exp(pm.StudentT("h", 4, mu=0, sigma=1))
        pm.Deterministic("again", pm.math.log(scale))
        pm.Normal("y", scale * pm.Normal("z"), 1, observed=1.0)
    h = np.linspace(-200, 200, 40_001)
    weights = stats.t.pdf(h, 4) * stats.norm.pdf(1, 0, np.hypot(1, np.exp(h)))
    assert_allclose(
        pe.solve(model).mean("again")["again"], np.average(h, weights=weights), atol=1e-3
    )


@pytest.mark.parametrize("family", ["Laplace", "StudentT"])
def test_a_hierarchy_of_hyperparameters_that_the_data_pin_down(family):
    y = noise(16) / 2
    with pm.Model(coords={"extra": [0]}) as model:
        scale = pm.HalfCauchy("scale", 1)
        if family == "Laplace":
            b, density = pm.Laplace("b", 0, scale, shape=16), stats.laplace.pdf
        else:
            b, density = pm.StudentT("b", 4, mu=0, sigma=scale, shape=16), stats.t(4).pdf
        pm.Deterministic("wider", scale * pm.Normal("z", dims="extra") + b[0])
        pm.Normal("y", b, 0.08, observed=y)
    scales, grid = np.geomspace(0.03, 5, 300), np.linspace(-3, 3, 3001)
    prior = density(grid / scales[:, None]) / scales[:, None]
    likelihood = stats.norm.pdf(y, grid[:, None], 0.08)
    total, first, second = (prior * grid**power @ likelihood for power in range(3))
    weights = total.prod(axis=1) * scales / (1 + scales**2)
    weights /= weights.sum()
    mean = weights @ np.column_stack([scales, first / total])
    sd = np.sqrt(weights @ np.column_stack([scales**2, second / total]) - mean**2)

    posterior = pe.solve(model)
    assert_allclose((flat(posterior.mean(["scale", "b"])) - mean) / sd, 0, atol=0.01)
    assert_allclose(flat(posterior.std(["scale", "b"])), sd, rtol=0.01)
    new = posterior.predict({}, coords={"extra": [0, 1]})
    wider = np.sqrt(weights @ scales**2 + sd[1] ** 2)
    assert_allclose(new.std("wider")["wider"], wider, rtol=0.01)
    draws = new.sample(random_seed=0, var_names="wider")["predictions"]["wider"]
    assert_allclose([draws.mean(), draws.std()], [mean[1], wider], atol=0.06 * wider)


def test_a_variance_that_converges_too_slowly_is_refused():
    with pm.Model() as model:
        scale = pm.math.exp(pm.Cauchy("h", 0, 1))
        pm.Deterministic("unseen", scale * pm.Normal("w"))
        pm.Normal("y", scale * pm.Normal("z", shape=2), 1, observed=[1.0, -2.0])
    posterior = pe.solve(model)
    with pytest.raises(pe.AccuracyError, match="'unseen'"):
        posterior.std("unseen")
