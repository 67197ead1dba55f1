"""One batch of rows, proven to add up and then compressed; and the merging of batches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

import pymc_exact.detector.graph as gr
from pymc_exact.detector.analysis import reindex, relabelling
from pymc_exact.detector.analysis.axes import AxisSeparability
from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.factor_graph import FactorGraph
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.joint import Statistics
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.errors import InvalidModelError, SolveError, UnsupportedModelError, quoted
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils.arrays import Array

EXAMPLE_ROWS = 8  # kept of each container, so that a saved file can check its model


@dataclass(frozen=True)
class Compressed:
    """Any number of batches, compressed."""

    statistics: Statistics
    example: dict[str, Array]
    """A few rows of each container, which keep the model readable without the rest."""

    def model(self, snapshot: Snapshot, streamed: frozenset[str]) -> CompiledModel:
        """The model, with this in place of the rows of the variables that it covers."""
        graph = FactorGraph(snapshot.with_data(self.example))
        return CompiledModel(
            graph, lambda layout: self.statistics.on(layout.table), streamed
        ).checked()


def merge(*batches: Compressed) -> Compressed:
    """The sufficient statistics of them all."""
    table, factors, example = Coefficients(), dict[str, list[GaussianFactor]](), dict[str, Array]()
    for batch in batches:
        for name, factor in batch.statistics.on(table).items():
            factors.setdefault(name, []).append(factor)
        example |= {
            k: v for k, v in batch.example.items() if k not in example or v.size > example[k].size
        }
    merged = {name: GaussianFactor.product(parts).compressed() for name, parts in factors.items()}
    return Compressed(Statistics(table, merged), example)


class Batch:
    """New contents for some containers, and the observed variables that they touch."""

    def __init__(
        self,
        before: Snapshot,
        data: Any,
        coords: Mapping[str, Any] | None = None,
        borrow: bool = False,
    ) -> None:
        self.before, self.data = before, before.columns(data)
        self.snapshot = snapshot = before.with_data(self.data, coords, borrow)
        self.axes = _row_axes(snapshot, self.data)
        rows = {snapshot.data[name] for name in self.axes}
        rows |= {snapshot.lengths[dim] for dim in self._row_dims()}
        for var in (*snapshot.free, *snapshot.potentials):
            if rows.intersection(ancestors(var.owner.inputs, snapshot.free)):
                raise UnsupportedModelError(
                    f"'{var.name}' depends on the rows of {quoted(self.axes)}, so batches do not "
                    "add up. Only observed variables may. Solve with all the rows at once."
                )
        self.touched = [rv for rv in snapshot.observed if rows & self._sources(rv)]
        if not self.touched:
            raise InvalidModelError(
                f"No observed variable has its rows in {quoted(self.data) or 'an empty dict'}. "
                f"The containers are {quoted(snapshot.data) or 'none'}."
            )

    def _row_dims(self) -> list[str]:
        dims = [self.snapshot.dims_of(name)[axis] for name, axis in self.axes.items()]
        return [dim for dim in dims if dim]

    def _sources(self, rv: Variable) -> set[Variable]:
        return set(ancestors([*rv.owner.inputs, self.snapshot.values[rv]], self.snapshot.free))

    def first_rows(self, snapshot: Snapshot, count: int) -> dict[str, Array]:
        """The start of each of this batch's row containers in some snapshot."""
        values = {name: snapshot.value_of(name) for name in self.axes}
        return {
            k: v.take(range(v.shape[self.axes[k]])[:count], self.axes[k]) for k, v in values.items()
        }

    def prove(self) -> AxisSeparability:
        """Refuse unless the rows add up, and earlier rows survive any change of labels."""
        appended, reordered = self.before.relabelled(self.snapshot)
        remedy = "Compute such columns before passing them in, or solve with all the rows at once."
        wording = "The batches of '{}' do not add up, because", remedy
        if reordered:
            wording = "'{}' cannot be updated under these coords, because", relabelling.IN_ORDER
        snapshot = self.snapshot
        marks = AxisSeparability(
            snapshot, appended | reordered, self.axes, self.data, wording, appended
        )
        for rv in snapshot.observed:
            if rv in self.touched:
                marks.check(rv)
            elif appended or reordered:
                marks.check_parameters(rv, with_values=True)
        if reordered:
            moved = AxisSeparability(snapshot, reordered, {}, self.data, wording)
            for var in (*snapshot.free, *snapshot.potentials, *snapshot.deterministics):
                moved.check_parameters(var, with_values=True)
        return marks

    def require_same_settings(self, old: FactorGraph, new: FactorGraph) -> None:
        """A container that does not hold rows may only gain entries for new labels."""
        for name in self.data.keys() - self.axes:
            before, after = self.before.value_of(name), self.snapshot.value_of(name)
            axes = zip(self.before.dims_of(name), before.shape, after.shape, strict=True)
            places = [reindex.along(old, new, dim, (few, many)) for dim, few, many in axes]
            if not np.array_equal(after[np.ix_(*places)], before):
                raise InvalidModelError(
                    f"'{name}' does not hold rows, and the other rows are fitted with its "
                    "earlier values. Keep those, or solve anew."
                )

    def _require_clean_columns(self) -> None:
        snapshot = self.snapshot
        lengths = {name: snapshot.value_of(name).shape[k] for name, k in self.axes.items()}
        for sources in map(self._sources, self.touched):
            own = {name: n for name, n in lengths.items() if snapshot.data[name] in sources}
            if len(set(own.values())) > 1:
                listed = ", ".join(f"'{name}' has {n}" for name, n in own.items())
                raise InvalidModelError(f"The columns differ in their number of rows: {listed}.")
        for name, axis in self.axes.items():
            values, old = snapshot.value_of(name), self.before.value_of(name).shape
            if not np.isfinite(values).all():
                raise InvalidModelError(
                    f"The column '{name}' has NaN or infinity. Drop those rows."
                )
            if (*old[:axis], lengths[name], *old[axis + 1 :]) != values.shape:
                raise InvalidModelError(
                    f"The column '{name}' has shape {values.shape}, which does not fit {old}."
                )

    def compress(self, like: FactorGraph, marks: AxisSeparability) -> Compressed:
        """The rows, under the split into x and θ of another reading of the model."""
        self._require_clean_columns()
        graph = FactorGraph(self.snapshot).like(like, [(rv, "likelihood") for rv in self.touched])
        layout = Layout(graph, substitute=False)
        factors = layout.factors(graph.densities)
        by_row = set(filter(gr.symbolic, map(graph.tracer.known.get, marks.by_row())))
        for source in layout.table.sources:
            if by_row & set(gr.ancestry([source])) or any(
                d.opaque and not d.statistics for d in graph.densities
            ):
                raise UnsupportedModelError(
                    f"The rows of {quoted(rv.name for rv in self.touched)} cannot be compressed, "
                    f"because each involves {quoted(graph.names(source.deps))} in its own "
                    "nonlinear way. Solve with all the rows at once."
                )
        named = {
            rv.name: factor.compressed() for rv, factor in zip(self.touched, factors, strict=True)
        }
        return Compressed(
            Statistics(layout.table, named), self.first_rows(self.snapshot, EXAMPLE_ROWS)
        )


