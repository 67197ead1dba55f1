"""The figures of docs/method.md: the true error, and simulation-based calibration.

python benchmarks/accuracy.py [errors] [calibration] [--runs N]
"""

import argparse
import itertools

import numpy as np
import pymc as pm
from common import table
from scipy import special, stats

import pymc_exact as pe

PRIORS = [
    (lambda name, s: pm.HalfNormal(name, s), lambda s: stats.halfnorm(scale=s)),
    (lambda name, s: pm.Exponential(name, 1 / s), lambda s: stats.expon(scale=s)),
    (lambda name, s: pm.HalfCauchy(name, s), lambda s: stats.halfcauchy(scale=s)),
    (lambda name, s: pm.LogNormal(name, np.log(s), 1), lambda s: stats.lognorm(1, scale=s)),
]


def variance_components(seed):
    """A random model with two or three scales, and its moments by a very fine grid.

    Each scale adds a multiple of a known spectrum to the covariance, so that the grid
    needs no linear algebra. Some spectra are alike, which makes ridges.
    """
    rng = np.random.default_rng(seed)
    count, unit = 2 + (seed % 3 == 0), 10 ** rng.uniform(-6, 6)
    bands, copies = 6, int(10 ** rng.uniform(0.3, 2.6 if count == 2 else 1.5))
    spectra = np.vstack([np.ones(bands), rng.lognormal(0, rng.uniform(0, 3), (count - 1, bands))])
    truth = unit * rng.lognormal(0, 1, count) * rng.choice([1, 1, 0.01], count)
    y = rng.normal(0, np.sqrt(truth**2 @ spectra), (copies, bands))
    kinds, widths = rng.integers(len(PRIORS), size=count), unit * rng.lognormal(0.5, 1, count)
    with pm.Model() as model:
        sds = [PRIORS[k][0](f"s{n}", w) for n, (k, w) in enumerate(zip(kinds, widths, strict=True))]
        parts = [
            sd * pm.Normal(f"z{n}", shape=y.shape) * root if rng.random() < 0.5
            else pm.Normal(f"z{n}", 0, sd * root, shape=y.shape)
            for n, (sd, root) in enumerate(zip(sds[1:], np.sqrt(spectra[1:]), strict=True))
        ]  # fmt: skip
        pm.Deterministic("first", parts[0][0, 0])
        pm.Normal("y", sum(parts), sds[0], observed=y)

    # Gauss-Legendre panels, graded towards zero and dense where the data put the mass.
    nodes, weights = np.polynomial.legendre.leggauss(6 if count == 2 else 4)
    axes, squares = [], np.square(y).sum(axis=0)
    for spectrum, kind, width in zip(spectra, kinds, widths, strict=True):
        top = np.sqrt((squares / copies / spectrum).min())
        dense = np.geomspace(0.03, 4, 160 if count == 2 else 44)
        edges = top * np.concatenate(
            [
                [0],
                np.geomspace(1e-5, 0.03, 40 if count == 2 else 9)[:-1],
                dense,
                np.geomspace(4, 1e3, 12)[1:],
            ]
        )
        points = (edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2).ravel()
        volume = (np.diff(edges)[:, None] * weights / 2).ravel()
        axes.append((points, np.log(volume) + PRIORS[kind][1](width).logpdf(points)))
    scales = np.ix_(*(points for points, _ in axes))
    height = sum(np.ix_(*(log_weight for _, log_weight in axes)))
    for band in reversed(range(bands)):
        variance = sum(s**2 * spectrum[band] for s, spectrum in zip(scales, spectra, strict=True))
        height = height - (copies * np.log(2 * np.pi * variance) + squares[band] / variance) / 2
    evidence = special.logsumexp(height)
    weight, own = np.exp(height - evidence), scales[1] ** 2 * spectra[1, 0]
    conditional = [(s, 0) for s in scales] + [
        (own / variance * y[0, 0], own * (1 - own / variance))
    ]
    means = [np.sum(weight * mean) for mean, _ in conditional]
    sds = [
        np.sum(weight * ((c - m) ** 2 + v)) ** 0.5
        for (c, v), m in zip(conditional, means, strict=True)
    ]
    return (
        model,
        [f"s{n}" for n in range(count)] + ["first"],
        np.array(means),
        np.array(sds),
        evidence,
    )


def true_error(seed):
    """The true error and the estimated one; None if the model is refused."""
    model, names, means, sds, evidence = variance_components(seed)
    try:
        posterior = pe.solve(model, progressbar=False)
        found = [
            np.array([float(v) for v in q(names).values()]) for q in (posterior.mean, posterior.std)
        ]
    except pe.SolveError:
        return None
    gaps = np.abs(found - np.array([means, sds])) / sds
    return max(gaps.max(), abs(posterior.log_evidence() - evidence)), posterior.error


def errors(runs):
    results = [true_error(seed) for seed in range(runs or 300)]
    true, estimated = np.array([result for result in results if result]).T
    row = (
        len(results),
        results.count(None),
        f"{true.max():.1e}",
        int((true > 1e-3).sum()),
        int((true > estimated).sum()),
    )
    header = (
        "Models",
        "Refused",
        "Largest true error",
        "Over the tolerance",
        "Over `posterior.error`",
    )
    table("Against brute force", header, [row])


