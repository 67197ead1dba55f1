"""The queries that a posterior and a predictive distribution have in common."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams

from pymc_exact.blocks.mixture import Mixture
from pymc_exact.detector import Dimensions, Quantity, Sampler
from pymc_exact.errors import quoted
from pymc_exact.posterior.fit import Fit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.queries import Query
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array
from pymc_exact.utils.display import Tabular

type Names = str | Iterable[str] | None


def chosen(var_names: Names, default: Sequence[str], available: Collection[str]) -> list[str]:
    """The variables asked for, all of which must exist."""
    if var_names is None:
        return list(default)
    names = [var_names] if isinstance(var_names, str) else list(dict.fromkeys(var_names))
    if missing := [name for name in names if name not in available]:
        raise KeyError(f"No variable {quoted(missing)}. There are {quoted(available, 20)}.")
    return names


class Summaries(Tabular):
    """Marginal summaries of named quantities."""

    def __init__(self, fit: Fit, dimensions: Dimensions) -> None:
        self._fit, self._labels = fit, Labels(dimensions)
        self._queries: dict[str, Query] = {}

    @property
    @abstractmethod
    def _available(self) -> Collection[str]: ...

    @abstractmethod
    def _names(self, var_names: Names) -> list[str]: ...

    @abstractmethod
    def _quantity(self, name: str) -> Quantity: ...

    def _samplers(self, name: str) -> Mapping[str, Sampler]:
        return {}

    @contextmanager
    def _job(self, label: str, progressbar: bool = True) -> Iterator[None]:
        with parallel.job(label, progressbar):
            self._fit.model.snapshot.require_unchanged()
            yield

    def _query(self, name: str) -> Query:
        if name not in self._queries:
            self._queries[name] = Query(self._fit, [self._quantity(name)], self._samplers)
        return self._queries[name]

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._query(name).quantities[name].shape

    def _marginally(
        self, name: str, ask: Callable[[Mixture], Array], count: int, smooth: bool = False
    ) -> Array:
        """`count` points of each element's marginal, (count, elements)."""
        out = np.empty((count, self._query(name).quantities[name].size))
        for at, mixture in self._query(name).mixtures(name, smooth):
            out[:, at] = ask(mixture)
        return out

    def _labelled(
        self, var_names: Names, ask: Callable[[str], Array], **leading: Any
    ) -> xr.Dataset:
        lengths = [len(coord) for coord in leading.values()]
        with self._job("Summarising"):
            arrays = {
                k: ask(k).reshape([*lengths, *self._shape(k)]) for k in self._names(var_names)
            }
        return self._labels.dataset(arrays, leading)

    def mean(self, var_names: Names = None) -> xr.Dataset:
        """The means. One that does not exist is `inf` or `nan`.

        Parameters
        ----------
        var_names : str or list of str, optional
            By default the free variables of a posterior, or the predicted responses.

        Examples
        --------
        >>> posterior.mean()["slope"].round(2).item()
        1.96
        """
        return self._labelled(var_names, lambda name: self._query(name).moment(name, "mean"))

    def std(self, var_names: Names = None) -> xr.Dataset:
        """The standard deviations. One that does not exist is `inf`.

        Parameters
        ----------
        var_names : str or list of str, optional
            As in `mean`.

        Examples
        --------
        >>> posterior.std()["slope"].round(2).item()
        0.27
        """
        return self._labelled(var_names, lambda name: self._query(name).moment(name, "sd"))

    def quantile(self, q: float | Sequence[float], var_names: Names = None) -> xr.Dataset:
        """Marginal quantiles.

        Parameters
        ----------
        q : float or list of float
            Several levels go on a leading dimension, `quantile`.
        var_names : str or list of str, optional
            As in `mean`.

        Examples
        --------
        >>> posterior.quantile([0.05, 0.95])["slope"].round(2).values
        array([1.53, 2.4 ])
        """
        levels = np.atleast_1d(np.asarray(q, float))
        if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be a number or a list of numbers from 0 to 1, not {q}")
        continuous = (self._fit.plan.coordinates.axes.states == 0).any()
        if continuous and ((levels == 0) | (levels == 1)).any():
            raise ValueError("q must lie strictly between 0 and 1: no node reaches a tail's end")
        result = self._labelled(
            var_names,
            lambda name: self._marginally(name, lambda m: m.quantile(levels), len(levels)),
            quantile=levels,
        )
        return result if np.ndim(q) else result.isel(quantile=0)

    def _at_points(
        self, name: str, x: Any, ask: Callable[[Mixture, Array], Array], smooth: bool
    ) -> Any:
        variable, element, points = name, None, np.asarray(x, float)
        with self._job("Computing probabilities"):
            if name not in self._available:
                owners = [k for k in self._available if name.startswith(f"{k}[")]
                (variable,) = self._names(max(owners, key=len, default=name))
                rows = self._labels.rows(variable, self._shape(variable))
                element = rows.index(chosen(name, (), dict.fromkeys(rows))[0])
            shape = self._shape(variable) if element is None else ()
            out = np.empty((points.size, int(np.prod(shape))))
            for at, mixture in self._query(variable).mixtures(variable, smooth, element):
                for k, point in enumerate(points.flat):
                    out[k, at] = (
                        np.nan if np.isnan(point) else ask(mixture, np.full(len(mixture), point))
                    )
        return out.reshape(points.shape + shape)[()]

    def cdf(self, name: str, x: Any) -> Any:
        """The marginal probability of being at most x.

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
        >>> round(float(1 - posterior.cdf("slope", 2.0)), 2)
        0.45
        """
        return self._at_points(
            name, x, lambda mixture, at: mixture.cdf(at).clip(0, 1), smooth=False
        )

    def summary(
        self, var_names: Names = None, ci_prob: float | None = None, ci_kind: str | None = None
    ) -> pd.DataFrame:
        """The mean, sd and credible interval of each scalar, named as in `az.summary`.

        Parameters
        ----------
        var_names : str or list of str, optional
            As in `mean`.
        ci_prob : float, optional
        ci_kind : {"eti", "hdi"}, optional
            An equal-tailed or the shortest interval. ArviZ's `rcParams` give the defaults.

        Examples
        --------
        >>> posterior.summary(ci_prob=0.9).round(2)
               mean    sd  eti90_lb  eti90_ub
        slope  1.96  0.27      1.53       2.4
        """
        mass = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
        kind = ci_kind or rcParams["stats.ci_kind"]
        if kind not in ("eti", "hdi") or not 0 < mass < 1:
            raise ValueError("ci_kind must be 'eti' or 'hdi', and ci_prob between 0 and 1")

        def interval(mixture: Mixture) -> Array:
            return (
                mixture.quantile(np.array([1 - mass, 1 + mass]) / 2)
                if kind == "eti"
                else mixture.shortest(mass)
            )

        blocks, rows = [np.zeros((4, 0))], []
        with self._job("Summarising"):
            for name in self._names(var_names):
                moments = [self._query(name).moment(name, which) for which in ("mean", "sd")]
                blocks.append(np.vstack([*moments, self._marginally(name, interval, 2)]))
                rows += self._labels.rows(name, self._shape(name))
        prefix = f"{kind}{int(mass * 100)}"
        columns = ["mean", "sd", f"{prefix}_lb", f"{prefix}_ub"]
        return pd.DataFrame(np.concatenate(blocks, axis=1).T, rows, columns)
