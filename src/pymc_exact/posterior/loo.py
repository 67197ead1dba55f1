"""Exact cross-validation.

Given θ, an observation's density without its own data has a closed form.
Over θ, 1 / p(y_g | rest) is the posterior mean of 1 / p(y_g | rest, θ). Where
that mean lies beyond the posterior's own nodes, as for an outlier, the model is refitted.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.utils import ELPDDataLOO

from pymc_exact import detector
from pymc_exact.blocks.groups import GroupReader
from pymc_exact.blocks.plate_readout import PlateReader
from pymc_exact.blocks.readout import Reader
from pymc_exact.detector import Choices, Observations, Quantity
from pymc_exact.errors import AccuracyError, InvalidModelError, SolveError
from pymc_exact.posterior.fit import Fit, PartFit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.queries import readers
from pymc_exact.quadrature.types import Nodes
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array, log_sum

type Holdouts = Callable[[Array, Nodes], tuple[Array, Array]]
"""For some of a block's units: log densities (units, nodes) without and with their own data."""

_TOLERANCE = 3e-3  # nats a point
_FEW_REFITS = 4  # which cost less than a finer rule for every unit
_FEW_TERMS = 8  # observed variables, up to which each keeps a matrix of its own
MAX_REFITS = 2000


def cross_validate(fit: Fit, labels: Labels, groups: Any) -> ELPDDataLOO:
    """The expected log predictive density of each observation or group."""
    if any(found.part.kept is not None for found in fit.parts):
        # Without one observation, a state that has no mass may have much.
        fit = Fit.of(fit.model, fit.asked, fit.model.replanned(Choices(every_state=True)))
    observations = Observations(fit.model, fit.plan)
    shapes = observations.shapes
    codes, names = _group_codes(fit, groups, shapes) if groups is not None else (None, None)
    count = observations.count if names is None else len(names)
    left_out, within = np.full((2, count), np.nan)
    doubtful = np.ones(count, bool)
    for units, found, holdouts in _holdouts(fit, observations.quantities(codes)):
        left_out[units], within[units], doubt = _integrate(found, holdouts, len(units))
        doubtful[units] = doubt
    unsure = np.flatnonzero(doubtful)
    if len(unsure) > MAX_REFITS:
        raise AccuracyError(
            f"{len(unsure):,} observations or groups each move the posterior too far to be "
            f"reweighted, and at most {MAX_REFITS:,} are refitted. Use narrower priors."
        )
    for done, unit in enumerate(unsure):
        parallel.report(done, len(unsure))
        removed = (np.arange(count) if codes is None else codes) == unit
        left_out[unit] = _refitted(fit, observations, removed)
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
    snapshot = fit.model.snapshot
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


def _holdouts(
    fit: Fit, terms: list[tuple[Quantity, Array]]
) -> Iterator[tuple[Array, PartFit, Holdouts]]:
    """The units that lie wholly in each block, and how to leave them out there."""
    every = np.concatenate([units for _, units in terms])
    shared = bool(np.bincount(every).max(initial=0) > 1)
    if shared and (whole := detector.summed(terms, fit.plan)):
        terms, shared = whole, False
    batches = [terms] if shared or len(terms) > _FEW_TERMS else [[term] for term in terms]
    for batch in batches:
        units_of = {quantity.name: units for quantity, units in batch}
        for located in detector.locate(
            fit.plan, [quantity for quantity, _ in batch if quantity.size], together=shared
        ):
            units = np.concatenate([units_of[name] for name in located.names])
            for rows, found, reader in readers(fit, located):
                own, codes, sizes = np.unique(units[rows], return_inverse=True, return_counts=True)
                if not shared:
                    yield units[rows], found, partial(_points, found, reader)
                elif isinstance(reader, Reader) and reader.random:
                    whole_groups = np.flatnonzero(sizes == np.bincount(every)[own])
                    yield (
                        own[whole_groups],
                        found,
                        partial(_groups, found, reader, codes, whole_groups),
                    )


