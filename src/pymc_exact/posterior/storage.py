"""The saved file: the data or compressed rows of a fit, and checks on its model.

The format is described in docs/updating.md. Nothing in a file is ever executed.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr

from pymc_exact.detector.equations import Equations, Share
from pymc_exact.detector.expr import Expr, Program
from pymc_exact.detector.reading import Reading
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.detector.table import Table
from pymc_exact.errors import InvalidModelError, SolveError, quoted
from pymc_exact.files import PathLike, atomically
from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.rows import Rows
from pymc_exact.posterior import saved_labels
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.problem import Problem
from pymc_exact.version import __version__

FORMAT = "pymc-exact posterior"
VERSION = 1
_PROBES = 6


def _probe(
    problem: Problem, values: dict[str, Array], count: int, streamed: bool
) -> dict[str, Array]:
    """Numbers that differ between models, and do not depend on how one is solved."""
    nodes = problem.at(values, count, 1e-9)
    mean, equations = nodes.conditional.mean(), problem.equations
    means = [equations.reader(k)(nodes.table, mean)[0].ravel() for k in sorted(equations.slots)]
    # A streamed fit keeps a few rows of data, on which its likelihood can be compared.
    x = np.ones((equations.size, count))
    for name, slots in equations.slots.items():
        x[slots.ravel()] = np.cos(sum(name.encode()) + np.arange(slots.size))[:, None]
    declared = [
        share.log_factor(nodes.table)
        - sum((nodes.table[r.weight] * r(nodes.table, x) ** 2).sum(axis=0) for r in share.rows) / 2
        for share in (problem.declared.values() if streamed else ())
    ]
    return {
        "example": sum(declared, np.zeros(count)),
        "log_prior": problem.space.log_prior(values, count),
        "log_likelihood": problem.log_likelihood(nodes),
        "mean": np.concatenate([np.zeros(0), *means]),
    }


def _variables(reading: Reading) -> dict[str, Any]:
    """Each variable's distribution and, for an unknown, its shape."""
    shapes = {name: list(unknown.value.shape) for name, unknown in reading.unknowns.items()}
    return {d.name: [d.role, shapes.get(d.name)] for d in reading.densities}


def save(fit: Fit, streamed: frozenset[str], path: PathLike) -> None:
    problem, rule = fit.problem, fit.rule
    reading = problem.reading
    snapshot, labels = reading.snapshot, Labels(reading.snapshot)
    # Probes near the mode and some way out.
    order = np.argsort(-rule.log_weight)
    near = order[rule.log_weight[order] > rule.log_weight.max() - 8]
    at = near[np.unique(np.linspace(0, len(near) - 1, _PROBES).astype(int))]
    values = problem.space(rule.u[at], rule.state[at])[0]
    containers = [name for name, var in snapshot.data.items() if var in snapshot.shared]
    header: dict[str, Any] = {
        "variables": _variables(reading),
        "slots": list(problem.equations.slots),
        "data": containers,
        "coords": list(snapshot.coords),
        "labels": {},
        "hyperparameters": list(values),
        "streamed": sorted(streamed),
        "tolerance": fit.asked,
    }
    arrays = {f"check_{k}": v for k, v in _probe(problem, values, len(at), bool(streamed)).items()}
    arrays |= {f"data_{k}": snapshot.value_of(name) for k, name in enumerate(containers)}
    arrays |= {f"probe_{k}": value for k, value in enumerate(values.values())}
    for k, (dim, coord) in enumerate(snapshot.coords.items()):
        index = labels.index(dim, len(coord)).to_numpy()
        arrays[f"coords_{k}"] = np.array(list(map(str, index))) if index.dtype == object else index
        if index.dtype.kind in "OMm" and not all(isinstance(label, str) for label in coord):
            header["labels"][dim] = list(map(saved_labels.encode, coord))
    if streamed:
        observed = [rv.name for rv in snapshot.observed]
        shares = {name: problem.shares[name].compressed() for name in observed}
        header["shares"] = {name: share.constant for name, share in shares.items()}
        arrays |= dict(_share_arrays(list(shares.values())))
        header["recipes"], arrays["signatures"] = _recipes(problem.table, shares, values, len(at))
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


def _share_arrays(shares: list[Share]) -> Iterator[tuple[str, Array]]:
    for k, share in enumerate(shares):
        yield f"share_{k}_terms", share.coefficients
        yield f"share_{k}_counts", share.counts
        for rows in share.rows:
            entries = scipy.sparse.coo_array(rows.matrix)
            yield f"share_{k}_entries", np.stack([entries.row, entries.col])
            yield f"share_{k}_values", entries.data
            yield f"share_{k}_atoms", np.stack([rows.coefficient, rows.index])
            yield f"share_{k}_weights", np.broadcast_to(rows.weight, len(rows))


