"""Many discrete states, and continuous changepoints, against sums over every one."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from checks import assert_moments
from numpy.testing import assert_allclose
from oracles.dense import half_normal, log_axis
from scipy import special, stats

import pymc_exact as pe
from pymc_exact.posterior.posterior import fit_of

SIGMA, VOLUME = log_axis(0.02, 30, 400)


def evidence(design, y, prior_sd):
    """log p(y, σ) on the grid, for Normal coefficients and σ ~ HalfNormal(2)."""
    values, vectors = np.linalg.eigh(prior_sd**2 * design @ design.T)
    variances = values.clip(0) + SIGMA[:, None] ** 2
    terms = np.log(2 * np.pi * variances) + (vectors.T @ y) ** 2 / variances
    return half_normal(SIGMA, 2) + np.log(VOLUME) - terms.sum(axis=1) / 2


def moments(weight, values, variances=0.0):
    mean = weight @ values
    return mean, np.sqrt(weight @ ((values - mean) ** 2 + variances))


def levels(t, cut):
    return np.column_stack([t < cut, t >= cut]).astype(float)


def switch_model(y, when):
    with pm.Model() as model:
        mu, t = pm.Normal("mu", 0, 3, shape=2), np.arange(len(y))
        pm.Normal("y", pt.switch(t < when(), mu[0], mu[1]), pm.HalfNormal("sigma", 2), observed=y)
    return model


@pytest.mark.parametrize("seed", range(8))
def test_a_discrete_switch_with_rival_places(seed):
    rng, t = np.random.default_rng(seed), np.arange(90)
    y = rng.normal(rng.lognormal(0.5, 0.8) * ((t > 25) & (t < 64)), rng.lognormal(-0.7, 0.5))
    posterior = pe.solve(switch_model(y, lambda: pm.DiscreteUniform("when", 1, 89)))
    height = np.array([evidence(levels(t, cut), y, 3) for cut in t[1:]]) - np.log(89)
    weight = special.softmax(height)
    when, sigma = moments(weight.sum(axis=1), t[1:]), moments(weight.sum(axis=0), SIGMA)
    assert_moments(posterior, 1e-3, when=when, sigma=sigma)
    assert_allclose(posterior.log_evidence(), special.logsumexp(height), atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_spike_and_slab(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(25, 8)) + rng.uniform(0, 3) * rng.normal(size=(25, 1))
    y = rng.normal(x[:, :3] @ rng.normal(0, 2, 3), 0.4)
    with pm.Model() as model:
        beta = pm.Bernoulli("kept", 0.5, shape=8) * pm.Normal("slab", 0, 2, shape=8)
        pm.Normal("y", x @ beta, pm.HalfNormal("sigma", 2), observed=y)
    posterior, states = pe.solve(model), np.array(list(itertools.product([0, 1], repeat=8)))
    weight = special.softmax([evidence(x * state, y, 2) for state in states])
    assert len(fit_of(posterior).parts[0].part.states) < 256
    assert_allclose(posterior.mean()["kept"], weight.sum(axis=1) @ states, atol=1e-6)
    assert_moments(posterior, 1e-3, sigma=moments(weight.sum(axis=0), SIGMA))


def test_a_switch_in_mean_and_noise_samples_its_states():
    rng, t = np.random.default_rng(0), np.arange(120)
    y = rng.normal(np.where(t < 70, 0, 1), np.where(t < 70, 0.6, 1.5))
    with pm.Model() as model:
        before = t < pm.DiscreteUniform("when", 2, 118)
        mu, sd = pm.Laplace("mu", 0, 2, shape=2), pm.Exponential("sd", 1, shape=2)
        pm.Normal("y", pt.switch(before, mu[0], mu[1]), pt.switch(before, sd[0], sd[1]), observed=y)
    m, s = np.meshgrid(np.linspace(-4, 5, 301), np.linspace(0.02, 6, 300))

    def side(part):
        squares = part @ part - 2 * m * part.sum() + len(part) * m**2
        return special.logsumexp(-len(part) * np.log(s) - squares / 2 / s**2 - abs(m) / 2 - s)

    weight = special.softmax([side(y[:k]) + side(y[k:]) for k in t[2:119]])
    posterior = pe.solve(model)
    assert fit_of(posterior).parts[0].integrator.density.guide
    assert_moments(posterior, 0.01, when=moments(weight, t[2:119]))


def test_loo_brings_back_the_state_that_one_observation_rules_out():
    t = np.arange(70)
    y = np.random.default_rng(0).normal(5.0 * (t >= 30), 0.2)
    found = pe.solve(switch_model(y, lambda: pm.DiscreteUniform("when", 1, 69))).loo().elpd_i

    def total(kept):
        return special.logsumexp([evidence(levels(t, cut)[kept], y[kept], 3) for cut in t[1:]])

    assert_allclose(
        found[[10, 29, 30]], [total(t >= 0) - total(t != k) for k in (10, 29, 30)], atol=0.01
    )


@pytest.mark.parametrize(
    ("when", "prior"),
    [
        (lambda: pm.Uniform("when", 3.5, 50), stats.uniform(3.5, 46.5)),
        (lambda: pm.Normal("when", 10, 15), stats.norm(10, 15)),
        (lambda: 40 * pm.Beta("when", 2, 2), stats.beta(2, 2, scale=40)),
    ],
)
def test_a_continuous_step(when, prior):
    t = np.arange(40)
    y = np.random.default_rng(1).normal(0.8 * (t > 15))
    model = switch_model(y, when)
    posterior, unit = pe.solve(model), 40 if prior.dist.name == "beta" else 1
    edges = np.unique(np.clip(np.r_[-120:0:4, 0:40, 40:140:4], *prior.support()))
    nodes, weights = np.polynomial.legendre.leggauss(5)
    points = edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2
    height = np.array([evidence(levels(t, cut), y, 3) for cut in points[:, 2]])
    mass = np.exp(special.logsumexp(height, 1))[:, None] * np.diff(edges)[:, None] * weights / 2
    mass *= prior.pdf(points)
    assert_moments(posterior, 1e-3, when=moments(mass.ravel() / mass.sum(), points.ravel() / unit))
    assert_allclose(posterior.log_evidence(), np.log(mass.sum()), atol=1e-3)
    assert_allclose(
        posterior.cdf("when", 16 / unit), mass[points < 16].sum() / mass.sum(), atol=5e-4
    )
    assert pe.validate(model, mcmc=False).verdict == "agree"


@pytest.mark.parametrize("continuous", [False, True])
def test_a_vague_change_in_a_rate_puts_a_grid_around_each_state(continuous):
    t = np.arange(80)
    y = np.random.default_rng(4).poisson(np.where(t < 50, 12, 15))
    with pm.Model() as model:
        rate = pm.Exponential("rate", 0.1, shape=2)
        when = pm.Uniform("when", 0, 79) if continuous else pm.DiscreteUniform("when", 1, 79)
        pm.Poisson("y", pt.switch(t < when, rate[0], rate[1]), observed=y)
    shape = 1 + np.column_stack([y.cumsum(), y.sum() - y.cumsum()])[:-1]
    exposure = 0.1 + np.column_stack([t[1:], 80 - t[1:]])
    weight = special.softmax((special.gammaln(shape) - shape * np.log(exposure)).sum(axis=1))
    posterior = pe.solve(model)
    assert fit_of(posterior).parts[0].integrator.settled[0].level.family.name == "ALIGNED"
    rate = moments(weight, shape / exposure, shape / exposure**2)
    assert_moments(
        posterior, 1e-3, rate=rate, when=moments(weight, t[1:] - continuous / 2, continuous / 12)
    )
    below = weight @ stats.gamma.cdf(13.0, shape, scale=1 / exposure)
    assert_allclose(posterior.cdf("rate", 13.0), below, atol=5e-4)
    draws = posterior.sample(5000, random_seed=0)["posterior"]["rate"]
    assert_allclose((draws < 13).mean(("chain", "draw")), below, atol=0.01)
