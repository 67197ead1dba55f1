"""The search for modes, against brute force on random models with rival explanations.

python benchmarks/modes.py [--count 150] [--first 1000]     that many seeds of each family
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from errors import errors_table

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from checks import worst_error
from oracles.rival_modes import FAMILIES

import pymc_exact as pe


def outcome(family, seed):
    model, truth = family(np.random.default_rng(seed))
    posterior = pe.solve(model, progressbar=False)
    return worst_error(posterior, truth), posterior.error, 1e-3 if len(truth) <= 3 else 1e-2


if __name__ == "__main__":
    families = [(family.__name__, partial(outcome, family), 1) for family in FAMILIES]
    errors_table("Rival modes", families, count=150, first=1000)
