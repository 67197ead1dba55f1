"""The front door: `detect`, `solve`, `sample` and `load`."""

from collections.abc import Iterable
from typing import Any

import xarray as xr

from pymc_exact import workers
from pymc_exact.detector.frontends import snapshot_of
from pymc_exact.detector.reading import Reading
from pymc_exact.detector.structure import Structure
from pymc_exact.files import PathLike
from pymc_exact.posterior import storage, updating
from pymc_exact.posterior.distribution import Names
from pymc_exact.posterior.draws import Seed
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.posterior import Posterior
from pymc_exact.posterior.problem import Problem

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
    """
    with workers.job("Reading the model"):
        return Reading(snapshot_of(model)).structure


def _problem(model: Any) -> Problem:
    reading = Reading(snapshot_of(model))
    reading.structure.require()
    return Problem(reading)


def solve(
    model: Any = None,
    *,
    tolerance: float | None = None,
    batches: Iterable[Any] | None = None,
    progressbar: bool = True,
) -> Posterior:
    """The exact posterior of a model that is linear-Gaussian given a few hyperparameters.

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
    """
    with workers.job("Solving", progressbar):
        if batches is None:
            return Posterior(Fit(_problem(model), tolerance))._settle()
        problem, streamed = updating.stream(snapshot_of(model), batches)
        return Posterior(Fit(problem, tolerance), streamed)._settle()


def sample(
    draws: int = 1000,
    *,
    chains: int | None = 4,
    model: Any = None,
    random_seed: Seed = None,
    var_names: Names = None,
    log_likelihood: bool = False,
    progressbar: bool = True,
    tolerance: float | None = None,
    **options: Any,
) -> xr.DataTree:
    """Independent draws from the exact posterior, in place of `pm.sample`.

    Options that only steer MCMC, such as `tune`, `cores` and `target_accept`, are
    accepted and have no effect. See `solve` and `Posterior.sample` for the rest.
    """
    conversion = dict(options.pop("idata_kwargs", None) or {})
    log_likelihood = bool(conversion.pop("log_likelihood", log_likelihood))
    progressbar = bool(progressbar) and not options.pop("quiet", False)
    if not options.pop("return_inferencedata", True):
        raise TypeError("sample() always returns a DataTree, never a MultiTrace")
    for name in (options.keys() - _MCMC_OPTIONS - {"quiet"}) | conversion.keys():
        raise TypeError(f"sample() got an unexpected keyword argument '{name}'")
    with workers.job("Solving", progressbar):
        return Posterior(Fit(_problem(model), tolerance)).sample(
            draws,
            chains=4 if chains is None else chains,
            random_seed=random_seed,
            var_names=var_names,
            log_likelihood=log_likelihood,
            progressbar=progressbar,
        )


def load(path: PathLike, model: Any = None) -> Posterior:
    """Read a file that `Posterior.save` wrote, for the model that it was saved from.

    The model's `pm.Data` containers may hold anything: the file has their contents.
    """
    with workers.job("Loading"):
        problem, tolerance, streamed = storage.load(path, snapshot_of(model))
        return Posterior(Fit(problem, tolerance), streamed)._settle()