def _points(
    found: PartFit, reader: Reader | PlateReader, some: Array, nodes: Nodes
) -> tuple[Array, Array]:
    if isinstance(reader, PlateReader):
        return reader.take(some).left_out(found.at(nodes)[0], _TOLERANCE)
    reader = reader if len(some) == reader.size else Reader(reader.readout.take(some), reader.block)
    return reader.moments(*found.at(nodes))


def _groups(
    found: PartFit, reader: Reader, codes: Array, groups: Array, some: Array, nodes: Nodes
) -> tuple[Array, Array]:
    rows = np.flatnonzero(np.isin(codes, groups[some]))
    reader = reader if len(rows) == reader.size else Reader(reader.readout.take(rows), reader.block)
    return GroupReader(reader, groups[some].searchsorted(codes[rows])).moments(*found.at(nodes))


def _reweighted(rule: Nodes, without: Array, within: Array) -> tuple[Array, Array, Array]:
    """Log predictive densities without and with each unit, and a doubt about the first."""
    log_weight = rule.log_weight - rule.log_total
    # Where nothing else informs a unit, its density is lost in rounding.
    lost = np.isnan(without) @ rule.weight
    terms = np.where(np.isnan(without), -np.inf, log_weight - without)
    total = log_sum(terms, 1)
    doubt = np.zeros(len(total))
    if rule.boundary.any():
        doubt = 3 * np.exp(terms[:, rule.boundary] - total[:, None]).sum(axis=1)
    if rule.replicate is not None:
        doubt = (np.exp(terms - total[:, None]) @ rule.replicates).std(axis=1) / 2
    doubt[~(lost < 1e-4)] = np.inf
    return -total, log_sum(np.nan_to_num(within, nan=-np.inf) + log_weight, 1), doubt


def _integrate(fit: PartFit, holdouts: Holdouts, count: int) -> tuple[Array, Array, Array]:
    """As `_reweighted`, on rules that are fine enough, and whether each unit is still in doubt."""
    integrator, todo = fit.integrator, np.arange(count)
    if not integrator.basins and count:
        left_out, within, doubt = _reweighted(fit.nodes, *holdouts(todo, fit.nodes))
        return left_out, within, ~(doubt <= _TOLERANCE)
    settled = integrator.settled[0].level
    family = integrator.levels(settled.family, settled.refits)
    first = [level.size for level in family].index(settled.size) - (not settled.random)
    left_out, within = np.full((2, count), np.nan)
    for step, level in enumerate(family[first : first + 4]):
        depth = settled.depth * (2 if step > 1 and level.grows else 1)
        if (stage := integrator.stage(dataclasses.replace(level, depth=depth))) is None:
            break
        unsure = []
        for at in parallel.pieces(len(todo), 2**24 // len(stage.rule)):
            some = todo[at]
            found, within[some], doubt = _reweighted(stage.rule, *holdouts(some, stage.rule))
            if not level.random:
                doubt = np.maximum(doubt, np.abs(found - left_out[some]))
            left_out[some] = found
            unsure.append(some[~(doubt <= _TOLERANCE)])
        todo = np.concatenate(unsure) if unsure else todo
        if len(todo) <= (_FEW_REFITS if step > 1 else 0) or (
            level.random and len(todo) < 2 ** (step + 1)
        ):
            break
    return left_out, within, np.isin(np.arange(count), todo)


def _refitted(fit: Fit, observations: Observations, removed: Array) -> float:
    """The log predictive density of some observations, from a fit without them."""
    try:
        return fit.log_evidence - Fit.of(observations.without(removed), fit.asked).log_evidence
    except SolveError as error:
        where = f"Without observation number {int(removed.argmax())} (and its group)"
        raise type(error)(f"{where}, the model cannot be solved. {error}") from None
