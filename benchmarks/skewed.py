"""How often the true error of a skewed posterior is over `posterior.error`.

python benchmarks/skewed.py [--count 100] [-k name]     that many seeds, or a tenth for costly ones

The first families have oracles that share no code with the library. The others are compared with
their own solution at a tolerance of 0.004, on about six times the nodes.
"""

import argparse
import sys
from pathlib import Path

import awkward
import idioms
import numpy as np
from common import table

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from oracles import coefficients

import pymc_exact as pe

TOLERANCE = 1e-2


def against_itself(build):
    def family(seed):
        model = build(seed)
        finer = pe.solve(model, tolerance=TOLERANCE / 2.5, progressbar=False)
        means, sds = finer.mean(), finer.std()
        return model, {k: (means[k].values, sds[k].values) for k in means}, finer.log_evidence()

    return build.__name__, family, 10


def against(oracle, rarer=1):
    return oracle.__name__, lambda seed: oracle(np.random.default_rng(seed)), rarer


FAMILIES = [
    against(coefficients.three_coefficients),
    against(coefficients.four_shares),
    against(coefficients.laplace_trend, 10),
    *map(against_itself, (idioms.synthetic_control, idioms.lasso_100, idioms.media_mix_3)),
    *map(against_itself, (awkward.regularised_horseshoe, awkward.r2d2, awkward.vague_precisions)),
]


def outcome(name, family, seed):
    """The true error and the estimated one; NaN if the model is refused."""
    try:
        model, truth, evidence = family(seed)
        posterior = pe.solve(model, progressbar=False)
    except pe.SolveError as error:
        print(f"{name} {seed} is refused: {error}", file=sys.stderr)
        return np.nan, np.nan
    gaps = [0.0 if evidence is None else abs(posterior.log_evidence() - evidence)]
    for key, (mean, sd) in truth.items():
        found = posterior.mean(key)[key].values, posterior.std(key)[key].values
        gaps += list(np.abs(np.subtract(found, [mean, sd]) / sd)[:, np.isfinite(sd)].ravel())
    if not max(gaps) <= TOLERANCE:
        print(f"{name} {seed} is off by {max(gaps):.2g} sd", file=sys.stderr)
    return max(gaps), posterior.error


def row(name, family, seeds):
    true, estimated = np.array([outcome(name, family, seed) for seed in seeds]).T
    counts = np.isnan(true).sum(), (true > estimated).sum(), (true > TOLERANCE).sum()
    return name, len(seeds), *counts, f"{np.nanmax(true):.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=100)
    parser.add_argument("-k", default="", help="only the families whose name contains this")
    options = parser.parse_args()
    header = "Family", "Models", "Refused", "Over `posterior.error`", "Over 0.01", "Largest error"
    rows = (
        row(name, family, range(options.first, options.first + options.count // rarer))
        for name, family, rarer in FAMILIES
        if options.k in name
    )
    table("Skewed posteriors", header, rows)