def regression(rng):
    x, truth = rng.normal(size=(15, 3)), {"beta": rng.normal(0, 2, 3), "sigma": abs(rng.normal())}
    with pm.Model() as model:
        mean = x @ pm.Normal("beta", 0, 2, shape=3)
        pm.Normal(
            "y",
            mean,
            pm.HalfNormal("sigma"),
            observed=rng.normal(x @ truth["beta"], truth["sigma"]),
        )
    return model, truth


def hierarchy(rng):
    group, truth = (
        rng.integers(8, size=30),
        {"mu": rng.normal(), "tau": abs(rng.normal()), "sigma": rng.exponential()},
    )
    truth["a"] = rng.normal(truth["mu"], truth["tau"], 8)
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("tau"), shape=8)
        pm.Normal(
            "y",
            a[group],
            pm.Exponential("sigma", 1),
            observed=rng.normal(truth["a"][group], truth["sigma"]),
        )
    return model, truth


def random_walk(rng):
    truth = {"step": abs(rng.normal()), "sigma": abs(rng.normal())}
    truth["level"] = np.append(rng.normal(0, 2), rng.normal(0, truth["step"], 39)).cumsum()
    with pm.Model() as model:
        start = pm.Normal.dist(0, 2)
        level = pm.GaussianRandomWalk(
            "level", sigma=pm.HalfNormal("step"), init_dist=start, shape=40
        )
        pm.Normal(
            "y", level, pm.HalfNormal("sigma"), observed=rng.normal(truth["level"], truth["sigma"])
        )
    return model, truth


def pooled_scales(rng):
    """A plate whose copies each have a Gaussian level and a scale."""
    truth = {"spread": abs(rng.normal(0, 0.5)), "level": rng.normal(0, 2, 6)}
    truth["sigma"] = rng.lognormal(0, truth["spread"], 6)
    y = rng.normal(truth["level"], truth["sigma"], (5, 6))
    with pm.Model() as model:
        sigma = pm.LogNormal("sigma", 0, pm.HalfNormal("spread", 0.5), shape=6)
        pm.Normal("y", pm.Normal("level", 0, 2, shape=6), sigma, observed=y)
    return model, truth


def pooled_rates(rng):
    """A plate of conjugate pairs."""
    truth = {"shape": rng.gamma(6, 0.5)}
    truth["rate"] = rng.gamma(truth["shape"], 1, 8)
    with pm.Model() as model:
        rate = pm.Gamma("rate", pm.Gamma("shape", 6, 2), 1, shape=8)
        pm.Poisson("y", 3 * rate, observed=rng.poisson(3 * truth["rate"]))
    return model, truth


def logistic_groups(rng):
    """A plate of Normal effects under a likelihood that is not Gaussian."""
    truth = {"tau": abs(rng.normal()), "z": rng.normal(size=6)}
    y = rng.binomial(12, special.expit(truth["tau"] * truth["z"]))
    with pm.Model() as model:
        logit = pm.HalfNormal("tau") * pm.Normal("z", shape=6)
        pm.Binomial("y", 12, logit_p=logit, observed=y)
    return model, truth


SIMULATED = regression, hierarchy, random_walk, pooled_scales, pooled_rates, logistic_groups


def ranks(simulate, runs, first):
    """The rank of each true value among 99 draws, and the number of refusals."""
    found = []
    for seed in range(first, first + runs):
        model, truth = simulate(np.random.default_rng(seed))
        try:
            draws = pe.sample(99, chains=1, model=model, random_seed=seed)["posterior"]
        except pe.SolveError:
            continue
        below = [(draws[name].to_numpy()[0] < value).sum(axis=0) for name, value in truth.items()]
        found.append(list(itertools.chain.from_iterable(map(np.ravel, below))))
    return np.array(found), runs - len(found)


def calibration(runs, name, first):
    def row(simulate):
        found, refused = ranks(simulate, runs or 1000, first)
        p = [stats.chisquare(np.bincount(column // 10, minlength=10)).pvalue for column in found.T]
        return (
            simulate.__name__,
            len(found) + refused,
            refused,
            len(p),
            f"{min(p):.3f}",
            f"{min(1, min(p) * len(p)):.2f}",
        )

    header = "Model", "Data sets", "Refused", "Scalars", "Smallest p", "Corrected for their number"
    chosen = [simulate for simulate in SIMULATED if name in simulate.__name__]
    table("Uniformity of ranks (χ², 10 bins)", header, map(row, chosen))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["errors", "calibration"])
    parser.add_argument("--runs", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed to calibrate on")
    parser.add_argument("-k", default="", help="calibrate only the models with this in their name")
    arguments = parser.parse_args()
    if "errors" in arguments.tables:
        errors(arguments.runs)
    if "calibration" in arguments.tables:
        calibration(arguments.runs, arguments.k, arguments.first)
