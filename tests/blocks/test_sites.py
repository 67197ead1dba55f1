"""Linear coefficients whose priors are not Normal."""

import numpy as np
import pymc as pm
import pytest
from checks import ROOT, worst_error
from numpy.testing import assert_allclose
from oracles import coefficients
from oracles.dense import noise
from scipy import stats

import pymc_exact as pe
from pymc_exact.posterior.posterior import fit_of
from pymc_exact.quadrature import sequential
from pymc_exact.quadrature.truncated import Truncated


def assert_right(model, truth, evidence, sites=True):
    posterior = pe.solve(model)
    assert not sites or fit_of(posterior).parts[0].part.sites
    assert worst_error(posterior, truth) < 0.01
    assert evidence is None or abs(posterior.log_evidence() - evidence) < 0.01
    return posterior


@pytest.mark.parametrize("kind", coefficients.PRIORS)
def test_each_prior_against_a_grid(kind):
    rng = np.random.default_rng(3)
    assert_right(*coefficients.three_coefficients(rng, [kind, kind, "laplace"]))


@pytest.mark.parametrize("seed", range(6))
def test_random_priors_against_a_grid(seed):
    assert_right(*coefficients.three_coefficients(np.random.default_rng(seed)), sites=False)


@pytest.mark.parametrize("concentration", [1.0, 3.0])
def test_dirichlet_weights(concentration):
    model, *known = coefficients.four_shares(np.random.default_rng(0), concentration)
    draws = assert_right(model, *known).sample(random_seed=0)["posterior"]["weight"]
    assert_allclose(draws.sum("weight_dim_0"), 1, atol=1e-12)


def test_changes_of_slope_against_gibbs():
    assert_right(*coefficients.laplace_trend(np.random.default_rng(0), 10, 1200))


def test_a_planted_fault_in_the_weights_is_repaired_by_the_parts_own_density(monkeypatch):
    case = coefficients.three_coefficients(np.random.default_rng(3), ["student"] * 3)
    honest = sequential.log_site
    for module in (sequential, "pymc_exact.quadrature.sites"):
        target = (module, "log_site") if module is sequential else (f"{module}.log_site",)
        monkeypatch.setattr(
            *target, lambda kind, t, shape: honest(kind, t, shape) - 0.1 * t**2 / (1 + t**2)
        )
    monkeypatch.setattr("pymc_exact.blocks.sites._CONCAVE", np.inf)
    assert fit_of(assert_right(*case)).parts[0].integrator.density.inner.whole


def test_draws_have_the_moments_and_are_all_distinct():
    model, truth, _ = coefficients.three_coefficients(
        np.random.default_rng(1), ["laplace", "uniform", "half_normal"]
    )
    draws = pe.sample(5000, model=model, random_seed=0)["posterior"]
    for name, (mean, sd) in truth.items():
        assert abs(draws[name].mean() - mean) < 0.03 * sd
        assert abs(draws[name].std() / sd - 1) < 0.04
        assert len(np.unique(draws[name])) == 20_000


def test_rival_coefficients_under_heavy_tails_keep_both_explanations():
    x = noise(40)
    design = np.column_stack([x, x + 1e-3 * noise(40, seed=1), noise(40, seed=2)])
    with pm.Model() as model:
        beta = pm.StudentT("beta", 10, mu=0, sigma=0.05, shape=3)
        pm.Normal("y", design @ beta, pm.HalfNormal("s"), observed=3 * x + 0.3 * noise(40, seed=3))
    mean = pe.solve(model).mean()["beta"].values
    assert min(mean[:2]) > 1.2


def orthogonal(count, prior):
    """With known noise and orthogonal predictors, each coefficient is integrated by itself."""
    design = 3 * np.linalg.qr(noise(count + 20, count))[0]
    y = design @ (noise(count, seed=1) * (np.arange(count) % 3 == 0)) + noise(count + 20, seed=2)
    with pm.Model() as model:
        mean = pm.Data("x", design) @ prior("beta", count)
        pm.Normal("y", mean, 1, observed=pm.Data("response", y))
    return model, design, y


