"""Posteriors with funnels, ridges, heavy tails, steps or many discrete states."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def _sparse_regression(seed, columns=10):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(100, columns))
    return x, rng.normal(x[:, :3] @ [2, -1, 0.4])


def horseshoe(seed=0):
    x, y = _sparse_regression(seed)
    with pm.Model() as model:
        scale = pm.HalfCauchy("local", 1, shape=10) * pm.HalfCauchy("tau", 1)
        pm.Normal("y", x @ (scale * pm.Normal("z", shape=10)), pm.HalfNormal("s", 2), observed=y)
    return model


def regularised_horseshoe(seed=0):
    x, y = _sparse_regression(seed)
    with pm.Model() as model:
        sigma, slab = pm.HalfNormal("sigma", 2), pm.InverseGamma("slab", 2, 2)
        scale = pm.HalfStudentT("tau", 2, 0.04 * sigma) * pm.HalfStudentT("local", 5, 1, shape=10)
        beta = pm.Normal("z", shape=10) * scale * pt.sqrt(slab / (slab + scale**2))
        pm.Normal("y", x @ beta, sigma, observed=y)
    return model


def r2d2(seed=0):
    x, y = _sparse_regression(seed)
    with pm.Model() as model:
        sigma, r2 = pm.HalfNormal("sigma", 2), pm.Beta("r2", 1, 2)
        variance = pm.Dirichlet("share", np.full(10, 0.5)) * r2 / (1 - r2)
        pm.Normal("y", x @ pm.Normal("beta", 0, sigma * pt.sqrt(variance)), sigma, observed=y)
    return model


def vague_precisions(seed=0):
    """Four crossed factors and the noise, each with a Gamma(0.001, 0.001) precision."""
    rng = np.random.default_rng(seed)
    levels = rng.integers(12, size=(4, 300))
    effects = [rng.normal(0, sd, 12)[k] for sd, k in zip([1, 0.5, 0.2, 0.05], levels, strict=True)]
    with pm.Model() as model:
        tau, mu = pm.Gamma("tau", 0.001, 0.001, shape=5), pm.Normal("mu", 0, 10)
        for k, level in enumerate(levels):
            mu += pm.Normal(f"effect_{k}", 0, tau=tau[k], shape=12)[level]
        pm.Normal("y", mu, tau=tau[4], observed=rng.normal(sum(effects)))
    return model


def four_length_scales(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (60, 4))
    y = rng.normal(np.sin(2 * x[:, 0]) + 0.5 * x[:, 1], 0.2)
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(4, ls=pm.LogNormal("length", 0.5, 1, shape=4))
        gp = pm.gp.Marginal(cov_func=pm.HalfNormal("height", 2) ** 2 * kernel)
        gp.marginal_likelihood("y", x, y, pm.HalfNormal("sigma"))
    return model


def process_on_a_trend(seed=0):
    x = np.linspace(0, 10, 60)
    y = np.random.default_rng(seed).normal(0.5 * x, 0.3)
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, ls=pm.Gamma("length", 2, 0.1))
        gp = pm.gp.Marginal(cov_func=pm.HalfCauchy("height", 5) ** 2 * kernel)
        gp.marginal_likelihood("y", x[:, None], y, pm.HalfNormal("sigma"))
    return model


def latent_process(seed=0):
    """The model of `workloads.gaussian_process`, with its 200 values as unknowns."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, 20, 200))
    with pm.Model() as model:
        length, height = pm.Gamma("length", 3, 1), pm.HalfNormal("height", 2)
        f = pm.gp.Latent(cov_func=height**2 * pm.gp.cov.Matern52(1, length)).prior("f", x[:, None])
        pm.Normal("y", f, pm.HalfNormal("sigma", 1), observed=rng.normal(np.sin(x), 0.3))
    return model


def switch_in_mean_and_noise(seed=0):
    rng = np.random.default_rng(seed)
    y = np.r_[rng.normal(3, 2, 1000), rng.normal(2, 1, 1000)]
    with pm.Model() as model:
        before = np.arange(2000) < pm.DiscreteUniform("when", 0, 2000)
        mu, sd = pm.Exponential("mu", 0.4, shape=2), pm.Exponential("sd", 0.6, shape=2)
        pm.Normal("y", pt.switch(before, mu[0], mu[1]), pt.switch(before, sd[0], sd[1]), observed=y)
    return model


def two_switches(seed=0):
    t = np.arange(200)
    y = np.random.default_rng(seed).normal(np.select([t < 60, t < 140], [0, 2], 0.5))
    with pm.Model() as model:
        first, second = pm.DiscreteUniform("first", 0, 199), pm.DiscreteUniform("second", 0, 199)
        pm.Potential("order", pt.switch(first < second, 0, -np.inf))
        mu = pm.Normal("mu", 0, 3, shape=3)
        mean = pt.switch(t < first, mu[0], pt.switch(t < second, mu[1], mu[2]))
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return model


def spike_and_slab(seed=0):
    x, y = _sparse_regression(seed, 15)
    with pm.Model() as model:
        beta = pm.Bernoulli("included", 0.3, shape=15) * pm.Normal("slab", 0, 2, shape=15)
        pm.Normal("y", x @ beta, pm.HalfNormal("sigma", 2), observed=y)
    return model


def continuous_step(seed=0):
    t = np.arange(100.0)
    y = np.random.default_rng(seed).normal(np.where(t < 40, 0, 1.2))
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3, shape=2)
        mean = pt.switch(t < pm.Uniform("when", 0, 100), mu[0], mu[1])
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return model


def continuous_kink(seed=0):
    t = np.arange(100.0)
    y = np.random.default_rng(seed).normal(0.05 * np.maximum(t - 40, 0))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 3, shape=3)
        mean = beta[0] + beta[1] * t + beta[2] * pt.maximum(t - pm.Uniform("when", 0, 100), 0)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return model


ALL = [
    horseshoe,
    regularised_horseshoe,
    r2d2,
    vague_precisions,
    four_length_scales,
    process_on_a_trend,
    latent_process,
    switch_in_mean_and_noise,
    two_switches,
    spike_and_slab,
    continuous_step,
    continuous_kink,
]