def _recipes(
    table: Table, shares: dict[str, Share], values: dict[str, Array], count: int
) -> tuple[list[Any], Array]:
    """How each coefficient in use is made, and each source's values at the probes."""
    used = [s.coefficients for s in shares.values()]
    used += [a for s in shares.values() for r in s.rows for a in (r.coefficient, r.weight)]
    todo, recipes = set(np.concatenate(used).tolist()) - {0}, {}
    sources: dict[Expr, int] = {}
    while todo:
        kind, left, right = table.recipe(coefficient := todo.pop())
        if kind == "source":
            start = sources.setdefault(left, sum(source.size for source in sources))
            recipes[coefficient] = [coefficient, kind, [start, left.size], right]
        else:
            recipes[coefficient] = [coefficient, kind, left, right]
            todo |= {left, right} - {0, *recipes}
    found = [v.reshape(count, -1) for v in Program(list(sources))(values, count)]
    return sorted(recipes.values()), np.concatenate([np.zeros((count, 0)), *found], axis=1)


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


def load(path: PathLike, snapshot: Snapshot) -> tuple[Problem, float | None, frozenset[str]]:
    """The saved problem, its tolerance and its streamed containers."""
    header, arrays = _open(path)

    def mismatch(how: str) -> InvalidModelError:
        return InvalidModelError(
            f"This is not the model that {path} was saved from: {how}. Build the model as "
            "it was then."
        )

    coords: dict[str, Any] = {dim: arrays[f"coords_{k}"] for k, dim in enumerate(header["coords"])}
    labels = Labels(snapshot)
    for dim, saved in coords.items():
        own = snapshot.coords.get(dim, ())
        known = dict(zip(map(str, labels.index(dim, len(own)).to_numpy()), own, strict=True))
        plain = saved if saved.dtype.kind in "Mm" else saved.tolist()
        typed = map(saved_labels.decode, header.get("labels", {}).get(dim, plain))
        coords[dim] = [
            known.get(str(text), label) for text, label in zip(saved, typed, strict=True)
        ]
    try:
        data = {name: arrays[f"data_{k}"] for k, name in enumerate(header["data"])}
        reading = Reading(snapshot.with_data(data, coords))
        reading.structure.require()
    except SolveError as error:
        raise mismatch(str(error).split(". ")[0]) from error
    saved, found = header["variables"], _variables(reading)
    differing = [k for k in saved | found if saved.get(k) != found.get(k)]
    differing += sorted(set(header["hyperparameters"]) ^ set(reading.structure.hyperparameters))
    if differing:
        raise mismatch(f"the two differ in {quoted(differing)}")
    values = {k: arrays[f"probe_{n}"] for n, k in enumerate(header["hyperparameters"])}
    count = len(arrays["check_log_prior"])

    def carried(equations: Equations) -> dict[str, Share]:
        places = _find_coefficients(equations, header["recipes"], arrays["signatures"], values)
        if places is None:
            raise mismatch("its likelihood depends on the hyperparameters in another way")
        indices = np.concatenate([[0], *(equations.slots[k].ravel() for k in header["slots"])])
        shares = enumerate(header["shares"].items())
        return {
            name: _share(arrays, k, constant).moved(places, indices)
            for k, (name, constant) in shares
        }

    problem = Problem(reading, carried if header["streamed"] else None)
    for name, now in _probe(problem, values, count, bool(header["streamed"])).items():
        then = arrays[f"check_{name}"]
        slack = 1e-6 * (np.abs(then).max(initial=0) if name == "mean" else 1)
        if not np.allclose(now, then, rtol=1e-11, atol=slack):
            raise mismatch("its priors, its likelihood, or data outside pm.Data are different")
    return problem, header["tolerance"], frozenset(header["streamed"])


def _find_coefficients(
    equations: Equations, recipes: list[Any], signatures: Array, values: dict[str, Array]
) -> Array | None:
    """The place of each saved coefficient in the model's table, if all are there."""
    table, count = equations.table, len(signatures)
    sources = table.sources
    found = [v.reshape(count, -1) for v in Program(sources)(values, count)]
    places = np.zeros(recipes[-1][0] + 1 if recipes else 1, np.int64)
    for coefficient, kind, left, right in recipes:
        if kind != "source":
            places[coefficient] = table.derive(kind, places[[left]], places[[right]])[0]
            continue
        saved = signatures[:, left[0] : left[0] + left[1]]
        same = [v.shape == saved.shape and np.allclose(v, saved, 1e-9, 0) for v in found]
        if not any(same):
            return None
        places[coefficient] = table.source(sources[same.index(True)]).flat[right]
    return places


def _share(arrays: dict[str, Array], k: int, constant: float) -> Share:
    share = Share([], arrays[f"share_{k}_terms"], arrays[f"share_{k}_counts"], constant)
    if f"share_{k}_values" in arrays:
        atoms, weights = arrays[f"share_{k}_atoms"], arrays[f"share_{k}_weights"]
        entries = arrays[f"share_{k}_values"], tuple(arrays[f"share_{k}_entries"])
        matrix = scipy.sparse.csr_array(entries, (len(weights), atoms.shape[1]))
        dense = 8 * matrix.nnz >= np.prod(matrix.shape)
        share.rows.append(Rows(matrix.toarray() if dense else matrix, atoms[0], atoms[1], weights))
    return share
