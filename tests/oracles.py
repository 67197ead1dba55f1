"""Slow, obvious references that share no code with the library."""

import importlib.util
import itertools
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_exact as pe

ROOT = Path(__file__).parent.parent


def example(name):
    """A module of models/."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "models" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def spd(size, seed=0):
    root = noise(size, size, seed=seed)
    return root @ root.T / size + 0.5 * np.eye(size)


def flat(dataset):
    return np.concatenate([v.to_numpy().ravel() for v in dataset.values()])


def quadratic_posterior(model):
    """Mean, covariance and log evidence from PyMC's logp, assumed to be quadratic."""
    logp = model.compile_logp(mode="FAST_COMPILE")
    shapes = model.eval_rv_shapes()
    names = [rv.name for rv in model.free_RVs]
    ends = np.cumsum([int(np.prod(shapes[name])) for name in names])

    def at(x):
        parts = zip(names, np.split(x, ends[:-1]), strict=True)
        return float(logp({name: part.reshape(shapes[name]) for name, part in parts}))

    eye = np.eye(ends[-1])
    origin, up = at(0 * eye[0]), np.array([at(e) for e in eye])
    precision = np.empty(eye.shape)
    for i, j in itertools.combinations_with_replacement(range(len(eye)), 2):
        precision[i, j] = precision[j, i] = up[i] + up[j] - origin - at(eye[i] + eye[j])
    mean = np.linalg.solve(precision, up - origin + precision.diagonal() / 2)
    evidence = at(mean) - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    return mean, np.linalg.inv(precision), evidence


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
    """The joint density that the posterior implies is PyMC's, near and far."""
    result = pe.validate(model, mcmc=False, random_seed=0)
    assert result.verdict == "agree", result.density
    return result.posterior


def condition(design, prior, covariance, y):
    """x ~ N(0, prior) and y ~ N(design x, covariance): mean, variance, log p(y)."""
    marginal = design @ prior @ design.T + covariance
    gain = np.linalg.solve(marginal, design @ prior).T
    log_density = (
        -(y @ np.linalg.solve(marginal, y) + np.linalg.slogdet(2 * np.pi * marginal)[1]) / 2
    )
    return gain @ y, np.diag(prior - gain @ design @ prior), log_density


class BruteForce:
    """A fine grid over θ. `model(*θ)` gives the log prior and `condition`'s arguments."""

    def __init__(self, model, *axes):
        """Each axis is its points and the volume that each stands for."""
        self.theta = np.array(list(itertools.product(*(points for points, _ in axes))))
        volumes = np.prod(list(itertools.product(*(volume for _, volume in axes))), axis=1)
        means, variances, heights = [], [], []
        for theta in self.theta:
            log_prior, *system = model(*theta)
            mean, variance, log_density = condition(*system)
            means.append(mean), variances.append(variance), heights.append(log_prior + log_density)
        heights = np.array(heights) + np.log(volumes)
        self.log_evidence = special.logsumexp(heights)
        self.weight = np.exp(heights - self.log_evidence)
        self.means = np.hstack([self.theta, means])
        self.variances = np.hstack([0 * self.theta, variances]).clip(0)
        self.mean = self.weight @ self.means
        self.sd = np.sqrt(self.weight @ (self.variances + (self.means - self.mean) ** 2))

    def cdf(self, column, x):
        return self.weight @ stats.norm.cdf(
            x, self.means[:, column], np.sqrt(self.variances[:, column])
        )

    def check(self, posterior, names, tolerance=1e-3):
        """`names` are the hyperparameters and then the Gaussian unknowns."""
        gaps = np.concatenate(
            [flat(posterior.mean(names)) - self.mean, flat(posterior.std(names)) - self.sd]
        )
        error = np.abs(gaps / np.tile(self.sd, 2)).max()
        assert error < tolerance
        assert abs(posterior.log_evidence() - self.log_evidence) < tolerance
        return error


def log_axis(low, high, count):
    points = np.geomspace(low, high, count)
    return points, points * np.log(points[1] / points[0])


def interval_axis(low, high, count):
    points, weights = np.polynomial.legendre.leggauss(count)
    return low + (high - low) * (points + 1) / 2, weights * (high - low) / 2


def half_normal(x, scale):
    return np.log(2 / np.pi) / 2 - np.log(scale) - (x / scale) ** 2 / 2
