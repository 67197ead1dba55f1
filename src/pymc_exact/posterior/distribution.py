"""The queries that a posterior and a predictive distribution have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams

from pymc_exact import workers
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.display import Tabular
from pymc_exact.errors import quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.problem import Problem
from pymc_exact.posterior.quantities import Group, Quantity
from pymc_exact.quadrature.mixtures import Mixture

type Names = str | Iterable[str] | None


def chosen(var_names: Names, default: Sequence[str], available: Iterable[str]) -> list[str]:
    """The variables asked for, all of which must exist."""
    if var_names is None:
        return list(default)
    names = [var_names] if isinstance(var_names, str) else list(dict.fromkeys(var_names))
    if missing := [name for name in names if name not in available]:
        raise KeyError(f"No variable {quoted(missing)}. There are {quoted(available, 20)}.")
    return names


class Distribution(Tabular):
    """Exact marginal summaries of named quantities."""

    def __init__(self, fit: Fit, problem: Problem, snapshot: Snapshot) -> None:
        self._fit, self._problem, self._labels = fit, problem, Labels(snapshot)
        self._groups: dict[str, Group] = {}

    @abstractmethod
    def _names(self, var_names: Names) -> list[str]: ...

    @abstractmethod
    def _quantity(self, name: str) -> Quantity: ...

    def _group(self, name: str) -> Group:
        if name not in self._groups:
            self._groups[name] = Group(self._fit, self._problem, [self._quantity(name)])
        return self._groups[name]

    def _moment(self, name: str, which: str) -> Array:
        group = self._group(name)
        return getattr(group.moments, which)[group.places[name]].copy()

    def _marginally(
        self, name: str, query: Callable[[Mixture], Array], count: int, smooth: bool = False
    ) -> Array:
        """`count` points of each element's marginal, (count, elements)."""
        group = self._group(name)
        out = np.empty((count, group.by_name[name].value.size))
        for at, mixture in group.mixtures(name, smooth):
            out[:, at] = query(mixture)
        return np.exp(out) if group.by_name[name].logarithmic else out

    def _labelled(
        self, var_names: Names, query: Callable[[str], Array], **leading: Any
    ) -> xr.Dataset:
        lengths, arrays = [len(coord) for coord in leading.values()], {}
        with workers.job("Summarising"):
            for name in self._names(var_names):
                shape = self._group(name).by_name[name].value.shape
                arrays[name] = query(name).reshape([*lengths, *shape])
        return self._labels.dataset(arrays, leading)

    def mean(self, var_names: Names = None) -> xr.Dataset:
        """The means. One that does not exist is `inf` or `nan`."""
        return self._labelled(var_names, lambda name: self._moment(name, "mean"))

    def std(self, var_names: Names = None) -> xr.Dataset:
        """The standard deviations. One that does not exist is `inf`."""
        return self._labelled(var_names, lambda name: self._moment(name, "sd"))

    def quantile(self, q: float | Sequence[float], var_names: Names = None) -> xr.Dataset:
        """Marginal quantiles. Several levels go on a leading dimension, `quantile`."""
        levels = np.atleast_1d(np.asarray(q, float))
        if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be a number or a list of numbers from 0 to 1, not {q}")
        if self._problem.space.names and ((levels == 0) | (levels == 1)).any():
            raise ValueError("q must lie strictly between 0 and 1: no node reaches a tail's end")
        result = self._labelled(
            var_names,
            lambda name: self._marginally(name, lambda m: m.quantile(levels), len(levels)),
            quantile=levels,
        )
        return result if np.ndim(q) else result.isel(quantile=0)

    def summary(
        self, var_names: Names = None, ci_prob: float | None = None, ci_kind: str | None = None
    ) -> pd.DataFrame:
        """The mean, sd and credible interval of each scalar, named as in `az.summary`."""
        mass = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
        kind = ci_kind or rcParams["stats.ci_kind"]
        if kind not in ("eti", "hdi") or not 0 < mass < 1:
            raise ValueError("ci_kind must be 'eti' or 'hdi', and ci_prob between 0 and 1")
        levels = np.array([1 - mass, 1 + mass]) / 2
        blocks, rows = [np.zeros((4, 0))], []
        with workers.job("Summarising"):
            for name in self._names(var_names):
                quantity = self._group(name).by_name[name]

                def interval(mixture: Mixture, q: Quantity = quantity) -> Array:
                    if kind == "eti":
                        return mixture.quantile(levels)
                    return mixture.shortest(mass, np.exp if q.logarithmic else np.asarray)

                moments = self._moment(name, "mean"), self._moment(name, "sd")
                blocks.append(np.vstack([*moments, self._marginally(name, interval, 2)]))
                rows += self._labels.rows(name, quantity.value.shape)
        prefix = f"{kind}{int(mass * 100)}"
        columns = ["mean", "sd", f"{prefix}_lb", f"{prefix}_ub"]
        return pd.DataFrame(np.concatenate(blocks, axis=1).T, rows, columns)
