"""The rules by themselves, on densities whose integrals are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from pymc_exact.quadrature import copies, sampling
from pymc_exact.quadrature.integrate import Integrator
from pymc_exact.quadrature.modes import find_modes
from pymc_exact.quadrature.newton import PriorRange
from pymc_exact.quadrature.proposals import Proposal
from pymc_exact.quadrature.types import LogDensity, Terrain

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def integrator(log_density, size, tolerance):
    density = LogDensity(
        lambda u, state, highest: log_density(u),
        lambda u, state: -(u**2).sum(axis=1) / 50,
        lambda u, state: u.T,
        *(np.zeros(size), ["u"] * size, np.ones(size, bool), 1, 100.0, Terrain.SMOOTH, True),
    )
    prior = PriorRange(density)
    return Integrator(density, find_modes(density, prior).modes, prior, tolerance)


@pytest.mark.parametrize(
    ("size", "tolerance"), [(1, 1e-3), (2, 1e-3), (3, 1e-3), (4, 1e-2), (12, 1e-2)]
)
def test_logs_of_gamma_variables(size, tolerance):
    shapes = np.linspace(0.7, 9, size)
    found = integrator(lambda u: (shapes * u - np.exp(u)).sum(axis=1), size, tolerance)
    (stage, moments), sds = found.settled, np.sqrt(special.polygamma(1, shapes))
    assert abs(stage.rule.log_total - special.gammaln(shapes).sum()) < tolerance
    assert_allclose((moments.mean - special.digamma(shapes)) / sds, 0, atol=tolerance)
    assert_allclose(moments.sd, sds, tolerance)
    draws = sampling.draw(found, np.random.default_rng(0), 20_000)[0]
    assert stats.kstest(np.exp(draws[:, 0]), stats.gamma(shapes[0]).cdf).pvalue > 1e-3


def test_two_modes_that_differ_on_every_axis():
    centres, sds = np.array([[0.5, 0.5], [-3, 4]]), np.array([0.3, 0.2])

    def log_density(u):
        return special.logsumexp(
            stats.norm.logpdf(u[:, None], centres, sds[:, None]).sum(axis=2), axis=1
        )

    stage, moments = integrator(log_density, 2, 1e-3).settled
    assert_allclose(stage.rule.log_total, np.log(2), atol=1e-3)
    assert_allclose(moments.mean, centres.mean(axis=0), atol=1e-3)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_each_copy_gets_a_rule_of_its_own(size):
    rng = np.random.default_rng(size)
    shapes, shifts = rng.uniform(3, 3000, (30, size)), rng.normal(0, 8, (30, size))

    def log_density(at, u):
        return (shapes * (u - shifts) - np.exp(u - shifts)).sum(axis=-1)

    start = copies.Laplace(
        np.zeros((1, 30, size)), np.tile(np.eye(size), (1, 30, 1, 1)), np.zeros((1, 30))
    )
    modes, rule = copies.locate(log_density, start, np.ones((30, size), bool)), copies.rule(size, 2)
    totals = special.logsumexp(
        log_density(None, modes.placed(rule.z)) + rule.log_volume[:, None], axis=1
    )
    assert_allclose(
        totals[0] + modes.log_volume[0], special.gammaln(shapes).sum(axis=1), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(("size", "tolerance"), [(2, 1e-3), (3, 1e-3), (5, 1e-2)])
@pytest.mark.parametrize("apart", [-4, 4.5])
def test_a_plateau_of_one_mode_that_is_nearer_to_another(size, tolerance, apart):
    """The narrow mode has a long tail, where the wide mode is fewer of its own sds away."""
    shares, shift = np.array([0.6, 0.3, 0.1]), np.array([0, apart, apart])
    first = [stats.norm(0, 0.6), stats.norm(0, 0.05), stats.exponnorm(30, 0, 0.05)]

    def log_density(u):
        parts = np.array([law.logpdf(u[:, 0]) for law in first]).T + np.log(shares)
        parts += stats.norm.logpdf(u[:, 1:2], shift, 0.2)
        return special.logsumexp(parts, axis=1) + stats.norm.logpdf(u[:, 2:]).sum(axis=1)

    found = integrator(log_density, size, tolerance)
    stage, moments = found.settled
    mean, square = (shares @ [law.moment(k) for law in first] for k in (1, 2))
    sd = np.sqrt(square - mean**2)
    assert abs(stage.rule.log_total) < tolerance
    assert_allclose([moments.mean[0], moments.sd[0]], [mean, sd], rtol=0, atol=tolerance * sd)
    draws = sampling.draw(found, np.random.default_rng(0), 20_000)[0][:, 0]
    assert stats.kstest(draws, lambda x: shares @ [law.cdf(x) for law in first]).pvalue > 1e-3


@pytest.mark.parametrize("mixture", [False, True])
def test_a_proposal_knows_its_own_density(mixture):
    rng = np.random.default_rng(0)
    u = rng.standard_normal((4000, 4))
    u[:, 1:] = u[:, 1:] * np.exp(u[:, :1] / 2) + u[:, :1] ** 2
    proposal = Proposal.fit(u, np.full(len(u), 1 / len(u)), np.ones(4, bool), mixture)
    points, volume = proposal(rng.random((200_000, 6)))
    assert_allclose(proposal.log_density(points), -volume, atol=1e-6)
    weights = np.exp(stats.norm.logpdf(points, 0.5, 0.5).sum(axis=1) + volume)
    assert abs(weights.mean() - 1) < 0.02
