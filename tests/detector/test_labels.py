"""New coords and labelled data keep the model's meaning, or are refused."""

import datetime

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracles.dense import flat, noise

import pymc_exact as pe

X, Y = noise(2, 18)
U = np.array([0.0, 10, 20])


def labelled(link):
    with pm.Model(coords={"g": list("abc")}):
        z = pm.Normal("z", 0, 5, dims="g")
        mu = link(z, pm.Data("u", [0.0, 10, 20], dims="g"))[pm.Data("i", [0, 1, 2])]
        pm.Normal("y", mu, 0.1, observed=[-3.0, 0, 3])
        return pe.solve()


def test_containers_follow_their_labels():
    posterior = labelled(lambda z, u: z + u)
    moved = posterior.predict({"i": [0]}, coords={"g": list("cba")})
    assert_allclose(moved.summary(), posterior.predict({"i": [2]}).summary())


@pytest.mark.parametrize(
    ("link", "labels"),
    [
        (lambda z, u: z - z.mean(), "abcd"),
        (lambda z, u: z - z.mean(), "c"),
        (lambda z, u: z.cumsum(), "d"),
        (lambda z, u: z + u, "abd"),
    ],
)
def test_coords_that_would_change_what_a_prediction_means(link, labels):
    with pytest.raises(pe.SolveError, match=r"cannot be predicted|needs values of 'u'"):
        labelled(link).predict({"i": [0]}, coords={"g": list(labels)})


def test_latents_of_fitted_rows_are_not_lent_to_new_ones():
    with pm.Model():
        x = pm.Data("x", X)
        pm.Normal("y", pm.Normal("b") * x + pm.Normal("u", shape=x.shape[0]), 1, observed=Y)
        with pytest.raises(pe.SolveError, match="do not start with the fitted ones"):
            pe.solve().predict({"x": np.ones(20)})


def by_group(prior=lambda: pm.Normal("z", dims="g"), link=lambda z, i: z[i]):
    with pm.Model(coords={"g": list("abc")}):
        mu = link(prior(), pm.Data("i", [0, 1, 2]))
        pm.Normal("y", mu, 1, observed=pm.Data("r", [-3.0, 0, 3]))
        return pe.solve()


@pytest.mark.parametrize(
    "link",
    [
        lambda z, i: z[i] + pt.as_tensor(U)[i],
        lambda z, i: z[i] + pm.Data("u", U)[i],
        lambda z, i: z[i] + pm.Normal("w", shape=3)[i],
        lambda z, i: z[i] + 2.0 * i,
        lambda z, i: z[i] - z[i - 1],
        lambda z, i: (z + U)[i],
    ],
)
def test_an_index_in_a_new_order_reads_nothing_in_the_old_one(link):
    posterior, coords = by_group(link=link), {"g": list("cab")}
    with pytest.raises(pe.UnsupportedModelError, match="List the fitted labels first"):
        posterior.predict({"i": [0]}, coords=coords)
    with pytest.raises(pe.UnsupportedModelError, match="List the fitted labels first"):
        posterior.update({"i": [0], "r": [1.0]}, coords=coords)


def test_named_dimensions_get_the_same_checks():
    with pm.Model(coords={"g": list("abc"), "row": range(3), "other": range(3)}):
        i, j = (pmd.Data(name, np.arange(3), dims="row") for name in "ij")
        z = pmd.Normal("z", dims="g")
        pmd.Normal("y", z[i] + 2 * z[j], 1, observed=pmd.Data("r", U, dims="row"))
        posterior = pe.solve()
    moved = posterior.predict({"i": [0, 0, 0], "j": [1, 1, 1]}, coords={"g": list("cab")})
    assert_allclose(flat(moved.mean()), flat(posterior.mean()) @ [2, 0, 1])
    with pytest.raises(pe.UnsupportedModelError, match=r"'j' indexes .* old order"):
        posterior.predict({"i": [0, 0, 0]}, coords={"g": list("cab")})


