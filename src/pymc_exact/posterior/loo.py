"""Exact cross-validation.

Given θ, an observation's density without its own data has a closed form.
Where the reweighted posterior of θ lies beyond
 the posterior's own nodes, as for an outlier, the model is refitted.
"""

from collections.abc import Iterator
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
from pymc_exact.detector import Observations, Quantity
from pymc_exact.errors import AccuracyError, InvalidModelError, SolveError
from pymc_exact.posterior.fit import Fit, PartFit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.queries import readers
from pymc_exact.posterior.reweighting import TOLERANCE, Holdouts, integrate
from pymc_exact.quadrature.types import Nodes
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_FEW_TERMS = 8  # observed variables, up to which each keeps a matrix of its own
MAX_REFITS = 2000


class _Exact(ELPDDataLOO):
    def _header(self) -> str:
        return f"Computed exactly, for {self.n_data_points} observations or groups."


def cross_validate(fit: Fit, labels: Labels, groups: Any) -> ELPDDataLOO:
    """The expected log predictive density of each observation or group."""
    fit = fit.with_every_state()
    observations = Observations(fit.model, fit.plan)
    shapes = observations.shapes
    codes, names = _group_codes(fit, groups, shapes) if groups is not None else (None, None)
    count = observations.count if names is None else len(names)
    left_out, within = np.full((2, count), np.nan)
    doubtful = np.ones(count, bool)
    for units, found, holdouts in _holdouts(fit, observations.quantities(codes)):
        left_out[units], within[units], doubt = integrate(found, holdouts, len(units))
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
    return _Exact(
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
        return reader.take(some).left_out(found.at(nodes)[0], TOLERANCE)
    reader = reader if len(some) == reader.size else Reader(reader.readout.take(some), reader.block)
    return reader.moments(*found.at(nodes))


def _groups(
    found: PartFit, reader: Reader, codes: Array, groups: Array, some: Array, nodes: Nodes
) -> tuple[Array, Array]:
    rows = np.flatnonzero(np.isin(codes, groups[some]))
    reader = reader if len(rows) == reader.size else Reader(reader.readout.take(rows), reader.block)
    return GroupReader(reader, groups[some].searchsorted(codes[rows])).moments(*found.at(nodes))


def _refitted(fit: Fit, observations: Observations, removed: Array) -> float:
    """The log predictive density of some observations, from a fit without them."""
    try:
        return fit.log_evidence - Fit.of(observations.without(removed), fit.asked).log_evidence
    except SolveError as error:
        where = f"Without observation number {int(removed.argmax())} (and its group)"
        raise type(error)(f"{where}, the model cannot be solved. {error}") from None
