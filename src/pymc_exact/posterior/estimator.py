"""The posterior mean of a closed-form model, as a linear rule in the observations."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from pymc_exact.detector import linear_rule
from pymc_exact.errors import InvalidModelError, quoted
from pymc_exact.limits import require_room
from pymc_exact.posterior.fit import Fit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.queries import Query
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array
from pymc_exact.utils.display import Tabular


class Estimator(Tabular):
    """estimate = offset + weights @ observations.

    Made by `Posterior.estimator`. Call it to get the estimates for other observations.

    Attributes
    ----------
    weights : DataFrame
        How much each estimate (row) moves with each observation (column).
    offset, mse : Series
        The prior's contribution to each estimate, and its mean squared error.

    Examples
    --------
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Normal("mu", 0, 1), 1, observed=[3.0])
    ...     rule = pe.solve().estimator()
    >>> rule({"y": [5.0]})["mu"].round(9).item()
    2.5
    """

    def __init__(self, fit: Fit, labels: Labels) -> None:
        model, self._fit, self._labels = fit.model, fit, labels
        self._rule = linear_rule(model)
        self._observed = model.data()["observed_data"]
        self._values = {name: model.value(name) for name in model.snapshot.main}

    def _estimates(self, y: Array) -> Array:
        """Estimates (scalars, batch) from observations (observations, batch)."""
        x = np.zeros((self._rule.design.shape[1], y.shape[1]))
        x[0], shift = 1, self._rule.response @ y
        for _ in range(2):  # the second pass restores digits lost to collinearity
            gradient = self._rule.design.T @ (self._rule.signs * (self._rule.design @ x + shift))
            x -= self._rule.conditional.solve(gradient)
        return self._rule.report @ x

    @cached_property
    def _rows(self) -> list[str]:
        return [r for k, v in self._values.items() for r in self._labels.rows(k, v.shape)]

    @cached_property
    def weights(self) -> pd.DataFrame:
        """How much each estimate (row) moves with each observation (column)."""
        count, observations = self._rule.report.shape[0], self._rule.response.shape[1]
        what = f"The {count:,} × {observations:,} weights"
        require_room(float(count) * sum(self._rule.design.shape), what, "Call the rule instead.")
        with parallel.job("Computing weights"):
            pulled = self._rule.design @ self._rule.conditional.solve(self._rule.report.T.toarray())
            weights = -(
                scipy.sparse.csr_array(self._rule.response.T) @ (self._rule.signs * pulled)
            ).T
        columns = [r for k, v in self._observed.items() for r in self._labels.rows(k, v.shape)]
        return pd.DataFrame(weights, self._rows, columns)

    @cached_property
    def offset(self) -> pd.Series:
        """The estimates when every observation is zero: the prior's contribution."""
        with parallel.job("Estimating"):
            zeros = np.zeros((self._rule.response.shape[1], 1))
            return pd.Series(self._estimates(zeros)[:, 0], self._rows, name="offset")

    @cached_property
    def mse(self) -> pd.Series:
        """The mean squared error of each estimate, which no observed value affects."""
        with parallel.job("Computing variances"):
            query = Query(self._fit, [self._fit.model.quantity(name) for name in self._values])
            sds = [query.moment(name, "sd") for name in self._values]
        return pd.Series(np.concatenate(sds) ** 2, self._rows, name="mse")

    def __call__(self, observations: Mapping[str, Any]) -> xr.Dataset:
        """The estimates for other observations, with any leading axes as a batch.

        An observed variable that is left out keeps its fitted values.
        """
        if unknown := [name for name in observations if name not in self._observed]:
            raise InvalidModelError(
                f"{quoted(unknown)} is not an observed variable. Give {quoted(self._observed)}."
            )
        given, batches = {}, []
        for name, fitted in self._observed.items():
            values = given[name] = np.asarray(observations.get(name, fitted), float)
            depth = values.ndim - fitted.ndim
            if depth < 0 or values.shape[depth:] != fitted.shape or not np.isfinite(values).all():
                raise InvalidModelError(
                    f"'{name}' needs finite values whose shape ends in {fitted.shape}, and was "
                    f"given shape {values.shape}."
                )
            batches.append(values.shape[:depth])
        batch = np.broadcast_shapes(*batches)
        count = int(np.prod(batch))
        y = [np.zeros((count, 0))] + [
            np.broadcast_to(v, batch + self._observed[k].shape).reshape(count, -1)
            for k, v in given.items()
        ]
        with parallel.job("Estimating"):
            stacked = np.concatenate(y, axis=1).T
            parts = parallel.pieces(count, 2**21 // self._rule.design.shape[0])
            flat = np.concatenate([self._estimates(stacked[:, at]) for at in parts], axis=1)
        ends = np.cumsum([value.size for value in self._values.values()])
        arrays = {
            name: block.T.reshape(batch + value.shape)
            for (name, value), block in zip(
                self._values.items(), np.split(flat, ends), strict=False
            )
        }
        leading = {
            f"batch_{k}" if batch[1:] else "batch": np.arange(n) for k, n in enumerate(batch)
        }
        return self._labels.dataset(arrays, leading)

    def _describe(self) -> tuple[str, pd.DataFrame, list[str]]:
        title = f"Linear estimator from {self._rule.response.shape[1]:,} observations"
        return title, pd.concat([self.offset, self.mse], axis=1), []
