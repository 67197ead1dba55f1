"""Exact cross-validation.

Given θ, write the left-out rows as whitened residuals with posterior mean r and
covariance H. Without them, their predictive density is that of r under I - H, times
det(I - H). Over θ, 1 / p(y_g | rest) is the posterior mean of 1 / p(y_g | rest, θ). Where
that mean lies beyond the posterior's own nodes, as for an outlier, the model is refitted.
"""

import copy
import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.utils import ELPDDataLOO

from pymc_exact import workers
from pymc_exact.detector import densities
from pymc_exact.errors import AccuracyError, InvalidModelError, SolveError
from pymc_exact.gaussian.arrays import Array
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.holdouts import Holdouts, holdouts
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.problem import Problem
from pymc_exact.quadrature.target import Rule, log_sum

_TOLERANCE = 3e-3  # nats a point
_FEW_REFITS = 4
MAX_REFITS = 2000


def cross_validate(fit: Fit, labels: Labels, groups: Any) -> ELPDDataLOO:
    """The expected log predictive density of each observation or group."""
    reading = fit.problem.reading
    shapes = {rv.name: reading.response(rv).shape for rv in reading.snapshot.observed}
    codes, names = _group_codes(fit, groups, shapes) if groups is not None else (None, None)
    left_out, within, unsure = _integrate(fit, holdouts(fit, codes))
    if len(unsure) > MAX_REFITS:
        raise AccuracyError(
            f"{len(unsure):,} observations or groups each move the posterior too far to be "
            f"reweighted, and at most {MAX_REFITS:,} are refitted. Use narrower priors."
        )
    for done, unit in enumerate(unsure):
        workers.report(done, len(unsure))
        removed = (np.arange(len(left_out)) if codes is None else codes) == unit
        left_out[unit] = _refitted(fit, removed)
    if names is not None:
        pointwise = xr.DataArray(left_out, {"group": names}, "group")
    elif len(shapes) == 1:
        ((name, shape),) = shapes.items()
        pointwise = labels.dataset({name: left_out.reshape(shape)})[name]
    else:
        rows = [row for name, shape in shapes.items() for row in labels.rows(name, shape)]
        pointwise = xr.DataArray(left_out, {"observation": rows}, "observation")
    return ELPDDataLOO(
        elpd=float(left_out.sum()),
        se=float(np.sqrt(left_out.size * left_out.var())),
        p=float((within - left_out).sum()),
        n_samples=0,
        n_data_points=left_out.size,
        scale="log",
        warning=False,
        good_k=None,  # type: ignore[arg-type]
        elpd_i=pointwise,
    )


def _group_codes(fit: Fit, groups: Any, shapes: dict[str, tuple[int, ...]]) -> tuple[Array, Any]:
    snapshot = fit.problem.reading.snapshot
    total, shape = sum(int(np.prod(s)) for s in shapes.values()), next(iter(shapes.values()), ())
    dims = getattr(groups, "dims", ())
    if isinstance(groups, str):
        if groups not in snapshot.data:
            raise InvalidModelError(
                f"There is no pm.Data called '{groups}'. Pass the labels themselves."
            )
        groups, dims = snapshot.value_of(groups), snapshot.dims_of(groups)
    given, own = np.asarray(groups), snapshot.dims_of(next(iter(shapes))) if shapes else []
    if len(shapes) == 1 and given.ndim:
        named = dims and all(dim and dim in own for dim in dims)
        axes = [own.index(dim) for dim in dims] if named else list(range(given.ndim))
        if given.ndim <= len(shape) and given.shape == tuple(shape[k] for k in axes):
            others = tuple(k for k in range(len(shape)) if k not in axes)
            given = np.expand_dims(given.transpose(np.argsort(axes)), others)
            given = np.broadcast_to(given, shape)
    if given.size != total:
        raise InvalidModelError(
            f"groups needs a label for each of the {total:,} observations, and has {given.size:,}."
        )
    codes, names = pd.factorize(given.ravel(), sort=True)
    if (codes < 0).any():
        raise InvalidModelError("groups has missing labels. Give every observation one.")
    return codes, names


def _reweighted(rule: Rule, units: Holdouts) -> tuple[Array, Array, Array]:
    """Log predictive densities without and with each unit, and a doubt about the first."""
    without, within = units(rule)
    log_weight = rule.log_weight - rule.log_total
    # Where nothing else informs a unit, its density is lost in rounding.
    lost = np.isnan(without) @ rule.weight
    terms = np.where(np.isnan(without), -np.inf, log_weight - without)
    total = log_sum(terms, 1)
    doubt = np.zeros(len(total))
    if rule.rim.any():
        doubt = 3 * np.exp(terms[:, rule.rim] - total[:, None]).sum(axis=1)
    if rule.replicate is not None:
        doubt = (np.exp(terms - total[:, None]) @ rule.copies).std(axis=1) / 2
    doubt[~(lost < 1e-4)] = np.inf
    return -total, log_sum(np.nan_to_num(within, nan=-np.inf) + log_weight, 1), doubt


def _integrate(fit: Fit, units: Holdouts) -> tuple[Array, Array, Array]:
    """As `_reweighted`, on rules that are fine enough, with the units still in doubt."""
    integrator = fit.integrator
    if integrator is None or not integrator.peaks:
        left_out, within, doubt = _reweighted(fit.rule, units)
        return left_out, within, np.flatnonzero(doubt)
    settled = integrator.settled[0].level
    family = integrator.levels(settled.family)
    first = [level.size for level in family].index(settled.size) - (not settled.random)
    left_out, within = np.full((2, units.count), np.nan)
    todo = np.arange(units.count)
    for step, level in enumerate(family[first : first + 4]):
        depth = settled.depth * (2 if step > 1 and level.grows else 1)
        if (stage := integrator.stage(dataclasses.replace(level, depth=depth))) is None:
            break
        unsure = []
        for at in workers.pieces(len(todo), 2**24 // len(stage.rule)):
            some = todo[at]
            found, within[some], doubt = _reweighted(stage.rule, units.only(some))
            if not level.random:
                doubt = np.maximum(doubt, np.abs(found - left_out[some]))
            left_out[some] = found
            unsure.append(some[~(doubt <= _TOLERANCE)])
        todo = np.concatenate(unsure) if unsure else todo
        if len(todo) <= (_FEW_REFITS if step > 1 else 0) or (
            level.random and len(todo) < 2 ** (step + 1)
        ):
            break
    return left_out, within, todo


def _refitted(fit: Fit, removed: Array) -> float:
    """The log predictive density of some observations, from a fit without them."""
    reading = copy.copy(fit.problem.reading)
    found, start = {d.name: d for d in reading.densities}, 0
    for rv in reading.snapshot.observed:
        y = reading.response(rv)
        kept, start = ~removed[start : start + y.size].reshape(y.shape), start + y.size
        if not kept.all():
            found[rv.name] = densities.partial(reading.tracer, found[rv.name], rv, y, kept)
    reading.densities = list(found.values())
    try:
        return fit.rule.log_total - Fit(Problem(reading)).rule.log_total
    except SolveError as error:
        where = f"Without observation number {int(removed.argmax())} (and its group)"
        raise type(error)(f"{where}, the model cannot be solved. {error}") from None
