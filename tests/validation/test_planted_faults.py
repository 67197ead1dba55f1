"""With a fault planted in the library, both `validate` and the tests' own oracle must notice."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from checks import assert_conditionals_match
from oracles.dense import noise

import pymc_exact as pe
from pymc_exact.detector.distributions.base import Density
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.gaussian.factor import Factor
from pymc_exact.gaussian.variances import Variances


def hierarchy(groups):
    with pm.Model() as model:
        level = pm.Normal("level", pm.Normal("mu"), pm.HalfNormal("tau"), shape=groups)
        pm.Normal("y", level, 0.5, observed=noise(3, groups) + noise(groups))
    return model


def doubled_determinant(monkeypatch):
    true = Factor.log_peak.fget
    monkeypatch.setattr(Factor, "log_peak", property(lambda self: 2 * true(self)))


def inflated_variances(monkeypatch):
    true = Variances.variances
    monkeypatch.setattr(Variances, "variances", lambda *given: 4 * true(*given))


def dropped_term(monkeypatch):
    true = Layout._pieces

    def pieces(self, density: Density, quadratics):
        return list(true(self, density, quadratics))[density.name == "level" :]

    monkeypatch.setattr(Layout, "_pieces", pieces)


@pytest.mark.parametrize("groups", [6, 60])
@pytest.mark.parametrize("plant", [doubled_determinant, inflated_variances, dropped_term])
def test_fault(plant, groups, monkeypatch):
    plant(monkeypatch)
    result = pe.validate(model := hierarchy(groups), mcmc=False, random_seed=0)
    assert result.verdict == "disagree"
    assert "exact side is in doubt" in result.explanation
    with pytest.raises(AssertionError):
        assert_conditionals_match(model, result.posterior)


def test_a_fault_in_a_model_too_large_for_dense_algebra(monkeypatch):
    model = hierarchy(3000)
    pe.assert_agrees(model, mcmc=False)
    inflated_variances(monkeypatch)
    assert pe.validate(model, mcmc=False).verdict == "disagree"


@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_a_dropped_mode_is_found_by_chains_that_start_apart(sampler):
    y = 30 + 3 * noise(8, 1) + 0.8 * noise(8, 6, seed=1)
    with pm.Model() as model:
        level = pm.Normal("level", 0, pm.HalfNormal("tau", 1), shape=8)
        pm.Normal("y", level, pm.HalfNormal("sigma", 10), observed=y.T)
    with model.copy() as without:  # the same density where the noise explains it all
        pm.Potential("dropped", -10 * pm.math.maximum(10 - without["sigma"], 0) ** 3)
    options = {"draws": 200, "tune": 300, "random_seed": 0, "progressbar": False}
    result = pe.validate(model, posterior=pe.solve(without), nuts_sampler=sampler, **options)
    assert result.posterior.mean()["sigma"] > 20
    assert result.verdict != "agree"
    assert "mode" in result.explanation


def given(**draws):
    return xr.DataTree.from_dict(
        {"posterior": xr.Dataset({k: (("chain", "draw"), v) for k, v in draws.items()})}
    )


@pytest.mark.parametrize(("shift", "verdict"), [(0, "agree"), (0.4, "disagree")])
def test_a_mean_that_is_large_beside_its_sd(shift, verdict):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("t"), 1, observed=1e10)
    result = pe.validate(model, idata=given(t=1e10 + shift + noise(4, 500)), random_seed=0)
    assert result.verdict == verdict
    assert result.comparison.tests >= 4


@pytest.mark.parametrize(
    ("shares", "verdict"), [([0.3, 0.4, 0.3], "agree"), ([0.2, 0.6, 0.2], "disagree")]
)
def test_a_discrete_variable_with_the_right_mean(shares, verdict):
    with pm.Model() as model:
        pm.Categorical("k", [0.3, 0.4, 0.3])
    draws = given(k=np.random.default_rng(0).choice(3, (4, 500), p=shares))
    assert pe.validate(model, idata=draws, random_seed=0).verdict == verdict