def laplace_moments(design, y):
    grid = np.linspace(-6, 6, 4801)[:, None]
    weight = stats.norm.pdf(grid, design.T @ y / 9, 1 / 3) * stats.laplace.pdf(grid, 0, 0.4)
    weight /= weight.sum(axis=0)
    mean = (weight * grid).sum(axis=0)
    return {"beta": (mean, np.sqrt((weight * (grid - mean) ** 2).sum(axis=0)))}


def test_two_hundred_coefficients_with_no_hyperparameter():
    model, design, y = orthogonal(200, lambda name, n: pm.Laplace(name, 0, 0.4, shape=n))
    assert pe.detect(model).table.role["beta"] == "coefficient"
    assert_right(model, laplace_moments(design, y), None)


def test_updating_saving_predicting_and_validating(tmp_path):
    model, design, y = orthogonal(40, lambda name, n: pm.Laplace(name, 0, 0.4, shape=n))
    truth = laplace_moments(design, y)
    first = pe.solve(model, batches=[{"x": design[:45], "response": y[:45]}])
    first.save(tmp_path / "first.nc")
    whole = pe.load(tmp_path / "first.nc", model).update({"x": design[45:], "response": y[45:]})
    assert worst_error(whole, truth) < 0.01
    new = noise(2, 40, seed=5)
    expected = new @ truth["beta"][0], np.sqrt(1 + new**2 @ truth["beta"][1] ** 2)
    assert worst_error(whole.predict({"x": new}), {"y": expected}) < 0.01
    assert (
        pe.validate(model, nuts_sampler="nutpie", random_seed=0, progressbar=False).verdict
        == "agree"
    )


def test_too_many_are_refused_at_once():
    model = orthogonal(301, lambda name, n: pm.Laplace(name, 0, 0.4, shape=n))[0]
    with pytest.raises(pe.UnsupportedModelError, match=r"'beta' has 301 coefficients"):
        pe.solve(model)


@pytest.mark.parametrize(
    ("low", "high"), [(-1, 2), (8, np.inf), (-np.inf, -30), (70, 71), (0, 0.1)]
)
def test_truncated_normals(low, high):
    ours, theirs = (
        Truncated(np.array([low], float), np.array([high], float)),
        stats.truncnorm(low, high),
    )
    assert_allclose(ours.quantile(np.array([0.3])), theirs.ppf(0.3), rtol=1e-9)
    assert_allclose(np.ravel(ours.moments()), theirs.stats(), rtol=5e-3)


def test_a_response_far_from_zero_gives_the_same_slopes():
    x, found = noise(60, 6), []
    for level in (0, 1e8):
        with pm.Model():
            mean = pm.Normal("a", level, 10) + x @ pm.Laplace("beta", 0, 1, shape=6)
            pm.Normal("y", mean, pm.HalfNormal("s"), observed=level + x[:, 0] + noise(60, seed=1))
            found.append(pe.solve().summary(["beta", "s"]))
    assert_allclose(*found, atol=2e-3)


def test_a_version_1_file_that_holds_them_as_hyperparameters():
    """Release 0.1.0 wrote it from the first 20 rows, as one batch."""
    model, design, y = orthogonal(5, lambda name, n: pm.Laplace(name, 0, 0.4, shape=n))
    first = pe.load(ROOT / "tests" / "files" / "version_1_laplace.nc", model)
    whole, truth = first.update({"x": design[20:], "response": y[20:]}), laplace_moments(design, y)
    assert fit_of(whole).parts[0].part.sites
    assert worst_error(whole, truth) < 0.01
    mean, sd = truth["beta"]
    assert worst_error(whole.predict({"x": np.eye(5)}), {"y": (mean, np.hypot(sd, 1))}) < 0.01
