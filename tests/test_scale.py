"""Large spellings that would be quadratic or cubic if they were taken literally."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracles import assert_density_matches, condition, flat, noise

import pymc_exact as pe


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


def in_panels(z, s):
    return (s * z.reshape((2, -1))).cumsum(axis=1).ravel() + z


@pytest.mark.parametrize(
    "link", [twice_summed, with_a_start, second_order, in_panels, lambda z, s: s * (z - z.mean())]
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


def test_tall_data_in_blocks():
    x = noise(40_000, 6) + np.array([0, 0, 0, 0, 0, 1e4])
    y = x @ np.arange(6) + noise(40_000, seed=1)
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + x @ pm.Flat("b", shape=6), 1, observed=y)
        posterior = pe.solve()
    expected = np.linalg.lstsq(np.column_stack([np.ones(40_000), x]), y)[0]
    assert_allclose((flat(posterior.mean()) - expected) / flat(posterior.std()), 0, atol=1e-5)
