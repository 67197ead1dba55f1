"""Each example model against its formula, written independently."""

import numpy as np
import pytest
from checks import ROOT, assert_density_matches, example
from numpy.testing import assert_allclose
from oracles.dense import BruteForce, flat, half_normal, interval_axis, log_axis
from scipy import stats

import pymc_exact as pe


@pytest.mark.parametrize("name", sorted(p.stem for p in (ROOT / "models").glob("*.py")))
def test_density_is_pymcs(name):
    assert_density_matches(example(name).build())


def test_normal_mean():
    m = example("normal_mean")
    prior, data = m.PRIOR_SD**-2, len(m.READINGS) / m.NOISE_SD**2
    posterior = pe.solve(m.build())
    assert_allclose(flat(posterior.std()) ** -2, prior + data)
    mean = (prior * m.PRIOR_MEAN + data * m.READINGS.mean()) / (prior + data)
    assert_allclose(flat(posterior.mean()), mean)


def test_sensor_fusion():
    m = example("sensor_fusion")
    precisions = np.append(m.PRIOR_SD, m.SENSOR_SDS) ** -2.0
    mean = np.average(np.append(m.PRIOR_MEAN, m.READINGS), weights=precisions)
    posterior = pe.solve(m.build())
    assert_allclose(flat(posterior.mean()), mean)
    assert_allclose(posterior.estimator().weights.loc["theta"], precisions[1:] / precisions.sum())


def test_trajectory():
    m = example("trajectory")
    powers = np.vander(m.TIMES, 3, increasing=True)
    equations = powers.T @ powers + np.diag((m.NOISE_SD / m.PRIOR_SDS) ** 2)
    peak = np.linalg.solve(equations, powers.T @ m.HEIGHTS)
    posterior = pe.solve(m.build())
    assert_allclose(flat(posterior.mode()), peak)
    assert_allclose(flat(posterior.mean()), peak)
    assert_allclose(posterior.cov(), m.NOISE_SD**2 * np.linalg.inv(equations))


def test_linear_normal():
    m = example("linear_normal")
    prior = np.diag(m.SDS**2)
    cross = m.A @ prior @ m.B.T
    gain = cross @ np.linalg.inv(m.B @ prior @ m.B.T + m.NOISE_SD**2 * np.eye(3))
    for observed in (m.OBSERVED, np.array([-40.0, 7, 0])):
        posterior = pe.solve(m.build(observed))
        mean = m.A @ m.MEANS + gain @ (observed - m.B @ m.MEANS)
        assert_allclose(flat(posterior.mean("theta")), mean)
        assert_allclose(flat(posterior.mode("theta")), mean)
        assert_allclose(posterior.cov("theta"), m.A @ prior @ m.A.T - gain @ cross.T)


def test_regression():
    m = example("regression")
    design = np.column_stack([np.ones(40), m.X])
    reference = BruteForce(
        lambda s: (half_normal(s, 2), design, np.diag([25.0, 4, 4]), s**2 * np.eye(40), m.Y),
        log_axis(0.2, 3, 200),
    )
    posterior = pe.solve(m.build())
    reference.check(posterior, ["sigma", "intercept", "beta"])
    low, high = posterior.quantile([0.025, 0.9])["intercept"].to_numpy()
    assert_allclose([reference.cdf(1, low), reference.cdf(1, high)], [0.025, 0.9], atol=1e-4)


@pytest.mark.parametrize("centred", [False, True])
def test_eight_schools(centred):
    m = example("eight_schools")

    def model(tau):
        prior = 25 + tau**2 * np.diag([0] + [1] * 8)
        log_prior = stats.halfcauchy.logpdf(tau, scale=5)
        return log_prior, np.eye(9)[1:], prior, np.diag(m.ERRORS**2), m.EFFECTS

    reference = BruteForce(model, log_axis(1e-7, 1e3, 400))
    reference.check(pe.solve(m.build(centred)), ["tau", "mu", "theta"])


def test_known_range():
    m = example("known_range")
    centre, sd = m.READINGS.mean(), m.NOISE_SD / np.sqrt(len(m.READINGS))
    truth = stats.truncnorm((m.LOW - centre) / sd, (m.HIGH - centre) / sd, centre, sd)
    posterior = pe.solve(m.build())
    assert_allclose(
        posterior.summary().iloc[0],
        [truth.mean(), truth.std(), *truth.ppf([0.055, 0.945])],
        atol=1e-4,
    )
    assert_allclose(flat(posterior.mode()), centre, atol=1e-3)
    assert_allclose(posterior.pdf("theta", [8.5, 9.5, 11]), truth.pdf([8.5, 9.5, 11]), atol=1e-3)


