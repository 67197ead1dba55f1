"""Linear operations in all their spellings, against PyMC's own log density."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytensor.xtensor as px
import pytest
import scipy.sparse
from checks import assert_closed_form, assert_density_matches
from oracles.dense import flat, noise, spd
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor import fft
from pytensor.tensor.signal import convolve1d, convolve2d

import pymc_exact as pe

A, B, S = noise(3, 3, seed=1) + 3 * np.eye(3), noise(5, 3, seed=2), spd(3)
SPARSE = scipy.sparse.csr_matrix(B * (B > -0.2))
MASK = noise(3, 4, seed=3) > 0


def scan(step, **options):
    return pytensor.scan(step, return_updates=False, **options)


def wrapped(x):
    inner = x.type()
    return OpFromGraph([inner], [2 * inner[::-1] + 1, inner.sum()])(x)[0]


def named(x):
    return px.as_xtensor(x, dims=("a", "b"))


# Each takes a (3, 4) matrix.
LINEAR = {
    "arithmetic": lambda x: (2 - x) / 3 + (-x) * noise(4),
    "repeated use": lambda x: x + x - 0.5 * x.mean(),
    "slices": lambda x: x[::-1, 1:] - x[:, :-1],
    "lookup": lambda x: x[[0, -1, 0], [1, 1, 3]] + x[1, 2],
    "mask": lambda x: x[MASK],
    "take": lambda x: pt.take(x, [3, 0, 0], axis=1),
    "take along": lambda x: pt.take_along_axis(x, np.argsort(noise(3, 4), axis=1), 1),
    "set": lambda x: x[0].set(x[1] + 2)[[0, 2], [1, 1]].set(5.0),
    "increment": lambda x: x[1:, 0].inc(x[0, 1:3]),
    "scatter": lambda x: pt.zeros(3)[[0, 2, 2, 0]].inc(x[0]),
    "scatter once": lambda x: pt.inc_subtensor(
        pt.ones(3)[[0, 2, 2, 0]], x[0], ignore_duplicates=True
    ),
    "reshape": lambda x: x.T.reshape((2, -1)).swapaxes(0, 1),
    "join": lambda x: pt.concatenate([x, np.ones((1, 4)), x[:1] + x[1:2]]),
    "stack": lambda x: pt.stack([x[0, 0], 1.5, x.sum()]),
    "split": lambda x: pt.split(x, [1, 3], n_splits=2, axis=1)[1],
    "join dims": lambda x: pt.split_dims(pt.join_dims(x), (2, 6), 0),
    "tile": lambda x: pt.tile(x, (2, 1)),
    "repeat": lambda x: pt.repeat(x, [2, 0, 1], axis=0),
    "roll": lambda x: pt.roll(x, 1, axis=1) + pt.flip(x, 0),
    "broadcast": lambda x: pt.broadcast_to(x[0], (2, 4)) + pt.full_like(x[:2], 2.0),
    "pad": lambda x: pt.pad(x, 1, constant_values=2.0),
    "pad edge": lambda x: pt.pad(x[0], 2, mode="edge") + pt.pad(x[1], 2, mode="wrap"),
    "pad reflect": lambda x: pt.pad(x[0], 2, mode="reflect") + pt.pad(x[1], 2, mode="mean"),
    "diagonal": lambda x: pt.diag(pt.diagonal(x, 1)) + pt.trace(x[:, 1:]),
    "triangles": lambda x: pt.tril(x) - 2 * pt.triu(x, 1),
    "fill diagonal": lambda x: pt.fill_diagonal(x, x[0, 3]),
    "choose": lambda x: pt.choose(np.array([0, 2, 1, 0]), x),
    "switch": lambda x: pt.switch(MASK, x, 1 - 2 * x[0]),
    "switch hiding NaN": lambda x: pt.switch(MASK, x * np.where(MASK, 2, np.nan), 0.5),
    "ifelse": lambda x: pytensor.ifelse(pt.as_tensor(1) > 0, 2 * x, 3 * x),
    "sums": lambda x: x.sum(0)[:3] + x.mean(1) + x.sum(keepdims=True)[0],
    "cumsum": lambda x: x.cumsum(0) + x.cumsum(1) + x.cumsum().reshape((3, 4)),
    "diff": lambda x: pt.diff(x, 2),
    "dot": lambda x: B @ x @ noise(4, 2),
    "dot of sums": lambda x: B @ (x[:, 0] + 2 * x[:, 1] + x[0, 0] + 1),
    "dot of dots": lambda x: B @ (A @ (A @ x[:, 0])),
    "batched dot": lambda x: noise(2, 5, 3) @ x + (x.T @ noise(2, 3, 5)).mT,
    "outer": lambda x: pt.outer(x[0], pt.as_tensor(noise(2))),
    "einsum": lambda x: pt.einsum("ij,kj,i->k", x, noise(2, 4), noise(3)),
    "tensordot": lambda x: pt.tensordot(x, noise(4, 3, 2), [[0, 1], [1, 0]]),
    "kron": lambda x: pt.linalg.kron(noise(2, 2), x),
    "block diagonal": lambda x: pt.linalg.block_diag(x, A, x[:1]),
    "solve": lambda x: pt.linalg.solve(A, x) + pt.linalg.inv(A) @ x,
    "solve symmetric": lambda x: pt.linalg.solve(S, x, assume_a="pos"),
    "solve tridiagonal": lambda x: pt.linalg.solve(
        np.triu(np.tril(A, 1), -1), x, assume_a="tridiagonal"
    ),
    "solve upper": lambda x: pt.linalg.solve_triangular(A, x[:, 0], lower=False),
    "solve unit": lambda x: pt.linalg.solve_triangular(A, x, lower=True, unit_diagonal=True),
    "cho solve": lambda x: pt.linalg.cho_solve((pt.linalg.cholesky(S), True), x),
    "lu solve": lambda x: pt.linalg.lu_solve(pt.linalg.lu_factor(pt.as_tensor(A)), x),
    "pinv": lambda x: pt.linalg.pinv(B.T) @ x,
    "lstsq": lambda x: pt.linalg.lstsq(A[:, :2], x, 1e-9)[0],
    "sylvester": lambda x: pt.linalg.solve_sylvester(A, spd(4), x),
    "lyapunov": lambda x: pt.linalg.solve_discrete_lyapunov(A / 9, x[:, :3]),
    "convolve": lambda x: convolve1d(x, noise(2), "same") + convolve1d(noise(7), x[0], "valid"),
    "convolve 2-D": lambda x: convolve2d(x, noise(2, 2), "full"),
    "fft": lambda x: fft.irfft(fft.rfft(x) * noise(3, 3, 2)),
    "interpolate": lambda x: pt.interp(np.array([0.2, 1.5, 2.9]), np.arange(4.0), x[0]),
    "sparse dot": lambda x: ps.dot(ps.as_sparse_variable(SPARSE), x),
    "sparse dot right": lambda x: ps.dot(x.T, ps.as_sparse_variable(SPARSE.T)),
    "sparse round trip": lambda x: ps.dense_from_sparse(ps.csr_from_dense(x).T),
    "sparse product": lambda x: (ps.as_sparse_variable(SPARSE[:3]) * x[:, :3]).toarray(),
    "inner graph": wrapped,
    "vectorize": lambda x: pt.vectorize(lambda row: row[::-1].cumsum(), "(n)->(n)")(x),
    "views": lambda x: pt.specify_shape(pytensor.gradient.zero_grad(x).copy(), (3, 4)),
    "scan map": lambda x: scan(lambda row: row[::-1] * 2, sequences=[x]),
    "scan state": lambda x: scan(
        lambda e, s: A @ s / 4 + e, sequences=[x.T], outputs_info=[x[:, 0]]
    ),
    "scan taps": lambda x: scan(
        lambda e, a, b: 0.5 * a - 0.2 * b + e,
        sequences=[pt.tile(x.ravel(), 4)],
        outputs_info=[{"initial": x[0, :2], "taps": [-2, -1]}],
    ),
    "scan two states": lambda x: pt.concatenate(
        scan(
            lambda e, w, level, slope: (level + slope * w, 0.8 * slope + e, level - e),
            sequences=[pt.tile(x.ravel(), 3), pt.as_tensor(noise(36))],
            outputs_info=[x[0, 0], x[1, 1], None],
        )
    ),
    "named": lambda x: (named(x).mean("a") + named(x).cumsum("b").isel(a=0)).values,
    "named dot": lambda x: px.dot(named(x), px.as_xtensor(noise(4), dims=("b",))).values,
    "named stack": lambda x: px.concat([named(x), named(x)], "a").stack({"c": ("b", "a")}).values,
}


def through(link, scaled=False):
    with pm.Model() as model:
        x = pm.Normal("x", 0.3, 1.5, shape=(3, 4))
        mean = link(pm.Deterministic("scaled", pm.HalfNormal("tau", 1) * x) if scaled else x)
        pm.Deterministic("mean", mean)
        shape = mean.shape.eval(mode="FAST_COMPILE")
        pm.Normal("y", mean, 0.7, observed=noise(*shape, seed=9))
    return model


@pytest.mark.parametrize("name", LINEAR)
def test_linear_operation(name):
    assert_closed_form(through(LINEAR[name]))


@pytest.mark.parametrize("name", LINEAR)
def test_linear_operation_with_a_hyperparameter(name):
    posterior = assert_density_matches(through(LINEAR[name], True))
    assert posterior.structure.gaussian == ("x",)
    image = LINEAR[name](pt.as_tensor(posterior.mean("scaled")["scaled"].to_numpy()))
    gaps = flat(posterior.mean("mean")) - image.eval(mode="FAST_COMPILE").ravel()
    assert (np.abs(gaps) <= 2e-3 * flat(posterior.std("mean")) + 1e-12).all()


# Each takes the matrix and a positive hyperparameter.
DEPENDENT = {
    "matrix": lambda x, t: (pt.exp(-t * np.abs(A)) @ x) @ (t + noise(4, 2)),
    "large matrix": lambda x, t: pt.exp(-t * spd(20)) @ (noise(20, 12) @ x.ravel()),
    "solve": lambda x, t: pt.linalg.solve(S + t * np.eye(3), x),
    "large solve": lambda x, t: pt.linalg.solve(
        spd(20) + t * np.eye(20), noise(20, 12) @ x.ravel()
    ),
    "denominator": lambda x, t: x / (t + np.arange(1.0, 5)),
    "polynomial": lambda x, t: (1 + t * noise(4)) * x * t + t**2,
    "kernel": lambda x, t: convolve1d(x[0], pt.exp(-t * np.arange(3)), "full"),
    "branch": lambda x, t: pt.switch(
        t < np.array([0.0, 0, 50, 50]), x * pt.sqrt(np.array([0.0, 0, 50, 50]) - t), 1
    ),
    "decay": lambda x, t: scan(
        lambda e, s, t: s / (1 + t) + e,
        sequences=[x[0, 0] * noise(60)],
        outputs_info=[x[0, 1]],
        non_sequences=[t],
    ),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_operator_that_depends_on_a_hyperparameter(name):
    model = through(lambda x: DEPENDENT[name](x, pm.HalfNormal("t", 1)))
    assert assert_density_matches(model).structure.hyperparameters == ("t",)


def test_discrete_unknown_as_an_index_or_a_slice():
    def link(x):
        k = pm.Categorical("k", [0.2, 0.3, 0.5])
        return x[k] + pt.zeros(4)[k:].set(x[0, 0])

    assert assert_density_matches(through(link)).structure.gaussian == ("x",)


NONLINEAR = {
    "distant floor": lambda x: pt.maximum(x, -1e6),
    "clip": lambda x: pt.clip(x, -1e6, 1e6),
    "switch": lambda x: pt.switch(x < 30, x, 2 * x),
    "zero times a square": lambda x: x + 0 * x**2,
    "first power": lambda x: x**1,
    "product": lambda x: x[0] * x[1],
    "gram": lambda x: x @ x.T,
    "denominator": lambda x: 1 / (100 + x),
    "cast": lambda x: x.astype("int64") * 1.0,
    "sort": pt.sort,
    "maximum": lambda x: x.max(0),
    "cumprod": lambda x: x.cumprod(1),
    "matrix of a solve": lambda x: pt.linalg.solve(x[:, :3], np.ones(3)),
    "long scan": lambda x: scan(
        lambda e, s: pt.tanh(s) + e, sequences=[pt.tile(x[0], 10)], outputs_info=[x[0, 0]]
    ),
    "scan coefficient": lambda x: scan(
        lambda e, s: s * e, sequences=[pt.tile(x[0], 10)], outputs_info=[x[0, 0]]
    ),
    "named": lambda x: px.math.exp(named(x)).values,
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_impostor_is_not_gaussian(name):
    structure = pe.detect(through(NONLINEAR[name]))
    assert structure.hyperparameters == ("x",)
    assert structure.method != "closed-form"


def test_two_lookups_by_one_index_are_told_apart():
    with pm.Model() as model:
        k, table = pm.Categorical("k", [0.1, 0.1, 0.8]), pt.as_tensor(A)
        pm.Deterministic("d", pm.Normal("b", 1, 0.01) * (table[k] - table[:, k]))
    np.testing.assert_allclose(pe.solve(model).mean("d")["d"], [0.1, 0.1, 0.8] @ (A - A.T))


def test_a_scan_whose_gradient_is_overridden():
    def link(x):
        return scan(
            lambda e, s: 0.5 * pytensor.gradient.disconnected_grad(s) + e,
            sequences=[pt.tile(x[0], 10)],
            outputs_info=[pt.zeros(())],
        )

    assert_closed_form(through(link))
