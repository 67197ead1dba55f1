"""Arrays under the model's names, dims and coords."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_exact.detector import Dimensions
from pymc_exact.utils.arrays import Array


class Labels:
    """Labels as PyMC and ArviZ would give them."""

    def __init__(self, dimensions: Dimensions) -> None:
        self.dimensions = dimensions
        self._indexes: dict[tuple[str, int], Any] = {}

    def dims(self, name: str, ndim: int) -> list[str]:
        named = [*self.dimensions.dims.get(name, ()), *[None] * ndim][:ndim]
        return [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(named)]

    def index(self, dim: str, length: int) -> pd.Index:
        if (dim, length) not in self._indexes:
            labels = self.dimensions.coords.get(dim, ())
            index = pd.Index(np.arange(length))
            if len(labels) == length > 0:
                index = pd.Index(labels, tupleize_cols=False)
                if not isinstance(index.dtype, np.dtype):  # ArviZ cannot take pandas dtypes
                    index = index.astype(object)
            self._indexes[dim, length] = index
        return self._indexes[dim, length]

    def dataset(
        self,
        arrays: Mapping[str, Array],
        leading: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> xr.Dataset:
        """`leading` has the coords of any axes that come before the model's own."""
        coords: dict[str, Any] = dict(leading or {})
        extra, variables = list(coords), dict[str, Any]()
        for name, array in arrays.items():
            dims = self.dims(name, array.ndim - len(extra))
            for axis, length in enumerate(array.shape[len(extra) :]):
                if len(coords.get(dims[axis], range(length))) != length:
                    dims[axis] = f"{name}_dim_{axis}"  # it does not match the dim it names
                coords[dims[axis]] = self.index(dims[axis], length)
            variables[name] = xr.Variable(extra + dims, array, fastpath=True)
        variables = _with_consistent_axes(variables, len(extra))
        # A container may share its name with its own dimension.
        variables = {k: v for k, v in variables.items() if k not in coords}
        indexes = {
            dim: xr.indexes.PandasIndex(pd.Index(c, tupleize_cols=False), dim)
            for dim, c in coords.items()
        }
        listed = {dim: index.create_variables()[dim] for dim, index in indexes.items()}
        return xr.Dataset(variables, xr.Coordinates(listed, indexes), attrs)

    def rows(self, name: str, shape: Sequence[int]) -> list[str]:
        """A label for each element, as in `az.summary`."""
        if not shape:
            return [name]
        dims = zip(self.dims(name, len(shape)), shape, strict=True)
        labels = [self.index(*dim).to_numpy() for dim in dims]
        axes = [list(map(str, a.tolist() if a.dtype.kind == "i" else a)) for a in labels]
        return [f"{name}[{', '.join(at)}]" for at in itertools.product(*axes)]


def _with_consistent_axes(
    variables: dict[str, xr.Variable], leading: int
) -> dict[str, xr.Variable]:
    """Put first any variable whose dims would otherwise be introduced in another order.

    ArviZ 1.3 mislabels the rows of such a variable in `az.summary`.
    """
    met = list(dict.fromkeys(dim for v in variables.values() for dim in v.dims))
    first = [k for k, v in variables.items() if list(v.dims) != sorted(v.dims, key=met.index)]
    return {name: variables[name] for name in first} | variables if leading > 1 else variables
