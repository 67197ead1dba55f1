"""The search for modes, against brute force on random models with rival explanations.

python benchmarks/modes.py [--count 150] [--first 1000]     that many seeds of each family
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import table

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from checks import worst_error
from oracles.rival_modes import FAMILIES

import pymc_exact as pe


def outcome(family, seed):
    """The true error over the tolerance, and over the estimate; NaN if refused."""
    model, truth = family(np.random.default_rng(seed))
    try:
        posterior = pe.solve(model, progressbar=False)
    except pe.SolveError as error:
        print(f"{family.__name__} {seed} is refused: {error}", file=sys.stderr)
        return np.nan, np.nan
    error, tolerance = worst_error(posterior, truth), 1e-3 if len(truth) <= 3 else 1e-2
    if error > tolerance:
        print(f"{family.__name__} {seed} is off by {error:.2g} sd", file=sys.stderr)
    return error / tolerance, error / posterior.error


def row(family, seeds):
    errors, over_estimate = np.array([outcome(family, seed) for seed in seeds]).T
    counts = np.isnan(errors).sum(), (errors > 1).sum(), (over_estimate > 1).sum()
    return family.__name__, len(seeds), *counts, f"{np.nanmax(errors):.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--first", type=int, default=1000)
    parser.add_argument("-k", default="", help="only the families whose name contains this")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    header = (
        "Family",
        "Models",
        "Refused",
        "Over the tolerance",
        "Over `posterior.error`",
        "Largest error / tolerance",
    )
    table("Rival modes", header, (row(f, seeds) for f in FAMILIES if options.k in f.__name__))
