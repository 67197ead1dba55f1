"""Random linear graphs are solved, and one planted nonlinearity is always noticed."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from checks import assert_density_matches
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles.dense import noise

import pymc_exact as pe

N = 6

# Each maps two vectors, a source of constants and a scale to another vector.
STEPS = [
    lambda a, b, r, s: a + s * b,
    lambda a, b, r, s: a - b / (s + 1),
    lambda a, b, r, s: a * r.normal(size=N) + r.normal(size=N) * s,
    lambda a, b, r, s: r.normal(size=(N, N)) @ a / 2,
    lambda a, b, r, s: a[r.integers(-N, N, N)],
    lambda a, b, r, s: a.reshape((2, 3)).T.ravel() + b.sum(),
    lambda a, b, r, s: pt.concatenate([a[:2], [s], b[3:]]),
    lambda a, b, r, s: pt.switch(r.random(N) < 0.5, a, b),
    lambda a, b, r, s: (s * a).cumsum() / 2,
    lambda a, b, r, s: a[r.integers(N, size=N)].inc(b),
    lambda a, b, r, s: a[1:4].set(b[0]),
    lambda a, b, r, s: (a[:, None] * r.normal(size=(N, N)) + b).mean(axis=0),
    lambda a, b, r, s: (a.reshape((3, 2)) @ (s * r.normal(size=(2, 2)))).ravel(),
    lambda a, b, r, s: a * pt.exp(-s * r.random(N)),
]
KINKS = [
    lambda a: pt.maximum(a, -1e9),
    lambda a: a + 1e-300 * a**3,
    lambda a: abs(a + 1e6) - 1e6,
    lambda a: a * a[::-1],
    lambda a: pt.switch(a > 1e3, 0, a),
]
programs = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 20)), min_size=1, max_size=7
)
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def compose(program, unknown_scale, kink=None, where=0):
    rng = np.random.default_rng(len(program))
    with pm.Model() as model:
        scale = pm.Gamma("s", 6, 6) if unknown_scale else pt.as_tensor(0.9)
        values = [pm.Normal("u", 0.2, 1, shape=N)]
        values.append(pm.Normal("v", 0.5 * values[0], scale))
        for position, (step, other) in enumerate(program):
            last = kink(values[-1]) if kink and position == where % len(program) else values[-1]
            values.append(STEPS[step](last, values[other % len(values)], rng, scale))
        pm.Normal("y", values[-1], scale, observed=noise(N))
    return model


@quick
@given(programs, st.booleans())
def test_linear_graphs_match_pymc(program, unknown_scale):
    posterior = assert_density_matches(compose(program, unknown_scale))
    assert posterior.structure.gaussian == ("u", "v")


@quick
@given(programs, st.booleans(), st.sampled_from(KINKS), st.integers(0, 6))
def test_a_planted_nonlinearity_is_never_closed_form(program, unknown_scale, kink, where):
    structure = pe.detect(compose(program, unknown_scale, kink, where))
    assert structure.method != "closed-form"
    assert {"u", "v"} & set(structure.hyperparameters)


@settings(quick, max_examples=10)
@given(st.integers(3, 300), st.floats(0.05, 3), st.integers(0, 1000))
def test_sparse_dense_centred_and_non_centred_agree(groups, spread, seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=3 * groups)
    y = rng.normal(rng.normal(0, spread, groups)[group])
    results = []
    for centred, dense in [(True, False), (False, False), (False, True)]:
        with pm.Model() as model:
            mu, tau = pm.Normal("mu"), pm.HalfNormal("tau", 2)
            if centred:
                a = pm.Normal("a", mu, tau, shape=groups)
            else:
                a = pm.Deterministic("a", mu + tau * pm.Normal("z", shape=groups))
            # Rotating the rows changes no density, and leaves no zeros.
            rotation = np.linalg.qr(rng.normal(size=(len(y), len(y))))[0]
            mean = (rotation @ np.eye(groups)[group]) @ a if dense else a[group]
            pm.Normal("y", mean, 1, observed=rotation @ y if dense else y)
        posterior = pe.solve(model)
        results.append((posterior.summary(["mu", "tau", "a"]), posterior.log_evidence()))
    (first, evidence), *others = results
    for summary, other_evidence in others:
        assert_allclose((summary - first).div(first["sd"], axis=0), 0, atol=2e-3)
        assert_allclose(other_evidence, evidence, atol=1e-3)
