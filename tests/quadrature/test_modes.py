"""A quick part of benchmarks/modes.py, and a check that it would notice a lost mode."""

import numpy as np
import pymc as pm
import pytest
from checks import worst_error
from oracles.dense import noise
from oracles.rival_modes import FAMILIES, Prior, many_scales, three_scales, with_directions
from scipy import special, stats

import pymc_exact as pe
from pymc_exact.posterior import fit
from pymc_exact.quadrature import modes
from pymc_exact.quadrature.newton import Mode


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_against_brute_force(family, seed):
    model, truth = family(np.random.default_rng(seed))
    assert worst_error(pe.solve(model), truth) < (1e-3 if len(truth) <= 3 else 1e-2)


def wrong_mode(density):
    """For groups near 30 under a narrow prior: the mode at which the noise explains it all."""
    centre = np.array([0.0, 3.36])
    return Mode(centre, np.diag([0.7, 0.1]), density(centre[None])[0], settled=True)


def test_groups_far_from_their_prior_need_the_rival_explanations(monkeypatch):
    y, rng = 30 + 3 * noise(8, 1) + 0.8 * noise(8, 6, seed=1), np.random.default_rng(0)
    tau, sigma = Prior(rng, "tau", 1, 1), Prior(rng, "sigma", 10, 10)
    tau.kind = sigma.kind = "HalfNormal"
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("level", 0, tau.declare(), shape=(8, 1)), sigma.declare(), observed=y
        )
    squares = [48 * y.var(axis=1).mean(), 6 * (y.mean(axis=1) ** 2).sum()]
    truth = with_directions([tau, sigma], [40, 8], squares, [[0, 1], [6, 1]])
    monkeypatch.setitem(modes._EFFORT, modes.Terrain.SCALES, modes._Effort(0, 0, (4, 4)))
    climb = modes.climb

    def stuck_at_first(density, starts, basis, known=()):
        return climb(density, starts, basis, known=known) if known else [wrong_mode(density)]

    def recorded(*args):
        found = modes.find_modes(*args)
        noise_scales.append(np.exp(found.modes[0].centre[1]))
        return found

    noise_scales = []
    monkeypatch.setattr(modes, "climb", stuck_at_first)
    monkeypatch.setattr(fit, "find_modes", recorded)
    assert worst_error(pe.solve(model), truth) < 1e-3
    monkeypatch.setattr(modes, "rival_explanations", lambda *_: [])
    pe.solve(model)
    assert noise_scales[0] < 1 < 20 < noise_scales[1]


@pytest.mark.parametrize("extra", [0, 3])
@pytest.mark.parametrize("spread", [0.52, 0.57, 0.61])
def test_a_vague_precision_whose_sd_rests_on_a_distant_plateau(spread, extra):
    """With extra scales, tied on only by a Potential of zero, it is integrated on Sobol points."""
    means = spread * stats.norm.ppf((np.arange(12) + 0.5) / 12)
    with pm.Model() as model:
        tau = pm.Gamma("tau", 1e-3, 1e-6)
        pm.Normal("y", pm.Normal("effect", 0, tau=tau, shape=12), 0.2, observed=means)
        if extra:
            pm.Potential(
                "tie", 0 * pm.math.sqrt(tau + pm.LogNormal("s", 0, 0.2, shape=extra + 1).sum())
            )
    grid = np.geomspace(1e-3, 1e8, 4000)
    height = stats.norm.logpdf(means[:, None], 0, np.sqrt(1 / grid + 0.2**2)).sum(axis=0)
    weight = special.softmax(height + 1e-3 * np.log(grid) - 1e-6 * grid)
    truth = weight @ grid, np.sqrt(weight @ grid**2 - (weight @ grid) ** 2)
    assert worst_error(pe.solve(model), {"tau": truth}) < (1e-2 if extra else 1e-3)


@pytest.mark.parametrize("seed", [1005, 1041, 1096, 1389, 1419])
def test_a_variance_that_lies_where_the_noise_takes_over_from_a_scale(seed):
    model, truth = many_scales(np.random.default_rng(seed))
    assert worst_error(pe.solve(model), truth) < 0.01


def test_two_grids_that_agree_by_luck_between_two_modes():
    model, truth = three_scales(np.random.default_rng(1209))
    assert worst_error(pe.solve(model), truth) < 1e-3
