"""The front door: `detect`, `solve`, `sample` and `load`."""

from collections.abc import Iterable
from typing import Any

import xarray as xr

from pymc_exact.detector import CompiledModel, Structure, take_snapshot
from pymc_exact.posterior import storage, updating
from pymc_exact.posterior.draws import Seed
from pymc_exact.posterior.fit import Fit
from pymc_exact.posterior.posterior import Posterior
from pymc_exact.posterior.summaries import Names
from pymc_exact.utils import parallel
from pymc_exact.utils.files import PathLike

_MCMC_OPTIONS = frozenset(
    """adapt_step_size backend blas_cores callback compile_kwargs
    compute_convergence_checks cores discard_tuned_samples init initvals jitter_max_retries
    keep_warning_stat max_treedepth mp_ctx n_init nuts nuts_sampler nuts_sampler_kwargs
    progressbar_theme step target_accept tune""".split()  # noqa: SIM905
)


def detect(model: Any = None) -> Structure:
    """What each variable of a model is, and whether the model can be solved.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default, the model in context.

    Returns
    -------
    Structure
        It prints as a table, and lists any obstacles in place of raising an error.

    Examples
    --------
    >>> pe.detect(model).method
    'closed-form'
    """
    with parallel.job("Reading the model"):
        return CompiledModel.of(take_snapshot(model, lasting=False)).structure


def solve(
    model: Any = None,
    *,
    tolerance: float | None = None,
    batches: Iterable[Any] | None = None,
    progressbar: bool = True,
) -> Posterior:
    """The exact posterior of a model that has a closed form given a few hyperparameters.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default, the model in context.
    tolerance : float, optional
        The error allowed in integrating the hyperparameters, in posterior sds and nats.
        By default 0.001 for up to three continuous ones, and 0.01 for more.
    batches : iterable of dicts or DataFrames, or a Dask DataFrame, optional
        Rows keyed by `pm.Data` name, to be fitted in place of those in the containers.
    progressbar : bool
        Whether to show progress once the work has taken two seconds.

    Raises
    ------
    SolveError
        If the model is unsupported or invalid, or the accuracy cannot be reached.

    Examples
    --------
    >>> pe.solve(model).mean()["slope"].round(2).item()
    1.96
    """
    with parallel.job("Solving", progressbar):
        snapshot = take_snapshot(model)
        compiled = (
            CompiledModel.of(snapshot).checked()
            if batches is None
            else updating.stream(snapshot, batches)
        )
        return Posterior(Fit.of(compiled, tolerance))


def sample(
    draws: int = 1000,
    *,
    chains: int | None = 4,
    model: Any = None,
    random_seed: Seed = None,
    var_names: Names = None,
    log_likelihood: bool | Names = False,
    log_prior: bool | Names = False,
    progressbar: bool = True,
    tolerance: float | None = None,
    **options: Any,
) -> xr.DataTree:
    """Independent draws from the exact posterior, in place of `pm.sample`.

    Parameters
    ----------
    draws, chains, random_seed, var_names, log_likelihood, log_prior
        As in `Posterior.sample`.
    model, tolerance, progressbar
        As in `solve`.
    **options
        Those of `pm.sample`. The ones that only steer MCMC, such as `tune`, `cores` and
        `target_accept`, have no effect.

    Examples
    --------
    >>> pe.sample(10, model=model, tune=1000)["posterior"]["slope"].shape
    (4, 10)
    """
    conversion = dict(options.pop("idata_kwargs", None) or {})
    groups = {
        k: conversion.pop(k, v)
        for k, v in (("log_likelihood", log_likelihood), ("log_prior", log_prior))
    }
    progressbar = bool(progressbar) and not options.pop("quiet", False)
    if not options.pop("return_inferencedata", True) or options.pop("trace", None) is not None:
        raise TypeError("sample() always returns a DataTree, never a MultiTrace or another trace")
    if conversion.pop("include_transformed", False):
        raise TypeError("sample() draws natural values only, so include_transformed must be False")
    coords, dims = (conversion.pop(key, None) or {} for key in ("coords", "dims"))
    for name in (options.keys() - _MCMC_OPTIONS - {"quiet"}) | (
        conversion.keys() - {"save_warmup"}
    ):
        raise TypeError(f"sample() got an unexpected keyword argument '{name}'")
    with parallel.job("Solving", progressbar):
        snapshot = take_snapshot(model, lasting=False).labelled(dims, coords)
        fit = Fit.of(CompiledModel.of(snapshot).checked(), tolerance)
        return Posterior(fit, settle=False).sample(
            draws,
            chains=4 if chains is None else chains,
            random_seed=random_seed,
            var_names=var_names,
            progressbar=progressbar,
            **groups,
        )


def load(path: PathLike, model: Any = None) -> Posterior:
    """Read a file that `Posterior.save` wrote.

    Parameters
    ----------
    path : str or Path
    model : pm.Model or bambi.Model, optional
        The model that it was saved from, by default the one in context. Its `pm.Data`
        containers may hold anything, since the file has their contents.

    Examples
    --------
    >>> posterior.save("posterior.nc")
    >>> pe.load("posterior.nc", model).method
    'closed-form'
    """
    with parallel.job("Loading"):
        return Posterior(Fit.of(*storage.load(path, take_snapshot(model))))
