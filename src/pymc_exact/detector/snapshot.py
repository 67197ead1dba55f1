"""A model's variables, labels and data, frozen at one moment."""

import copy
import datetime
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_exact.detector.trace import is_random
from pymc_exact.errors import InvalidModelError, quoted
from pymc_exact.utils.arrays import Array
from pymc_exact.utils.parallel import pieces

_COPIED = 2**22  # elements, past which an array gets a checksum in place of a copy
_CHECKSUM_WIDTH = 1021  # a prime, so that whole rows of data do not fall in the same columns


@dataclass(frozen=True)
class Dimensions:
    """What results are labelled with."""

    dims: Mapping[str, tuple[str | None, ...]]
    coords: Mapping[str, Any]
    attributes: Mapping[str, str]


def _checksum(array: Array) -> bytes:
    """The sums of its bits along both axes of a table, which notice edits and shuffles."""
    raw = array.ravel("K").view(np.uint8)
    end = len(raw) - len(raw) % (8 * _CHECKSUM_WIDTH)
    table = raw[:end].view(np.uint64).reshape(-1, _CHECKSUM_WIDTH)
    sums = [
        a
        for at in pieces(len(table), 64)
        for a in (
            table[at].sum(0) @ np.arange(1, 2 * _CHECKSUM_WIDTH, 2, dtype=np.uint64),
            table[at].sum(1),
        )
    ]
    return hashlib.blake2b(b"".join(part.tobytes() for part in (*sums, raw[end:]))).digest()


def _arrays(outputs: Iterable[Variable]) -> Iterator[Variable]:
    """The constants and shared variables of a graph, and of the graphs within it."""
    for var in ancestors(outputs):
        if var.owner is None:
            yield var
        elif isinstance(var.owner.op, HasInnerGraph) and not is_random(var.owner):
            yield from _arrays(var.owner.op.inner_outputs)


def _like(fitted: Sequence[Any], labels: tuple[Any, ...]) -> tuple[Any, ...]:
    """Labels as they were given, but with text read as dates along a dimension of dates."""
    dates = len(fitted) and isinstance(fitted[0], datetime.datetime | np.datetime64)
    if dates and all(isinstance(label, str) for label in labels):
        return tuple(pd.DatetimeIndex(labels, tz=getattr(fitted[0], "tzinfo", None)))
    return labels


