"""Everyday Gaussian models whose many other unknowns have a skewed posterior."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def _fourier(count, period, order):
    angle = 2 * np.pi * np.outer(np.arange(count), np.arange(1, order + 1)) / period
    return np.column_stack([np.sin(angle), np.cos(angle)])


def changepoint_trend(seed=0):
    """A year of days, with 25 Laplace changes of slope and a weekly pattern."""
    rng = np.random.default_rng(seed)
    t = np.linspace(0, 1, 365)
    hinges = np.maximum(t[:, None] - np.linspace(0, 0.8, 26)[1:], 0)
    plain = np.column_stack([np.ones(365), t, _fourier(365, 7, 3)])
    y = 0.4 + 0.5 * t - 0.6 * np.maximum(t - 0.4, 0) + 0.03 * plain[:, 2]
    with pm.Model() as model:
        mu = hinges @ pm.Laplace("change", 0, 0.05, shape=25)
        mu = mu + plain @ pm.Normal("beta", 0, 5, shape=8)
        pm.Normal("y", mu, pm.HalfNormal("sigma", 0.5), observed=rng.normal(y, 0.04))
    return model


def synthetic_control(seed=0):
    """Weights on 38 donors that sum to one."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(70, 3)).cumsum(0)
    donors = rng.normal(20 + factors @ rng.uniform(0, 1, (3, 38)))
    y = rng.normal(donors[:, :3] @ [0.5, 0.3, 0.2], 0.5)
    with pm.Model() as model:
        mu = pt.dot(donors, pm.Dirichlet("weight", np.ones(38)))
        pm.Normal("y", mu, pm.HalfNormal("sigma", 1), observed=y)
    return model


def _media_mix(seed, channels):
    rng = np.random.default_rng(seed)
    spend = rng.gamma(1.5, 1, (163, channels)) * (rng.random((163, channels)) < 0.7)
    lagged = np.stack([spend[7 - lag : 163 - lag] for lag in range(8)]) / spend.max(0)

    def response(decay, steepness, tanh):
        weights = decay[None, :] ** np.arange(8)[:, None]
        carried = (lagged * (weights / weights.sum(0))[:, None, :]).sum(0)
        return tanh(steepness * carried / 2)

    true = response(rng.uniform(0.2, 0.6, channels), rng.uniform(2, 5, channels), np.tanh)
    season = _fourier(156, 52, 2)
    y = rng.normal(0.3 + true @ rng.uniform(0.1, 0.4, channels) + 0.05 * season[:, 0], 0.04)
    with pm.Model() as model:
        decay = pm.Beta("decay", 1, 3, shape=channels)
        steepness = pm.Gamma("steepness", 3, 1, shape=channels)
        media = response(decay, steepness, pt.tanh) @ pm.HalfNormal("effect", 1, shape=channels)
        mu = pm.Normal("base", 0, 2) + media + season @ pm.Normal("season", 0, 1, shape=4)
        pm.Normal("y", mu, pm.HalfNormal("sigma", 1), observed=y)
    return model


def media_mix_3(seed=0):
    """Carry-over, saturation and a positive effect for each of three channels."""
    return _media_mix(seed, 3)


def media_mix_8(seed=0):
    """The same with eight channels."""
    return _media_mix(seed, 8)


def lasso_100(seed=0):
    """A hundred Laplace coefficients with an unknown scale."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, 100)) + 0.5 * rng.normal(size=(200, 1))
    y = rng.normal(x[:, :5] @ [2, -1, 0.5, 1, 1])
    with pm.Model() as model:
        beta = pm.Laplace("beta", 0, pm.HalfNormal("scale", 1), shape=100)
        pm.Normal("y", x @ beta, pm.HalfNormal("sigma", 2), observed=y)
    return model


def student_t_slopes(seed=0):
    """The usual weak Student-t prior, on 40 slopes."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(500, 40))
    y = rng.normal(x @ rng.normal(0, 0.5, 40))
    with pm.Model() as model:
        beta = pm.StudentT("beta", 3, mu=0, sigma=2.5, shape=40)
        pm.Normal("y", x @ beta, pm.HalfNormal("sigma", 2), observed=y)
    return model


def subjects_and_items(seed=0):
    """Three correlated effects for each of 30 subjects, and for each of 16 items."""
    rng = np.random.default_rng(seed)
    subject, item = np.indices((30, 16)).reshape(2, -1)
    x = np.column_stack([np.ones(480), (subject + item) % 2, (subject // 2 + item // 2) % 2])
    x = x - np.array([0, 0.5, 0.5])
    spread = np.array([0.5, 0.25, 0.15])
    true = rng.normal(0, spread, (30, 3))[subject] + rng.normal(0, 0.6 * spread, (16, 3))[item]
    y = rng.normal(x @ [6, 0.3, 0.2] + (x * true).sum(1), 0.5)
    with pm.Model() as model:
        mu = x @ pm.Normal("beta", 0, 5, shape=3)
        for name, index in (("subject", subject), ("item", item)):
            sds = pm.Exponential.dist(1, shape=3)
            chol, _, _ = pm.LKJCholeskyCov(f"chol_{name}", n=3, eta=2, sd_dist=sds)
            effects = pm.Normal(f"z_{name}", shape=(int(index.max()) + 1, 3)) @ chol.T
            mu = mu + (x * effects[index]).sum(1)
        pm.Normal("y", mu, pm.HalfNormal("sigma", 1), observed=y)
    return model


def structural_series(seed=0):
    """Twelve years of months: a wandering level, a wandering slope and a season."""
    rng = np.random.default_rng(seed)
    season = _fourier(144, 12, 3)
    y = rng.normal(rng.normal(0, 0.02, 144).cumsum(), 0.2).cumsum()
    y = rng.normal(10 + y + 2 * season[:, 0], 0.5)
    with pm.Model() as model:
        turns = pm.HalfNormal("sd_slope", 0.05) * pm.Normal("z_slope", shape=144)
        jumps = pm.HalfNormal("sd_level", 0.5) * pm.Normal("z_level", shape=144)
        slope = pm.Normal("slope", 0, 0.5) + turns.cumsum()
        mu = pm.Normal("start", 10, 5) + (slope + jumps).cumsum()
        mu = mu + season @ pm.Normal("season", 0, 2, shape=6)
        pm.Normal("y", mu, pm.HalfNormal("sigma", 1), observed=y)
    return model


ALL = [
    changepoint_trend,
    synthetic_control,
    media_mix_3,
    media_mix_8,
    lasso_100,
    student_t_slopes,
    subjects_and_items,
    structural_series,
]
