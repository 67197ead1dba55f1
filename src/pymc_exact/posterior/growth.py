"""Where fitted unknowns lie among a model's unknowns once new coords have added some."""

import numpy as np
import pandas as pd

from pymc_exact.detector.equations import Equations
from pymc_exact.detector.reading import Reading
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted
from pymc_exact.gaussian.arrays import Array


def along(part: Reading, whole: Reading, dim: str | None, lengths: tuple[int, int]) -> Array:
    """The place of each of one reading's labels of a dimension among another's."""
    few, many = (reading.snapshot.coords.get(dim) for reading in (part, whole))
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


def positions(part: Reading, whole: Reading) -> dict[str, Array]:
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


def require_growable(fitted: Reading, moved: dict[str, Array]) -> None:
    """Only unconstrained Gaussian variables can gain or reorder elements."""
    for name in moved:
        unknown = fitted.unknowns[name]
        if unknown.zero_sum or not unknown.bit & fitted.proof.gaussian:
            kind = "sums to zero" if unknown.zero_sum else "is a hyperparameter"
            raise UnsupportedModelError(
                f"The new coords change the elements of '{name}', which {kind} and so "
                "cannot gain any. Declare all its levels when building the model."
            )


def indices(old: Equations, new: Equations, moved: dict[str, Array]) -> Array:
    """The new index of each old one."""
    places = np.zeros(old.size, np.int64)
    for name, slots in old.slots.items():
        places[slots] = new.slots[name].ravel()[moved[name]] if name in moved else new.slots[name]
    return places