def test_discrete_hypothesis():
    m = example("discrete_hypothesis")
    covariance = m.OFFSET_SD**2 + np.eye(4)
    joint = m.PRIOR * [
        stats.multivariate_normal.pdf(m.READINGS - m.STEP * k, cov=covariance) for k in range(3)
    ]
    posterior = pe.solve(m.build())
    assert_allclose(posterior.pdf("signal", [0, 1, 2, 3]), [*joint / joint.sum(), 0])
    assert_allclose(posterior.log_evidence(), np.log(joint.sum()))
    assert posterior.mode()["signal"] == joint.argmax()


def test_beta_binomial():
    m = example("beta_binomial")
    a, b = m.ALPHA + m.HEADS, m.BETA + m.TOSSES - m.HEADS
    posterior, truth = pe.solve(m.build()), stats.beta(a, b)
    assert_allclose(flat(posterior.mean()), truth.mean(), atol=1e-3 * truth.std())
    assert_allclose(flat(posterior.mode()), (a - 1) / (a + b - 2), atol=1e-3 * truth.std())
    assert_allclose(posterior.pdf("bias", [0.1, 0.3]), truth.pdf([0.1, 0.3]), rtol=1e-3)
    evidence = stats.betabinom.logpmf(m.HEADS, m.TOSSES, m.ALPHA, m.BETA)
    assert_allclose(posterior.log_evidence(), evidence, atol=1e-3)


def test_local_level():
    m = example("local_level")
    steps, eye = np.minimum.outer(*[np.arange(60)] * 2), np.eye(60)
    reference = BruteForce(
        lambda q, s: (
            half_normal(q, 1) + half_normal(s, 2),
            eye,
            100 + q**2 * steps,
            s**2 * eye,
            m.Y,
        ),
        interval_axis(0, 3, 90),
        interval_axis(0, 3, 100),
    )
    reference.check(pe.solve(m.build()), ["step", "noise", "level"])


def test_change_point():
    m = example("change_point")

    def model(change, s):
        design = np.column_stack([change > m.TIME, change <= m.TIME]).astype(float)
        return half_normal(s, 2) - np.log(39), design, 9 * np.eye(2), s**2 * np.eye(40), m.Y

    reference = BruteForce(model, (np.arange(1, 40), np.ones(39)), log_axis(0.4, 4, 50))
    posterior = pe.solve(m.build())
    reference.check(posterior, ["change", "sigma", "before", "after"])
    mass = reference.weight.reshape(39, -1).sum(axis=1)
    assert_allclose(posterior.pdf("change", np.arange(1, 40)), mass, atol=1e-4)
    draws = posterior.sample(random_seed=0)["posterior"]["change"].to_numpy()
    assert_allclose(np.bincount(draws.ravel(), minlength=40)[1:] / 4000, mass, atol=0.03)


def test_spatial_car():
    m = example("spatial_car")
    degree, eye = np.diag(m.NEIGHBOURS.sum(axis=0)), np.eye(36)

    def model(alpha, tau):
        log_prior = np.log(6 * alpha * (1 - alpha) * tau) - tau
        prior = np.linalg.inv(tau * (degree - alpha * m.NEIGHBOURS))
        return log_prior, eye, prior, m.NOISE_SD**2 * eye, m.Y

    reference = BruteForce(model, interval_axis(0, 1, 60), log_axis(0.05, 15, 50))
    posterior, names = pe.solve(m.build()), ["alpha", "tau", "field"]
    assert_allclose((flat(posterior.mean(names)) - reference.mean) / reference.sd, 0, atol=1e-3)
    assert_allclose(flat(posterior.std(names)), reference.sd, rtol=1e-3)
    with pytest.raises(pe.SolveError, match=r"'field' is unnormalised"):
        posterior.log_evidence()


def test_hsgp():
    m = example("hsgp")
    half = 1.5 * 5
    frequency = np.pi * np.arange(1, 16) / (2 * half)
    basis = np.sin(frequency * (m.X[:, None] - 5 + half)) / np.sqrt(half)

    def model(length, height, s):
        rate = np.sqrt(5) / length
        power = height**2 * 16 / 3 * rate**5 / (rate**2 + frequency**2) ** 3
        log_prior = -7 * np.log(length) - 8 / length + 6 * np.log(8) - np.log(120)
        log_prior += half_normal(height, 1.5) + half_normal(s, 1)
        return log_prior, basis * np.sqrt(power), np.eye(15), s**2 * np.eye(40), m.Y

    axes = log_axis(0.15, 14, 32), log_axis(0.08, 9, 30), log_axis(0.3, 1.6, 22)
    names = ["length", "height", "sigma", "curve_hsgp_coeffs"]
    BruteForce(model, *axes).check(pe.solve(m.build()), names)