def _row_axes(snapshot: Snapshot, names: Iterable[str]) -> dict[str, int]:
    """The containers that hold rows, not a scalar or a value for each group; and the axis."""
    of_unknowns = {dim for rv in snapshot.free for dim in snapshot.dims_of(rv.name) if dim}
    of_rows = {dim for rv in snapshot.observed for dim in snapshot.dims_of(rv.name)[:1] if dim}
    responses = set(ancestors([snapshot.values[rv] for rv in snapshot.observed]))
    axes = {}
    for name in names:
        dims = snapshot.dims_of(name)
        axis = next((k for k, dim in enumerate(dims) if dim in of_rows), 0)
        if dims and (dims[axis] not in of_unknowns or snapshot.data[name] in responses):
            axes[name] = axis
    return axes


def updated(model: CompiledModel, data: Any, coords: Mapping[str, Any] | None) -> CompiledModel:
    """The model with its own statistics and those of a further batch."""
    fitted, batch = model.graph, Batch(model.snapshot, data, coords)
    graph = FactorGraph(batch.snapshot).like(fitted, [])
    moved = reindex.positions(fitted, graph)
    reindex.require_growable(fitted, graph, moved)
    batch.require_same_settings(fitted, graph)
    marks = batch.prove()
    for rv in fitted.snapshot.observed:
        relabelling.require_same_past(rv, fitted, model.plan.typical, graph)
    new = batch.compress(fitted, marks)

    table = Coefficients()
    places = reindex.indices(model.joint.layout, Layout(graph, substitute=False), moved)
    factors = model.joint.statistics().on(table, places, reindex.inputs(graph, moved))
    kept = Statistics(table, {name: factors[name] for name in model.observed})
    both = merge(new, Compressed(kept, batch.first_rows(fitted.snapshot, EXAMPLE_ROWS)))
    return both.model(batch.snapshot, model.streamed | frozenset(batch.axes))


class Compressor:
    """Turns a numbered batch into its sufficient statistics. It can be sent to a Dask worker."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._graphs: dict[frozenset[str], FactorGraph] = {}

    def __call__(self, number: int, data: Any) -> Compressed:
        try:
            with np.errstate(all="ignore"):
                return self._compress(Batch(self.snapshot, data, borrow=True))
        except SolveError as error:
            raise type(error)(f"Batch {number}: {error}") from None

    def _compress(self, batch: Batch) -> Compressed:
        marks, columns = batch.prove(), frozenset(batch.axes)
        if columns not in self._graphs:
            # The rows now in the containers are only placeholders, so they are not read.
            graph = FactorGraph(self.snapshot.with_data(batch.first_rows(self.snapshot, 0)))
            if graph.read():
                CompiledModel(graph).structure.require()
            self._graphs[columns] = graph
        batch.require_same_settings(self._graphs[columns], self._graphs[columns])
        return batch.compress(self._graphs[columns], marks)
