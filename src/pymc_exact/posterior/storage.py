"""The saved file: the data or compressed rows of a fit, and checks on its model.

The format is described in docs/file-format.md. Nothing in a file is ever executed.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pymc_exact.detector import CompiledModel, MismatchError, Record, Snapshot, record, restored
from pymc_exact.errors import InvalidModelError
from pymc_exact.posterior import draws, saved_labels
from pymc_exact.posterior.fit import Fit
from pymc_exact.posterior.labels import Labels
from pymc_exact.utils.arrays import Array
from pymc_exact.utils.files import PathLike, atomically
from pymc_exact.version import __version__

FORMAT = "pymc-exact posterior"
VERSION = 1
_PROBES = 6  # values of the hyperparameters at which a model must reproduce the saved numbers


def save(fit: Fit, path: PathLike) -> None:
    snapshot, saved = fit.model.snapshot, record(fit.model, draws.probes(fit, _PROBES))
    labels, containers = Labels(snapshot.dimensions), list(snapshot.data)
    tolerance = fit.asked and float(fit.asked)
    header: dict[str, Any] = saved.header | {
        "data": containers,
        "coords": list(snapshot.coords),
        "labels": {},
        "tolerance": tolerance,
    }
    if snapshot.generated:
        header["generated"] = [rv.name for rv in snapshot.generated]
    arrays = saved.arrays | {
        f"data_{k}": snapshot.value_of(name) for k, name in enumerate(containers)
    }
    for k, (dim, coord) in enumerate(snapshot.coords.items()):
        index = labels.index(dim, len(coord)).to_numpy()
        as_text = (
            index.dtype.kind in "OMm"
        )  # netCDF has no type for most, and a short range of dates
        arrays[f"coords_{k}"] = np.array(list(map(str, index))) if as_text else index
        if as_text and not all(isinstance(label, str) for label in coord):
            header["labels"][dim] = list(map(saved_labels.encode, coord))
    dataset = xr.Dataset(
        {k: ([f"{k}_axis_{a}" for a in range(np.ndim(v))], v) for k, v in arrays.items()},
        attrs={
            "format": FORMAT,
            "format_version": VERSION,
            "written_by": f"pymc-exact {__version__}",
            "header": json.dumps(header),
        },
    )
    checked = {
        k: {"fletcher32": True}
        for k, v in arrays.items()
        if v.ndim and v.size and v.dtype.kind in "fi"
    }
    with atomically(path) as scratch:
        dataset.to_netcdf(scratch, engine="h5netcdf", encoding=checked)


def _open(path: PathLike) -> tuple[dict[str, Any], dict[str, Array]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}")
    try:
        dataset = xr.load_dataset(path, engine="h5netcdf", decode_timedelta=True)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InvalidModelError(
            f"{path} is truncated, damaged or not a netCDF file. Save the posterior again."
        ) from error
    if dataset.attrs.get("format") != FORMAT:
        raise InvalidModelError(f"{path} was not written by Posterior.save.")
    if (version := dataset.attrs["format_version"]) > VERSION:
        raise InvalidModelError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade pymc-exact."
        )
    return json.loads(dataset.attrs["header"]), {str(k): v.to_numpy() for k, v in dataset.items()}


def load(path: PathLike, snapshot: Snapshot) -> tuple[CompiledModel, float | None]:
    """The model as it was saved, and the tolerance that was asked for."""
    header, arrays = _open(path)
    snapshot = snapshot.generating(header.get("generated", ()))
    coords: dict[str, Any] = {dim: arrays[f"coords_{k}"] for k, dim in enumerate(header["coords"])}
    labels = Labels(snapshot.dimensions)
    for dim, saved in coords.items():
        own = snapshot.coords.get(dim, ())
        known = dict(zip(map(str, labels.index(dim, len(own)).to_numpy()), own, strict=True))
        plain = saved if saved.dtype.kind in "Mm" else saved.tolist()
        typed = map(saved_labels.decode, header.get("labels", {}).get(dim, plain))
        coords[dim] = [
            known.get(str(text), label) for text, label in zip(saved, typed, strict=True)
        ]
    data = {name: arrays[f"data_{k}"] for k, name in enumerate(header["data"])}
    try:
        return restored(snapshot, data, coords, Record(header, arrays)), header["tolerance"]
    except MismatchError as how:
        raise InvalidModelError(
            f"This is not the model that {path} was saved from: {how}. "
            "Build the model as it was then."
        ) from how
