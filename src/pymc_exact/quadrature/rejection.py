"""Independent draws by rejection from the fitted proposals. No moment is integrated for them.

The envelope is set by the proposals themselves, so that little of the mass lies above it. No one
point can then hold more of the mass than one draw does, and a heavy tail of weights shows as a
low rate of acceptance.
"""

from dataclasses import replace

import numpy as np

from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.quadrature import walls
from pymc_exact.quadrature.integrate import Integrator
from pymc_exact.quadrature.qmc import Points, balanced, pilots, stress
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array, log_sum

_FEWEST_DRAWS = 2000  # that are made, so that the envelope rests on enough points
_ABOVE = 1 / 2  # of the tolerance: the mass, with its tails stressed, left above the envelope
_MOST_SECONDS = 30.0  # for every 4,000 draws
_WASTEFUL = 10  # proposals still needed for each draw, past which it pays to refit and start again
_MOST_REFITS = 3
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
    sources = [sample.first for sample in integrator.stages.samples]
    masses = np.array([nodes.log_total for nodes in pilots(integrator.stages.samples)])
    shares = 0.9 * np.exp(masses - log_sum(masses, 0)) + 0.1 / len(sources)
    most = density.sampled(_MOST_SECONDS * wanted / 4000, 30 * wanted, 1000 * wanted)
    seen, pool = [list[Points]() for _ in sources], list[Points]()
    chance, tries, refits = np.zeros(0), int(1.2 * wanted), 0
    while True:
        for k, number in enumerate(rng.multinomial(tries, shares)):
            if number:
                points = balanced(sources[k].at_random(rng, number), sources[k], sources, shares)
                state = points.likeliest(rng.gumbel(size=points.state.shape))[:, None]
                weights = points.log_total[:, None] - np.log(shares[k])
                seen[k].append(replace(points, state=state, log_weight=weights))
                pool.append(seen[k][-1])
        points, chance = Points.joined(pool), np.append(chance, rng.random(tries))
        weight = np.exp(points.log_total - points.log_total.max())
        stressed = stress(points.u.T, weight / weight.sum(), np.full(points.u.shape[1], 2))
        bound = _envelope(weight, np.exp(stressed), _ABOVE * integrator.tolerance)
        if len(kept := np.flatnonzero(chance * bound < weight)) >= wanted:
            break
        # The heaviest point may be a fluke, whose share of the mass falls as the pool grows.
        rest = np.where(weight < 1, weight, 0)
        hoped = _envelope(rest, np.exp(stressed), _ABOVE * integrator.tolerance)
        diluted = np.exp(stressed[weight.argmax()]) / (_ABOVE * integrator.tolerance)
        needed = max(wanted * hoped, min(wanted * bound, diluted)) / max(rest.mean(), 1e-300)
        tries = min(
            max(int(1.1 * needed) - len(weight), wanted // 8), 2 * len(weight), _LARGEST_ROUND
        )
        if needed - len(weight) > _WASTEFUL * 2**refits * wanted and refits < _MOST_REFITS:
            pairs = zip(integrator.stages.samples, seen, sources, strict=True)
            sources = [
                s.refitted(Points.joined(own), bool(refits)) if own else old
                for s, own, old in pairs
            ]
            pool, chance, tries, refits = [], np.zeros(0), 2 * wanted, refits + 1
        elif needed > most and len(weight) > most / 4:
            raise AccuracyError(
                f"Draws of {quoted(density.names)} cannot be made to the tolerance of "
                f"{integrator.tolerance:g}: only 1 proposal in {needed / wanted:,.3g} is accepted. "
                "Pass a larger `tolerance`, narrow their priors, fix some with pm.do, or use "
                "pm.sample."
            )
        parallel.report(len(kept), wanted)
    walls.require_known(density, integrator.basins[0].modes, points.nodes(), integrator.tolerance)
    kept = rng.permutation(kept)[:count]
    return points.u[kept], points.state[kept, 0]
