"""Predicting new rows that depend on the fitted ones: a series' future, or a process elsewhere.

The model is read with the fitted rows and then the new ones, and only the new are reported.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.detector.analysis import relabelling
from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.distributions import series
from pymc_exact.detector.lowering.readouts import Quantity
from pymc_exact.detector.queries.extension import Probes
from pymc_exact.detector.queries.prediction import Prediction
from pymc_exact.detector.snapshot import Dimensions, Snapshot
from pymc_exact.errors import InvalidModelError, SolveError, UnsupportedModelError, quoted


@dataclass(frozen=True)
class _Added:
    """A label for a new point, which no fitted one can equal."""

    position: int


class Continuation(Prediction):
    """The last rows of a prediction that starts with the fitted ones."""

    def __init__(
        self,
        fitted: CompiledModel,
        asked: Snapshot,
        axes: Mapping[str, int],
        dim: str | None,
        added: int,
        probes: Probes,
        processes: bool,
    ) -> None:
        """`axes` has the axis along which each replaced container continues."""
        old, self._added = fitted.snapshot, added
        data = {k: np.concatenate([old.value_of(k), asked.value_of(k)], a) for k, a in axes.items()}
        coords = {k: v for k, v in asked.coords.items() if v is not old.coords.get(k)}
        if dim in old.coords:
            coords[dim] = [
                *old.coords[dim],
                *(map(_Added, range(added)) if processes else coords[dim]),
            ]
        if not (processes or relabelling.evenly_spaced(coords[str(dim)])):
            raise UnsupportedModelError(
                f"The new labels of '{dim}' may skip steps after the fitted ones. List the fitted "
                "labels first, and then every step up to the last one wanted."
            )
        super().__init__(fitted, data, coords, probes, processes)
        self.data = {name: asked.value_of(name) for name in axes}
        self.dimensions = Dimensions(self.dimensions.dims, asked.coords, asked.attributes)

    def quantity(self, name: str) -> Quantity:
        whole, before = super().quantity(name), self._fitted.graph.trace(self.variables[name])
        lengths = zip(whole.shape, before.shape, strict=True)
        rows = tuple(np.s_[-self._added :] if a != b else np.s_[:] for a, b in lengths)
        value, *parameters = (
            None if v is None else gr.index(gr.broadcast(v, whole.shape), rows)
            for v in (whole.value, *whole.parameters)
        )
        return Quantity(name, value, whole.family, tuple(parameters))


def predicted(
    fitted: CompiledModel, data: Any, coords: Mapping[str, Any] | None, probes: Probes
) -> Prediction:
    """The variables at new data, continuing the fitted rows where they must."""
    old, data = fitted.snapshot, fitted.snapshot.columns(data)
    asked = old.with_data(data, coords)
    if inputs := relabelling.kernel_inputs(old, data):
        return _at_new_points(fitted, asked, data, inputs[0], probes)
    later = [
        k
        for k in coords or ()
        if k in old.coords and set(old.coords[k]).isdisjoint(asked.coords[k])
    ]
    later = [dim for dim in later if len(asked.coords[dim])]
    axes = _axes(old, asked, data, later[0], len(old.coords[later[0]])) if len(later) == 1 else None
    if axes is None or fitted.streamed:
        return Prediction(fitted, data, coords, probes)
    if not _is_serial(old, later[0]):
        try:
            for rv in old.observed:  # a quick test, before the fit is extended
                relabelling.require_meaning(rv, old, asked, data)
            return Prediction(fitted, data, coords, probes)
        except SolveError:
            if not any(later[0] in old.dims_of(rv.name) for rv in old.free):
                raise
    return Continuation(fitted, asked, axes, later[0], len(asked.coords[later[0]]), probes, False)


def _is_serial(snapshot: Snapshot, dim: str) -> bool:
    """Whether a response depends on its own past along a dimension."""
    for rv in snapshot.observed:
        axis = series.time_axis(rv)
        if axis is not None and snapshot.dims_of(rv.name)[axis] == dim:
            return True
        if any(snapshot.dims_of(name)[0] == dim for name in relabelling.lagged(snapshot, rv)):
            return True
    return False


def _axes(
    old: Snapshot, asked: Snapshot, data: Mapping[str, Any], dim: str | None, length: int
) -> dict[str, int] | None:
    """The axis of each container's rows; None if one has none, or may index the rows given."""
    axes = {}
    for name in data:
        dims, before = old.dims_of(name), old.value_of(name)
        if dim and dim in dims:
            axes[name] = dims.index(dim)
        elif before.shape[:1] == (length,) and dims[0] is None:
            axes[name] = 0
        else:
            return None
        counts = before.dtype.kind in "iu" and old.is_index(name) and before.max() == length - 1
        if counts and (asked.value_of(name) < length).any():
            return None
    return axes


def _at_new_points(
    fitted: CompiledModel, asked: Snapshot, data: Mapping[str, Any], inputs: str, probes: Probes
) -> Continuation:
    old = fitted.snapshot
    before, after = old.value_of(inputs), asked.value_of(inputs)
    dim = old.dims_of(inputs)[0] if before.ndim else None
    axes = _axes(old, asked, data, dim, len(before)) if before.ndim else None
    if axes is None or fitted.streamed:
        raise UnsupportedModelError(
            f"A covariance is computed from '{inputs}', so that of the fitted points would "
            f"change. New points are predicted only if {quoted(data)} each has a row for each."
        )
    if not len(after) or after.shape[1:] != before.shape[1:]:
        raise InvalidModelError(
            f"'{inputs}' has shape {after.shape}, and needs some rows of shape {before.shape[1:]}."
        )
    return Continuation(fitted, asked, axes, dim, len(after), probes, True)
