"""Compressed rows merge exactly: one mechanism for updates, streams and Dask."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_exact import workers
from pymc_exact.detector import expr as ex
from pymc_exact.detector.equations import Equations, Share
from pymc_exact.detector.reading import Reading
from pymc_exact.detector.rowwise import ROWS, Lengths, Mark, Marks
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.detector.table import Table
from pymc_exact.errors import InvalidModelError, SolveError, UnsupportedModelError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.posterior import growth
from pymc_exact.posterior.problem import Evidence, Problem

_FAN_IN = 8


@dataclass(frozen=True)
class Summary:
    """Any number of batches, compressed."""

    evidence: Evidence = field(default_factory=lambda: Evidence(Table(), {}))
    example: dict[str, Array] = field(default_factory=dict)
    """One row of each container, which keeps the model readable without the rest."""


def merge(*summaries: Summary) -> Summary:
    """The summary of all their batches."""
    table, shares, example = Table(), dict[str, list[Share]](), dict[str, Array]()
    for summary in summaries:
        for name, share in summary.evidence.on(table).items():
            shares.setdefault(name, []).append(share)
        longer = {
            k: v for k, v in summary.example.items() if k not in example or not example[k].size
        }
        example |= longer
    merged = {name: Share.joined(parts).compressed() for name, parts in shares.items()}
    return Summary(Evidence(table, merged), example)


def _row_axes(snapshot: Snapshot, names: Iterable[str]) -> dict[str, int]:
    """The containers that hold rows, as opposed to a value for each group, and the axis."""
    own = {dim for rv in snapshot.free for dim in snapshot.dims.get(rv.name, ())} - {None}
    rows = {snapshot.dims[rv.name][0] for rv in snapshot.observed if snapshot.dims.get(rv.name)}
    responses = set(ancestors([snapshot.values[rv] for rv in snapshot.observed]))
    axes = {}
    for name in names:
        dims = snapshot.dims.get(name, ())
        axis = next((k for k, dim in enumerate(dims) if dim and dim in rows), 0)
        by_group = (
            dims[axis : axis + 1] and dims[axis] in own and snapshot.data[name] not in responses
        )
        if snapshot.data[name].ndim and not by_group:
            axes[name] = axis
    return axes


def _prove(
    snapshot: Snapshot, axes: dict[str, int], grown: set[str]
) -> tuple[list[Variable], Marks]:
    """The observed variables that the batch touches, all proven to add up by rows."""
    marked: dict[Variable, Mark] = {}
    for var in (*snapshot.free, *snapshot.data.values()):
        dims = [*snapshot.dims.get(var.name, ()), *[None] * var.ndim][: var.ndim]
        marks = [f"the labels of '{dim}'" if dim in grown else None for dim in dims]
        if var.name in axes:
            marks[axes[var.name]] = ROWS
        if any(marks):
            marked[var] = tuple(marks)
            for dim, mark in zip(dims, marks, strict=True):
                if dim and mark:
                    marked[snapshot.lengths[dim]] = Lengths((mark,))
    rows = {var for var, mark in marked.items() if ROWS in getattr(mark, "marks", mark)}
    for var in (*snapshot.free, *snapshot.potentials):
        if rows.intersection(ancestors(var.owner.inputs, snapshot.free)):
            raise UnsupportedModelError(
                f"'{var.name}' depends on the rows of {quoted(axes)}, so batches do not add "
                "up. Only observed variables may. Solve with all the rows at once."
            )
    touched = [
        rv
        for rv in snapshot.observed
        if rows.intersection(ancestors([*rv.owner.inputs, snapshot.values[rv]], snapshot.free))
    ]
    marks = Marks(snapshot, marked)
    for rv in touched:
        marks.check(rv)
    return touched, marks


def compress(base: Reading, data: Any, grown: set[str] = set()) -> Summary:  # noqa: B006
    """One batch, in the layout of `base`."""
    data = base.snapshot.columns(data)
    snapshot = base.snapshot.with_data(data)
    axes = _row_axes(snapshot, data)
    lengths = {name: snapshot.value_of(name).shape[axis] for name, axis in axes.items()}
    touched, marks = _prove(snapshot, axes, grown)
    if not touched:
        raise InvalidModelError(f"No observed variable has its rows in {quoted(data) or 'it'}.")
    for rv in touched:
        used = set(ancestors([rv, snapshot.values[rv]], snapshot.free))
        own = {k: n for k, n in lengths.items() if snapshot.data[k] in used}
        if len(set(own.values())) > 1:
            listed = ", ".join(f"'{name}' has {n}" for name, n in own.items())
            raise InvalidModelError(f"The columns differ in their number of rows: {listed}.")
    for name in axes:
        values, old = snapshot.value_of(name), base.snapshot.value_of(name)
        if not np.isfinite(values.sum()) and not np.isfinite(values).all():
            raise InvalidModelError(f"The column '{name}' has NaN or infinity. Drop those rows.")
        if (
            np.delete(values.shape, axes[name]).tolist()
            != np.delete(old.shape, axes[name]).tolist()
        ):
            raise InvalidModelError(
                f"The column '{name}' has shape {values.shape}, which does not fit {old.shape}."
            )
    reading = Reading(snapshot)
    reading.read_like(base, [(rv, "likelihood") for rv in touched])
    equations = Equations(reading, substitute=False)
    shares = equations.shares(reading.densities)
    by_row = {
        reading.tracer.known.get(var)
        for var in marks.by_row()
        if ex.symbolic(reading.tracer.known.get(var))
    }
    for source in equations.table.sources:
        if by_row.intersection(ex.ancestry([source])) or any(d.opaque for d in reading.densities):
            raise UnsupportedModelError(
                f"The rows of {quoted(rv.name for rv in touched)} cannot be compressed, because "
                f"each involves {quoted(reading.names(source.deps))} in its own nonlinear way. "
                "Solve with all the rows at once."
            )
    evidence = Evidence(
        equations.table, {rv.name: s.compressed() for rv, s in zip(touched, shares, strict=True)}
    )
    example = {
        k: snapshot.value_of(k).take(range(min(1, lengths[k])), axis) for k, axis in axes.items()
    }
    return Summary(evidence, example)


def assemble(snapshot: Snapshot, summary: Summary) -> Problem:
    """The model, with a summary in place of the rows of the variables that it covers."""
    reading = Reading(snapshot.with_data(summary.example))
    reading.structure.require()
    return Problem(reading, lambda equations: summary.evidence.on(equations.table))


def update(
    old: Problem, streamed: frozenset[str], data: Any, coords: Mapping[str, Any] | None
) -> tuple[Problem, frozenset[str]]:
    """The old evidence and a further batch, under the priors that the new coords give."""
    fitted = old.reading
    data = fitted.snapshot.columns(data)
    whole = fitted.snapshot.with_data(data, coords)
    axes = _row_axes(whole, data)
    base = Reading(whole)
    base.require_shapes()
    base.proof = fitted.proof
    _prove(whole, axes, set())
    moved = growth.positions(fitted, base)
    growth.require_growable(fitted, moved)
    grown = {
        dim
        for name in moved
        for dim in whole.dims.get(name, ())
        if tuple(whole.coords.get(dim, ())) != tuple(fitted.snapshot.coords.get(dim, [None]))
    }
    _require_same_settings(fitted, base, [name for name in data if name not in axes])
    if not data and not moved:
        return old, streamed
    batch = compress(base, {name: data[name] for name in axes}, grown)
    places = growth.indices(old.equations, Equations(base, substitute=False), moved)
    before, table = old.evidence(), Table()
    observed = {rv.name for rv in whole.observed}
    kept = {
        k: v
        for k, v in before.on(table, places).items()
        if k in batch.evidence.shares or (k in observed and streamed)
    }
    example = {
        name: fitted.snapshot.value_of(name).take(
            range(min(1, fitted.snapshot.value_of(name).shape[axis])), axis
        )
        for name, axis in axes.items()
    }
    if moved:
        example = {}
    summary = merge(batch, Summary(Evidence(table, kept), example))
    return assemble(whole, summary), streamed.union(axes)


def _require_same_settings(fitted: Reading, new: Reading, names: list[str]) -> None:
    """A container that does not hold rows may only gain entries for new labels."""
    for name in names:
        before, after = fitted.snapshot.value_of(name), new.snapshot.value_of(name)
        dims = [*fitted.snapshot.dims.get(name, ()), *[None] * before.ndim]
        pairs = zip(dims, zip(before.shape, after.shape, strict=True), strict=False)
        places = [growth.along(fitted, new, dim, lengths) for dim, lengths in pairs]
        if not np.array_equal(after[np.ix_(*places)], before):
            raise InvalidModelError(
                f"'{name}' does not hold rows, and the earlier rows were fitted with its "
                "earlier values. Keep those, or solve anew."
            )


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except SolveError as error:
        raise type(error)(f"Batch {number}: {error}") from None


def _compress_numbered(
    snapshot: Snapshot, bases: dict[frozenset[str], Reading], number: int, batch: Any
) -> Summary:
    """`bases` remembers the model as read for each set of columns."""
    with _naming(number), np.errstate(all="ignore"):
        data = snapshot.columns(batch)
        if (key := frozenset(data)) not in bases:
            # The containers' present rows are only placeholders, so they are not read.
            given = snapshot.with_data(data)
            axes = _row_axes(snapshot, data)
            _prove(given, axes, set())
            empty = {k: snapshot.value_of(k).take([], axis) for k, axis in axes.items()}
            base = Reading(snapshot.with_data(empty))
            base.structure.require()
            bases[key] = base
        settings = {k: v for k, v in data.items() if k not in _row_axes(snapshot, data)}
        if settings:
            _require_same_settings(
                bases[key], Reading(snapshot.with_data(settings)), list(settings)
            )
        return compress(bases[key], data)


def stream(snapshot: Snapshot, batches: Any) -> tuple[Problem, frozenset[str]]:
    """All the batches, in place of the rows that the containers hold."""
    one = functools.partial(_compress_numbered, snapshot, {})
    if hasattr(batches, "to_delayed"):
        summary = _with_dask(one, batches, snapshot)
    else:
        if isinstance(batches, Mapping) or hasattr(batches, "columns"):
            batches = [batches]
        pending: list[Summary] = []
        total = len(batches) if hasattr(batches, "__len__") else None
        for number, batch in enumerate(batches):
            pending.append(one(number, batch))
            pending = [merge(*pending)] if len(pending) > _FAN_IN else pending
            workers.report(number + 1, total)
        summary = merge(*pending)
    if not summary.example:
        raise InvalidModelError("There are no batches. Pass at least one, even if it is empty.")
    return assemble(snapshot, summary), frozenset(summary.example)


def _with_dask(one: Any, frame: Any, snapshot: Snapshot) -> Summary:
    """Compress each partition where it lives, and merge in a tree."""
    import dask

    named = list(snapshot.columns(frame._meta))
    task = dask.delayed(one, traverse=False)
    level = [task(number, part) for number, part in enumerate(frame[named].to_delayed())]
    while len(level) > 1:
        level = [dask.delayed(merge)(*level[at]) for at in workers.pieces(len(level), _FAN_IN)]
    return level[0].compute()
