"""Models that are easily read as something other than PyMC's density."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from checks import assert_closed_form, assert_moments
from numpy.testing import assert_allclose
from oracles.dense import noise
from pymc.dims.distributions.transforms import IntervalTransform
from scipy import special, stats

import pymc_exact as pe

RING = np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0)
transforms = pm.distributions.transforms


def on_grid(grid, log_density):
    weight = special.softmax(log_density)
    return weight @ grid, np.sqrt(weight @ (grid - weight @ grid) ** 2)


def test_a_mask_that_depends_on_an_unknown():
    t = np.arange(12)
    y = 1.0 * (t > 6) + noise(12) / 2
    with pm.Model() as model:
        mean = pt.zeros(12)[t > pm.DiscreteUniform("k", 0, 10)].set(pm.Normal("jump"))
        pm.Normal("y", mean, 0.5, observed=y)
    steps = [1.0 * (t > k) for k in range(11)]
    log = [stats.multivariate_normal.logpdf(y, cov=np.outer(s, s) + np.eye(12) / 4) for s in steps]
    assert_moments(pe.solve(model), 1e-9, k=on_grid(np.arange(11), log))


@pytest.mark.parametrize("pick", [lambda x, k: x[:k], lambda x, k: x[np.arange(4) < k]])
def test_a_length_that_depends_on_an_unknown_is_refused(pick):
    with pm.Model():
        pm.Normal(
            "y", pick(pm.Normal("x", shape=4), pm.DiscreteUniform("k", 0, 4)).sum(), observed=1.0
        )
        with pytest.raises(pe.UnsupportedModelError, match="shape"):
            pe.solve()


def test_the_branch_of_an_ifelse_that_is_not_taken_is_not_run():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Normal(
            "y", pytensor.ifelse(pm.Data("n", np.array(7)) < 2, x[model["n"]], x[1]), observed=2.0
        )
    assert_allclose(pe.solve(model).mean()["x"], [0, 1], atol=1e-12)


LINKS = {
    "logit": (pm.math.sigmoid, special.log_expit),
    "by hand": (lambda x: 1 / (1 + pt.exp(-x)), special.log_expit),
    "odds": (lambda x: pt.exp(x) / (1 + pt.exp(x)), special.log_expit),
    "probit": (pm.math.invprobit, special.log_ndtr),
    "erf": (lambda x: 0.5 * (1 + pt.erf(x / np.sqrt(2))), special.log_ndtr),
}
WAYS = {
    "Bernoulli": lambda p, y: pm.Bernoulli("y", p, observed=y),
    "Binomial": lambda p, y: pm.Binomial("y", 1, p, observed=y),
    "Categorical": lambda p, y: pm.Categorical("y", pt.stack([1 - p, p], axis=1), observed=y),
    "Potential": lambda p, y: pm.Potential("y", pt.log(pt.switch(y, p, 1 - p))),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("link", LINKS)
def test_one_observation_far_on_the_wrong_side(link, way):
    probability, log_probability = LINKS[link]
    x = np.append(noise(3000), 25 if log_probability is special.log_expit else 9)
    y = np.append(
        np.log(np.random.default_rng(1).random(3000)) < log_probability(3 * x[:-1]), False
    ).astype(int)
    with pm.Model() as model:
        WAYS[way](probability(pm.Normal("b", 0, 5) * x), y)
    b = np.linspace(0.5, 4, 700)
    truth = on_grid(b, log_probability(np.outer(b, x * (2 * y - 1))).sum(1) - b**2 / 50)
    assert_moments(pe.solve(model), 1e-3, b=truth)


@pytest.mark.parametrize(
    "term",
    [
        lambda b: pt.log(1 - pt.tanh(b)) + 3 * b,  # rounds to log 0 past 19
        lambda b: pt.log(pt.cosh(40 * b)) - 39 * abs(b),  # overflows past 17.7
        lambda b: 0 * pt.sqrt(19 - b),  # is NaN past 19
    ],
)
def test_overflow_or_nan_is_not_taken_for_zero_density(term):
    with pm.Model():
        pm.Potential("term", term(pm.Normal("b", 17, 1)))
        with pytest.raises(pe.SolveError, match="'b'"):
            pe.solve()


def test_a_true_wall_is_still_integrated():
    with pm.Model() as model:
        pm.Potential("wall", pt.log(pm.Normal("b") > 0))
    assert_moments(pe.solve(model), 1e-3, b=(stats.halfnorm.mean(), stats.halfnorm.std()))


def test_a_density_that_loses_its_digits_far_out():
    rng = np.random.default_rng(4)
    n = rng.integers(10, 60, 80)
    y = rng.binomial(n, rng.beta(3, 12, 80))
    with pm.Model() as model:
        kappa = pm.Pareto("kappa", 1.5, 1)
        pm.BetaBinomial("y", n=n, alpha=0.2 * kappa, beta=0.8 * kappa, observed=y)
    grid = np.geomspace(1, 1e4, 6001)
    log = stats.betabinom.logpmf(y, n, 0.2 * grid[:, None], 0.8 * grid[:, None]).sum(
        1
    ) - 1.5 * np.log(grid)
    weight = special.softmax(log)
    found = pe.solve(model).quantile([0.05, 0.95])["kappa"]
    assert_allclose(np.interp(found, grid, weight.cumsum() - weight / 2), [0.05, 0.95], atol=5e-4)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: pm.Mixture("b", [0.6, 0.4], [pm.DiracDelta.dist(0.0), pm.Normal.dist(1, 1)]),
        lambda: pm.HurdleGamma("b", 0.5, 2, 1),
        lambda: pm.HurdleLogNormal("b", 0.5, 0, 1),
        lambda: pm.Censored("b", pm.Normal.dist(), lower=0),
        lambda: pm.DiracDelta("b", 2.0),
        lambda: pm.CustomDist("b", dist=lambda size: pt.clip(pm.Normal.dist(size=size), -1, 1)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_prior_with_point_masses_is_refused(declare):
    with pm.Model():
        pm.Normal("y", declare(), 1, observed=0.5)
        with pytest.raises(pe.UnsupportedModelError, match=r"'b'.*point masses"):
            pe.solve()


@pytest.mark.parametrize(
    "declare",
    [
        lambda: pm.CAR("h", pm.Normal("m") * np.ones(5), RING, 0.5, 2.0, observed=noise(5)),
        lambda: pm.CustomDist("h", logp=lambda value: -(value**4)),
        lambda: pm.CustomDist("h", pm.Normal("m"), logp=lambda y, m: -((y - m) ** 2), observed=1.0),
        lambda: pmd.Uniform("h", 0, 1, default_transform=IntervalTransform(0, 0.5)),
        lambda: pm.Uniform("h", 0, 1, default_transform=transforms.Interval(0.2, 1)),
        lambda: pm.Normal("h", shape=3, transform=transforms.ZeroSumTransform([-1])),
        lambda: pm.Exponential("h", 1, shape=2, transform=transforms.ordered),
    ],
)
def test_the_evidence_needs_normalised_densities(declare):
    with pm.Model():
        declare()
        posterior = pe.solve()
    with pytest.raises(pe.InvalidModelError, match="'h'"):
        posterior.log_evidence()


@pytest.mark.parametrize(
    ("declare", "truth"),
    [
        (lambda: pm.HalfNormal("h", default_transform=transforms.log_exp_m1), stats.halfnorm()),
        (lambda: pmd.VonMises("h", 0.0, 2.0), stats.vonmises(2)),
        (
            lambda: pm.Triangular("h", 0, 2, 1, default_transform=transforms.Interval(0, 2)),
            stats.triang(0.5, 0, 2),
        ),
    ],
)
def test_a_transform_that_cuts_nothing_off(declare, truth):
    with pm.Model() as model:
        declare()
    posterior = pe.solve(model)
    assert_moments(
        posterior, 1e-3, h=(truth.mean(), np.sqrt(truth.expect(np.square) - truth.mean() ** 2))
    )
    assert abs(posterior.log_evidence()) < 1e-3


def test_ordered_exponentials():
    with pm.Model() as model:
        pm.Exponential("h", 1, shape=2, transform=transforms.ordered)
    assert_moments(pe.solve(model), 1e-3, h=([0.5, 1.5], np.sqrt([0.25, 1.25])))


def test_a_truncated_count_of_unknown_sign_needs_both_bounds():
    def shifted(size):
        return pm.Poisson.dist(2, size=size) - 4

    with pm.Model(), pytest.raises(pe.UnsupportedModelError, match="finite range"):
        pm.Truncated("k", pm.CustomDist.dist(dist=shifted), upper=3)
        pe.solve()


def test_a_walk_of_car_steps_keeps_its_start():
    def model(family):
        with pm.Model() as built:
            walk = pm.RandomWalk("x", init_dist=family(9.0), innovation_dist=family(1.0), steps=2)
            pm.Normal("y", walk, 2, observed=noise(3, 5))
        return built

    dense = assert_closed_form(
        model(lambda tau: pm.MvNormal.dist(np.zeros(5), tau=tau * (2 * np.eye(5) - RING / 2)))
    )
    assert_allclose(
        pe.solve(model(lambda tau: pm.CAR.dist(np.zeros(5), RING, 0.5, tau))).std()["x"],
        dense.std()["x"],
    )


@pytest.mark.parametrize("name", ["model_sd", "floor_sd", "round", "abs_sd", "exp", "sin"])
def test_a_name_does_not_change_the_numbers(name):
    def summary(name):
        with pm.Model():
            pm.Normal(
                "y",
                pm.Normal("u", 0, pm.HalfNormal(name), shape=6),
                pm.HalfNormal("s"),
                observed=noise(3, 6) + noise(6),
            )
            return pe.solve().summary().to_numpy()

    assert (summary(name) == summary("tau")).all()


def test_a_weighted_normal_is_gaussian():
    x, y, weights = noise(60, 40), noise(60, seed=1), np.arange(60) % 4

    def logp(value, mean, sigma):
        return weights * pm.logp(pm.Normal.dist(mean, sigma), value)

    with pm.Model() as model:
        pm.CustomDist("y", x @ pm.Normal("b", shape=40), 0.5, logp=logp, observed=y)
    posterior = assert_closed_form(model, evidence=False)
    precision = np.eye(40) + 4 * (x.T * weights)[:, :-1] @ x[:-1]
    mean = x[-1] @ np.linalg.solve(precision, 4 * (x.T * weights)[:, :-1] @ y[:-1])
    grid = np.linspace(-8, 8, 4001) * np.sqrt(x[-1] @ np.linalg.solve(precision, x[-1]))
    last = (
        special.softmax(-((8 * grid / grid[-1]) ** 2) / 2)
        @ stats.norm.pdf(y[-1], mean + grid, 0.5) ** 3
    )
    assert_allclose(posterior.loo().elpd_i[-1], np.log(last))


def test_a_normal_under_a_zero_sum_transform_is_gaussian():
    prior, y = np.linspace(0.5, 2, 50), noise(50)
    with pm.Model() as model:
        pm.Normal(
            "y",
            pm.Normal("x", 0.3, prior, transform=transforms.ZeroSumTransform([-1])),
            1,
            observed=y,
        )
    variance = 1 / (1 + prior**-2)
    mean = variance * (y + 0.3 / prior**2)
    posterior, share = pe.solve(model), variance / variance.sum()
    assert posterior.method == "closed-form"
    assert_moments(posterior, 1e-9, x=(mean - share * mean.sum(), np.sqrt(variance * (1 - share))))
