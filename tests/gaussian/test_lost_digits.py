"""Ill-conditioned models are repaired or refused."""

import mpmath
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from oracles.dense import flat, noise

import pymc_exact as pe


def precise(rows, target):
    """Least squares in 60 digits: the solution and its sds."""
    with mpmath.workdps(60):
        a = mpmath.matrix(rows.tolist())
        covariance = (a.T * a) ** -1
        mean = covariance * (a.T * mpmath.matrix(target.tolist()))
        return np.array([[float(mean[k]), float(covariance[k, k] ** 0.5)] for k in range(a.cols)]).T


def assert_six_digits(posterior, mean, sd):
    assert_allclose((flat(posterior.mean()) - mean) / sd, 0, atol=1e-6)
    assert_allclose(flat(posterior.std()), sd, rtol=1e-6)


@pytest.mark.parametrize("steps", [40, 3000])
def test_a_random_walk_with_tiny_steps(steps):
    y = 3 + noise(steps)
    with pm.Model() as model:
        level = pm.GaussianRandomWalk(
            "level", 0, 1e-7, init_dist=pm.Normal.dist(0, 10), shape=steps
        )
        pm.Normal("y", level, 1, observed=y)
    precision = steps + 0.01  # the steps add less than 1e-7 to this constant level's sd
    posterior = pe.solve(model)
    assert_six_digits(posterior, y.sum() / precision, precision**-0.5)
    evidence = (
        -(y @ y - y.sum() ** 2 / precision + np.log(100 * precision) + steps * np.log(2 * np.pi))
        / 2
    )
    assert_allclose(posterior.log_evidence(), evidence, atol=1e-6)


@pytest.mark.parametrize("groups", [4, 200])
def test_a_vague_collinear_intercept(groups):
    y = 5 + noise(groups, 3)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 1e8) + pm.Normal("b", 0, 1e8, shape=(groups, 1))
        pm.Normal("y", pm.Deterministic("mean", mean), 1, observed=y)
    posterior = pe.solve(model)
    a = y.mean(1).sum() / (groups + 1)
    assert_six_digits(posterior, np.append(a, y.mean(1) - a), 1e8 / np.sqrt(groups + 1))
    assert_allclose(flat(posterior.std("mean")), 3**-0.5, rtol=1e-6)
    assert_allclose(flat(posterior.mean("mean")), y.mean(1), atol=1e-6)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_timestamp_as_a_predictor(grouped):
    t, group = 1.7e9 + 60 * np.arange(60.0), np.arange(60) % 22
    y = 1e-3 * (t - t[0]) + noise(60)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 1e9) + pm.Normal("b", 0, 1) * t
        pm.Normal("y", mean + (pm.Normal("u", shape=22)[group] if grouped else 0), 1, observed=y)
    design = np.column_stack([np.ones(60), t, np.eye(22)[group]])[:, : 24 if grouped else 2]
    prior = np.diag([1e-9] + [1] * (design.shape[1] - 1))
    assert_six_digits(
        pe.solve(model), *precise(np.vstack([design, prior]), np.append(y, 0 * prior[0]))
    )


@pytest.mark.parametrize("groups", [3, 200])
def test_a_huge_offset_with_unknown_noise_changes_nothing(groups):
    group = np.arange(4 * groups) % groups
    t, y = np.arange(4.0 * groups), noise(4 * groups)

    def solve(shift):
        with pm.Model() as model:
            mean = pm.Flat("a") + pm.Normal("b") * (t + shift)
            mean += pm.Normal("u", 0, pm.HalfNormal("tau"), shape=groups)[group]
            pm.Normal("y", mean, pm.HalfNormal("s"), observed=y + shift)
        return pe.solve(model).summary(["b", "tau", "s", "u"])

    plain = solve(0)
    assert_allclose((solve(1e9) - plain).div(plain["sd"], axis=0), 0, atol=3e-3)


def test_digits_that_cannot_be_repaired():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, 1e15) + pm.Normal("b", 0, 1e15), 1, observed=noise(5))
    with pytest.raises(pe.AccuracyError, match="'a' and 'b'"):
        pe.solve(model)


def test_rows_of_very_different_weights():
    y = noise(6)
    with pm.Model() as model:
        total = pm.Normal("a", shape=6) + pm.Normal("b", 0, 3, shape=6)
        pm.Normal("y", total, 1e-9, observed=y)
    assert_six_digits(pe.solve(model), np.append(y / 10, 0.9 * y), 0.9**0.5)


@pytest.mark.parametrize("level", [2, 2000])
def test_a_centred_hierarchy_far_from_zero_with_a_tiny_spread(level):
    y = level + 0.07 * noise(4, 8, seed=3)
    summaries = []
    for centred in (True, False):
        with pm.Model() as model:
            mu, tau = pm.Normal("mu", level, 1), pm.HalfNormal("tau")
            a = pm.Normal("a", mu, tau, shape=8) if centred else mu + tau * pm.Normal("z", shape=8)
            pm.Normal("y", a, pm.Exponential("sigma", 1), observed=y)
        summaries.append(pe.solve(model, tolerance=1e-5).summary(["mu", "tau", "sigma"]))
    gaps = (summaries[0] - summaries[1]).div(summaries[1]["sd"], axis=0)
    assert_allclose(gaps[["mean", "sd"]], 0, atol=2e-5)


@pytest.mark.parametrize("known", [True, False])
def test_a_long_walk_far_from_zero_is_the_same_walk(known):
    y = 0.1 * noise(20_000).cumsum() + noise(20_000, seed=1)

    def solve(shift):
        with pm.Model() as model:
            step, sd = (0.1, 1) if known else (pm.HalfNormal("step"), pm.HalfNormal("sd"))
            start = pm.Normal.dist(shift, 10)
            level = pm.GaussianRandomWalk("level", 0, step, init_dist=start, shape=len(y))
            pm.Normal("y", level, sd, observed=y + shift)
        return pe.solve(model)

    near, far = solve(0), solve(3000)
    assert_allclose(far.log_evidence(), near.log_evidence(), atol=1e-6, rtol=0)
    assert_allclose(far.mean()["level"] - 3000, near.mean()["level"], atol=1e-6, rtol=0)
    assert_allclose(flat(far.std()), flat(near.std()), rtol=1e-5)
