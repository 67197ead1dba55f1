"""Leave-future-out cross-validation.

The log density of the observations from t to t + h, given the first t, is a difference of the log
evidences of two prefixes. Those of many shorter prefixes follow from one fit by reweighting its
nodes. The model is refitted at the far end of each such run, which checks it and starts the next.
"""

import itertools
from functools import cache, partial

import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDDataLFO

from pymc_exact import detector
from pymc_exact.blocks.readout import Reader
from pymc_exact.blocks.suffixes import suffix_densities
from pymc_exact.detector import Origins
from pymc_exact.errors import InvalidModelError, SolveError
from pymc_exact.posterior.fit import Fit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.reweighting import STANDARD_ERRORS, TOLERANCE, reweighted, stages
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_STAGES = 3
_WORTH_A_REFIT = 16  # times in a run
_MOST_ROWS = 256  # in one run, whose cost at a node grows as their square


class _Backtest(ELPDDataLFO):
    def _header(self) -> str:
        return (
            f"Computed exactly, for {self.n_data_points} origins and a horizon of "
            f"{self.forecast_horizon}, with {self.n_refits} refits."
        )


def backtest(fit: Fit, labels: Labels, start: int, horizon: int) -> ELPDDataLFO:
    """The log predictive density from each origin."""
    origins = Origins(fit.model)
    _require_origins(origins, start, horizon)

    @cache
    def until(time: int) -> Fit:
        try:
            return fit if time == origins.length else Fit.of(origins.until(time), fit.asked)
        except SolveError as error:
            where = f"With only the first {time} observations, the model cannot be solved."
            raise type(error)(f"{where} {error}") from None

    evidence, time, refits = np.zeros(origins.length + 1), origins.length, []
    while time > start:
        run = _reweighted(origins, until(time), start, time, horizon)
        # A mode that has mass only without these data shows as a gap at the far end.
        while len(run) > 1 and not _agree(until(time), until(time - len(run)), run[-1]):
            refits.append(time - len(run))
            run = run[: len(run) // 2]
        if not (len(run) and _agree(until(time), until(time - len(run)), run[-1])):
            run = np.array([_evidence(until(time)) - _evidence(until(time - 1))])
        evidence[time - len(run) : time] = evidence[time] - run[::-1]
        refits.append(time := time - len(run))
        parallel.report(origins.length - time, origins.length - start)
    values = evidence[start + horizon :] - evidence[start : len(evidence) - horizon]
    name = origins.variables[0].name
    dim = labels.dims(name, 1)[0]
    first = labels.index(dim, origins.length)[start : start + len(values)]
    return _Backtest(
        elpd=float(values.sum()),
        se=float(np.sqrt(values.size * values.var())),
        p=np.nan,
        n_samples=0,
        n_data_points=values.size,
        scale="log",
        warning=False,
        good_k=None,  # type: ignore[arg-type]
        elpd_i=xr.DataArray(values, {dim: first}, dim),
        forecast_horizon=horizon,
        min_observations=start,
        refits=np.unique(refits),
        n_refits=len(set(refits)),
    )


def _require_origins(origins: Origins, start: int, horizon: int) -> None:
    for name, value in (("start", start), ("horizon", horizon)):
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise TypeError(f"{name} must be a whole number of observations, not {value!r}")
    if horizon < 1:
        raise InvalidModelError(f"horizon must be at least 1, not {horizon}.")
    if not origins.earliest <= start <= origins.length - horizon:
        raise InvalidModelError(
            f"There are {origins.length:,} observations along the first axis, so with a horizon "
            f"of {horizon}, start must be from {origins.earliest} to "
            f"{origins.length - horizon}, and not {start}."
        )


def _evidence(fit: Fit) -> float:
    """Finely enough that a difference of two is within 0.01."""
    share = TOLERANCE / len(fit.parts)
    return sum(part.integrator.log_total(share, share) for part in fit.parts)


def _agree(later: Fit, earlier: Fit, between: float) -> bool:
    gap = later.log_evidence - earlier.log_evidence - between
    return bool(abs(gap) < 2 * TOLERANCE + sum(p.error for p in (*later.parts, *earlier.parts)))


def _at(densities: Array, nodes: slice) -> tuple[Array, Array]:
    return densities[:, nodes], densities[:, nodes]


def _reweighted(origins: Origins, fit: Fit, start: int, time: int, horizon: int) -> Array:
    """The log density of the last 1, 2, ... times given the earlier ones, as far as it is sure."""
    each = sum(int(np.prod(shape[1:])) for shape in origins.shapes.values())
    first, (found, *_) = max(start, time - _MOST_ROWS // each), fit.parts
    direct = not (fit.plan.partition or fit.plan.conjugates) and found.part.kept is None
    if not direct or time - first < 2 or not (terms := origins.quantities(first, time)):
        return np.zeros(0)
    quantities, times = zip(*terms, strict=True)
    (located,) = detector.locate(fit.plan, quantities, together=True)
    latest_first = np.argsort(-np.concatenate(times), kind="stable")
    reader = Reader(located.readout.reordered(latest_first), found.part.block)
    before, best = np.full(time - first, np.nan), np.zeros(0)
    for step, stage in enumerate(itertools.islice(stages(found), _STAGES)):
        densities = suffix_densities(reader, *found.at(stage.rule))[each - 1 :: each]
        values, _, error = reweighted(stage.rule, partial(_at, densities), len(densities))
        if stage.level.random:
            error *= STANDARD_ERRORS[-1]
        if stage.grids:  # only the differences that are reported need to have settled
            change = np.append(np.zeros(horizon), values - before)
            error = np.maximum(error, np.abs(change[horizon:] - change[:-horizon]))
        sure, before = np.append(error <= 2 * TOLERANCE, False).argmin(), values
        best = values[:sure] if sure >= len(best) else best
        # A refit costs about as much as a finer rule.
        if len(best) == len(values) or (step and len(best) >= _WORTH_A_REFIT):
            break
    return best
