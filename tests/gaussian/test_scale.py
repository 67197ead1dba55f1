"""Large spellings that would be quadratic or cubic if they were taken literally."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
from checks import assert_density_matches
from numpy.testing import assert_allclose
from oracles.dense import condition, flat, noise
from scipy import special, stats
from scipy.linalg import solve_triangular

import pymc_exact as pe
from pymc_exact.gaussian.factor import Factor
from pymc_exact.gaussian.perturbation import PerturbAndSolve
from pymc_exact.gaussian.sparse import supernodal
from pymc_exact.gaussian.sparse.ordering import Pattern
from pymc_exact.posterior.posterior import fit_of


def walk(spelling, steps, known=False):
    y = np.random.default_rng(0).normal(0.3 * noise(steps, seed=1).cumsum())
    with pm.Model() as model:
        sd = 0.3 if known else pm.HalfNormal("sd")
        if spelling == "native":
            path = pm.GaussianRandomWalk(
                "x", 0.01, sd, init_dist=pm.Normal.dist(0.01, sd), shape=steps
            )
        else:
            shocks = 0.01 + sd * pm.Normal("z", shape=steps)
        if spelling == "cumsum":
            path = shocks.cumsum()
        if spelling == "scan":
            path = pytensor.scan(lambda e, x: x + e, [shocks], [pt.zeros(())], return_updates=False)
        pm.Normal("y", pm.Deterministic("path", path), pm.HalfNormal("s"), observed=y)
    return model


@pytest.mark.parametrize("spelling", ["cumsum", "scan"])
def test_long_walks_agree_with_the_native_one(spelling):
    native, other = (pe.solve(walk(kind, 30_000)) for kind in ("native", spelling))
    expected = native.summary(["sd", "s", "path"])
    assert_allclose(
        (other.summary(["sd", "s", "path"]) - expected).div(expected["sd"], axis=0), 0, atol=2e-3
    )
    assert_allclose(other.log_evidence(), native.log_evidence(), atol=1e-3)


def twice_summed(z, s):
    return (s * z).cumsum().cumsum() / 100


def with_a_start(z, s):
    return pm.Normal("start") + s * pt.concatenate([[0.0], z[1:].cumsum()])


def second_order(z, s):
    start = {"initial": pt.as_tensor([0.5, 1.0]), "taps": [-2, -1]}
    step = lambda e, a, b, s: 0.2 * a + b / (2 + s) + s * e  # noqa: E731
    return pytensor.scan(step, [z], [start], [s], return_updates=False)


def damped_trend(z, s):
    step = lambda e, level, slope, s: (level + slope, slope / (1 + s) + e / 10)  # noqa: E731
    start = [pm.Normal("level"), pm.Normal("slope")]
    return pytensor.scan(step, [z], start, [s], return_updates=False)[0]


def driven_cycle(z, s):
    def step(e, a, b, push, s):
        return 0.8 * a + 0.5 * b, 0.8 * b - 0.5 * a + push, push / 2 + s * e

    return pytensor.scan(step, [z], [pt.ones(())] * 3, [s], return_updates=False)[0]


def in_groups(z, s):
    return (s * z.reshape((2, -1))).cumsum(axis=1).ravel() + z


@pytest.mark.parametrize(
    "link",
    [
        twice_summed,
        with_a_start,
        second_order,
        damped_trend,
        driven_cycle,
        in_groups,
        lambda z, s: s * (z - z.mean()),
    ],
)
def test_changes_of_unknowns_keep_the_density(link):
    with pm.Model() as model:
        pm.Normal(
            "y",
            link(pm.Normal("z", 0.1, 1.2, shape=500), pm.Gamma("s", 4, 4)),
            1,
            observed=noise(500),
        )
    assert_density_matches(model)


def test_sum_constraints_over_many_levels():
    y, results = noise(2, 20_000), []
    for centre in (True, False):
        with pm.Model() as model:
            z = pm.Normal("z", shape=20_000) if centre else pm.ZeroSumNormal("z", shape=20_000)
            pm.Normal("y", pm.Deterministic("effect", z - z.mean() if centre else z), 1, observed=y)
        posterior = pe.solve(model)
        results.append(posterior.log_evidence())
        assert_allclose(flat(posterior.mean("effect")), (y.mean(0) - y.mean()) * 2 / 3, atol=1e-7)
        assert_allclose(flat(posterior.std("effect")), np.sqrt((1 - 1 / 20_000) / 3), rtol=1e-6)
    assert_allclose(*results, atol=1e-6, rtol=0)


def test_far_more_coefficients_than_rows():
    x, y, sds = noise(20, 900), noise(20, seed=1), np.linspace(0.05, 0.2, 900)

    def build(scale):
        with pm.Model() as model:
            mean = pm.Normal("a", 0, 2) + x @ pm.Normal("b", 0.01, scale() * sds)
            pm.Normal("y", pm.Deterministic("mu", mean), 0.5, observed=y)
        return model

    design, shift = np.column_stack([np.ones(20), x]), np.append(0, np.full(900, 0.01))
    prior = np.diag(np.append(4, sds**2))
    mean, variance, evidence = condition(design, prior, 0.25 * np.eye(20), y - design @ shift)
    posterior = pe.solve(build(lambda: 1))
    assert_allclose(flat(posterior.mean()), mean + shift, atol=1e-10)
    assert_allclose(flat(posterior.std()) ** 2, variance)
    assert_allclose(posterior.log_evidence(), evidence)
    draws = posterior.sample(random_seed=0)["posterior"]
    assert_allclose(draws["b"].std(["chain", "draw"]), posterior.std()["b"], rtol=0.06)
    assert_allclose(draws["mu"].std(["chain", "draw"]), posterior.std("mu")["mu"], rtol=0.06)
    assert_density_matches(build(lambda: pm.HalfNormal("tau")))


def test_twenty_thousand_coefficients():
    x, y = noise(30, 20_000), noise(30, seed=1)
    with pm.Model():
        pm.Normal("y", x @ pm.Normal("b", shape=20_000), 1, observed=y)
        mean = flat(pe.solve().mean())
    assert_allclose(mean, x.T @ np.linalg.solve(x @ x.T + np.eye(30), y), atol=1e-12)


def test_many_variables_and_a_deep_chain():
    with pm.Model():
        total = first = pm.Normal("x0")
        for k in range(1, 300):
            total = total + pm.Normal(f"x{k}")
        for _ in range(1500):
            total = total + first
        pm.Normal("y", total, 1, observed=5.0)
        mean = pe.solve().mean()
    assert_allclose(mean["x7"], 5 / (1501**2 + 300))


def test_a_large_sparse_car_has_the_dense_determinant():
    line = scipy.sparse.diags_array([np.ones(35)] * 2, offsets=[-1, 1])
    grid = scipy.sparse.csr_matrix(scipy.sparse.kronsum(line, line))
    with pm.Model() as model:
        field = pm.CAR("field", np.zeros(36**2), grid, pm.Beta("alpha", 5, 2), 1.0)
        pm.Normal("y", field, 0.5, observed=noise(36**2) / 2)
    assert_density_matches(model)


@pytest.mark.parametrize(("side", "known"), [(75, True), (90, False)])
def test_a_lattice_matches_its_fourier_form(side, known, monkeypatch):
    """On a torus, each frequency is a normal mean of its own."""
    ring = scipy.sparse.csr_array(np.roll(np.eye(side), 1, axis=1))
    torus = scipy.sparse.csr_matrix(scipy.sparse.kronsum(ring + ring.T, ring + ring.T))
    y = noise(side, side) / 2 + np.sin(np.arange(side) / 3)
    with pm.Model() as model:
        field = pm.CAR("field", np.zeros(side**2), torus, 0.95, 2.0)
        pm.Normal("y", field, 0.4 if known else pm.HalfNormal("s"), observed=y.ravel())
    invert, calls = supernodal.invert, []
    monkeypatch.setattr(supernodal, "invert", lambda *given: calls.append(invert(*given)))
    posterior = pe.solve(model)

    s = np.array([0.4]) if known else np.linspace(0.2, 0.6, 401)
    cosines, waves = np.cos(2 * np.pi * np.arange(side) / side), np.fft.fft2(y, norm="ortho")
    prior = 1 / (2.0 * (4 - 0.95 * 2 * (cosines + cosines[:, None])))
    total = prior + s[:, None, None] ** 2
    heights = -(np.log(total) + np.abs(waves) ** 2 / total).sum(axis=(1, 2)) / 2 - s**2 / 2
    weights = special.softmax(heights)
    means = np.fft.ifft2(waves * prior / total, norm="ortho").real.reshape(len(s), -1)
    mean = weights @ means
    variance = weights @ (
        (prior - prior**2 / total).mean(axis=(1, 2))[:, None] + (means - mean) ** 2
    )
    tolerance = 1e-10 if known else 1e-3
    assert_allclose((flat(posterior.mean("field")) - mean) / variance**0.5, 0, atol=tolerance)
    assert_allclose(flat(posterior.std("field")), variance**0.5, rtol=tolerance)
    assert calls


def test_tall_data_in_blocks():
    x = noise(40_000, 6) + np.array([0, 0, 0, 0, 0, 1e4])
    y = x @ np.arange(6) + noise(40_000, seed=1)
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + x @ pm.Flat("b", shape=6), 1, observed=y)
        posterior = pe.solve()
    expected = np.linalg.lstsq(np.column_stack([np.ones(40_000), x]), y)[0]
    assert_allclose((flat(posterior.mean()) - expected) / flat(posterior.std()), 0, atol=1e-5)


@pytest.mark.parametrize(("centred", "steps"), [(True, None), (False, None), (True, 1)])
def test_draws_from_one_factor_are_right_for_their_own_scales(centred, steps, monkeypatch):
    rng, (raters, items) = np.random.default_rng(0), (400, 200)
    rater, item = rng.integers(raters, size=6000), rng.integers(items, size=6000)
    y = rng.normal(3 + 0.4 * noise(raters)[rater] + 0.6 * noise(items, seed=1)[item])
    with pm.Model() as model:
        sa, sb, s = (pm.HalfNormal(name) for name in ("sa", "sb", "s"))
        a = pm.Normal("a", 0, sa, shape=raters) if centred else sa * pm.Normal("a", shape=raters)
        mean = pm.Normal("mu", 0, 5) + a[rater] + pm.Normal("b", 0, sb, shape=items)[item]
        pm.Normal("y", mean, s, observed=y)
    solve, solved = PerturbAndSolve._solve, []

    def watched(self, *arguments):
        self.most_steps = steps or self.most_steps
        solved.append(solve(self, *arguments))
        return solved[-1]

    monkeypatch.setattr(PerturbAndSolve, "_solve", watched)
    draws = pe.sample(200, chains=1, model=model, random_seed=0)["posterior"].dataset.isel(chain=0)
    assert {x is None for x in solved} == {bool(steps)}

    design = np.hstack([np.ones((6000, 1)), np.eye(raters)[rater], np.eye(items)[item]])
    cross, white = design.T @ design, []
    for k in range(200):
        at = {name: values.to_numpy()[k] for name, values in draws.items()}
        prior = np.repeat([5.0, at["sa"], at["sb"]], [1, raters, items])
        lower = np.linalg.cholesky(cross / at["s"] ** 2 + np.diag(prior**-2))
        x = np.hstack([at["mu"], at["a"] * (1 if centred else at["sa"]), at["b"]])
        white.append(lower.T @ x - solve_triangular(lower, design.T @ y / at["s"] ** 2, lower=True))
    squares = np.square(white).sum(axis=1)
    assert stats.kstest(np.ravel(white), "norm").pvalue > 1e-3
    assert stats.kstest(squares, stats.chi2(601).cdf).pvalue > 1e-3
    assert all(stats.pearsonr(squares, draws[k]).pvalue > 1e-3 for k in ("sa", "sb", "s"))


def test_a_car_determinant_next_to_its_bounds():
    ring = np.roll(np.eye(1300), 1, axis=1)
    graph = scipy.sparse.block_diag([scipy.sparse.csr_matrix(ring + ring.T), 1 - np.eye(3)], "csr")
    angles = np.pi * np.concatenate([np.arange(1300) / 1300, np.arange(3) / 3])

    def log_density(alpha):
        """Less that at alpha = 0."""
        with pm.Model() as model:
            known = alpha * pm.Bernoulli("dependent", 0.5)
            pm.CAR("y", np.zeros(1303), graph, known, 1.0, observed=np.zeros(1303))
        joint, states = fit_of(pe.solve(model)).model.joint, {"dependent": np.arange(2)}
        return np.diff(joint.log_likelihood(states, 2))[0]

    for alpha in (0.3, 0.999, 1 - 1e-8, 1 - 1e-13, -1 + 1e-13):
        away = np.sin(angles) if alpha > 0 else np.cos(angles)
        expected = np.log(1 - abs(alpha) + 2 * abs(alpha) * away**2).sum() / 2
        assert_allclose(log_density(alpha), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("nodes", [1, 3, 8, 19])
def test_supernodes_match_dense_algebra(nodes, monkeypatch):
    monkeypatch.setattr("pymc_exact.gaussian.sparse.ordering._divisions", lambda _: (200, 1690))
    rng, size = np.random.default_rng(nodes), 12**3 + 2
    line = scipy.sparse.diags_array([np.ones(11)] * 2, offsets=[-1, 1])
    links = scipy.sparse.kronsum(scipy.sparse.kronsum(line, line), line).toarray()
    links = np.pad(links, 1, constant_values=1)  # the constant, and an intercept
    i, j = np.nonzero(np.tril(links, -1))
    pattern = Pattern.covering(size, i, j)
    assert len(pattern.supernodes) > 10

    every, values = np.arange(size), np.zeros((pattern.entries, nodes))
    values[pattern.locate(i, j)] = rng.normal(size=(len(i), nodes))
    values[pattern.diagonal] = rng.uniform(20, 30, (size, nodes))
    values[pattern.locate(every[[0, -1]], every[[0, -1]])] = 1e4
    given = values.copy()
    factor = Factor(pattern, values, given[pattern.diagonal])
    for node in {0, nodes - 1}:
        matrix = np.diag(given[pattern.locate(every, every), node])
        matrix[i, j] = matrix[j, i] = given[pattern.locate(i, j), node]
        covariance = np.pad(np.linalg.inv(matrix[1:, 1:]), (1, 0))
        assert_allclose(factor.covariances(i, j)[:, node], covariance[i, j], atol=1e-14)
        assert_allclose(factor.covariances(every, every)[:, node], covariance.diagonal())
        assert_allclose(factor.mean()[1:, node], -covariance[1:] @ matrix[0], atol=1e-13)


@pytest.mark.parametrize("decay", [0.5, 0.86, 0.95])
def test_a_running_sum_of_very_uneven_steps(decay):
    weights, y = decay ** np.arange(100), noise(100)
    with pm.Model():
        pm.Normal("y", (weights * pm.Normal("z", shape=100)).cumsum(), 0.5, observed=y)
        posterior = pe.solve()
    mean, variance, _ = condition(np.tri(100) * weights, np.eye(100), np.eye(100) / 4, y)
    assert_allclose(flat(posterior.mean()), mean, atol=1e-6)
    assert_allclose(flat(posterior.std()) ** 2, variance, rtol=1e-6)
