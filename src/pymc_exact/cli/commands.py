"""What the commands do. Their arguments are declared in the package."""

import json
import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from pymc_exact import api
from pymc_exact.cli import model_files
from pymc_exact.detector import pymc_model
from pymc_exact.errors import SolveError, printable
from pymc_exact.posterior.posterior import title
from pymc_exact.utils import display
from pymc_exact.utils.files import atomically
from pymc_exact.validation import api as validation
from pymc_exact.validation import report
from pymc_exact.validation.result import as_json, records

# The first of these that any model earns is the exit code. Otherwise it is 0.
EXIT_CODES = {"disagree": 1, "refused": 4, "inconclusive": 3}


@dataclass
class Outcome:
    """What became of one model."""

    status: str
    text: str
    details: dict[str, Any] = field(default_factory=dict)
    section: report.Section | None = None
    draws: xr.DataTree | None = None


def explain(name: str, model: Any) -> Outcome:
    structure = api.detect(model)
    details = {
        "method": structure.method,
        "variables": records(structure.table),
        "obstacles": [str(obstacle) for obstacle in structure.obstacles],
    }
    return Outcome("supported" if structure.method else "refused", repr(structure), details)


def solve(
    name: str, model: Any, *, tolerance: float | None, draws: int | None, seed: int
) -> Outcome:
    start = time.perf_counter()
    posterior = api.solve(model, tolerance=tolerance)
    seconds = {"exact": time.perf_counter() - start}
    summary = posterior.summary()
    details = {
        "method": posterior.method,
        "error": posterior.error,
        "seconds": seconds,
        "summary": records(summary),
    }
    headline = f"The posterior was found by {posterior.method}, without sampling."
    section = report.Section(name, pymc_model(model), posterior, seconds, seed, "solved", headline)
    tree = posterior.sample(draws, random_seed=seed) if draws else None
    text = f"{title(posterior)}\n\n{display.as_text(summary, 200)}"
    return Outcome("solved", text, details, section, tree)


def validate(name: str, model: Any, *, keep: bool, **options: Any) -> Outcome:
    count = options["draws"] if options.get("mcmc", True) else options.pop("draws")
    result = validation.validate(model, **options)
    draws = result.idata if keep else None
    if keep and draws is None:
        draws = result.posterior.sample(count, random_seed=result.random_seed)
    return Outcome(result.verdict, repr(result), result.to_dict(), result.section(name), draws)


def _attempt(command: Callable[[str, Any], Outcome], file: model_files.ModelFile) -> Outcome:
    try:
        with redirect_stdout(sys.stderr):
            return command(str(file), file.load())
    except Exception as error:  # one model's failure must not end a batch
        known = isinstance(error, SolveError)
        message = str(error) if known else printable(f"{type(error).__name__}: {error}")
        section = report.Section(str(file), None, None, {}, 0, "refused", message)
        return Outcome("refused", "", {"message": message}, section)


def run(
    command: Callable[[str, Any], Outcome],
    paths: Sequence[str],
    to_json: bool = False,
    page: Path | None = None,
    output: Path | None = None,
) -> int:
    """Apply a command to every model, print and write the results, give the exit code."""
    logging.getLogger("pymc").setLevel(logging.ERROR)
    files, outcomes = model_files.find(paths), {}
    for number, file in enumerate(files, 1):
        if files[1:]:
            print(f"[{number}/{len(files)}] {printable(str(file))}", file=sys.stderr)
        outcome = outcomes[str(file)] = _attempt(command, file)
        if message := outcome.details.get("message"):
            print(f"Error: {message}", file=sys.stderr)
        elif not to_json:
            print(
                f"{printable(str(file))}\n{outcome.text}\n" if files[1:] else outcome.text,
                flush=True,
            )
    if to_json:
        listed = [{"model": k, "status": o.status, **o.details} for k, o in outcomes.items()]
        print(json.dumps(as_json(listed), indent=1))
    elif files[1:]:
        rows = {k: [o.status, o.details.get("method") or ""] for k, o in outcomes.items()}
        print(display.as_text(pd.DataFrame.from_dict(rows, "index", columns=["result", "method"])))
    if page:
        report.write(page, [o.section for o in outcomes.values() if o.section])
    if output:
        _write_draws(
            output, {k: o.draws for k, o in outcomes.items() if o.draws is not None}, len(files) > 1
        )
    statuses = {outcome.status for outcome in outcomes.values()}
    return next((code for status, code in EXIT_CODES.items() if status in statuses), 0)


def _storable(group: xr.Dataset) -> xr.Dataset:
    """With labels that netCDF has no type for, such as periods, as text."""
    odd = {dim: index for dim, index in group.indexes.items() if index.to_numpy().dtype == object}
    return group.assign_coords({dim: list(map(str, index)) for dim, index in odd.items()})


def _write_draws(path: Path, trees: dict[str, xr.DataTree], nested: bool) -> None:
    """One model's groups, or a group for each model that holds its own."""
    if not trees:
        return
    stems = [Path(name).name.replace(".py", "") for name in trees]
    names = [s if stems.count(s) == 1 else f"{s}_{k}" for k, s in enumerate(stems, 1)]
    children = {
        k: t.map_over_datasets(_storable) for k, t in zip(names, trees.values(), strict=True)
    }
    with atomically(path) as scratch:
        tree = xr.DataTree(children=children) if nested else children[names[0]]
        tree.to_netcdf(scratch, engine="h5netcdf")
