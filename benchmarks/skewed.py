"""How often the true error of a skewed posterior is over `posterior.error`.

python benchmarks/skewed.py [--count 100] [-k name]     that many seeds, or a tenth for costly ones

The first families have oracles that share no code with the library. The others are compared with
their own solution at a tolerance of 0.004, on about six times the nodes.
"""

import sys
from functools import partial
from pathlib import Path

import awkward
import idioms
import numpy as np
from errors import errors_table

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


def true_error(posterior, truth, evidence):
    gaps = [0.0 if evidence is None else abs(posterior.log_evidence() - evidence)]
    for key, (mean, sd) in truth.items():
        found = posterior.mean(key)[key].values, posterior.std(key)[key].values
        gaps += list(np.abs(np.subtract(found, [mean, sd]) / sd)[:, np.isfinite(sd)].ravel())
    return np.max(gaps)


def outcome(family, seed):
    model, truth, evidence = family(seed)
    posterior = pe.solve(model, progressbar=False)
    return true_error(posterior, truth, evidence), posterior.error, TOLERANCE


if __name__ == "__main__":
    families = [(name, partial(outcome, family), rarer) for name, family, rarer in FAMILIES]
    errors_table("Skewed posteriors", families, count=100, first=100)