def with_a_contrast():
    z = pm.Normal("z", dims="g")
    pm.Deterministic("contrast", z[0] - z[1])
    return z


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Normal("z", U, dims="g"),
        lambda: pm.Normal("z", 0, 1 + pm.Data("u", U), dims="g"),
        lambda: pm.MvNormal("z", np.zeros(3), np.diag(1 + U), dims="g"),
        lambda: pm.GaussianRandomWalk("z", init_dist=pm.Normal.dist(), dims="g"),
        with_a_contrast,
    ],
)
def test_an_update_does_not_deal_out_priors_in_another_order(prior):
    with pytest.raises(pe.UnsupportedModelError, match="List the fitted labels first"):
        by_group(prior).update({"i": [0], "r": [1.0]}, coords={"g": list("cab")})


def walk(path, times, rows=5):
    with pm.Model(coords={"t": times}) as model:
        level = path(pm.Normal("z", 1, dims="t"))[pm.Data("i", np.arange(rows))]
        pm.Normal("y", level, 0.5, observed=pm.Data("r", Y[:rows]))
    return model


@pytest.mark.parametrize(
    "path",
    [
        lambda z: (w := pt.concatenate([[0.0], z]).cumsum()) - w.mean(),
        lambda z: z.cumsum() / z.shape[0],
        lambda z: z.cumsum() - z.cumsum()[-1],
        lambda z: z[::-1].cumsum()[::-1],
    ],
)
def test_further_steps_may_not_rewrite_the_past(path):
    posterior = pe.solve(walk(path, range(5)))
    with pytest.raises(pe.UnsupportedModelError):
        posterior.predict({"i": [4]}, coords={"t": range(9)})
    with pytest.raises(pe.UnsupportedModelError):
        posterior.update({"i": [5], "r": [1.0]}, coords={"t": range(9)})


def test_a_running_sum_is_updated_with_further_steps():
    early, whole = (pe.solve(walk(pt.cumsum, range(n), n)) for n in (5, 9))
    updated = early.update({"i": range(5, 9), "r": Y[5:9]}, coords={"t": range(9)})
    assert_allclose(updated.summary(), whole.summary())


@pytest.mark.parametrize("times", [list(range(9)), pd.date_range("2020", periods=9, freq="MS")])
def test_a_forecast_skips_no_steps(times):
    with pm.Model(coords={"t": times[:5]}):
        level = pm.GaussianRandomWalk("level", 1, init_dist=pm.Normal.dist(), dims="t")
        pm.Normal("y", level[pm.Data("i", np.arange(5))], 0.5, observed=Y[:5])
        posterior = pe.solve()
    onward = posterior.predict({"i": [3]}, coords={"t": times[5:]})
    assert_allclose(flat(onward.mean()), posterior.mean()["level"][-1] + 4)
    with pytest.raises(pe.UnsupportedModelError, match="may skip steps of 'level'"):
        posterior.predict({"i": [0]}, coords={"t": times[8:]})


def test_columns_are_matched_by_name():
    frame = pd.DataFrame({"u": X, "v": Y})
    with pm.Model(coords={"f": ["u", "v"]}):
        mu = pm.Data("X", frame, dims=("row", "f")) @ pm.Normal("b", dims="f")
        pm.Normal("y", mu, 0.1, observed=pm.Data("r", X, dims="row"))
        posterior = pe.solve()
    expected = frame @ flat(posterior.mean())
    for given in (frame[["v", "u"]], xr.DataArray(frame[["v", "u"]].T, dims=("f", "row"))):
        assert_allclose(flat(posterior.predict({"X": given}).mean()), expected)
    with pytest.raises(pe.InvalidModelError, match="'X' has no column 'u'"):
        posterior.predict({"X": frame.set_axis(["v", "w"], axis=1)})


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020", periods=9),
        pd.date_range("2020", periods=9, tz="Europe/Paris"),
        pd.period_range("2020", periods=9, freq="Q"),
        pd.timedelta_range(0, periods=9, freq="h"),
        pd.interval_range(0, 9),
        [datetime.date(2020, 1, day) for day in range(1, 10)],
        [("a", k) for k in range(9)],
    ],
)
def test_added_labels_survive_a_file(times, tmp_path):
    model = walk(lambda z: z, times[:5])
    saved = pe.solve(model).update({"i": [8], "r": [1.0]}, coords={"t": times})
    saved.save(tmp_path / "fit.nc")
    loaded = pe.load(tmp_path / "fit.nc", model)
    xr.testing.assert_allclose(loaded.mean(), saved.mean())
    assert_allclose(
        *(p.predict({"i": [8]}, coords={"t": times}).summary() for p in (loaded, saved))
    )
