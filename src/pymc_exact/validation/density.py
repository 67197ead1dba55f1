"""The checks that need no sampling.

PyMC's joint density, less our posterior density, must equal our evidence. That cannot see the
determinant, which is in both, or the variances; so those are computed by a second route too.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import compile as compile_function
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from scipy import stats

from pymc_exact.blocks.gaussian import GaussianBlock
from pymc_exact.blocks.plate_draws import PlateSampler
from pymc_exact.detector import Evaluator
from pymc_exact.posterior.fit import Fit
from pymc_exact.quadrature import sampling
from pymc_exact.utils.arrays import Array
from pymc_exact.validation.algebra import algebra_gap

_DISTANCES = (0.0, 1.0, -1.0, 5.0, -40.0)  # in posterior sds
_NODES = 5
_RELATIVE = 2e-7  # of the size of the terms that are compared
_RELATIVE_IN_SINGLE = 1e-3
_CHECKED_BLOCKS = 12  # of a model with many, by the second route


@dataclass(frozen=True)
class DensityCheck:
    """The outcome at the point that came closest to failing."""

    points: int
    gap: float
    allowed: float
    algebra: float
    """The error of the log-determinants and variances, over what rounding explains."""

    @property
    def passed(self) -> bool:
        return bool(self.gap <= self.allowed and self.algebra <= 1)

    def __str__(self) -> str:
        outcome = "passed" if self.passed else "FAILED"
        return (
            f"Density check {outcome} at {self.points} points: the worst gap from PyMC's log "
            f"density is {self.gap:.1e} nats, with {self.allowed:.1e} allowed, and a second "
            f"route {'confirms' if self.algebra <= 1 else 'contradicts'} "
            "the determinants and variances."
        )


def pymc_density(
    model: Any, generated: Collection[str] = ()
) -> Callable[[dict[str, Array]], float]:
    """PyMC's joint log density in natural coordinates, stabilised as `compile_logp` has it."""
    free = {rv: rv.type(name=rv.name) for rv in model.free_RVs if rv.name not in generated}
    values = free | {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    terms = list(conditional_logp(values).values())
    terms += replace_rvs_by_values(model.potentials, rvs_to_values=values)
    rewrites = RewriteDatabaseQuery(
        ["fast_compile", "canonicalize", "stabilize"], exclude=["cxx_only"]
    )
    function = compile_function(
        list(free.values()), terms, mode=Mode("py", rewrites), on_unused_input="ignore"
    )

    def density(point: dict[str, Array]) -> float:
        found = function(*(np.asarray(point[v.name], v.dtype) for v in free.values()))
        return float(sum(np.sum(term, dtype=float) for term in found))

    return density


def _blocks(fit: Fit, rng: np.random.Generator) -> list[tuple[GaussianBlock, Array]]:
    """Every block, with one draw of its coordinates."""
    blocks = []
    for found in fit.parts:
        theta = found.part.points(*sampling.likely(found.integrator, rng, 1))
        blocks.append((found.part.block, theta))
        blocks += [
            (p.block, PlateSampler(p, found.tolerance, theta)(theta, rng))
            for p in found.part.plates
        ]
    return blocks


def _away(
    block: GaussianBlock, theta: Array, distance: float, rng: np.random.Generator
) -> tuple[Array, float, float]:
    """An x so many sds from the mean, our joint log density there, and how far that has fallen."""
    conditional = block.condition(theta, 1e-9)[1]
    mean = conditional.mean()
    # For a step d = Σv, the posterior density falls by v·d / 2.
    spread = sum(np.abs(conditional.draw(rng, 1) - mean) for _ in range(2))
    push = np.nan_to_num(rng.standard_normal(mean.shape) / spread, posinf=0, neginf=0)
    step, fall = conditional.solve(push), distance**2 * (len(mean) - 1) / 2
    step *= np.sign(distance) * np.sqrt(2 * fall / max(float((push * step).sum()), 1e-300))
    evidence = block.log_marginal(theta, 1e-9)[0].sum()
    return mean + step, float(evidence + conditional.log_peak[0] - fall), fall


def check_density(model: Any, fit: Fit, rng: np.random.Generator) -> DensityCheck:
    """Compare at points near and far, given each of several draws of the hyperparameters."""
    plan, joint = fit.plan, pymc_density(model, [rv.name for rv in fit.model.snapshot.generated])
    evaluator, size = Evaluator(plan, fit.model.unknowns), plan.coordinates.size
    relative = _RELATIVE_IN_SINGLE if pytensor.config.floatX == "float32" else _RELATIVE
    rows = sum(values.size for values in fit.model.data()["observed_data"].values())
    outcomes, algebra = [], 0.0
    for node in range(_NODES if plan.typical else 1):
        blocks = _blocks(fit, rng)
        for block, theta in blocks[:_CHECKED_BLOCKS] if node < 2 else ():
            algebra = max(algebra, algebra_gap(block, theta, rng))
        for distance in _DISTANCES:
            scalars, ours, fallen = np.zeros((size + plan.size, 1)), 0.0, 0.0
            for block, theta in blocks:
                x, value, fall = _away(block, theta, distance, rng)
                scalars[slice(size) if block.coordinates is None else block.coordinates] = theta.T
                scalars[slice(size, None) if block.indices is None else size + block.indices] = x
                ours, fallen = ours + value, fallen + fall
            point = _evaluated(evaluator, scalars[:size].T, scalars[size:], rng)
            ours += _of_conjugates(fit, point) - plan.log_jacobian(scalars[:size].T, point)
            theirs = joint({name: value[0] for name, value in point.items()})
            allowed = (1 + abs(ours) + fallen + rows) * (relative + 30 * fit.rounding)
            gap = 0.0 if theirs == ours else np.nan_to_num(abs(theirs - ours), nan=np.inf)
            outcomes.append((gap, allowed if np.isfinite(allowed) else 1.0))
    gap, allowed = max(outcomes, key=lambda pair: pair[0] / pair[1])
    return DensityCheck(len(outcomes), float(gap), allowed, algebra)


def _of_conjugates(fit: Fit, point: dict[str, Array]) -> float:
    """Their posterior log density, by SciPy. A draw on a bound is first moved inside it."""
    total = 0.0
    for name, posterior in fit.plan.conjugates.items():
        parameters, value = posterior.at(point), point[name].clip(1e-100)
        if posterior.pair.simplex:
            point[name] = value = value / value.sum(axis=-1, keepdims=True)
            pairs = zip(
                *(a.reshape(-1, value.shape[-1]) for a in (value, *parameters)), strict=True
            )
            total += sum(stats.dirichlet.logpdf(*pair) for pair in pairs)
        else:
            assert posterior.pair.marginal.scipy
            marginal = posterior.pair.marginal.scipy(*parameters)
            point[name] = np.minimum(value, marginal.support()[1] - 1e-12)
            total += marginal.logpdf(point[name]).sum()
    return total


def _evaluated(
    evaluator: Evaluator, theta: Array, x: Array, rng: np.random.Generator
) -> dict[Any, Array]:
    """Every unknown's value at one point."""
    point: dict[Any, Array] = {}
    evaluator(theta, x, rng, lambda name, _, value: point.update({name: value}))
    return point