class Snapshot:
    """What we read of a `pm.Model`. The model itself is never written to."""

    def __init__(self, model: Any) -> None:
        self.free: list[Variable] = list(model.free_RVs)
        self.observed: list[Variable] = list(model.observed_RVs)
        self.potentials: list[Variable] = list(model.potentials)
        self.deterministics: list[Variable] = list(model.deterministics)
        self.generated: list[Variable] = []
        """Unknowns that are left out of `free`, to be drawn once the rest is solved."""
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
        self.reported_dims: dict[str, tuple[str | None, ...]] = {}
        """Where a reported variable's axes are not those of the model's own."""
        self._frozen: frozenset[Variable] = frozenset()
        self._checksums: list[tuple[str, Array, bytes]] = []
        late = graph_inputs(self.deterministics, self.free)  # these are read only when asked for
        self.shared: dict[Variable, Any] = {
            var: var.get_value(borrow=True)
            for var in (*self.data.values(), *self.lengths.values(), *late)
            if isinstance(var, SharedVariable) and hasattr(var.type, "dtype")
        }

    @property
    def dimensions(self) -> Dimensions:
        return Dimensions(self.dims | self.reported_dims, self.coords, self.attributes)

    def generating(self, names: Collection[str]) -> Snapshot:
        """With some free variables moved to `generated`."""
        other = copy.copy(self)
        other.generated = [rv for rv in self.free if rv.name in names]
        other.free = [rv for rv in self.free if rv.name not in names]
        return other

    def labelled(self, dims: Mapping[str, Any], coords: Mapping[str, Any]) -> Snapshot:
        """With further dims and coords for the results alone."""
        other = copy.copy(self)
        other.reported_dims = self.reported_dims | {name: tuple(own) for name, own in dims.items()}
        other.coords = self.coords | {dim: tuple(labels) for dim, labels in coords.items()}
        return other

    def freeze(self, outputs: Iterable[Variable] | None = None) -> None:
        """Stop sharing arrays with the caller, who may go on to edit them."""
        if outputs is None:
            responses = [self.values[rv] for rv in self.observed]
            outputs = [
                *self.stored.values(),
                *self.data.values(),
                *self.observed,
                *responses,
                *self.potentials,
            ]
        else:
            self.shared, self._checksums = dict(self.shared), list(self._checksums)
        for var in set(_arrays(outputs)) - self._frozen:
            if not (isinstance(var, Constant | SharedVariable) and hasattr(var.type, "dtype")):
                continue
            value = var.data if isinstance(var, Constant) else self.shared.get(var)
            value = var.get_value(borrow=True) if value is None else value
            if isinstance(value, np.ndarray) and value.size > _COPIED:
                self.shared[var] = value
                self._checksums.append(
                    (var.name or f"of shape {value.shape}", value, _checksum(value))
                )
            else:
                self.shared[var] = copy.copy(value)
        self._frozen = frozenset(self.shared)

    def require_unchanged(self) -> None:
        """Refuse if an array that was too large to copy has been edited since."""
        for name, array, checksum in self._checksums:
            if _checksum(array) != checksum:
                raise InvalidModelError(
                    f"The array {name} has been edited since the model was solved, and was too "
                    "large to copy. Undo the edit, or solve again."
                )

    def deriving(self, expressions: Mapping[str, Variable]) -> Snapshot:
        """With some more Deterministics."""
        other, new = copy.copy(self), {k: v.copy(name=k) for k, v in expressions.items()}
        other.stored, other.sampled = self.stored | new, [*self.sampled, *new]
        other.deterministics = [*self.deterministics, *new.values()]
        other.dims = self.dims | {k: self._inferred_dims(v) for k, v in expressions.items()}
        other._ndims = self._ndims | {k: v.ndim for k, v in new.items()}
        other.freeze(new.values())
        return other

    def _inferred_dims(self, root: Variable) -> tuple[str | None, ...]:
        """The dims that reach an expression through steps that keep each element in its place."""
        named = [*self.free, *self.observed, *self.deterministics, *self.data.values()]
        dims = {var: self.dims_of(var.name) for var in named if var.name in self.dims}
        for node in toposort([root], list(dims)):
            op, out = node.op, node.outputs[0]
            given = [dims[var] for var in node.inputs if var in dims]
            if given and isinstance(op, Elemwise):
                found = [set(filter(None, axis)) for axis in zip(*given, strict=True)]
                dims[out] = [names.pop() if len(names) == 1 else None for names in found]
            elif given and isinstance(op, DimShuffle):
                dims[out] = [None if k == "x" else given[0][k] for k in op.new_order]
            elif given and isinstance(op, CAReduce) and op.axis is not None:
                dims[out] = [dim for k, dim in enumerate(given[0]) if k not in op.axis]
        return tuple(root.type.dims if hasattr(root.type, "dims") else dims.get(root, ()))

    def value_of(self, name: str) -> Array:
        """The contents of a data container."""
        var = self.data[name]
        return (
            var.data if isinstance(var, Constant) and var not in self.shared else self.shared[var]
        )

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
            raise InvalidModelError(f"No column is named after a pm.Data. {self._containers()}")
        for name, column in found.items():
            if column.ndim < self.data[name].ndim and len(column):  # a list in each cell
                found[name] = column.tolist()
        return found

    def with_data(
        self, data: Mapping[str, Any], coords: Mapping[str, Any] | None = None, borrow: bool = False
    ) -> Snapshot:
        """The snapshot that `pm.set_data` would lead to. Data are copied unless borrowed."""
        other = copy.copy(self)
        other.shared, other.coords = dict(self.shared), dict(self.coords)
        coords = dict(coords or {})
        if unknown := [dim for dim in coords if dim not in self.lengths]:
            raise InvalidModelError(
                f"The model has no dimension {quoted(unknown)}. "
                f"It has {quoted(self.lengths) or 'none'}."
            )
        labels = {dim: _like(self.coords.get(dim, ()), tuple(new)) for dim, new in coords.items()}
        lengths = {dim: (len(v), f"its coords have {len(v)}") for dim, v in labels.items()}
        for name, given in data.items():
            container = self._container(name)
            value = other.shared[container] = self._converted(
                name, self._aligned(name, given, self.coords | labels), borrow
            )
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
        for dim in set().union(*self.relabelled(other)) & set(labels) & set(self.coords):
            # Containers that were not given follow their labels, or are left with no entries.
            places = pd.Index(self.coords[dim], tupleize_cols=False).get_indexer_for(labels[dim])
            for name, var in self.data.items():
                if name not in data and var in self.shared and dim in self.dims_of(name):
                    axis, values = self.dims_of(name).index(dim), other.shared[var]
                    known = (places >= 0).all() and values.shape[axis] == len(self.coords[dim])
                    other.shared[var] = values.take(places[: None if known else 0], axis)
        return other

    def relabelled(self, other: Snapshot) -> tuple[set[str], set[str]]:
        """The unknowns' dims that gain labels at the end there, and that change otherwise."""
        appended, reordered = set[str](), set[str]()
        for dim in {dim for rv in self.free for dim in self.dims_of(rv.name) if dim}:
            old, new = self.coords.get(dim), other.coords.get(dim)
            if old is None or new is None:
                if self.shared.get(self.lengths[dim]) != other.shared.get(self.lengths[dim]):
                    appended.add(dim)
            elif old is not new and tuple(old) != tuple(new):
                (appended if tuple(old) == tuple(new)[: len(old)] else reordered).add(dim)
        return appended, reordered

    def _containers(self) -> str:
        if self.data:
            return f"The model has {quoted(self.data)}."
        if self.attributes:
            return "A Bambi model has none: use its own predict(idata, data=...)."
        return "The model has none: wrap the data in pm.Data."

    def _container(self, name: str) -> Variable:
        if self.data.get(name) not in self.shared:
            raise InvalidModelError(f"There is no pm.Data called '{name}'. {self._containers()}")
        return self.data[name]

    def is_index(self, name: str) -> bool:
        steps = ancestors([*self.observed, *self.deterministics])
        lookups = (v.owner for v in steps if v.owner and isinstance(v.owner.op, AdvancedSubtensor))
        return any(self.data[name] in node.inputs[1:] for node in lookups)

    def _aligned(self, name: str, given: Any, coords: Mapping[str, Any]) -> Any:
        """A pandas or xarray object that carries a dimension's names, put in their order.

        Rows keep their order, since they must stay beside those of the other containers.
        """
        dims = self.dims_of(name)
        if isinstance(given, xr.DataArray):
            given = given.transpose(*dims) if set(given.dims) == set(dims) else given
            indexes = [given.indexes.get(dim) for dim in given.dims]
        else:
            indexes = given.axes if isinstance(given, pd.Series | pd.DataFrame) else []
        rows = {dim for rv in self.observed for dim in self.dims_of(rv.name)[:1]}
        for axis, (dim, own) in enumerate(zip(dims, indexes, strict=False)):
            if own is None or own.dtype.kind in "iu" or not dim or dim in rows or dim not in coords:
                continue
            if not axis and not any(dim in self.dims_of(rv.name) for rv in self.free):
                continue
            wanted = pd.Index(coords[dim], tupleize_cols=False)
            if axis and set(own) != set(wanted) and not set(own).isdisjoint(wanted):
                odd = [f"has no column {quoted([k])}" for k in wanted if k not in own]
                odd += [f"has the extra column {quoted([k])}" for k in own if k not in wanted]
                raise InvalidModelError(
                    f"'{name}' {odd[0]}. Its columns are the labels of '{dim}'."
                )
            if len(own) != len(wanted) or not own.is_unique:
                continue
            places = pd.Index(list(own), tupleize_cols=False).get_indexer(wanted)
            if ((places < 0) | (places == np.arange(len(places)))).all():
                continue
            if (places < 0).any():
                raise InvalidModelError(
                    f"'{name}' has the labels {quoted(map(str, own))} along '{dim}', where the "
                    f"model has {quoted(map(str, wanted))}. Pass those, or a plain array."
                )
            labelled = isinstance(given, xr.DataArray)
            given = given.isel({given.dims[axis]: places}) if labelled else given.take(places, axis)
        return given

    def _converted(self, name: str, given: Any, borrow: bool) -> Array:
        """New contents for a container, of its own kind and number of axes."""
        old = np.asarray(self.value_of(name))
        try:
            kinds = (
                given.dtypes if isinstance(given, pd.DataFrame) else [getattr(given, "dtype", 0)]
            )
            if any(getattr(kind, "kind", "") in ("M", "m") for kind in kinds):
                raise TypeError("convert its dates to the units that the model was built with")
            if isinstance(given, pd.Series | pd.DataFrame):
                given = given.to_numpy(float, na_value=np.nan)
            value = np.ma.filled(
                np.array(given, float, subok=True, copy=None if borrow else True), np.nan
            )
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
                "Drop rows whose index is missing, or build a measurement's container with floats."
            )
        if (value == -1).any() and old.min(initial=0) >= 0 and self.is_index(name):
            raise InvalidModelError(
                f"'{name}' is an index and has -1, which is how pandas codes a category that it "
                "has not seen. Give each new group an index of its own, and a label in coords=."
            )
        return value.astype(bool if old.dtype.kind == "b" else np.int64)
