"""The figures of docs/validation.md: false alarms, and the detection of planted faults.

python benchmarks/validation_power.py [faults] [alarms]
"""

import sys
from collections import Counter

import numpy as np
import nutpie
import pymc as pm
import threadpoolctl
from common import table

import pymc_exact as pe

SIZES = 3, 20, 100, 500


def regression(size):
    """Each row has two of the predictors."""
    rng = np.random.default_rng(size)
    x, column = rng.normal(size=(4 * size + 20, 2)), rng.integers(size - 1, size=(4 * size + 20, 2))
    with pm.Model() as model:
        mean = (x * pm.Normal("beta", shape=size - 1)[column]).sum(axis=1)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=rng.normal(x.sum(axis=1) / 2))
    return model


def hierarchy(size):
    rng, groups = np.random.default_rng(size), size - 2
    y = rng.normal(rng.normal(size=groups), 1, (6, groups))
    with pm.Model() as model:
        level = pm.Normal("level", 0, pm.Gamma("tau", 4, 4), shape=groups)
        pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=y)
    return model


def false_alarms(build, size, runs=30):
    """Real NUTS runs on a correct posterior."""
    model = build(size)
    posterior, compiled = pe.solve(model), nutpie.compile_pymc_model(model)
    verdicts = Counter()
    for seed in range(runs):
        draws = nutpie.sample(compiled, chains=4, seed=seed, progress_bar=False)
        verdicts[
            pe.validate(model, posterior=posterior, idata=draws, random_seed=seed).verdict
        ] += 1
    return build.__name__, size, *(verdicts[k] for k in ("agree", "inconclusive", "disagree"))


FAULTS = {
    "Mean shifted by 0.25 sd": lambda x, seed: x + 0.25,
    "sd 20% too large": lambda x, seed: x * 1.2,
    "sd 20% too small": lambda x, seed: x * 0.8,
    "Correlation of 0.8 removed": lambda x, seed: np.random.default_rng(seed).permutation(
        x, axis=1
    ),
}


def detection(name, runs=50):
    """1,000 independent draws, with a fault in one scalar."""
    caught = []
    for size in SIZES:
        covariance = np.eye(size)
        covariance[0, 1] = covariance[1, 0] = 0.8
        with pm.Model() as model:
            pm.MvNormal("x", np.zeros(size), covariance)
        posterior, count = pe.solve(model), 0
        for seed in range(runs):
            draws = posterior.sample(250, random_seed=1000 + seed)
            x = draws["posterior"]["x"].to_numpy()
            x[..., 0] = FAULTS[name](x[..., 0], seed)
            result = pe.validate(model, posterior=posterior, idata=draws, random_seed=seed)
            count += result.verdict == "disagree"
        caught.append(f"{count}/{runs}")
    return name, *caught


if __name__ == "__main__":
    threadpoolctl.threadpool_limits(1)  # nutpie's chains already fill the cores
    wanted = sys.argv[1:] or ["faults", "alarms"]
    if "faults" in wanted:
        header = "Fault", *(f"{n} unknowns" for n in SIZES)
        table("Planted faults caught", header, map(detection, FAULTS))
    if "alarms" in wanted:
        rows = (false_alarms(build, size) for build in (hierarchy, regression) for size in SIZES)
        table(
            "Correct posteriors", ("Model", "Unknowns", "Agree", "Inconclusive", "Disagree"), rows
        )
