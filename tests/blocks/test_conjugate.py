"""Conjugate pairs, against SciPy's distributions and PyMC's own density."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from checks import assert_moments
from numpy.testing import assert_allclose
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import special, stats

import pymc_exact as pe

ARM, Y = np.arange(12) % 3, np.array([0, 3, 1, 2, 0, 4, 1, 1, 0, 2, 5, 1])
TIME, TOTAL = np.linspace(0.5, 3, 12), np.bincount(ARM, Y)


def beta(name="v"):
    return pm.Beta(name, 2, 3, shape=3)


def gamma():
    return pm.Gamma("v", 2, 3, shape=3)


def twice():
    v = pm.Uniform("v", shape=3)
    pm.Binomial("y", 5, v[ARM], observed=Y)
    pm.Geometric("z", v, observed=[[2, 1, 4]])


PAIRS = {
    "Bernoulli": (
        lambda: pm.Bernoulli("y", beta()[ARM], observed=Y > 0),
        stats.beta(2 + np.array([3, 3, 3]), 4),
    ),
    "Binomial, broadcast": (
        lambda: pm.Binomial("y", 6, beta(), observed=Y.reshape(4, 3)),
        stats.beta(2 + TOTAL, 27 - TOTAL),
    ),
    "NegativeBinomial": (
        lambda: pm.NegativeBinomial("y", n=2.5, p=beta()[ARM], observed=Y),
        stats.beta(12, 3 + TOTAL),
    ),
    "observed twice": (twice, stats.beta(2 + TOTAL, 21 - TOTAL + [1, 0, 3])),
    "Poisson": (
        lambda: pm.Poisson("y", TIME * gamma()[ARM] / 2, observed=Y),
        stats.gamma(2 + TOTAL, scale=1 / (3 + np.bincount(ARM, TIME) / 2)),
    ),
    "Exponential": (
        lambda: pm.Exponential("y", pm.Exponential("v", 3, shape=3)[ARM], observed=TIME),
        stats.gamma(5, scale=1 / (3 + np.bincount(ARM, TIME))),
    ),
    "Gamma": (
        lambda: pm.Gamma("y", 1.5, 2 * gamma()[ARM], observed=TIME),
        stats.gamma(8, scale=1 / (3 + 2 * np.bincount(ARM, TIME))),
    ),
    "Categorical": (
        lambda: pm.Categorical("y", pm.Dirichlet("v", [1, 2, 3.0]), observed=Y % 3),
        stats.beta(np.array([5, 7, 6]), np.array([13, 11, 12])),
    ),
    "Multinomial": (
        lambda: pm.Multinomial(
            "y", Y.reshape(4, 3).sum(1), pm.Dirichlet("v", np.ones(3)), observed=Y.reshape(4, 3)
        ),
        stats.beta(1 + TOTAL, 22 - TOTAL),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_pair(name):
    declare, truth = PAIRS[name]
    with pm.Model() as model:
        declare()
    posterior = pe.solve(model)
    assert (posterior.method, posterior.structure.conjugate) == ("closed-form", ("v",))
    assert_moments(posterior, 1e-10, v=(truth.mean(), truth.std()))
    assert_allclose(posterior.quantile(0.01)["v"], truth.ppf(0.01))
    assert_allclose(posterior.cdf("v", 0.4), truth.cdf(0.4))
    assert_allclose(posterior.pdf("v", 0.4), truth.pdf(0.4))
    low, high = posterior.summary(ci_kind="hdi", ci_prob=0.8).to_numpy().T[2:]
    assert_allclose(truth.cdf(high) - truth.cdf(low), 0.8)
    assert_allclose(truth.pdf(high), truth.pdf(low), 1e-2)
    point, density = truth.mean(), truth.logpdf(truth.mean()).sum()
    if name in ("Categorical", "Multinomial"):
        shares = stats.dirichlet(truth.args[0])
        density = shares.logpdf(point)
        assert_allclose(posterior.cov(), shares.cov())
    joint = remove_value_transforms(model).compile_logp(mode="FAST_COMPILE")({"v": point})
    assert_allclose(posterior.log_evidence(), joint - density)
    draws = posterior.sample(random_seed=0)["posterior"]["v"].to_numpy().reshape(-1, 3)
    assert stats.kstest(truth.cdf(draws)[:, 1], "uniform").pvalue > 1e-3
    pe.assert_agrees(model, mcmc=False)


def test_arms_written_in_a_loop():
    with pm.Model() as model:
        rates = pt.stack([pm.Beta(f"p{k}", 1, 1) for k in range(40)])
        pm.Binomial("y", 50, rates[::-1], observed=np.arange(40))
    assert_allclose(pe.solve(model).mean()["p3"], 37 / 52)


@pytest.mark.parametrize(
    ("link", "lower"),
    [(lambda p: p**2, 0), (lambda p: 1 - p * 0.9, 0), (lambda p: p / 2, 0), (lambda p: p, 0.3)],
)
def test_a_lookalike_is_integrated(link, lower):
    with pm.Model() as model:
        p = pm.Truncated("p", pm.Beta.dist(2, 3), lower=lower) if lower else pm.Beta("p", 2, 3)
        pm.Binomial("y", 20, link(p), observed=6)
    grid = lower + (np.arange(20_000) + 0.5) * (1 - lower) / 20_000
    weight = special.softmax(stats.beta.logpdf(grid, 2, 3) + stats.binom.logpmf(6, 20, link(grid)))
    posterior = pe.solve(model)
    assert posterior.method == "quadrature"
    assert_moments(
        posterior, 1e-3, p=(weight @ grid, np.sqrt(np.cov(grid, aweights=weight, ddof=0)))
    )


def test_pooled_arms_against_a_grid():
    rng = np.random.default_rng(0)
    n = rng.integers(0, 40, 60)
    y = rng.binomial(n, rng.beta(3, 9, 60))
    with pm.Model() as model:
        p = pm.Beta("p", mu=pm.Beta("mean", 2, 2), nu=pm.Gamma("strength", 2, 0.1), shape=60)
        pm.Binomial("y", n, p, observed=y)
    mean, strength = (
        a.reshape(-1, 1) for a in np.meshgrid(np.linspace(0.1, 0.45, 80), np.geomspace(1, 400, 90))
    )
    each = stats.betabinom.logpmf(y, n, mean * strength, (1 - mean) * strength)
    log = (
        each.sum(1)
        + (
            stats.beta.logpdf(mean, 2, 2)
            + stats.gamma.logpdf(strength, 2, scale=10)
            + np.log(strength)
        )[:, 0]
    )
    weight, given = (
        special.softmax(log),
        stats.beta(mean * strength + y, (1 - mean) * strength + n - y),
    )
    centre, posterior = weight @ given.mean(), pe.solve(model)
    assert_moments(
        posterior, 1e-3, p=(centre, np.sqrt(weight @ (given.var() + (given.mean() - centre) ** 2)))
    )
    assert_allclose(weight @ given.cdf(posterior.quantile(0.1)["p"]), 0.1, atol=5e-4)
    assert_allclose(
        posterior.log_evidence(),
        special.logsumexp(log) + np.log(0.35 / 79 * np.log(400) / 89),
        atol=1e-3,
    )
    assert_allclose(posterior.loo().elpd_i, -np.log(weight @ np.exp(-each)), atol=0.01)


@pytest.mark.parametrize("groups", [None, np.arange(12) // 5])
@pytest.mark.parametrize("shares", [False, True])
def test_loo(shares, groups):
    with pm.Model() as model:
        if shares:
            pm.Categorical("y", pm.Dirichlet("v", np.ones((3, 6)))[ARM], observed=Y)
        else:
            pm.Poisson("y", gamma()[ARM] * TIME, observed=Y)

    def evidence(kept):
        arm, y, time = ARM[kept], Y[kept], TIME[kept]
        if shares:
            counts = np.bincount(6 * arm + y, minlength=18).reshape(3, 6)
            return special.gammaln(1 + counts).sum() - special.gammaln(6 + counts.sum(1)).sum()
        shape, rate = 2 + np.bincount(arm, y), 3 + np.bincount(arm, time)
        return (special.gammaln(shape) - shape * np.log(rate)).sum() + (
            y * np.log(time) - special.gammaln(y + 1)
        ).sum()

    labels = np.arange(12) if groups is None else groups
    expected = [evidence(labels >= 0) - evidence(labels != k) for k in np.unique(labels)]
    assert_allclose(pe.solve(model).loo(groups).elpd_i, expected)


def arms(arm, y, labels="abc"):
    with pm.Model(coords={"arm": list(labels)}) as model:
        rate = pm.Beta("rate", 2, 3, dims="arm")
        pm.Binomial(
            "y",
            pm.Data("n", np.full(len(y), 6)),
            rate[pm.Data("which", arm)],
            observed=pm.Data("sales", y),
        )
    return model


def test_updates_batches_and_files(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    rows, model = pd.DataFrame({"which": ARM, "n": 6, "sales": Y}), arms(ARM[:4], Y[:4])
    truth, evidence = stats.beta(2 + TOTAL, 27 - TOTAL), pe.solve(arms(ARM, Y)).log_evidence()
    updated = pe.solve(model).update(rows[4:])
    updated.save(tmp_path / "p.nc")
    streams = [
        pe.solve(model, batches=b)
        for b in ([rows[:5], rows[:0], rows[5:]], dd.from_pandas(rows, 3))
    ]
    for posterior in (updated, pe.load(tmp_path / "p.nc", model), *streams):
        assert_moments(posterior, 1e-10, rate=(truth.mean(), truth.std()))
        assert_allclose(posterior.log_evidence(), evidence)
    grown = updated.update({"which": [3], "n": [10], "sales": [9]}, coords={"arm": list("abcd")})
    grown.save(tmp_path / "p.nc")
    assert_allclose(pe.load(tmp_path / "p.nc", model).mean()["rate"], [*truth.mean(), 11 / 15])


def test_predicted_counts_for_old_and_new_arms():
    new = pe.solve(arms(ARM, Y)).predict(
        {"which": [0, 3], "n": [50, 50]}, coords={"arm": list("abcd")}
    )
    truth = stats.betabinom(50, [2 + TOTAL[0], 2], [27 - TOTAL[0], 3])
    assert_moments(new, 1e-2, y=(truth.mean(), truth.std()))
    assert_allclose(new.cdf("y", 15), truth.cdf(15), atol=5e-3)


def test_impossible_counts_are_refused():
    with pytest.raises(pe.InvalidModelError, match=r"'y'.*impossible"):
        pe.solve(arms(ARM, Y + 3))
