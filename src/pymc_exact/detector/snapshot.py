"""A model's variables, labels and data, frozen at one moment."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pymc_exact.errors import InvalidModelError, quoted
from pymc_exact.gaussian.arrays import Array


class Snapshot:
    """What we read of a `pm.Model`. The model itself is never written to."""

    def __init__(self, model: Any) -> None:
        self.free: list[Variable] = list(model.free_RVs)
        self.observed: list[Variable] = list(model.observed_RVs)
        self.potentials: list[Variable] = list(model.potentials)
        self.deterministics: list[Variable] = list(model.deterministics)
        self.values = dict(model.rvs_to_values)
        self.transforms = dict(model.rvs_to_transforms)
        self.data = {var.name: var for var in model.data_vars}
        self.dims = {name: tuple(d) for name, d in model.named_vars_to_dims.items()}
        self._ndims = {name: var.ndim for name, var in model.named_vars.items()}
        self.coords = {dim: c for dim, c in model.coords.items() if c is not None}
        self.lengths = dict(model.dim_lengths)
        self.stored = {var.name: var for var in (*self.free, *self.deterministics)}
        """What a fit reports under each name."""
        self.main = [rv.name for rv in self.free]
        """The names that a summary covers by default."""
        self.sampled = list(self.stored)
        """The names that draws cover by default."""
        self.attributes: dict[str, str] = {}
        self.shared: dict[Variable, Any] = {
            var: var.get_value(borrow=True)
            for var in (*self.data.values(), *self.lengths.values())
            if isinstance(var, SharedVariable)
        }

    def value_of(self, name: str) -> Array:
        """The contents of a data container."""
        var = self.data[name]
        return self.shared[var] if isinstance(var, SharedVariable) else var.data

    def dims_of(self, name: str, ndim: int | None = None) -> list[str | None]:
        """The dimension of each axis of a variable, or None where it has no name."""
        ndim = self._ndims[name] if ndim is None else ndim
        return [*self.dims.get(name, ()), *[None] * ndim][:ndim]

    def columns(self, data: Any) -> dict[str, Any]:
        """New values by container, from a mapping or from a DataFrame's matching columns."""
        if isinstance(data, Mapping):
            return dict(data)
        if not isinstance(data, pd.DataFrame):
            raise TypeError(f"Data must be a dict or a DataFrame, not {type(data).__name__}")
        found = {name: data[name] for name in self.data if name in data.columns}
        if not found:
            raise InvalidModelError(f"No column is named after a pm.Data: {quoted(self.data)}.")
        for name, column in found.items():
            if column.ndim < self.data[name].ndim and len(column):  # a list in each cell
                found[name] = column.tolist()
        return found

    def with_data(
        self, data: Mapping[str, Any], coords: Mapping[str, Any] | None = None
    ) -> "Snapshot":
        """The snapshot that `pm.set_data` would lead to."""
        other = copy.copy(self)
        other.shared, other.coords = dict(self.shared), dict(self.coords)
        coords = dict(coords or {})
        if unknown := [dim for dim in coords if dim not in self.lengths]:
            raise InvalidModelError(
                f"The model has no dimension {quoted(unknown)}. "
                f"It has {quoted(self.lengths) or 'none'}."
            )
        labels = {dim: tuple(values) for dim, values in coords.items()}
        lengths = {dim: (len(v), f"its coords have {len(v)}") for dim, v in labels.items()}
        for name, given in data.items():
            container = self._container(name)
            value = other.shared[container] = self._converted(name, given)
            for dim, length in zip(self.dims.get(name, ()), value.shape, strict=False):
                have = lengths.setdefault(dim, (length, f"'{name}' has {length}"))
                if dim is not None and have[0] != length:
                    raise InvalidModelError(
                        f"'{name}' has {length} entries along '{dim}', but {have[1]}."
                    )
        for dim, (length, _) in lengths.items():
            if self.lengths.get(dim) in other.shared:
                other.shared[self.lengths[dim]] = np.array(length)
            if dim in other.coords and len(other.coords[dim]) != length:
                del other.coords[dim]
        other.coords |= labels
        return other

    def _container(self, name: str) -> Variable:
        if self.data.get(name) not in self.shared:
            raise InvalidModelError(
                f"The model has no pm.Data called '{name}'. "
                + (f"It has {quoted(self.data)}." if self.data else "Wrap it in pm.Data.")
            )
        return self.data[name]

    def _converted(self, name: str, given: Any) -> Array:
        """New contents for a container, of its own kind and number of axes."""
        old = np.asarray(self.value_of(name))
        try:
            if isinstance(given, pd.Series | pd.DataFrame):
                given = given.to_numpy(float, na_value=np.nan)
            value = np.ma.filled(np.asanyarray(given, float), np.nan)
        except (TypeError, ValueError) as error:
            raise InvalidModelError(f"'{name}' must hold numbers: {error}") from None
        if not value.size and value.ndim < old.ndim:
            value = value.reshape(0, *old.shape[1:])
        declared = self.data[name].type.shape
        if value.ndim != old.ndim or any(
            n not in (None, m) for n, m in zip(declared, value.shape, strict=True)
        ):
            raise InvalidModelError(
                f"'{name}' has shape {value.shape}, which does not fit the shape "
                f"{old.shape} that the model was built with."
            )
        if old.dtype.kind == "f":
            return value
        if not (value == np.round(value)).all():
            raise InvalidModelError(
                f"'{name}' holds integers in the model, but was given NaN or fractions. "
                "If it is a measurement, build the model with floats."
            )
        return value.astype(bool if old.dtype.kind == "b" else np.int64)
