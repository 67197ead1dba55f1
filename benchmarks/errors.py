"""A table of true errors over many seeds of some families of models."""

import argparse
import sys

import numpy as np
from common import table

import pymc_exact as pe


def _measured(name, outcome, seed):
    try:
        true, estimate, tolerance = outcome(seed)
    except pe.SolveError as error:
        print(f"{name} {seed} is refused: {error}", file=sys.stderr)
        return np.nan, np.nan
    true = np.nan_to_num(true, nan=np.inf)
    if true > tolerance:
        print(f"{name} {seed} is off by {true:.2g} sd", file=sys.stderr)
    return true / tolerance, true / estimate


def _row(name, outcome, seeds):
    errors, over_estimate = np.array([_measured(name, outcome, seed) for seed in seeds]).T
    counts = np.isnan(errors).sum(), (errors > 1).sum(), (over_estimate > 1).sum()
    return name, len(seeds), *counts, f"{np.nanmax(errors):.2f}"


def errors_table(title, families, count, first):
    """Each family is a name, an outcome, and how many times fewer seeds it gets.

    The outcome of a seed is the true error, the estimated one, and the tolerance.
    """
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--first", type=int, default=first)
    parser.add_argument("-k", default="", help="only the families whose name contains this")
    options = parser.parse_args()
    header = (
        "Family",
        "Models",
        "Refused",
        "Over the tolerance",
        "Over `posterior.error`",
        "Largest error / tolerance",
    )
    rows = (
        _row(name, outcome, range(options.first, options.first + options.count // rarer))
        for name, outcome, rarer in families
        if options.k in name
    )
    table(title, header, rows)
