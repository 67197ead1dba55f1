"""Adding a batch to an earlier fit, and fitting a stream of batches."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd

from pymc_exact import workers
from pymc_exact.detector.equations import Equations
from pymc_exact.detector.reading import Reading
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.detector.table import Table
from pymc_exact.errors import InvalidModelError, SolveError
from pymc_exact.posterior import growth, relabelling
from pymc_exact.posterior.batches import EXAMPLE_ROWS, Batch, Summary, merge
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.problem import Evidence, Problem

_FAN_IN = 8


def update(fit: Fit, data: Any, coords: Mapping[str, Any] | None) -> tuple[Problem, frozenset[str]]:
    """The old evidence and a further batch, and the containers that the batch streams."""
    old, fitted = fit.problem, fit.problem.reading
    batch = Batch(fitted.snapshot, data, coords)
    reading = Reading(batch.snapshot)
    reading.read_like(fitted, [])
    moved = growth.positions(fitted, reading)
    growth.require_growable(fitted, moved)
    batch.require_same_settings(fitted, reading)
    marks = batch.prove()
    for rv in fitted.snapshot.observed:
        relabelling.require_same_past(rv, fit, reading)
    new = batch.compress(fitted, marks)

    table = Table()
    places = growth.indices(old.equations, Equations(reading, substitute=False), moved)
    shares = old.evidence().on(table, places)
    kept = Evidence(table, {rv.name: shares[rv.name] for rv in batch.snapshot.observed})
    summary = merge(new, Summary(kept, batch.first_rows(fitted.snapshot, EXAMPLE_ROWS)))
    return summary.problem(batch.snapshot), frozenset(batch.axes)


class _Compressor:
    """Turns a numbered batch into a summary. It can be sent to a Dask worker."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._readings: dict[frozenset[str], Reading] = {}

    def __call__(self, number: int, data: Any) -> Summary:
        try:
            with np.errstate(all="ignore"):
                return self._compress(Batch(self.snapshot, data, borrow=True))
        except SolveError as error:
            raise type(error)(f"Batch {number}: {error}") from None

    def _compress(self, batch: Batch) -> Summary:
        marks, columns = batch.prove(), frozenset(batch.axes)
        if columns not in self._readings:
            # The rows now in the containers are only placeholders, so they are not read.
            reading = Reading(self.snapshot.with_data(batch.first_rows(self.snapshot, 0)))
            reading.structure.require()
            self._readings[columns] = reading
        batch.require_same_settings(self._readings[columns], self._readings[columns])
        return batch.compress(self._readings[columns], marks)


def stream(snapshot: Snapshot, batches: Any) -> tuple[Problem, frozenset[str]]:
    """All the batches in place of the containers' rows, and which containers those are."""
    compress = _Compressor(snapshot)
    if hasattr(batches, "to_delayed"):
        named = snapshot.columns(batches._meta)
        unused = [column for column in batches.columns if column not in named]
        summary = _with_dask(compress, batches.drop(columns=unused) if unused else batches)
    else:
        batches = [batches] if isinstance(batches, Mapping | pd.DataFrame) else batches
        pending: list[Summary] = []
        for number, batch in enumerate(batches):
            pending.append(compress(number, batch))
            pending = [merge(*pending)] if len(pending) > _FAN_IN else pending
            workers.report(number + 1, len(batches) if isinstance(batches, Sized) else None)
        summary = merge(*pending)
    if not summary.example:
        raise InvalidModelError("There are no batches. Pass at least one, even if it is empty.")
    return summary.problem(snapshot), frozenset(summary.example)


def _with_dask(compress: _Compressor, frame: Any) -> Summary:
    """Compress each partition where it lives, and merge in a tree."""
    import dask

    task = dask.delayed(compress.__call__, traverse=False)
    level = [task(number, part) for number, part in enumerate(frame.to_delayed())]
    while len(level) > 1:
        level = [dask.delayed(merge)(*level[at]) for at in workers.pieces(len(level), _FAN_IN)]
    return level[0].compute()
