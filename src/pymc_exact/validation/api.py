"""The front door to validation: `validate` and `assert_agrees`."""

import time
from typing import Any

import numpy as np

from pymc_exact.api import solve
from pymc_exact.detector import CompiledModel, as_reported, pymc_model, take_snapshot
from pymc_exact.errors import InvalidModelError, quoted
from pymc_exact.posterior.draws import Seed
from pymc_exact.posterior.posterior import Posterior, fit_of
from pymc_exact.utils import parallel
from pymc_exact.validation.comparison import compare
from pymc_exact.validation.density import check_density
from pymc_exact.validation.result import Validation
from pymc_exact.validation.starts import sample_apart


def validate(
    model: Any = None,
    *,
    posterior: Posterior | None = None,
    idata: Any = None,
    random_seed: Seed = None,
    mcmc: bool = True,
    **sample_kwargs: Any,
) -> Validation:
    """Check the exact posterior against PyMC's log density, and against a sampler.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default, the model in context.
    posterior : Posterior, optional
        The posterior to judge. By default the model is solved.
    idata : DataTree, optional
        Draws to judge, from any sampler or from ADVI. By default NUTS is run.
    mcmc : bool
        With False and no `idata`, only the density check is made.
    **sample_kwargs
        For `pm.sample`, such as `draws` or `nuts_sampler` ("pymc", the default, or
        "nutpie").

    Returns
    -------
    Validation
        Its `verdict` is "agree", "disagree" or "inconclusive".

    Examples
    --------
    >>> pe.validate(model, mcmc=False).verdict
    'agree'
    """
    if sample_kwargs and (idata is not None or not mcmc):
        raise TypeError(f"No sampler is run, so {quoted(sample_kwargs)} would have no effect")
    plain, seconds = pymc_model(model), {}
    progressbar = bool(sample_kwargs.get("progressbar", True))
    seed = (
        random_seed
        if isinstance(random_seed, int)
        else int(np.random.default_rng(random_seed).integers(2**30))
    )
    if posterior is None:
        start = time.perf_counter()
        posterior = solve(plain if model is None else model, progressbar=progressbar)
        seconds["exact"] = time.perf_counter() - start
    _require_same_unknowns(plain, posterior)
    with parallel.job("Checking the density", progressbar):
        density = check_density(plain, fit_of(posterior), np.random.default_rng(seed))
    sampler = None if idata is None else "the given draws"
    if idata is None and mcmc:
        options = {"nuts_sampler": "pymc", "chains": 4, "cores": parallel.cores()} | sample_kwargs
        sampler = f"NUTS ({options['nuts_sampler']})"
        if plain.discrete_value_vars:  # only PyMC can mix NUTS with another step
            options["nuts_sampler"], sampler = "pymc", "PyMC's steps for discrete unknowns"
        options.setdefault("compute_convergence_checks", False)
        start = time.perf_counter()
        idata = as_reported(model, sample_apart(plain, fit_of(posterior), seed, options))
        seconds["sampler"] = time.perf_counter() - start
    with parallel.job("Comparing", progressbar):
        comparison = None if idata is None else compare(posterior, idata, seed)
    return Validation(plain, posterior, density, comparison, idata, sampler, seconds, seed)


def _require_same_unknowns(model: Any, posterior: Posterior) -> None:
    models = CompiledModel.of(take_snapshot(model, lasting=False)), fit_of(posterior).model
    shapes = [{(name, value.shape) for name, value in one.unknowns.items()} for one in models]
    if differing := sorted(shapes[0] ^ shapes[1]):
        raise InvalidModelError(
            "The posterior and the model differ in the unknowns "
            f"{quoted(name for name, _ in differing)}. Pass the model that was solved."
        )


def assert_agrees(model: Any = None, **options: Any) -> Validation:
    """For test suites: `validate`, seeded, and an AssertionError unless it says "agree".

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
    **options
        For `validate`.

    Examples
    --------
    >>> result = pe.assert_agrees(model, mcmc=False)
    """
    __tracebackhide__ = True
    options.setdefault("random_seed", 0)
    if options.get("idata") is None and options.get("mcmc", True):
        options.setdefault("progressbar", False)
    result = validate(model, **options)
    if result.verdict != "agree":
        raise AssertionError(repr(result))
    return result
