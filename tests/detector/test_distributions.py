"""Every Gaussian family, latent and observed, with known and unknown parameters."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import scipy.sparse
from checks import assert_closed_form, assert_density_matches
from numpy.testing import assert_allclose
from oracles.dense import flat, noise, spd

import pymc_exact as pe

RING = np.roll(np.eye(6), 1, 0) + np.roll(np.eye(6), -1, 0)
RING[0, 3] = RING[3, 0] = 1
LOWER = np.linalg.cholesky(spd(3))
START = {"init_dist": pm.Normal.dist(0.5, 2)}


def shifted(loc, scale, size):
    return loc + scale * pm.Normal.dist(size=size)


# Each takes a location m and a scale s, and gives the shape and the arguments.
FAMILIES = {
    "Normal": lambda m, s: (pm.Normal, (2, 3), {"mu": m, "sigma": s * np.arange(1, 4)}),
    "Normal tau": lambda m, s: (pm.Normal, (4,), {"mu": m, "tau": s}),
    "MvNormal cov": lambda m, s: (
        pm.MvNormal,
        (2, 3),
        {"mu": m * np.ones(3), "cov": spd(3) + s * np.eye(3)},
    ),
    "MvNormal chol": lambda m, s: (pm.MvNormal, (3,), {"mu": m * np.ones(3), "chol": s * LOWER}),
    "MvNormal product": lambda m, s: (
        pm.MvNormal,
        (3,),
        {"mu": m * np.ones(3), "cov": (s * LOWER.T) @ (s * LOWER)},
    ),
    "MvNormal tau": lambda m, s: (pm.MvNormal, (3,), {"mu": m * np.ones(3), "tau": s * spd(3)}),
    "MvNormal batched": lambda m, s: (
        pm.MvNormal,
        (2, 3),
        {"mu": m * np.ones(3), "cov": s * np.stack([spd(3), spd(3, 1)])},
    ),
    "MvNormal large": lambda m, s: (
        pm.MvNormal,
        (15,),
        {"mu": m * noise(15), "cov": spd(15) + s * np.eye(15)},
    ),
    "MatrixNormal": lambda m, s: (
        pm.MatrixNormal,
        (3, 2),
        {"mu": m * np.ones((3, 2)), "rowchol": s * LOWER, "colcov": spd(2)},
    ),
    "KroneckerNormal": lambda m, s: (
        pm.KroneckerNormal,
        (6,),
        {"mu": m * np.ones(6), "covs": [spd(2), s * spd(3)], "sigma": s},
    ),
    "GaussianRandomWalk": lambda m, s: (
        pm.GaussianRandomWalk,
        (2, 4),
        {"mu": m, "sigma": s, **START},
    ),
    "MvGaussianRandomWalk": lambda m, s: (
        pm.MvGaussianRandomWalk,
        (3, 2),
        {
            "mu": m * np.ones(2),
            "cov": s * spd(2),
            "init_dist": pm.MvNormal.dist(np.zeros(2), spd(2, 1)),
        },
    ),
    "AR": lambda m, s: (
        pm.AR,
        (7,),
        {"rho": pt.stack([m, 0.5 / (1 + s), -0.2]), "sigma": s, "constant": True, **START},
    ),
    "EulerMaruyama": lambda m, s: (
        pm.EulerMaruyama,
        (6,),
        {"dt": 0.3, "sde_fn": lambda x, m, s: (m - x, s), "sde_pars": (m, s), **START},
    ),
    "CAR": lambda m, s: (
        pm.CAR,
        (6,),
        {"mu": m * np.ones(6), "W": RING, "alpha": 1 / (1 + s) - 0.7, "tau": s},
    ),
    "CAR sparse": lambda m, s: (
        pm.CAR,
        (6,),
        {"mu": m * np.ones(6), "W": scipy.sparse.csr_matrix(RING), "alpha": 0.6, "tau": s},
    ),
    "ICAR": lambda m, s: (pm.ICAR, (6,), {"W": RING, "sigma": s, "zero_sum_stdev": 0.1}),
    "CustomDist": lambda m, s: (
        lambda name, **k: pm.CustomDist(name, m, s, dist=shifted, **k),
        (4,),
        {},
    ),
}


def build(name, observed, known):
    with pm.Model() as model:
        scale = pt.as_tensor(0.8) if known else pm.Gamma("s", 5, 5)
        family, shape, arguments = FAMILIES[name](pm.Normal("m", 0.2, 1.3), scale)
        if observed:
            family("y", **arguments, observed=noise(*shape, seed=5))
        else:
            pm.Normal(
                "y", family("x", **arguments, shape=shape), 0.6, observed=noise(*shape, seed=5)
            )
    return model


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_known_parameters(name, observed):
    assert_closed_form(build(name, observed, True), evidence="CAR" not in name)


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_unknown_parameters(name, observed):
    posterior = assert_density_matches(build(name, observed, False))
    assert posterior.structure.hyperparameters == ("s",)


@pytest.mark.parametrize("axes", [1, 2])
def test_zero_sum_is_a_projected_normal(axes):
    y = noise(3, 4)
    with pm.Model() as model:
        pm.Normal(
            "y", pm.ZeroSumNormal("x", 1.3, n_zerosum_axes=axes, shape=(3, 4)), 0.5, observed=y
        )
    prior = 1.3**2 * np.kron(np.eye(3) - (axes - 1) / 3, np.eye(4) - 1 / 4)
    marginal = prior + 0.25 * np.eye(12)
    posterior = assert_density_matches(model)
    assert_allclose(posterior.cov(), prior - prior @ np.linalg.solve(marginal, prior), atol=1e-12)
    evidence = scipy.stats.multivariate_normal.logpdf(y.ravel(), cov=marginal)
    assert_allclose(posterior.log_evidence(), evidence)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("name", ["Normal", "MvNormal cov", "GaussianRandomWalk", "AR"])
def test_missing_values_are_imputed(name):
    with pm.Model() as model:
        family, shape, arguments = FAMILIES[name](pm.Normal("m"), pm.Gamma("s", 5, 5))
        y = noise(*shape)
        y.flat[[1, 5]] = np.nan
        family("y", **arguments, observed=y)
    posterior = assert_density_matches(model)
    assert posterior.structure.gaussian == ("m", "y_unobserved")
    assert_allclose(flat(posterior.mean("y"))[[0, 2]], y.flat[[0, 2]])


POTENTIALS = {
    "penalty": lambda x, s: -s * pt.sum(pt.diff(x) ** 2),
    "form": lambda x, s: -0.5 * s * x @ (1e6 * spd(4)) @ x / 1e6,
    "cross terms": lambda x, s: 0.1 * x[0] * (x[1] + 2) - pt.sqr(x[2] - s) / s,
    "tilt": lambda x, s: 0.7 * x[0] - x.mean(),
    "weighted logp": lambda x, s: (
        np.array([1, 0, 2.5, 1]) * pm.logp(pm.Normal.dist(x, s), noise(4))
    ),
    "masked": lambda x, s: pt.switch(np.arange(4) > 1, -(x**2), 0)[1:],
    "MvNormal logp": lambda x, s: pm.logp(pm.MvNormal.dist(x, s * spd(4)), noise(4)),
}


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("name", POTENTIALS)
def test_quadratic_potential(name, known):
    with pm.Model() as model:
        scale = 0.8 if known else pm.Gamma("s", 5, 5)
        pm.Potential("extra", POTENTIALS[name](pm.Normal("x", 0.3, 1.2, shape=4), scale))
    posterior = assert_closed_form(model) if known else assert_density_matches(model)
    assert posterior.structure.gaussian == ("x",)


def test_total_size_do_observe_and_nesting():
    with pm.Model(name="outer") as model:
        a = pm.Normal("a", 0, pm.HalfNormal("s"))
        pm.Normal("y", a, 2, observed=noise(5), total_size=40)
        with pm.Model(name="inner"):
            pm.LogNormal("z", pm.Normal("b", a), 0.5, shape=3)
    changed = pm.observe(pm.do(model, {"outer::s": 1.5}), {"outer::inner::z": np.exp(noise(3))})
    assert_closed_form(changed)


def test_named_dimensions():
    with pm.Model(coords={"row": range(5), "group": list("abc")}) as model:
        spread = pmd.HalfNormal("spread", 1)
        effect = pmd.ZeroSumNormal("effect", spread, core_dims="group")
        slope = pmd.Normal("slope", 0, 1, dims=("group",))
        x = pmd.Data("x", noise(3, 5), dims=("group", "row"))
        mu = pmd.Deterministic("mu", effect + slope * x)
        y = pmd.as_xtensor(noise(5, 3, seed=1), dims=("row", "group"))
        pmd.Normal("y", mu, pmd.Gamma("sigma", 3, 3), observed=y, dims=("row", "group"))
    posterior = assert_density_matches(model)
    tree = posterior.sample(10, log_likelihood=True)
    assert posterior.structure.gaussian == ("effect", "slope")
    assert tree["log_likelihood"]["y"].dims == ("chain", "draw", "row", "group")
    assert_allclose(
        posterior.mean("mu")["mu"].sum(), (posterior.mean()["slope"] * noise(3, 5).sum(1)).sum()
    )


@pytest.mark.parametrize("kind", ["Marginal", "Latent", "Latent centred"])
def test_gaussian_process_spellings_agree(kind):
    x = np.linspace(0, 4, 14)[:, None]

    def evidence(kind):
        with pm.Model() as model:
            covariance = pm.gp.cov.Matern32(1, ls=pm.Gamma("length", 4, 4))
            if kind == "Marginal":
                pm.gp.Marginal(cov_func=covariance).marginal_likelihood(
                    "y", x, np.sin(2 * x[:, 0]), 0.3
                )
            else:
                f = pm.gp.Latent(cov_func=covariance).prior("f", x, reparameterize=kind == "Latent")
                pm.Normal("y", f, 0.3, observed=np.sin(2 * x[:, 0]))
        return assert_density_matches(model).log_evidence()

    assert_allclose(evidence(kind), evidence("Marginal"), atol=1e-3)


PRIORS = {
    "HalfStudentT": lambda: pm.HalfStudentT("h", nu=4, sigma=2),
    "Weibull": lambda: pm.Weibull("h", 2, 1),
    "Pareto": lambda: pm.Pareto("h", 5, 1),
    "Truncated": lambda: pm.Truncated("h", pm.Gamma.dist(2, 1), lower=0.5, upper=3),
    "TruncatedNormal": lambda: pm.TruncatedNormal("h", 1, 1, lower=0),
    "Triangular": lambda: pm.Triangular("h", lower=0, c=1, upper=4),
    "Laplace": lambda: pm.Laplace("h", 1e9, 3),
    "StudentT": lambda: pm.StudentT("h", nu=5, mu=0, sigma=1e-9),
    "VonMises": lambda: pm.VonMises("h", 0.5, 1),
    "untransformed": lambda: pm.Gamma("h", 3, 1, default_transform=None),
    "Mixture": lambda: pm.NormalMixture("h", [0.3, 0.7], [-20, 10], [1, 0.2]),
    "Dirichlet": lambda: pm.Dirichlet("h", [1.0, 2, 3]),
    "dependent bounds": lambda: pm.Uniform("h", 0, pm.Gamma("top", 3, 1)),
    "LKJCorr": lambda: pm.LKJCorr("h", n=3, eta=2),
    "LKJCholeskyCov": lambda: pm.LKJCholeskyCov(
        "h", n=2, eta=2, sd_dist=pm.Gamma.dist(3, 2), compute_corr=False
    ),
    "Binomial": lambda: pm.Binomial("h", 5, pm.Beta("p", 2, 3)),
    "Bernoulli": lambda: pm.Bernoulli("h", 0.3, shape=3),
    "truncated Poisson": lambda: pm.Truncated("h", pm.Poisson.dist(3), upper=9),
}


@pytest.mark.parametrize("name", PRIORS)
def test_prior_alone_integrates_to_one_and_has_pymcs_moments(name):
    with pm.Model() as model:
        variable = PRIORS[name]()
    posterior = pe.solve(model)
    assert abs(posterior.log_evidence()) < 1e-3
    draws = pm.draw(variable, 1000, random_seed=0, mode="FAST_COMPILE")
    error = 5 * draws.std(axis=0) / np.sqrt(1000) + 1e-12
    assert (abs(posterior.mean()["h"] - draws.mean(axis=0)) <= error).all()


@pytest.mark.parametrize("lower", [True, False])
def test_a_factor_with_a_negative_diagonal_has_no_density(lower):
    root, y = np.array([[1, 0], [0.3, 2]]), noise(3, 2)
    with pm.Model() as model:
        chol = pm.Normal("s", 0.5) * (root if lower else root.T)
        pm.MvNormal("y", np.zeros(2), chol=chol, lower=lower, observed=y)
    s = np.linspace(1e-3, 8, 8000)
    squares = np.square(np.linalg.solve(root, y.T)).sum()
    weights = np.exp(-((s - 0.5) ** 2) / 2 - squares / s**2 / 2) / s**6
    assert_allclose(pe.solve(model).mean()["s"], np.average(s, weights=weights), atol=3e-4)


NAMED = {
    "reversed": lambda z: z[::-1],
    "lagged": lambda z: z[:-1].sum() + z.isel(t=slice(2, None, 2)).sum(),
    "differenced": lambda z: z + z.diff("t")[1:].sum(),
    "set": lambda z: z[1:3].set(0),
    "up to a length": lambda z: z + z[: z.sizes["t"] // 2].sum(),
    "shares": lambda z: (
        z * pmd.Dirichlet("w", pmd.as_xtensor(np.full(3, 4.0), dims=("k",)), core_dims="k")[0]
    ),
}


@pytest.mark.parametrize("name", NAMED)
def test_slices_of_named_dimensions(name):
    with pm.Model(coords={"t": range(6), "k": range(3)}) as model:
        mean = NAMED[name](pmd.Normal("z", dims="t"))
        pmd.Normal("y", mean, 1, observed=pmd.as_xtensor(noise(6), dims=("t",)), dims="t")
    assert assert_density_matches(model).structure.gaussian == ("z",)


@pytest.mark.skipif(not hasattr(pmd, "CustomDist"), reason="needs a later PyMC")
def test_a_custom_distribution_with_named_dimensions():
    def shifted(mean, lengths):
        return mean + 2 * pmd.Normal.dist(0, 1, dim_lengths=lengths)

    y = noise(6)
    with pm.Model(coords={"t": range(6)}):
        observed = pmd.as_xtensor(y, dims=("t",))
        pmd.CustomDist("y", pmd.Normal("m"), dist=shifted, observed=observed, dims="t")
        posterior = pe.solve()
    assert posterior.method == "closed-form"
    assert_allclose(posterior.mean()["m"], y.sum() / 10)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_the_log_likelihood_of_partly_missing_vectors():
    y = noise(6, 2)
    y[1, 0] = np.nan
    with pm.Model():
        pm.MvNormal("y", pm.Normal("m", shape=2), spd(2), observed=y)
        draws = pe.sample(10, log_likelihood=True)
        expected = pm.compute_log_likelihood(draws, extend_inferencedata=False, progressbar=False)
    assert_allclose(draws["log_likelihood"]["y_observed"], expected["y_observed"])
