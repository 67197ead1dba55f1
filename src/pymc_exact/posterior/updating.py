"""Fitting a stream of batches, in this process or on Dask."""

from collections.abc import Mapping, Sized
from typing import Any

import pandas as pd

from pymc_exact.detector import CompiledModel, Compressed, Compressor, Snapshot, merge
from pymc_exact.errors import InvalidModelError
from pymc_exact.utils import parallel

_FAN_IN = 8  # batches that are merged at once


def stream(snapshot: Snapshot, batches: Any) -> CompiledModel:
    """The model with all the batches in place of its containers' rows."""
    compress = Compressor(snapshot)
    if hasattr(batches, "to_delayed"):
        whole = _with_dask(compress, _columns_in_use(snapshot, batches))
    else:
        batches = [batches] if isinstance(batches, Mapping | pd.DataFrame) else batches
        pending: list[Compressed] = []
        for number, batch in enumerate(batches):
            pending.append(compress(number, batch))
            pending = [merge(*pending)] if len(pending) > _FAN_IN else pending
            parallel.report(number + 1, len(batches) if isinstance(batches, Sized) else None)
        whole = merge(*pending)
    if not whole.example:
        raise InvalidModelError("There are no batches. Pass at least one, even if it is empty.")
    return whole.model(snapshot, frozenset(whole.example))


def _columns_in_use(snapshot: Snapshot, frame: Any) -> Any:
    """A Dask DataFrame without the columns that need not be read."""
    named = snapshot.columns(pd.DataFrame(columns=frame.columns))
    for name in named if frame.columns.nlevels == 1 else ():
        if snapshot.value_of(name).ndim > 1 and isinstance(frame.dtypes[name], pd.StringDtype):
            raise InvalidModelError(
                f"Dask has turned the lists in the column '{name}' into text. Build the frame "
                "under dask.config.set({'dataframe.convert-string': False}), or use two-level "
                "column names."
            )
    return frame[list(named)] if frame.columns.nlevels == 1 else frame


def _with_dask(compress: Compressor, frame: Any) -> Compressed:
    """Compress each partition where it lives, and merge in a tree."""
    import dask

    task = dask.delayed(compress.__call__, traverse=False)
    level = [task(number, part) for number, part in enumerate(frame.to_delayed())]
    while len(level) > 1:
        level = [dask.delayed(merge)(*level[at]) for at in parallel.pieces(len(level), _FAN_IN)]
    return level[0].compute()
