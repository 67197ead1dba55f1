"""The front door to validation: `validate` and `assert_agrees`."""

import time
from typing import Any

import pymc as pm

from pymc_exact import workers
from pymc_exact.detector.frontends import as_reported, pymc_model
from pymc_exact.detector.reading import Reading
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.errors import InvalidModelError, quoted
from pymc_exact.posterior import draws
from pymc_exact.posterior.api import solve
from pymc_exact.posterior.draws import Seed
from pymc_exact.posterior.posterior import Posterior
from pymc_exact.validation.comparison import compare
from pymc_exact.validation.density import check_density
from pymc_exact.validation.result import Validation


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
    """
    if sample_kwargs and (idata is not None or not mcmc):
        raise TypeError(f"No sampler is run, so {quoted(sample_kwargs)} would have no effect")
    plain, seconds = pymc_model(model), {}
    progressbar = bool(sample_kwargs.get("progressbar", True))
    seed = (
        random_seed
        if isinstance(random_seed, int)
        else int(draws.generator(random_seed).integers(2**30))
    )
    if posterior is None:
        start = time.perf_counter()
        posterior = solve(plain if model is None else model, progressbar=progressbar)
        seconds["exact"] = time.perf_counter() - start
    _require_same_unknowns(plain, posterior)
    with workers.job("Checking the density", progressbar):
        density = check_density(plain, posterior._fit, draws.generator(seed))
    sampler = None if idata is None else "the given draws"
    if idata is None and mcmc:
        options = {"nuts_sampler": "pymc", "chains": 4, "cores": workers.cores()} | sample_kwargs
        sampler = f"NUTS ({options['nuts_sampler']})"
        if plain.discrete_value_vars:  # only PyMC can mix NUTS with another step
            options["nuts_sampler"], sampler = "pymc", "PyMC's steps for discrete unknowns"
        options.setdefault("compute_convergence_checks", False)
        start = time.perf_counter()
        idata = as_reported(model, pm.sample(model=plain, random_seed=seed, **options))
        seconds["sampler"] = time.perf_counter() - start
    with workers.job("Comparing", progressbar):
        comparison = None if idata is None else compare(posterior, idata, seed)
    return Validation(plain, posterior, density, comparison, idata, sampler, seconds, seed)


def _require_same_unknowns(model: Any, posterior: Posterior) -> None:
    from_model = Reading(Snapshot(model)).unknowns
    shapes = [
        {(name, unknown.value.shape) for name, unknown in unknowns.items()}
        for unknowns in (from_model, posterior._reading.unknowns)
    ]
    if differing := sorted(shapes[0] ^ shapes[1]):
        raise InvalidModelError(
            "The posterior and the model differ in the unknowns "
            f"{quoted(name for name, _ in differing)}. Pass the model that was solved."
        )


def assert_agrees(model: Any = None, **options: Any) -> Validation:
    """For test suites: `validate`, seeded, and an AssertionError unless it says "agree"."""
    __tracebackhide__ = True
    options.setdefault("random_seed", 0)
    if options.get("idata") is None and options.get("mcmc", True):
        options.setdefault("progressbar", False)
    result = validate(model, **options)
    if result.verdict != "agree":
        raise AssertionError(repr(result))
    return result
