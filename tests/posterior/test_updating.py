"""Updates, streams and saved files all equal one fit on all the rows."""

import os
import subprocess
import sys

import dask.dataframe as dd
import distributed
import h5netcdf
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from checks import ROOT
from numpy.testing import assert_allclose
from oracles.dense import flat, noise

import pymc_exact as pe

ROWS = pd.DataFrame({"x": noise(240), "group": np.arange(240) // 8})
ROWS["response"] = ROWS["x"] + noise(30, seed=2)[ROWS["group"]] + noise(240, seed=1) / 2


def build(rows=ROWS[:2], groups=30, known=False, link=lambda x: x, prior=2.0, scale=lambda s, x: s):
    with pm.Model(coords={"g": [f"g{k}" for k in range(groups)]}) as model:
        x, group = pm.Data("x", rows["x"]), pm.Data("group", rows["group"])
        tau, sigma = (1, 0.5) if known else (pm.HalfNormal("tau"), pm.HalfCauchy("sigma", 1))
        b = pm.Normal("b", 0, prior)
        a = pm.Deterministic("a", tau * pm.Normal("z", dims="g"), dims="g")
        mu = pm.Deterministic("mu", a[group] + b * link(x))
        pm.Normal("y", mu, scale(sigma, x), observed=pm.Data("response", rows["response"]))
        pm.Normal("calibration", b, 0.3, observed=[0.8, 1.1])
    return model


def assert_same(found, expected):
    tolerance = 1e-9 if expected.method == "closed-form" else 1e-3
    sd = flat(expected.std())
    assert_allclose((flat(found.mean()) - flat(expected.mean())) / sd, 0, atol=tolerance)
    assert_allclose((found.cov() - expected.cov()) / np.outer(sd, sd), 0, atol=2 * tolerance)
    assert_allclose(found.log_evidence(), expected.log_evidence(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("known", [True, False])
def test_updates_that_add_rows_and_groups(known):
    posterior = pe.solve(build(ROWS[:40], 5, known))
    posterior = posterior.update(ROWS[40:200], coords={"g": [f"g{k}" for k in range(30)]})
    posterior = posterior.update(ROWS[:0]).update(ROWS[200:].to_dict("list"))
    assert_same(posterior, pe.solve(build(ROWS, known=known)))
    assert_allclose(
        posterior.predict({"x": [1.0], "group": [3]}).mean()["y"],
        posterior.mean("a")["a"][3] + posterior.mean()["b"],
        atol=1e-3,
    )


def test_new_rows_that_move_the_noise_a_hundredfold():
    rows = ROWS.assign(response=ROWS["response"] * np.where(ROWS.index < 40, 1, 60))
    assert_same(pe.solve(build(rows[:40])).update(rows[40:]), pe.solve(build(rows)))


def test_many_updates_lose_nothing_and_do_not_grow(tmp_path):
    rows = pd.concat([ROWS] * 5, ignore_index=True)
    posterior, sizes = pe.solve(build(rows[:200], known=True)), []
    for k in range(200, 1200):
        posterior = posterior.update(rows[k : k + 1])
        if k % 400 == 399:
            posterior.save(tmp_path / "p.nc")
            sizes.append((tmp_path / "p.nc").stat().st_size)
    assert_same(posterior, pe.solve(build(rows, known=True)))
    assert max(sizes) < 1.2 * sizes[0]


def test_a_matrix_of_predictors_and_correlated_responses():
    x, y = noise(50, 3), noise(50, 2, seed=1)

    def model(rows):
        with pm.Model() as model:
            chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
            mean = pm.Data("x", x[rows]) @ pm.Normal("b", shape=(3, 2))
            pm.MvNormal("y", mean, chol=chol, observed=pm.Data("response", y[rows]))
        return model

    batches = ({"x": x[k : k + 7], "response": y[k : k + 7]} for k in range(0, 50, 7))
    assert_same(pe.solve(model(slice(1)), batches=batches), pe.solve(model(slice(50))))


def test_batches_replace_the_rows_in_the_containers():
    batches = [ROWS[k : k + 11].assign(ignored="text") for k in range(0, 253, 11)]
    posterior = pe.solve(build(ROWS[:3].assign(response=np.inf)), batches=batches)
    assert_same(posterior, pe.solve(build(ROWS)))
    for query in (
        posterior.loo,
        lambda: posterior.mean("mu"),
        lambda: posterior.sample(log_likelihood=True),
    ):
        with pytest.raises(pe.UnsupportedModelError, match="raw rows"):
            query()
    tree = posterior.sample(5)
    assert "mu" not in tree["posterior"]
    assert list(tree["observed_data"].data_vars) == ["calibration"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": lambda x: x - x.mean()}, "mean.* mixes the rows"),
        ({"link": lambda x: x.cumsum()}, "running sum"),
        ({"link": lambda x: x[::-1]}, "slice or lag"),
        ({"link": lambda x: x / x.shape[0]}, "count mixes the rows"),
        ({"link": lambda x: x * np.array([1.0, 2])}, "not a pm.Data"),
        ({"scale": lambda s, x: (s**2 + x**2) ** 0.5}, "cannot be compressed.*'sigma'"),
    ],
)
def test_models_whose_batches_do_not_add_up(options, message):
    with pytest.raises(pe.UnsupportedModelError, match=message):
        pe.solve(build(**options), batches=[ROWS[:2]])
    with pytest.raises(pe.UnsupportedModelError, match=message):
        pe.solve(build(**options)).update(ROWS[2:4])


def test_other_models_that_cannot_be_updated():
    with pm.Model():
        pm.Normal("y", pm.Normal("b") * pm.Data("x", [1.0, 2]), 1, observed=[1.0, 2])
        with pytest.raises(pe.UnsupportedModelError, match=r"not in a pm\.Data"):
            pe.solve().update({"x": [3.0, 4]})
    with pm.Model(coords={"g": ["a", "b"]}):
        z = pm.Normal("z", dims="g")
        pm.Normal("y", (z - z.mean())[pm.Data("i", [0, 1])], 1, observed=pm.Data("r", [1.0, 2]))
        with pytest.raises(pe.UnsupportedModelError, match="mixes the labels of 'g'"):
            pe.solve().update({"i": [2], "r": [0.0]}, coords={"g": ["a", "b", "c"]})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (ROWS[2:4].drop(columns="x"), "needs the column 'x'"),
        (ROWS[2:4].drop(columns="response"), "needs the column 'response'"),
        (ROWS[2:4].assign(x=[1, np.nan]), "'x' has NaN"),
        (ROWS[2:4].assign(x=pd.array([1, None], dtype="Int64")), "'x' has NaN"),
        ({"x": [1.0], "group": [0, 1], "response": [1.0]}, "'group' has 2"),
        ({"x": [[1.0]], "group": [0], "response": [1.0]}, "'x' has shape"),
    ],
)
def test_a_bad_batch_is_named_and_nothing_is_lost(batch, message):
    with pytest.raises(pe.InvalidModelError, match=f"Batch 1: .*{message}"):
        pe.solve(build(), batches=[ROWS[:2], batch])
    posterior = pe.solve(build(known=True))
    with pytest.raises(pe.InvalidModelError, match=message):
        posterior.update(batch)
    assert_same(posterior.update(ROWS[2:]), pe.solve(build(ROWS, known=True)))


def test_dask_with_its_own_scheduler():
    assert_same(pe.solve(build(), batches=dd.from_pandas(ROWS, 20)), pe.solve(build(ROWS)))


def test_dask_with_a_worker_that_dies(tmp_path):
    marker = tmp_path / "died"

    def die_once(part):
        if len(part) and part.index[0] >= 120 and not marker.exists():
            marker.touch()
            os._exit(1)
        return part

    frame = dd.from_pandas(ROWS, 10).map_partitions(die_once, meta=ROWS[:0])
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        posterior = pe.solve(build(), batches=frame)
    assert marker.exists()
    assert_same(posterior, pe.solve(build(ROWS)))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_saved_posterior_is_the_same_in_a_new_process(streamed, tmp_path):
    posterior = (
        pe.solve(build(ROWS[:100])).update(ROWS[100:200])
        if streamed
        else pe.solve(build(ROWS[:200]))
    )
    posterior.save(tmp_path / "first.nc")
    script = (
        "import sys, pymc_exact as pe; from posterior.test_updating import *; "
        "p = pe.load(sys.argv[1], build(groups=3)); p.summary().to_csv(sys.argv[2]); "
        "p.update(ROWS[200:]).save(sys.argv[1])"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "first.nc", tmp_path / "t.csv"],
        cwd=ROOT / "tests",
        check=True,
    )
    assert_allclose(pd.read_csv(tmp_path / "t.csv", index_col=0), posterior.summary(), atol=1e-9)
    assert_same(pe.load(tmp_path / "first.nc", build()), pe.solve(build(ROWS)))
    assert sorted(p.name for p in tmp_path.iterdir()) == ["first.nc", "t.csv"]


