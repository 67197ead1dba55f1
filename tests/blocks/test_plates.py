"""Independent parts, and plates under shared hyperparameters, against nested grids."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from checks import assert_moments
from numpy.testing import assert_allclose
from oracles.dense import BruteForce, half_normal, log_axis, noise
from oracles.groups import Nested
from scipy import special, stats

import pymc_exact as pe

GROUPS = 12
SIZES = np.array([0, 1, *range(2, GROUPS)])
GROUP = np.repeat(np.arange(GROUPS), SIZES)
Y = noise(GROUPS, seed=1)[GROUP] + noise(len(GROUP)) * np.exp(noise(GROUPS, seed=2) / 2)[GROUP]


def by_group(terms, group=GROUP):
    return (np.arange(GROUPS)[:, None] == group) @ terms


def scales(group=GROUP, y=Y, labels=range(GROUPS), centred=True):
    with pm.Model(coords={"g": labels}) as model:
        level, typical = pm.Normal("level", pm.Normal("mu"), 1, dims="g"), pm.Normal("typical")
        if centred:
            sigma = pm.LogNormal("sigma", typical, 0.5, dims="g")
        else:
            sigma = pm.Deterministic(
                "sigma", pm.math.exp(typical + pm.Normal("z", dims="g") / 2), dims="g"
            )
        index = pm.Data("group", group)
        pm.Normal("y", level[index], sigma[index], observed=pm.Data("response", y))
    return model


def scales_by_grid(kept=slice(None)):
    group, y, grid = GROUP[kept], Y[kept], np.linspace(-4.5, 4.5, 300)
    n = np.bincount(group, minlength=GROUPS)[:, None]
    mean = by_group(y, group)[:, None] / np.maximum(n, 1)
    squares, variance = by_group((y - mean[group, 0]) ** 2, group)[:, None], np.exp(2 * grid)

    def own(mu, typical):
        within = (n - 1) * np.log(variance) + squares / variance + n * np.log(2 * np.pi)
        between = np.log(variance + n) + n * (mean - mu) ** 2 / (variance + n)
        return stats.norm.logpdf(grid, typical, 0.5) - (within + between) / 2

    axes = np.linspace(-2, 2.5, 24), np.linspace(-1.5, 1.3, 24)
    truth = Nested(axes, lambda *theta: stats.norm.logpdf(theta).sum(axis=0), own, grid)
    spread = 1 / (1 + n / variance)
    return truth, spread * (truth.theta[:, :1, None] + n * mean / variance), spread


@pytest.mark.parametrize("centred", [True, False])
def test_pooled_noise_scales(centred):
    (truth, means, variances), posterior = (
        scales_by_grid(),
        pe.solve(model := scales(centred=centred)),
    )
    assert posterior.structure.local == ("sigma" if centred else "z",)
    assert "mu" in posterior.structure.hyperparameters
    expected = {"mu": truth.shared(truth.theta[:, 0]), "sigma": truth.moments(np.exp(truth.grid))}
    assert_moments(posterior, 1e-2, level=truth.moments(means, variances), **expected)
    assert_allclose(posterior.log_evidence(), truth.log_evidence, atol=3e-3)
    for level in (0.03, 0.5, 0.9):
        found = posterior.quantile(level, ["sigma", "level"])
        assert_allclose(truth.cdf(np.log(found["sigma"])), level, atol=5e-3)
        below = stats.norm.cdf(found["level"].to_numpy()[:, None], means, np.sqrt(variances))
        assert_allclose(truth.moments(below)[0], level, atol=5e-3)
    draws = posterior.sample(random_seed=0)["posterior"]["sigma"].to_numpy().reshape(-1, GROUPS)
    assert (
        stats.kstest(
            [truth.cdf(np.log(draw))[k % GROUPS] for k, draw in enumerate(draws[:1500])], "uniform"
        ).pvalue
        > 1e-3
    )
    pe.assert_agrees(model, posterior=posterior, idata=posterior.sample(500, random_seed=1))


def test_loo_of_pooled_scales():
    whole, posterior = scales_by_grid()[0], pe.solve(scales())
    rows = [0, 1, 30]
    expected = [
        whole.log_evidence - scales_by_grid(np.arange(len(Y)) != row)[0].log_evidence
        for row in rows
    ]
    assert_allclose(posterior.loo().elpd_i[rows], expected, atol=0.01)
    assert_allclose(
        posterior.loo("group").elpd_i, -np.log(whole.weight @ np.exp(-whole.each))[1:], atol=0.01
    )


def test_a_contrast_and_a_covariance_between_groups():
    (truth, means, variances), model = scales_by_grid(), scales()
    given = (truth.local * means).sum(axis=2)
    (mean, sd), shared = (
        truth.moments(means, variances),
        np.cov(given.T, aweights=truth.weight, ddof=0)[0, 2],
    )
    posterior = pe.solve(model).derive(gap=model["level"][0] - model["level"][2])
    assert_moments(
        posterior, 1e-2, gap=(mean[0] - mean[2], np.sqrt(sd[0] ** 2 + sd[2] ** 2 - 2 * shared))
    )
    assert abs(posterior.cov("level").iloc[0, 2] - shared) < 0.01 * sd[0] * sd[2]


def test_new_groups_updates_batches_and_files(tmp_path):
    truth, means, variances = scales_by_grid()
    level, sigma = truth.moments(means, variances), truth.moments(np.exp(truth.grid))
    new = pe.solve(scales()).predict({"group": [GROUPS, 5]}, coords={"g": range(GROUPS + 1)})
    assert_moments(
        new,
        1e-2,
        y=(level[0][[0, 5]], np.sqrt(level[1] ** 2 + sigma[0] ** 2 + sigma[1] ** 2)[[0, 5]]),
    )
    rows, early = pd.DataFrame({"group": GROUP, "response": Y}), GROUP < 8
    model = scales(GROUP[early], Y[early], range(8))
    updated = pe.solve(model).update(rows[~early], coords={"g": range(GROUPS)})
    updated.save(tmp_path / "p.nc")
    for posterior in (
        updated,
        pe.load(tmp_path / "p.nc", model),
        pe.solve(scales(), batches=[rows[::2], rows[1::2]]),
    ):
        assert_moments(posterior, 3e-3, level=level, sigma=sigma)
        assert_allclose(posterior.log_evidence(), truth.log_evidence, atol=3e-3)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("family", ["Poisson", "Bernoulli"])
def test_counts_with_one_grouping_factor(family, centred):
    rng, x = np.random.default_rng(0), noise(len(GROUP)) / 2
    eta = 1.5 * noise(GROUPS, seed=3)[GROUP] + x
    y = (rng.poisson(np.exp(eta)) if family == "Poisson" else rng.logistic(eta) > 0) * (GROUP != 9)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu"), pm.Gamma("tau", 8, 6)
        level = (
            pm.Normal("level", mu, tau, shape=GROUPS)
            if centred
            else pm.Deterministic("level", mu + tau * pm.Normal("z", shape=GROUPS))
        )
        eta = level[pm.Data("group", GROUP)] + pm.Data("x", x)
        getattr(pm, family)(
            "y", pm.math.exp(eta) if family == "Poisson" else pm.math.sigmoid(eta), observed=y
        )
    grid = np.linspace(-16, 16, 900)
    means = np.exp(grid + x[:, None]) if family == "Poisson" else special.expit(grid + x[:, None])
    law = stats.poisson if family == "Poisson" else stats.bernoulli
    data = by_group(law.logpmf(y[:, None], means))

    def log_prior(mu, log_tau):
        return stats.norm.logpdf(mu) + stats.gamma.logpdf(np.exp(log_tau), 8, scale=1 / 6) + log_tau

    axes = np.linspace(-3.5, 3, 26), np.linspace(-1.6, 1.7, 26)
    truth = Nested(
        axes,
        log_prior,
        lambda mu, log_tau: data + stats.norm.logpdf(grid, mu, np.exp(log_tau)),
        grid,
    )
    posterior = pe.solve(model)
    assert_moments(
        posterior, 5e-3, level=truth.moments(grid), tau=truth.shared(np.exp(truth.theta[:, 1]))
    )
    assert_allclose(posterior.log_evidence(), truth.log_evidence, atol=5e-3)
    assert_allclose(truth.cdf(posterior.quantile(0.1, "level")["level"]), 0.1, atol=5e-3)
    means = np.exp(grid) if family == "Poisson" else special.expit(grid)
    new = posterior.predict({"group": [7], "x": [0.0]})
    assert_moments(new, 1e-2, y=[moment[7] for moment in truth.moments(means, law.var(means))])
    assert_allclose(new.cdf("y", 0), truth.moments(law.cdf(0, means))[0][7], atol=5e-3)


def test_a_study_with_two_modes():
    se = np.append(np.full(GROUPS - 1, 0.1), 1.0)
    y = np.append(0.1 * noise(GROUPS - 1), 6.1)
    with pm.Model() as model:
        effect = pm.StudentT(
            "effect", 5, mu=pm.Normal("mu"), sigma=pm.LogNormal("tau", -2, 0.2), shape=GROUPS
        )
        pm.Normal("y", effect, se, observed=y)
    grid = np.linspace(-4, 12, 1600)
    data = stats.norm.logpdf(y[:, None], grid, se[:, None])
    axes = np.linspace(-0.35, 0.35, 20), np.linspace(-3.2, -0.8, 20)
    truth = Nested(
        axes,
        lambda m, t: stats.norm.logpdf(m) + stats.norm.logpdf(t, -2, 0.2),
        lambda m, t: data + stats.t.logpdf(grid, 5, m, np.exp(t)),
        grid,
    )
    assert 0.02 < truth.cdf(np.ones(GROUPS))[-1] < 0.98
    posterior = pe.solve(model)
    assert_moments(posterior, 5e-3, effect=truth.moments(grid))
    assert_allclose(posterior.log_evidence(), truth.log_evidence, atol=5e-3)
    assert_allclose(posterior.cdf("effect", 1.0), truth.cdf(np.ones(GROUPS)), atol=5e-3)


def test_a_discrete_label_for_each_observation():
    y = np.append(noise(50), 4 + noise(20, seed=1))
    with pm.Model() as model:
        label = pm.Bernoulli("label", pm.Beta("share", 2, 2), shape=70)
        pm.Normal("y", label * pm.Normal("shift", 3, 1), 1, observed=y)
    share, shift = (
        a.reshape(-1, 1) for a in np.meshgrid(np.linspace(0.02, 0.7, 60), np.linspace(2, 6, 60))
    )
    both = (1 - share) * stats.norm.pdf(y), share * stats.norm.pdf(y, shift)
    weight = special.softmax(
        np.log(sum(both)).sum(1) + (np.log(share * (1 - share)) - (shift - 3) ** 2 / 2)[:, 0]
    )
    assert_allclose(pe.solve(model).mean()["label"], weight @ (both[1] / sum(both)), atol=1e-3)


def test_many_regressions_in_one_array():
    x, y = noise(300, 7, 2), noise(300, 7, seed=1) * np.geomspace(0.01, 5, 300)[:, None]
    with pm.Model() as model:
        mean = (x * pm.Normal("b", 0, 2, shape=(300, 2))[:, None]).sum(-1)
        pm.Normal("y", mean, pm.HalfNormal("s", 3, shape=300)[:, None], observed=y)
    posterior = pe.solve(model)
    mean, sd, low = posterior.mean(), posterior.std(), posterior.quantile(0.05)
    for k in (0, 150, 299):
        truth = BruteForce(
            lambda s, k=k: (half_normal(s, 3), x[k], 4 * np.eye(2), s**2 * np.eye(7), y[k]),
            log_axis(1e-3, 30, 900),
        )
        assert_allclose(
            (np.append(mean["s"][k], mean["b"][k]) - truth.mean) / truth.sd, 0, atol=1e-3
        )
        assert_allclose(np.append(sd["s"][k], sd["b"][k]), truth.sd, 1e-3)
        assert_allclose(truth.cdf(1, low["b"][k, 0].item()), 0.05, atol=5e-4)
        assert_allclose(
            np.interp(low["s"][k], truth.theta[:, 0], truth.weight.cumsum() - truth.weight / 2),
            0.05,
            atol=5e-4,
        )


def test_slices_with_more_scalars_than_a_copy_may_have():
    shapes = np.arange(2.0, 42).reshape(8, 5)
    with pm.Model() as model:
        logs = pm.Flat("logs", shape=(8, 5))
        total = pm.math.exp(logs).sum(axis=1)  # ties each row
        pm.Potential("rows", (shapes * logs).sum(axis=1) - pm.math.sqrt(total**2))
    assert_moments(
        pe.solve(model), 1e-2, logs=(special.digamma(shapes), np.sqrt(special.polygamma(1, shapes)))
    )


def test_a_group_without_rows_keeps_its_prior_and_its_missing_moments():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.HalfCauchy("s", 2, shape=GROUPS)[GROUP], observed=Y)
    posterior = pe.solve(model)
    assert list(np.isfinite(posterior.mean()["s"][:3])) == [False, True, True]
    assert list(np.isfinite(posterior.std()["s"][:3])) == [False, False, True]
    assert_allclose(stats.halfcauchy.cdf(posterior.quantile(0.8)["s"][0], scale=2), 0.8, atol=5e-4)


def test_an_improper_copy_is_named():
    with pm.Model(), pytest.raises(pe.InvalidModelError, match=r"improper.*'s'"):
        pm.Normal("y", 0, pm.HalfFlat("s", shape=GROUPS)[GROUP], observed=Y)
        pe.solve()


def test_what_ties_the_groups_is_refused_with_fitting_advice():
    with pm.Model(), pytest.raises(pe.UnsupportedModelError, match="fewer elements of 's'"):
        s = pm.HalfNormal("s", shape=80)
        pm.Normal("y", 0, s / s.mean(), observed=noise(3, 80))
        pe.solve()


@pytest.mark.parametrize("seed", range(4))
def test_centred_effects_whose_scale_may_vanish_match_the_non_centred(seed):
    rng = np.random.default_rng(seed)
    trials = rng.integers(5, 40, 40)
    successes, found = rng.binomial(trials, rng.beta(3, 9, 40)), []
    for centred in (True, False):
        with pm.Model():
            mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1)
            logit = (
                pm.Normal("e", mu, tau, shape=40)
                if centred
                else mu + tau * pm.Normal("z", shape=40)
            )
            pm.Binomial("y", trials, logit_p=logit, observed=successes)
            found.append(pe.solve().summary(["mu", "tau"]))
    assert (abs(found[0] - found[1]).div(found[1]["sd"], axis=0)[["mean", "sd"]] < 0.01).all(
        axis=None
    )


def test_labels_that_index_their_means_are_summed_out_one_by_one():
    y = np.random.default_rng(0).normal(np.repeat([-2, 2], 20))
    with pm.Model():
        label = pm.Bernoulli("label", pm.Uniform("share"), shape=40)
        pm.Normal("y", pm.math.constant([-2.0, 2.0])[label], 1, observed=y)
        found = pe.solve().mean()["share"]
    share = np.linspace(0, 1, 2001)[:, None]
    weight = ((1 - share) * np.exp(-2 * y) + share * np.exp(2 * y)).prod(axis=1)
    assert abs(found - weight @ share[:, 0] / weight.sum()) < 5e-4


def test_draws_from_interpolated_rules_match_those_from_exact_ones(monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(rng.normal(0.3, 0.8, 500)), (4, 500))
    with pm.Model():
        rate = pm.math.exp(pm.Normal("a") + pm.HalfNormal("tau") * pm.Normal("z", shape=500))
        pm.Poisson("y", rate, observed=y)
        posterior = pe.solve()
    quick = posterior.sample(random_seed=0)["posterior"]["z"]
    monkeypatch.setattr("pymc_exact.blocks.plate_draws._ERROR", 0)
    exact = posterior.sample(random_seed=0)["posterior"]["z"]
    assert not quick.equals(exact)
    assert abs(quick.mean(("chain", "draw")) - exact.mean(("chain", "draw"))).max() < 0.05
    assert abs((quick - exact).mean()) < 1e-3
    assert abs((quick.std(("chain", "draw")) / posterior.std()["z"]).mean() - 1) < 0.005
