"""Running NUTS from points that are far apart, so that it need not miss a mode that we did."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_exact.detector import Evaluator
from pymc_exact.posterior.draws import Sampler
from pymc_exact.posterior.fit import Fit, PartFit
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_RATIO = 3.0  # on a logarithmic axis: a scale 20 times larger or smaller
_SDS = 5.0  # on any other axis
_FARTHEST = 1e7  # nats below the mode, past which warm-up may not find its way back


def _theta(found: PartFit, chain: int) -> Array:
    """The mode itself, or a point at which some scales explain much more and others much less."""
    density, size = found.integrator.density, found.integrator.density.dimension
    if not (size and chain):
        return found.centre
    mode = found.integrator.basins[0].mode
    pattern = (np.arange(size) >> ((chain - 1) // 2 % size.bit_length())) + chain
    step = np.where(density.logarithmic, _RATIO, _SDS * np.linalg.norm(mode.root, axis=1))
    for fraction in (1, 0.5, 0.1, 0):
        u = mode.centre + fraction * step * (1 - 2 * (pattern % 2))
        if density(u[None])[0] > mode.value - _FARTHEST:
            break
    if found.part.sites:
        return found.part.sites.points(u[None])[0]
    return np.append(u, found.centre[size:])


def starting_points(fit: Fit, chains: int, seed: int) -> list[dict[str, Array]]:
    """A value of each free variable for each chain. All but θ are drawn given θ."""
    evaluator = Evaluator(fit.plan, fit.model.unknowns)
    thetas = [np.array([_theta(found, chain) for chain in range(chains)]) for found in fit.parts]
    starts: list[dict[Any, Array]] = [{} for _ in range(chains)]

    def keep(name: Any, at: slice, values: Array) -> None:
        for start, value in zip(starts[at], values, strict=True):
            start[name] = np.array(value)

    Sampler(fit, evaluator).run(thetas, chains, np.random.default_rng(seed), keep)
    # A conjugate variable has one mode, and a draw of it may round to its bound.
    return [{k: v for k, v in start.items() if k not in fit.plan.conjugates} for start in starts]


def sample_apart(model: Any, fit: Fit, seed: int, options: dict[str, Any]) -> xr.DataTree:
    """`pm.sample`, with a start for each chain unless the posterior can have only one mode."""
    if "initvals" in options or not any(found.part.dimension for found in fit.parts):
        return pm.sample(model=model, random_seed=seed, **options)
    with parallel.job("Choosing starting points", False):
        starts = starting_points(fit, options["chains"], seed)
    starts = [{k: v.astype(model[k].dtype) for k, v in start.items()} for start in starts]
    if options["nuts_sampler"] == "pymc":
        return pm.sample(
            model=model, random_seed=seed, initvals=starts, **{"init": "adapt_diag"} | options
        )
    # nutpie takes one start for all the chains of a run.
    runs = [
        pm.sample(model=model, random_seed=seed + chain, initvals=start, **options | {"chains": 1})
        for chain, start in enumerate(starts)
    ]
    groups = {name: node.to_dataset() for name, node in runs[0].children.items()}
    for name, group in groups.items():
        if "chain" in group.dims:
            joined = xr.concat([run[name].to_dataset() for run in runs], "chain", join="override")
            groups[name] = joined.assign_coords(chain=np.arange(len(runs)))
    return xr.DataTree.from_dict(groups)
