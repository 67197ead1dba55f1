"""Where fitted unknowns lie among a model's unknowns once new coords have added some."""

import math

import numpy as np
import pandas as pd

from pymc_exact.detector.factor_graph import FactorGraph
from pymc_exact.detector.graph import Value, gather
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted
from pymc_exact.utils.arrays import Array


def along(
    part: FactorGraph, whole: FactorGraph, dim: str | None, lengths: tuple[int, int]
) -> Array:
    """The place of each of one reading's labels of a dimension among another's."""
    few, many = (graph.snapshot.coords.get(dim) for graph in (part, whole))
    if few is None and lengths[0] <= lengths[1]:
        return np.arange(lengths[0])
    if few is None or many is None:
        raise InvalidModelError(
            f"The new data change the length of dimension '{dim}', along which there are "
            f"unknowns, from {lengths[0]} to {lengths[1]}. Pass its labels in coords=."
        )
    if few is many or tuple(few) == tuple(many):
        return np.arange(lengths[0])
    labels = pd.Index(many, tupleize_cols=False)
    if not labels.is_unique:
        raise InvalidModelError(f"The labels of dimension '{dim}' must be distinct.")
    places = labels.get_indexer(pd.Index(few, tupleize_cols=False))
    if (places < 0).any():
        lost = quoted(str(label) for label, k in zip(few, places, strict=True) if k < 0)
        raise InvalidModelError(
            f"The coords of '{dim}' must keep the fitted labels, but lack {lost}."
        )
    return places


def positions(part: FactorGraph, whole: FactorGraph) -> dict[str, Array]:
    """For each unknown that differs, its elements' flat positions in the larger one."""
    found = {}
    for name, unknown in part.unknowns.items():
        shape, larger = unknown.value.shape, whole.unknowns[name].value.shape
        axes = [
            along(part, whole, dim or f"{name}_dim_{k}", (shape[k], larger[k]))
            for k, dim in enumerate(part.snapshot.dims_of(name))
        ]
        if shape != larger or any((at != np.arange(len(at))).any() for at in axes):
            found[name] = np.ravel_multi_index(np.ix_(*axes), larger)
    return found


def require_growable(fitted: FactorGraph, whole: FactorGraph, moved: dict[str, Array]) -> None:
    """A variable cannot gain or reorder elements that a constraint ties together."""
    tied = {h.name: h.tied_axes for h in fitted.hyperparameters}
    for name, at in moved.items():
        old, new = fitted.unknowns[name], whole.unknowns[name].value.shape
        depth = old.value.ndim - tied.get(name, 0)
        core = np.arange(math.prod(new[depth:])).reshape(new[depth:])
        kept = old.value.shape[depth:] == new[depth:] and (at % core.size == core).all()
        if old.zero_sum or not kept:
            kind = (
                "sums to zero"
                if old.zero_sum
                else "is a hyperparameter whose elements are tied together,"
            )
            raise UnsupportedModelError(
                f"The new coords change the elements of '{name}', which {kind} and so "
                "cannot gain any. Declare all its levels when building the model."
            )


def inputs(whole: FactorGraph, moved: dict[str, Array]) -> dict[str, Value]:
    """Each variable that has gained elements, as it was, in terms of the larger one."""
    return {name: gather([whole.unknowns[name].value], at) for name, at in moved.items()}


def indices(old: Layout, new: Layout, moved: dict[str, Array]) -> Array:
    """The new index of each old one."""
    places = np.zeros(old.size, np.int64)
    for name, slots in old.slots.items():
        places[slots] = new.slots[name].ravel()[moved[name]] if name in moved else new.slots[name]
    return places
