"""Exact posteriors for linear-Gaussian PyMC models.

>>> import pymc as pm
>>> import pymc_exact as pe
>>> with pm.Model():
...     mu = pm.Normal("mu", 0, 1)
...     _ = pm.Normal("y", mu, 1, observed=[3.0])
...     posterior = pe.solve()
>>> round(float(posterior.mean()["mu"]), 12)
1.5
"""

from pymc_exact.detector.structure import Structure
from pymc_exact.errors import (
    AccuracyError,
    BroadcastWarning,
    InvalidModelError,
    SolveError,
    UnsupportedModelError,
)
from pymc_exact.posterior.api import detect, load, sample, solve
from pymc_exact.posterior.estimator import Estimator
from pymc_exact.posterior.posterior import Posterior
from pymc_exact.posterior.predictive import Predictive
from pymc_exact.validation.api import assert_agrees, validate
from pymc_exact.validation.result import Validation
from pymc_exact.version import __version__

__all__ = [
    "AccuracyError",
    "BroadcastWarning",
    "Estimator",
    "InvalidModelError",
    "Posterior",
    "Predictive",
    "SolveError",
    "Structure",
    "UnsupportedModelError",
    "Validation",
    "__version__",
    "assert_agrees",
    "detect",
    "load",
    "sample",
    "solve",
    "validate",
]
