"""What a saved file keeps of a model: numbers that identify it, and any compressed rows."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.factor_graph import FactorGraph
from pymc_exact.detector.graph import Expr, Program
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.errors import InvalidModelError, SolveError, quoted
from pymc_exact.gaussian.rows import Rows
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils.arrays import Array

_SAME = 1e-9  # the relative difference within which two functions of θ are taken for one


class MismatchError(InvalidModelError):
    """A model is not the one that was saved. The message says how."""


@dataclass(frozen=True)
class Record:
    """The entries of a file's header, and its arrays."""

    header: dict[str, Any]
    arrays: dict[str, Array]


def _checks(model: CompiledModel, values: dict[str, Array], count: int) -> dict[str, Array]:
    """Numbers that differ between models, and do not depend on how one is solved."""
    joint, layout = model.joint, model.joint.layout
    table, conditional = joint.condition(values, count)
    mean = conditional.mean()
    means = [layout.reader(name)(values, mean)[0].ravel() for name in sorted(layout.slots)]
    # A streamed fit keeps a few rows of data, on which its likelihood can be compared.
    x = np.ones((layout.size, count))
    for name, slots in layout.slots.items():
        x[slots.ravel()] = np.cos(sum(name.encode()) + np.arange(slots.size))[:, None]
    declared = [
        f.log_density(table, x) for f in (joint.declared.values() if model.streamed else ())
    ]
    return {
        "example": sum(declared, np.zeros(count)),
        "log_prior": joint.log_prior(values, count),
        "log_likelihood": joint.total.log_terms(table) + conditional.log_mass,
        "mean": np.concatenate([np.zeros(0), *means]),
    }


def _variables(graph: FactorGraph) -> dict[str, Any]:
    """Each variable's role and, for an unknown, its shape."""
    shapes = {name: list(unknown.value.shape) for name, unknown in graph.unknowns.items()}
    return {d.name: [d.role, shapes.get(d.name)] for d in graph.densities}


def record(model: CompiledModel, values: dict[str, Array]) -> Record:
    """`values` has a few likely values of each variable that is not Gaussian: the *probes*."""
    joint, count = model.joint, max([len(v) for v in values.values()], default=1)
    header: dict[str, Any] = {
        "variables": _variables(model.graph),
        "slots": list(joint.layout.slots),
        "hyperparameters": list(values),
        "streamed": sorted(model.streamed),
    }
    arrays = {f"check_{k}": v for k, v in _checks(model, values, count).items()}
    arrays |= {f"probe_{k}": value for k, value in enumerate(values.values())}
    if model.streamed:
        factors = {name: joint.factors[name].compressed() for name in model.observed}
        header["shares"] = {name: factor.constant for name, factor in factors.items()}
        arrays |= dict(_factor_arrays(factors.values()))
        header["recipes"], arrays["signatures"] = _recipes(
            joint.table, factors.values(), values, count
        )
    return Record(header, arrays)


def _factor_arrays(factors: Collection[GaussianFactor]) -> Iterator[tuple[str, Array]]:
    for k, factor in enumerate(factors):
        yield f"share_{k}_terms", factor.coefficients
        yield f"share_{k}_counts", factor.counts
        for rows in factor.rows:
            entries = scipy.sparse.coo_array(rows.matrix)
            yield f"share_{k}_entries", np.stack([entries.row, entries.col])
            yield f"share_{k}_values", entries.data
            yield f"share_{k}_atoms", np.stack([rows.coefficient, rows.index])
            yield f"share_{k}_weights", np.broadcast_to(rows.weight, len(rows))


def _recipes(
    table: Coefficients, factors: Collection[GaussianFactor], values: dict[str, Array], count: int
) -> tuple[list[Any], Array]:
    """How each coefficient in use is made, and each source's values at the probes."""
    used = [factor.numbers() for factor in factors]
    todo, recipes = set(np.concatenate(used).tolist()) - {0}, {}
    sources: dict[Expr, int] = {}
    while todo:
        kind, left, right = table.recipe(coefficient := todo.pop())
        if kind == "source":
            start = sources[left] if left in sources else sum(source.size for source in sources)
            sources[left] = start
            recipes[coefficient] = [coefficient, kind, [start, left.size], right]
        else:
            recipes[coefficient] = [coefficient, kind, left, right]
            todo |= {left, right} - {0, *recipes}
    found = [v.reshape(count, -1) for v in Program(list(sources))(values, count)]
    return sorted(recipes.values()), np.concatenate([np.zeros((count, 0)), *found], axis=1)


