"""Independent draws by rejection from the fitted proposals. No moment is integrated for them.

The envelope is set by the proposals themselves, so that little of the mass lies above it. No one
point can then hold more of the mass than one draw does, and a heavy tail of weights shows as a
low rate of acceptance.
"""

import numpy as np

from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.quadrature import walls
from pymc_exact.quadrature.integrate import Integrator
from pymc_exact.quadrature.qmc import stress
from pymc_exact.quadrature.types import Nodes
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array, log_sum

_FEWEST_DRAWS = 2000  # that are made, so that the envelope rests on enough points
_ABOVE = 1 / 4  # of the tolerance: the mass, with its tails stressed, left above the envelope
_MOST_SECONDS = 30.0  # for every 4,000 draws
_LARGEST_ROUND = 2**17


def _envelope(weight: Array, stressed: Array, share: float) -> float:
    """The lowest weight that leaves only a share of the stressed mass above it."""
    order = np.argsort(-weight)[: len(weight) // 2]
    above = (stressed * weight)[order].cumsum() - weight[order] * stressed[order].cumsum()
    return float(weight[order][above <= share * (stressed @ weight)][-1])


def by_rejection(
    integrator: Integrator, rng: np.random.Generator, count: int
) -> tuple[Array, Array]:
    """Points, and their discrete states."""
    density, wanted = integrator.density, max(count, _FEWEST_DRAWS)
    samples = [sample.first for sample in integrator.samples]
    masses = np.array([sample.pilot.nodes().log_total for sample in samples])
    shares = 0.9 * np.exp(masses - log_sum(masses, 0)) + 0.1 / len(samples)
    most = density.sampled(_MOST_SECONDS * wanted / 4000, 20 * wanted, 1000 * wanted)
    rounds, tries = list[tuple[Array, Array, Array, Array]](), int(1.3 * wanted)
    while True:
        for sample, share, n in zip(samples, shares, rng.multinomial(tries, shares), strict=True):
            if n:
                points = sample.at_random(rng, n)
                state = points.likeliest(rng.gumbel(size=points.state.shape))
                rounds.append((points.u, state, points.log_total - np.log(share), rng.random(n)))
        rounds = [tuple(map(np.concatenate, zip(*rounds, strict=True)))]  # type: ignore[list-item]
        u, state, log_weight, chance = rounds[0]
        weight = np.exp(log_weight - log_weight.max())
        stressed = np.exp(stress(u.T, weight / weight.sum(), np.full(u.shape[1], 2)))
        bound = _envelope(weight, stressed, _ABOVE * integrator.tolerance)
        kept = np.flatnonzero(chance * bound < weight)
        if len(kept) >= wanted:
            break
        needed = len(u) * wanted / max(len(kept), 1)
        if needed > most and len(u) > most / 8:
            raise AccuracyError(
                f"Draws of {quoted(density.names)} cannot be made to the tolerance of "
                f"{integrator.tolerance:g}: only 1 proposal in {needed / wanted:,.0f} is accepted. "
                "Narrow their priors, fix some with pm.do, or use pm.sample."
            )
        tries = min(int(1.1 * needed) - len(u) + 64, 2 * len(u), _LARGEST_ROUND)
        parallel.report(len(kept), wanted)
    nodes = Nodes(u, state, log_weight, np.zeros(len(u), bool), voids=u[np.isinf(log_weight)])
    walls.require_known(density, integrator.basins[0].modes, nodes, integrator.tolerance)
    kept = rng.permutation(kept)[:count]
    return u[kept], state[kept]