@pytest.mark.parametrize("name", ["rows", "streamed"])
def test_version_1_files_open(name):
    path = ROOT / "tests" / "files" / f"version_1_{name}.nc"
    assert_same(pe.load(path, build()).update(ROWS[40:]), pe.solve(build(ROWS)))
    for other in (build(prior=2.1), build(known=True), build(link=lambda x: 2 * x)):
        with pytest.raises(pe.InvalidModelError, match="not the model"):
            pe.load(path, other)


def test_damaged_and_newer_files(tmp_path):
    path = tmp_path / "p.nc"
    pe.solve(build()).save(path)
    (tmp_path / "short.nc").write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(pe.InvalidModelError, match="truncated"):
        pe.load(tmp_path / "short.nc", build())
    with h5netcdf.File(path, "a") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(pe.InvalidModelError, match="Upgrade"):
        pe.load(path, build())


def test_new_labels_in_another_order():
    with pm.Model(coords={"g": list("ac")}):
        z = pm.Normal("z", pm.Data("u", [0.0, 20], dims="g"), 1, dims="g")
        pm.Normal("y", z[pm.Data("i", [0, 1])], 1, observed=pm.Data("r", [2.0, 22]))
        posterior = pe.solve()
    swapped = posterior.update({"i": [0], "r": [24.0]}, coords={"g": list("ca")})
    assert_allclose(swapped.mean()["z"], [22, 1])
    grown = posterior.update({"i": [1], "r": [8.0], "u": [0, 10, 20]}, coords={"g": list("abc")})
    assert_allclose(grown.mean()["z"], [1, 9, 21])
