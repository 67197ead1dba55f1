"""A posterior is a snapshot: neither the user's later edits nor its own queries change it."""

from concurrent.futures import ThreadPoolExecutor

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles.dense import noise

import pymc_exact as pe


def slope(x, y):
    with pm.Model() as model:
        pm.Normal("y", pm.Deterministic("mu", pm.Normal("b", 0, 5) * x), 1, observed=y)
    return model


def test_editing_a_small_array_changes_nothing():
    x, y = noise(40), noise(40, seed=1)
    expected, posterior = x * (x @ y) / (x @ x + 1 / 25), pe.solve(slope(x, y))
    x *= 3
    assert_allclose(posterior.mean("mu")["mu"], expected)


def test_editing_one_element_of_a_large_array_is_noticed():
    x = noise(5_000_000)
    posterior = pe.solve(slope(x, 2 * x))
    x[1_234_567] += 1e-9
    with pytest.raises(pe.SolveError, match=r"changed|edited"):
        posterior.mean("mu")


def test_queries_agree_in_any_order_and_from_any_thread():
    with pm.Model() as model:
        sigma = pm.LogNormal("sigma", 0, pm.HalfNormal("spread"), shape=6)
        pm.Normal("y", pm.Normal("level", shape=6), sigma, observed=noise(8, 6))
    queries = [
        lambda p: p.summary().to_numpy(),
        lambda p: p.sample(20, random_seed=0)["posterior"]["level"].to_numpy(),
        lambda p: p.log_evidence(),
    ]
    first, second = pe.solve(model), pe.solve(model)
    in_turn = [query(first) for query in queries]
    with ThreadPoolExecutor(3) as pool:
        at_once = list(pool.map(lambda query: query(second), queries[::-1]))
    for expected, found in zip(in_turn, at_once[::-1], strict=True):
        assert_array_equal(found, expected)


def test_saving_keeps_permissions_and_follows_a_link(tmp_path):
    model, file, link = slope(noise(4), noise(4)), tmp_path / "private.nc", tmp_path / "link.nc"
    file.touch(0o600)
    link.symlink_to(file)
    pe.solve(model).save(link)
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o600
    assert pe.load(file, model).method == "closed-form"


def test_dates_and_control_characters_as_labels(tmp_path):
    days = pd.date_range("2024-01-01", periods=2)
    with pm.Model(coords={"day": days, "name": ["a\x1b[2J", "b\x07"]}):
        pm.Normal("y", pm.Normal("b", dims=("day", "name")), 1, observed=noise(2, 2))
        posterior = pe.solve()
        posterior.save(tmp_path / "p.nc")
        assert pe.load(tmp_path / "p.nc").summary().equals(posterior.summary())
    assert not {"\x1b", "\x07"} & set(repr(posterior))


def test_a_matrix_column_in_dask():
    x, y = noise(60, 2), noise(60, seed=1)
    with pm.Model() as model:
        mean = pm.Data("x", x[:3]) @ pm.Normal("b", shape=2)
        pm.Normal("y", mean, 1, observed=pm.Data("response", y[:3]))
    rows = pd.DataFrame({"x": x.tolist(), "response": y})
    with pytest.raises(pe.InvalidModelError, match="convert-string"):
        pe.solve(model, batches=dd.from_pandas(rows, npartitions=3))
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(rows, npartitions=3)
    expected = np.linalg.solve(x.T @ x + np.eye(2), x.T @ y)
    assert_allclose(pe.solve(model, batches=frame).mean()["b"], expected)
