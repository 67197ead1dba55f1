"""Unknowns that no observation depends on."""

import numpy as np
import pymc as pm
import pytest
from checks import assert_moments
from numpy.testing import assert_allclose
from oracles.dense import BruteForce, half_normal, log_axis, noise

import pymc_exact as pe


def test_a_latent_process_at_many_new_points():
    x, new = np.linspace(0, 10, 30), np.linspace(-1, 12, 30)
    y = np.sin(x) + 0.3 * noise(30)
    with pm.Model() as model:
        gp = pm.gp.Latent(cov_func=pm.gp.cov.Matern32(1, ls=pm.HalfNormal("length", 2)))
        pm.Normal("y", gp.prior("f", X=x[:, None]), 0.3, observed=y)
        gp.conditional("later", Xnew=new[:, None])

    def system(length):
        gaps = np.sqrt(3) * np.abs(np.r_[new, x][:, None] - np.r_[new, x]) / length
        kernel = (1 + gaps) * np.exp(-gaps) + 1e-6 * np.eye(60)
        return half_normal(length, 2), np.eye(60)[30:], kernel, 0.09 * np.eye(30), y

    truth = BruteForce(system, log_axis(0.1, 15, 80))
    assert_moments(pe.solve(model), 1e-3, later=(truth.mean[1:31], truth.sd[1:31]))


@pytest.fixture(scope="module")
def counts():
    with pm.Model() as model:
        rate = pm.math.exp(pm.Normal("mu", 0, 1))
        pm.Normal("y", model["mu"], 1, observed=[1.0, 1.4, 0.6])
        pm.Deterministic("total", pm.Poisson("future", rate, shape=50).sum())
    return model


def test_counts_with_no_data_are_drawn_afterwards(counts, tmp_path):
    structure = pe.detect(counts)
    assert (structure.method, structure.table.role["future"]) == ("closed-form", "generated")
    pe.solve(counts).save(tmp_path / "saved.nc")
    posterior, mean = pe.load(tmp_path / "saved.nc", counts), np.exp(0.75 + 0.125)
    between = mean**2 * np.expm1(0.25)
    assert_moments(posterior, 1e-9, mu=(0.75, 0.5))
    assert_moments(posterior, 0.012, total=(50 * mean, np.sqrt(50 * mean + 2500 * between)))
    draws = posterior.sample(random_seed=0)["posterior"]
    assert_allclose(draws["future"].sum("future_dim_0"), draws["total"])
    assert_allclose(draws["future"].var(), mean + between, rtol=0.06)
    assert pe.validate(counts, mcmc=False).verdict == "agree"


def test_an_unnormalised_child_still_tilts_its_parent():
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma")
        pm.Normal("y", 0, sigma, observed=[0.5, -1.0])
        pm.CustomDist("child", sigma, logp=lambda value, sd: -((value / sd) ** 2) / 2)
    sd, volume = log_axis(0.01, 10, 400)
    weight = volume * np.exp(-(sd**2) / 2 - 0.625 / sd**2) / sd
    assert_allclose(pe.solve(model).mean()["sigma"], weight @ sd / weight.sum(), atol=1e-3)
