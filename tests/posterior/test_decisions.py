"""Derived quantities, distribution functions and intervals, against known distributions."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from oracles.dense import BruteForce, half_normal, log_axis, noise
from scipy import integrate, optimize, stats

import pymc_exact as pe


def two_means():
    """a ~ N(1, 1/2) and b ~ N(2, 1/2) after the data, independently."""
    with pm.Model() as model:
        pm.Normal("y", pm.math.stack([pm.Normal("a"), pm.Normal("b")]), 1, observed=[2.0, 4.0])
    return model


def test_a_product_an_exponential_an_indicator_and_a_ratio():
    model = two_means()
    a, b = model["a"], model["b"]
    posterior = pe.solve(model).derive(product=a * b, growth=pm.math.exp(a), ahead=a > b, r=b / a)
    growth, ahead = stats.lognorm(0.5**0.5, scale=np.e), stats.norm.cdf(-1)
    found = posterior.summary(["product", "growth", "ahead"])
    sds = np.array([2.75**0.5, growth.std(), (ahead * (1 - ahead)) ** 0.5])
    assert_allclose((found["mean"] - [2, growth.mean(), ahead]) / sds, 0, atol=0.01)
    assert_allclose(found["sd"], sds, rtol=0.01)
    assert_allclose(posterior.cdf("growth", [1.0, 5.0]), growth.cdf([1, 5]))

    def below(x):  # b - x a has one sign for a > 0, and the other for a < 0
        def given(a):
            return stats.norm.pdf(a, 1, 0.5**0.5) * stats.norm.cdf(
                np.sign(a) * (x * a - 2) * 2**0.5
            )

        return integrate.quad(given, -6, 8, points=[0])[0]

    assert not np.isfinite(posterior.mean("r")["r"])
    assert_allclose(below(posterior.quantile(0.5, "r")["r"].item()), 0.5, atol=0.005)


def test_the_probability_of_being_best_and_the_expected_loss():
    visitors, sales = np.array([400, 420, 380]), np.array([20, 31, 25])
    with pm.Model():
        rate = pm.Beta("rate", 1, 1, shape=3)
        pm.Binomial("sales", visitors, rate, observed=sales)
        posterior = pe.solve().derive(best=pm.math.eq(rate, rate.max()), loss=rate.max() - rate)
    arms, x = stats.beta(1 + sales, 1 + visitors - sales), np.linspace(1e-3, 0.3, 6000)[:, None]
    winning = arms.pdf(x) / arms.cdf(x) * arms.cdf(x).prod(axis=1, keepdims=True) * (x[1] - x[0])
    assert_allclose(posterior.mean("best")["best"], winning.sum(axis=0), atol=0.005)
    assert_allclose(posterior.mean("loss")["loss"], (x * winning).sum() - arms.mean(), atol=1e-4)


def test_a_derived_quantity_needs_a_new_name_and_this_model():
    model = two_means()
    with pytest.raises(pe.SolveError, match="'a'"):
        pe.solve(model).derive(a=2 * model["b"])
    with pytest.raises(pe.SolveError, match="not part of the model"):
        pe.solve(model).derive(c=2 * two_means()["b"])


def test_the_distribution_function_under_an_unknown_scale():
    y = noise(6) + 1
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("s"), observed=y)
        posterior = pe.solve()
    truth = BruteForce(
        lambda s: (half_normal(s, 1), np.ones((6, 1)), np.eye(1), s**2 * np.eye(6), y),
        log_axis(0.03, 8, 300),
    )
    assert_allclose(
        posterior.cdf("mu", [0.0, 1.5]), [truth.cdf(1, 0), truth.cdf(1, 1.5)], atol=5e-4
    )


@pytest.mark.parametrize("others", [0, 4])
@pytest.mark.parametrize("shape", [1.0, 3.0])
def test_a_highest_density_interval_keeps_its_support_and_mass(shape, others):
    with pm.Model():
        scale = pm.Gamma("scale", shape, 1)
        for k in range(others):  # tied to the scale, without changing its marginal
            pm.Gamma(f"other{k}", 20 + pm.math.tanh(scale), 1)
        found = pe.solve().summary("scale", ci_kind="hdi", ci_prob=0.9).iloc[0, 2:].to_numpy()
    truth = stats.gamma(shape)
    tail = optimize.minimize_scalar(lambda p: truth.ppf(p + 0.9) - truth.ppf(p), bounds=(0, 0.1)).x
    assert found[0] >= 0
    assert_allclose(np.diff(truth.cdf(found)), 0.9, atol=0.005 if others else 0.001)
    assert_allclose(
        found, truth.ppf([tail, tail + 0.9]), atol=truth.std() * (0.05 if others else 0.005)
    )


def test_the_log_prior_of_each_draw():
    tree = pe.sample(50, model=two_means(), random_seed=0, log_prior=True)
    assert_allclose(tree["log_prior"]["b"], stats.norm.logpdf(tree["posterior"]["b"]))
    assert "log_prior" in pe.sample(5, model=two_means(), idata_kwargs={"log_prior": True})
