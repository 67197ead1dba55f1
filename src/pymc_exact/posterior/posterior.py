"""The public `Posterior`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_exact import detector
from pymc_exact.detector import Evaluator, Quantity, Sampler, Structure
from pymc_exact.errors import quoted
from pymc_exact.posterior import draws as drawing
from pymc_exact.posterior import lfo, loo, storage
from pymc_exact.posterior.covariance import covariance
from pymc_exact.posterior.draws import Seed
from pymc_exact.posterior.estimator import Estimator
from pymc_exact.posterior.fit import Fit
from pymc_exact.posterior.predictive import Predictive
from pymc_exact.posterior.queries import Query
from pymc_exact.posterior.summaries import Names, Summaries, chosen
from pymc_exact.utils.files import PathLike

_LARGEST_SHOWN = 2000  # elements of a variable, past which printing leaves it out
_MOST_SHOWN = 40  # variables


class Posterior(Summaries):
    """A model's exact posterior: a weighted mixture over nodes in the hyperparameters.

    Made by `solve`, `load` and `update`. It is a snapshot, which later changes to the
    model's data do not alter.

    The examples of its methods use this one.

    >>> with pm.Model() as model:
    ...     mean = pm.Normal("slope", 0, 2) * pm.Data("x", [1.0, 2.0, 3.0])
    ...     _ = pm.Normal("y", mean, 1, observed=pm.Data("response", [2.0, 4.0, 6.0]))
    >>> posterior = pe.solve(model)
    """

    def __init__(self, fit: Fit, settle: bool = True) -> None:
        """With `settle`, the free variables are integrated now, so that any refusal comes now."""
        super().__init__(fit, fit.model.snapshot.dimensions)
        self._model, self._error = fit.model, fit.rounding
        if settle:
            names = list(self._model.unknowns)
            query = Query(fit, [self._quantity(name) for name in names])
            self._error = max(
                self._error, query.error, *(part.error for part in fit.parts if fit.plan.variables)
            )
            self._queries |= dict.fromkeys(names, query)

    @property
    def structure(self) -> Structure:
        """What the detector found."""
        return self._model.structure

    @property
    def method(self) -> str:
        """ "closed-form" or "quadrature"."""
        return self._fit.method

    @property
    def error(self) -> float:
        """The estimated numerical error of free and derived variables' moments, in sds."""
        return max([self._error, *(self._query(name).error for name in self._derived)])

    _derived: tuple[str, ...] = ()

    @property
    def _available(self) -> Collection[str]:
        return self._model.snapshot.stored

    def _names(self, var_names: Names) -> list[str]:
        return chosen(var_names, self._model.snapshot.main, self._available)

    def _quantity(self, name: str) -> Quantity:
        return self._model.quantity(name)

    def _samplers(self, name: str) -> Mapping[str, Sampler]:
        return self._model.samplers([self._model.value(name)])

    def mode(self, var_names: Names = None) -> xr.Dataset:
        """The peak of each scalar's marginal, in natural coordinates.

        Parameters
        ----------
        var_names : str or list of str, optional
            By default the free variables.

        Examples
        --------
        >>> posterior.mode()["slope"].round(2).item()
        1.96
        """
        return self._labelled(
            var_names, lambda k: self._marginally(k, lambda m: m.mode(), 1, smooth=True)
        )

    def cov(self, var_names: Names = None) -> pd.DataFrame:
        """The covariance matrix, labelled like the rows of `summary`.

        Parameters
        ----------
        var_names : str or list of str, optional
            By default the free variables.

        Examples
        --------
        >>> posterior.cov().round(2)
               slope
        slope   0.07
        """
        quantities = [self._quantity(name) for name in self._names(var_names)]
        with self._job("Computing covariances"):
            matrix = covariance(Query(self._fit, quantities, self._samplers))
        rows = [row for q in quantities for row in self._labels.rows(q.name, q.shape)]
        return pd.DataFrame(matrix, rows, rows)

    def pdf(self, name: str, x: Any) -> Any:
        """The marginal density at x, or the mass if the variable is discrete.

        Parameters
        ----------
        name : str
            A variable, or one row of `summary` such as "beta[0]".
        x : float or array

        Returns
        -------
        float or array
            With the shape of x, followed by that of the variable.

        Examples
        --------
        >>> posterior.pdf("slope", [1.5, 2.0]).round(2)
        array([0.32, 1.49])
        """
        return self._at_points(name, x, lambda mixture, at: mixture.pdf(at), smooth=True)

    def derive(self, **expressions: Any) -> Posterior:
        """This posterior with further named quantities. Nothing is refitted.

        Parameters
        ----------
        **expressions : TensorVariable
            PyTensor expressions of the variables of the model that was solved.

        Examples
        --------
        >>> posterior.derive(double=2 * model["slope"]).mean("double")["double"].round(2).item()
        3.93
        """
        other = Posterior(replace(self._fit, model=self._model.deriving(expressions)), settle=False)
        other._error, other._queries = self._error, dict(self._queries)
        other._derived = (*self._derived, *expressions)
        for name in expressions:
            other._quantity(name)
        return other

    def log_evidence(self) -> float:
        """The log marginal likelihood, log p(y).

        Raises
        ------
        InvalidModelError
            If a prior or likelihood is not known to integrate to one.

        Examples
        --------
        >>> round(posterior.log_evidence(), 2)
        -5.27
        """
        with self._job("Integrating"):
            self._model.require_normalised()
            return float(self._fit.log_evidence)

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 4,
        random_seed: Seed = None,
        var_names: Names = None,
        log_likelihood: bool | Names = False,
        log_prior: bool | Names = False,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Independent joint draws, in the groups that `pm.sample` returns.

        Parameters
        ----------
        draws, chains : int
            The number of draws in each chain, and of chains.
        random_seed : int or Generator, optional
        var_names : str or list of str, optional
            By default the free variables and Deterministics.
        log_likelihood, log_prior : bool or list of str
            Whether to add these groups, or for which variables.
        progressbar : bool

        Examples
        --------
        >>> posterior.sample(10, random_seed=0)["posterior"]["slope"].shape
        (4, 10)
        """
        model, shape = self._model, (chains, draws)
        with self._job("Drawing", progressbar):
            usual = [name for name in model.snapshot.sampled if not model.needs_rows(name)]
            outputs = {
                ("posterior", k): model.value(k) for k in chosen(var_names, usual, self._available)
            }
            for group, asked, names in (
                ("log_likelihood", log_likelihood, model.observed),
                ("log_prior", log_prior, list(model.unknowns)),
            ):
                wanted = (
                    chosen(asked, (), names)
                    if isinstance(asked, Collection)
                    else names
                    if asked
                    else ()
                )
                outputs |= {(group, name): model.log_density(name) for name in wanted}
            evaluator = Evaluator(self._fit.plan, outputs, model.samplers(outputs.values()))
            found = drawing.draw(self._fit, evaluator, shape, random_seed)
        groups: dict[str, dict[str, Any]] = {"posterior": {}}
        for (group, name), values in found.items():
            groups.setdefault(group, {})[name] = values
        groups["sample_stats"] = {"diverging": np.zeros(shape, bool)}
        return drawing.tree(self._fit, self._labels, groups, model.data(), shape)

    def predict(
        self, data: Mapping[str, Any] | None = None, *, coords: Mapping[str, Any] | None = None
    ) -> Predictive:
        """The observed variables and Deterministics at new data.

        Parameters
        ----------
        data : dict or DataFrame, optional
            New values for `pm.Data` containers. No dummy response is needed.
        coords : dict, optional
            Labels for a dimension, which may add new groups or time steps to forecast.
            They may be the future labels alone.

        Examples
        --------
        >>> posterior.predict({"x": [4.0]}).mean()["y"].round(2).values
        array([7.86])
        """
        with self._job("Predicting"):
            return Predictive(self._fit, {} if data is None else data, coords)

    def loo(self, groups: Any = None) -> Any:
        """Exact leave-one-out, or leave-group-out, in the form that `az.compare` takes.

        Parameters
        ----------
        groups : array or str, optional
            A label for each observation, or the name of a `pm.Data` that has them.

        Examples
        --------
        >>> round(posterior.loo().elpd, 2)
        -3.48
        """
        self._model.require_rows("loo()")
        with self._job("Cross-validating"):
            return loo.cross_validate(self._fit, self._labels, groups)

    def lfo(self, start: int, *, horizon: int = 1) -> Any:
        """Leave-future-out cross-validation, in the form that `az.compare` takes.

        For each t from `start` on, it has the log density of the next `horizon` observations
        along the first axis, given the first t.

        Parameters
        ----------
        start : int
            How many observations the first forecast is given.
        horizon : int

        Examples
        --------
        >>> posterior.lfo(1).elpd_i.round(2).values
        array([-1.71, -1.43])
        """
        self._model.require_rows("lfo()")
        with self._job("Backtesting"):
            return lfo.backtest(self._fit, self._labels, start, horizon)

    def estimator(self) -> Estimator:
        """The posterior mean as a linear rule in the observations, if every scale is known.

        Examples
        --------
        >>> posterior.estimator().weights.round(2)
               y[0]  y[1]  y[2]
        slope  0.07  0.14  0.21
        """
        self._model.require_rows("estimator()")
        with self._job("Building the estimator"):
            return Estimator(self._fit, self._labels)

    def update(
        self, data: Mapping[str, Any], *, coords: Mapping[str, Any] | None = None
    ) -> Posterior:
        """A new posterior, given further rows as well.

        Parameters
        ----------
        data : dict or DataFrame
            The rows, keyed by the names of `pm.Data` containers.
        coords : dict, optional
            Labels for a dimension that gains groups or time steps, the fitted ones included.

        Examples
        --------
        >>> posterior.update({"x": [4.0], "response": [6.0]}).mean()["slope"].round(2).item()
        1.72
        """
        with self._job("Updating"):
            return Posterior(Fit.of(detector.updated(self._model, data, coords), self._fit.asked))

    def save(self, path: PathLike) -> None:
        """Write one netCDF file, which `load` reads. It holds the model's data.

        Parameters
        ----------
        path : str or Path

        Examples
        --------
        >>> posterior.save("posterior.nc")
        """
        with self._job("Saving"):
            storage.save(self._fit, path)

    def _describe(self) -> tuple[str, pd.DataFrame, list[str]]:
        sizes = {
            name: self._model.value(name).size
            for name in (*self._derived, *self._model.snapshot.main)
        }
        shown = [name for name, size in sizes.items() if size <= _LARGEST_SHOWN][:_MOST_SHOWN]
        hidden = [name for name in sizes if name not in shown]
        notes = [f"Not shown: {quoted(hidden)}. See summary()."] if hidden else []
        return title(self), self.summary(shown), notes


def title(posterior: Posterior) -> str:
    return f"Posterior ({posterior.method}; estimated error {posterior.error:.0e} sd)"


def fit_of(posterior: Posterior) -> Fit:
    """What a posterior is made of, for validation to check."""
    return posterior._fit
