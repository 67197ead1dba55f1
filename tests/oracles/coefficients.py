"""Regressions whose coefficients have other priors: by a fine grid, or by a Gibbs sampler."""

import numpy as np
import pymc as pm
from scipy import special, stats

PRIORS = {
    "laplace": (lambda k, m, s: pm.Laplace(k, m, s), stats.laplace),
    "student": (lambda k, m, s: pm.StudentT(k, 4, mu=m, sigma=s), lambda m, s: stats.t(4, m, s)),
    "cauchy": (lambda k, m, s: pm.Cauchy(k, m, s), stats.cauchy),
    "half_normal": (lambda k, m, s: pm.HalfNormal(k, s), lambda m, s: stats.halfnorm(0, s)),
    "exponential": (lambda k, m, s: pm.Exponential(k, 1 / s), lambda m, s: stats.expon(0, s)),
    "uniform": (lambda k, m, s: pm.Uniform(k, m, m + s), stats.uniform),
    "half_cauchy": (lambda k, m, s: pm.HalfCauchy(k, s), lambda m, s: stats.halfcauchy(0, s)),
    "truncated": (
        lambda k, m, s: pm.TruncatedNormal(k, m, s, lower=m - s / 2, upper=m + 2 * s),
        lambda m, s: stats.truncnorm(-0.5, 2, m, s),
    ),
    "half_student": (
        lambda k, m, s: pm.Truncated(k, pm.StudentT.dist(1, mu=0, sigma=s), lower=0),
        lambda m, s: stats.halfcauchy(0, s),
    ),
}
SHAPE = 3.0  # of the noise variance's inverse-gamma prior, whose scale is the same


def _axis(prior, centre, sd):
    """Gauss-Legendre panels, graded around the prior's peak, its bounds and the data's estimate."""
    (low, high), width = prior.support(), prior.ppf(0.75) - prior.ppf(0.25)
    graded = np.geomspace(min(width, sd) / 16, 30 * max(sd, abs(centre - prior.median())), 11)
    peaks = [end for end in (low, high) if np.isfinite(end)] or [prior.median()]
    edges = [
        centre + sd * np.arange(-14, 14.1, 0.75),
        *(p + np.r_[-graded, 0, graded] for p in peaks),
    ]
    edges = np.unique(np.concatenate(edges).clip(low, high))
    nodes, weights = np.polynomial.legendre.leggauss(4)
    points = (edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2).ravel()
    return points, np.log(np.diff(edges)[:, None] * weights / 2).ravel() + prior.logpdf(points)


def _moments(design, y, coefficients, log_weight, names):
    """With the noise variance integrated out. The coefficients broadcast over a grid."""
    gram, pull, shape = design.T @ design, design.T @ y, SHAPE + len(y) / 2
    squares = y @ y + sum(
        a * (sum(gram[i, j] * b for j, b in enumerate(coefficients)) - 2 * pull[i])
        for i, a in enumerate(coefficients)
    )
    height = log_weight - shape * np.log(SHAPE + squares / 2)
    total = special.logsumexp(height)
    weight, variance = np.exp(height - total), (SHAPE + squares / 2) / (shape - 1)
    truth = {}
    for name, value in zip(names, coefficients, strict=True):
        mean = np.sum(weight * value)
        truth[name] = mean, np.sum(weight * (value - mean) ** 2) ** 0.5
    mean = np.sum(weight * variance)
    truth["variance"] = (
        mean,
        (np.sum(weight * variance**2) * (shape - 1) / (shape - 2) - mean**2) ** 0.5,
    )
    constant = SHAPE * np.log(SHAPE) + special.gammaln(shape) - special.gammaln(SHAPE)
    return truth, total + constant - len(y) / 2 * np.log(2 * np.pi)


