"""The public names that need PyMC."""

from pymc_exact.api import detect, load, sample, solve
from pymc_exact.detector import Structure
from pymc_exact.posterior.estimator import Estimator
from pymc_exact.posterior.posterior import Posterior
from pymc_exact.posterior.predictive import Predictive
from pymc_exact.validation.api import assert_agrees, validate
from pymc_exact.validation.result import Validation

__all__ = [
    "Estimator",
    "Posterior",
    "Predictive",
    "Structure",
    "Validation",
    "assert_agrees",
    "detect",
    "load",
    "sample",
    "solve",
    "validate",
]
