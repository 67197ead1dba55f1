"""Comparisons of the library with the oracles."""

import importlib.util
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from oracles.dense import GivenHyperparameters, flat, quadratic_posterior

import pymc_exact as pe
from pymc_exact.detector import pymc_model
from pymc_exact.detector.lowering import forms
from pymc_exact.gaussian.variances import Variances
from pymc_exact.posterior.draws import Evaluator, draw
from pymc_exact.posterior.posterior import fit_of

ROOT = Path(__file__).parent.parent


def example(name):
    """A module of models/."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "models" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_closed_form(model, evidence=True):
    """The model is solved in closed form, to the answer that PyMC's logp implies."""
    posterior = pe.solve(model)
    mean, covariance, log_evidence = quadratic_posterior(model)
    sd = np.sqrt(covariance.diagonal())
    assert posterior.method == "closed-form"
    assert_allclose((flat(posterior.mean()) - mean) / sd, 0, atol=1e-7)
    assert_allclose(flat(posterior.std()), sd, rtol=1e-7)
    assert_allclose((posterior.cov() - covariance) / np.outer(sd, sd), 0, atol=1e-7)
    if evidence:
        assert_allclose(posterior.log_evidence(), log_evidence, atol=1e-7)
    return posterior


def assert_density_matches(model):
    """At a draw of the hyperparameters: the means, variances and evidence are PyMC's."""
    result = pe.validate(model, mcmc=False, random_seed=0)
    assert result.verdict == "agree", result.density
    assert_conditionals_match(pymc_model(model), result.posterior)
    return result.posterior


def assert_conditionals_match(model, posterior):
    fit = fit_of(posterior)
    joint, layout = fit.model.joint, fit.model.joint.layout
    point = {
        k: v[0] for k, v in draw(fit, Evaluator(fit.plan, fit.model.unknowns), (1, 1), 0).items()
    }
    oracle, single = GivenHyperparameters(model, layout.slots), {k: v[0] for k, v in point.items()}
    ours = joint.log_likelihood(point, 1) + joint.log_prior(point, 1)
    if not layout.slots:
        return assert_allclose(ours, oracle.logp(single), atol=1e-6)
    mean, variance, log_density = oracle(single)
    linear = forms.join([layout.affine.bases[name] for name in layout.slots]).linear()
    variances, table = Variances(linear, layout.size), joint.table(point, 1)
    conditional = joint.system.holding(*variances.wanted).condition(table, 1e-9)
    assert_allclose(ours, log_density, atol=1e-3)
    assert_allclose(
        (linear(table, conditional.mean())[:, 0] - mean) / np.sqrt(variance + 1e-20), 0, atol=1e-3
    )
    return assert_allclose(
        variances.variances(conditional, table, np.array([1e-9]))[:, 0], variance, 1e-3, 1e-20
    )


def worst_error(posterior, truth):
    """In sds, of the means and sds in `truth`: {name: (mean, sd)}."""
    found = posterior.mean(list(truth)), posterior.std(list(truth))
    return max(
        np.max(np.abs(ours[name].to_numpy() - theirs) / moments[1])
        for name, moments in truth.items()
        for ours, theirs in zip(found, moments, strict=True)
    )


def assert_moments(posterior, tolerance, **truth):
    assert worst_error(posterior, truth) < tolerance