def restored(
    snapshot: Snapshot, data: Mapping[str, Array], coords: Mapping[str, Any], saved: Record
) -> CompiledModel:
    """The model with the saved data and rows, if it reproduces the saved numbers."""
    header, arrays = saved.header, saved.arrays
    names = header["hyperparameters"]
    try:
        # A release may find a variable Gaussian that the one which saved the file did not.
        graph = FactorGraph(snapshot.with_data(data, coords), held=names)
        if graph.read():
            CompiledModel(graph).structure.require()
    except SolveError as error:
        raise MismatchError(str(error).split(". ")[0]) from error
    before, now = header["variables"], _variables(graph)
    differing = [k for k in before | now if before.get(k) != now.get(k)]
    if differing := differing + sorted(set(names) ^ {h.name for h in graph.hyperparameters}):
        raise MismatchError(f"the two differ in {quoted(differing)}")
    values = {name: arrays[f"probe_{k}"] for k, name in enumerate(names)}

    def carried(layout: Layout) -> dict[str, GaussianFactor]:
        places = _find_coefficients(layout.table, header["recipes"], arrays["signatures"], values)
        indices = np.concatenate([[0], *(layout.slots[k].ravel() for k in header["slots"])])
        found = {}
        for k, (name, constant) in enumerate(header["shares"].items()):
            factor = _factor(arrays, k, constant)
            if (places[factor.numbers()] >= 0).all():
                found[name] = factor.renumbered(places.take, indices.take)
            elif not model.keeps_rows(name):
                raise MismatchError("its likelihood depends on the hyperparameters in another way")
        return found

    model = CompiledModel(
        graph, carried if header["streamed"] else None, frozenset(header["streamed"])
    )
    for name, found in _checks(model, values, len(arrays["check_log_prior"])).items():
        then = arrays[f"check_{name}"]
        slack = 1e-6 * (np.abs(then).max(initial=0) if name == "mean" else 1)
        if not np.allclose(found, then, rtol=1e-11, atol=slack, equal_nan=True):
            raise MismatchError("its priors, its likelihood, or data outside pm.Data are different")
    return model.checked()


def _find_coefficients(
    table: Coefficients, recipes: list[Any], signatures: Array, values: dict[str, Array]
) -> Array:
    """The place of each saved coefficient in the model's table, or -1."""
    count, sources = len(signatures), table.sources
    found = [v.reshape(count, -1) for v in Program(sources)(values, count)]
    matches: dict[tuple[int, int], Array] = {}
    places = np.zeros(recipes[-1][0] + 1 if recipes else 1, np.int64)
    for coefficient, kind, left, right in recipes:
        if kind != "source":
            known = min(places[left], places[right]) >= 0
            places[coefficient] = (
                table.derive(kind, places[[left]], places[[right]])[0] if known else -1
            )
            continue
        if (key := tuple(left)) not in matches:
            matches[key] = _matching(
                signatures[:, left[0] : sum(left)], found, list(map(table.source, sources))
            )
        places[coefficient] = matches[key][right]
    return places


def _matching(saved: Array, found: list[Array], numbers: list[Array]) -> Array:
    """The coefficients with these values at the probes: a whole source, or else single elements."""
    for values, own in zip(found, numbers, strict=True):
        if values.shape == saved.shape and np.allclose(values, saved, _SAME, 0):
            return own.ravel()
    if not found:
        return np.full(saved.shape[1], -1)
    values = np.hstack(found)
    order = values.sum(axis=0).argsort()
    totals = values.sum(axis=0)[order]
    nearest = order[((totals[1:] + totals[:-1]) / 2).searchsorted(saved.sum(axis=0))]
    same = np.isclose(values[:, nearest], saved, _SAME, 0).all(axis=0)
    return np.where(same, np.concatenate([own.ravel() for own in numbers])[nearest], -1)


def _factor(arrays: dict[str, Array], k: int, constant: float) -> GaussianFactor:
    rows = []
    if f"share_{k}_values" in arrays:
        (coefficient, index), weights = arrays[f"share_{k}_atoms"], arrays[f"share_{k}_weights"]
        entries = arrays[f"share_{k}_values"], tuple(arrays[f"share_{k}_entries"])
        matrix = scipy.sparse.csr_array(entries, (len(weights), len(index)))
        dense = 8 * matrix.nnz >= np.prod(matrix.shape)
        rows.append(Rows(matrix.toarray() if dense else matrix, coefficient, index, weights))
    return GaussianFactor(rows, arrays[f"share_{k}_terms"], arrays[f"share_{k}_counts"], constant)