def three_coefficients(rng, kinds=None):
    """A model with correlated predictors and often a prior in conflict; its moments; log p(y)."""
    kinds = kinds or rng.choice(list(PRIORS), 3)
    design = rng.normal(size=(30, 3)) + rng.uniform(0, 2.5) * rng.normal(size=(30, 1))
    y = rng.normal(design @ (rng.normal(0.3, 0.8, 3) * (rng.random(3) < 0.7)))
    given = [(f"b{k}", rng.normal(0, 0.2), rng.lognormal(-1, 1.2)) for k in range(3)]
    with pm.Model() as model:
        beta = pm.math.stack(
            [PRIORS[kind][0](*own) for kind, own in zip(kinds, given, strict=True)]
        )
        variance = pm.InverseGamma("variance", SHAPE, SHAPE)
        pm.Normal("y", design @ beta, variance**0.5, observed=y)
    estimate, sds = (
        np.linalg.lstsq(design, y)[0],
        np.linalg.inv(design.T @ design).diagonal() ** 0.5,
    )
    priors = [PRIORS[kind][1](*own[1:]) for kind, own in zip(kinds, given, strict=True)]
    points, logs = zip(*map(_axis, priors, estimate, sds, strict=True), strict=True)
    return model, *_moments(design, y, np.ix_(*points), sum(np.ix_(*logs)), ["b0", "b1", "b2"])


def four_shares(rng, concentration=1.0):
    """Dirichlet weights, on a grid of the pieces of a broken stick."""
    design = rng.normal(size=(20, 4)) * rng.lognormal(0.5, 0.5) + rng.normal(size=(20, 1))
    y = rng.normal(design @ rng.dirichlet(np.full(4, 0.4)))
    with pm.Model() as model:
        weight = pm.Dirichlet("weight", np.full(4, concentration))
        variance = pm.InverseGamma("variance", SHAPE, SHAPE)
        pm.Normal("y", design @ weight, variance**0.5, observed=y)
    nodes, weights = np.polynomial.legendre.leggauss(70)
    a, b, c = np.ix_(*[(nodes + 1) / 2] * 3)
    shares = [a, (1 - a) * b, (1 - a) * (1 - b) * c, (1 - a) * (1 - b) * (1 - c)]
    log_weight = sum(np.ix_(*[np.log(weights / 2)] * 3)) + np.log((1 - a) ** 2 * (1 - b))
    log_weight += (concentration - 1) * sum(map(np.log, shares))
    log_weight += special.gammaln(4 * concentration) - 4 * special.gammaln(concentration)
    truth, evidence = _moments(design, y, shares, log_weight, range(4))
    return model, {"weight": np.array([truth.pop(k) for k in range(4)]).T, **truth}, evidence


def laplace_trend(rng, changes=25, sweeps=1500):
    """Changes of slope under a Laplace prior, by many Rao-Blackwellised Gibbs chains."""
    t, scale, chains = np.linspace(0, 1, 150), rng.choice([0.02, 0.05, 0.2]), 400
    hinges = np.maximum(t[:, None] - np.linspace(0, 0.8, changes + 1)[1:], 0)
    design = 25 * np.column_stack([hinges, np.ones(150), t])
    y = rng.normal(25 * (t - rng.uniform(0, 1.2) * np.maximum(t - rng.uniform(0.2, 0.7), 0)))
    with pm.Model() as model:
        beta = [pm.Laplace("change", 0, scale, shape=changes), pm.Normal("line", 0, 5, shape=2)]
        variance = pm.InverseGamma("variance", SHAPE, SHAPE)
        pm.Normal("y", design @ pm.math.concatenate(beta), variance**0.5, observed=y)
    gram, pull, sums = design.T @ design, design.T @ y, np.zeros((2, changes + 2))
    precision, noise = np.full((chains, changes + 2), 1 / 25), np.ones((chains, 1))
    for sweep in range(-100, sweeps):
        covariance = np.linalg.inv(
            gram / noise[..., None] + precision[..., None] * np.eye(len(gram))
        )
        mean = covariance @ pull / noise
        beta = mean + np.matvec(np.linalg.cholesky(covariance), rng.normal(size=mean.shape))
        precision[:, :changes] = rng.wald(1 / np.abs(scale * beta[:, :changes]), scale**-2)
        squares = np.square(y - beta @ design.T).sum(axis=1, keepdims=True)
        noise = (SHAPE + squares / 2) / rng.gamma(SHAPE + 75, size=noise.shape)
        sums += (
            (sweep >= 0) * np.mean([mean, mean**2 + covariance.diagonal(0, 1, 2)], axis=1) / sweeps
        )
    moments = np.array([sums[0], np.sqrt(sums[1] - sums[0] ** 2)])
    return model, {"change": moments[:, :changes], "line": moments[:, changes:]}, None
