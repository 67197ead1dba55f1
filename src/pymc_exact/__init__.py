"""Exact posteriors for PyMC models that are Gaussian or conjugate given a few hyperparameters.

>>> import pymc as pm
>>> import pymc_exact as pe
>>> with pm.Model():
...     mu = pm.Normal("mu", 0, 1)
...     _ = pm.Normal("y", mu, 1, observed=[3.0])
...     posterior = pe.solve()
>>> round(float(posterior.mean()["mu"]), 12)
1.5
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from pymc_exact.errors import (
    AccuracyError,
    BroadcastWarning,
    InvalidModelError,
    SolveError,
    UnsupportedModelError,
)
from pymc_exact.version import __version__

# The rest waits for its first use unless PyMC is loaded already, so that --help is quick.
if TYPE_CHECKING or "pymc" in sys.modules:
    from pymc_exact.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pymc_exact' has no attribute '{name}'")
    return getattr(importlib.import_module("pymc_exact.public"), name)


def __dir__() -> list[str]:
    return __all__


__all__ = [  # noqa: F405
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
