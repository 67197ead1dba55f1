"""The check that needs no sampling: joint density minus posterior equals evidence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import compile as compile_function

from pymc_exact.gaussian.arrays import Array
from pymc_exact.posterior.fitting import Fit
from pymc_exact.quadrature import placement

_DISTANCES = (0.0, 1.0, -1.0, 5.0, -40.0)  # in posterior sds
_NODES = 5


@dataclass(frozen=True)
class DensityCheck:
    """The outcome at the point that came closest to failing."""

    points: int
    gap: float
    allowed: float

    @property
    def passed(self) -> bool:
        return bool(self.gap <= self.allowed)

    def __str__(self) -> str:
        outcome = "passed" if self.passed else "FAILED"
        return (
            f"Density check {outcome} at {self.points} points: the worst gap from PyMC's log "
            f"density is {self.gap:.1e} nats, with {self.allowed:.1e} allowed."
        )


def pymc_density(model: Any) -> Callable[[dict[str, Array]], float]:
    """PyMC's joint log density in natural coordinates, by PyMC's own machinery."""
    free = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
    values = free | {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    terms = list(conditional_logp(values).values())
    terms += replace_rvs_by_values(model.potentials, rvs_to_values=values)
    function = compile_function(
        list(free.values()), terms, mode="FAST_COMPILE", on_unused_input="ignore"
    )

    def density(point: dict[str, Array]) -> float:
        found = function(*(np.asarray(point[v.name], v.dtype) for v in free.values()))
        return float(sum(np.sum(term, dtype=float) for term in found))

    return density


def check_density(model: Any, fit: Fit, rng: np.random.Generator) -> DensityCheck:
    """Compare at points near and far, given each of several values of θ."""
    problem, joint = fit.problem, pymc_density(model)
    equations, thetas = problem.equations, [dict[str, Array]()]
    if fit.integrator:
        drawn = problem.space(*placement.draw(fit.integrator, rng, _NODES))[0]
        thetas = [{k: v[[n]] for k, v in drawn.items()} for n in range(_NODES)]
    single = pytensor.config.floatX == "float32"
    readers = {name: equations.reader(name) for name in equations.slots}
    rows = sum(problem.reading.trace(rv).size for rv in problem.reading.snapshot.observed)
    outcomes = []
    for theta in thetas:
        nodes = problem.at(theta, 1, 1e-9)
        conditional, volume = nodes.conditional, equations.volume.log_factor(nodes.table)
        evidence = problem.log_likelihood(nodes) + problem.space.log_prior(theta, 1)
        mean = conditional.mean()
        for distance in _DISTANCES:
            # For a step d = Σv, the posterior density falls by v·d / 2.
            spread = np.abs(conditional.draw(rng, 1) - mean) + np.abs(
                conditional.draw(rng, 1) - mean
            )
            push = np.nan_to_num(rng.standard_normal(mean.shape) / spread, posinf=0, neginf=0)
            step = conditional.solve(push)
            fall = distance**2 * (equations.size - 1) / 2
            step *= np.sign(distance) * np.sqrt(2 * fall / max(float((push * step).sum()), 1e-300))
            point = theta | {k: read(nodes.table, mean + step) for k, read in readers.items()}
            theirs = joint({name: value[0] for name, value in point.items()})
            ours = float((evidence + conditional.log_peak - fall - volume)[0])
            size = 1 + abs(ours) + fall + rows
            allowed = size * (1e-3 if single else 2e-7) + 30 * fit.rounding * size
            outcomes.append((np.nan_to_num(abs(theirs - ours), nan=np.inf), allowed))
    gap, allowed = max(outcomes, key=lambda pair: pair[0] / pair[1])
    return DensityCheck(len(outcomes), float(gap), allowed)
