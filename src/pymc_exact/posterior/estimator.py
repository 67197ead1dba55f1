"""The posterior mean of a closed-form model, as a linear rule in the observations."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_exact import workers
from pymc_exact.detector import expr as ex
from pymc_exact.detector import forms
from pymc_exact.detector.degree import Linearity
from pymc_exact.detector.equations import Equations
from pymc_exact.detector.reading import Reading
from pymc_exact.detector.trace import STRAY, is_random
from pymc_exact.display import Tabular
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.rows import Rows, stack
from pymc_exact.gaussian.system import System
from pymc_exact.limits import require_room
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.quantities import Group, Quantity


class Estimator(Tabular):
    """estimate = offset + weights @ observations.

    The model is read again with its observations as further unknowns y. That gives rows
    A x + B y + c, and the estimate solves AᵀA x = -Aᵀ(B y + c).
    """

    def __init__(self, fit: Fit, labels: Labels) -> None:
        fitted, self._fit, self._labels = fit.problem.reading, fit, labels
        if fit.integrator:
            raise UnsupportedModelError(
                f"The posterior mean is not linear in the observations, because of the "
                f"hyperparameters {quoted(fitted.structure.hyperparameters)}. Fix them with pm.do."
            )
        snapshot = fitted.snapshot
        self._observed = {rv.name: fitted.trace(rv) for rv in snapshot.observed}
        reading = _with_unknown_responses(fitted)
        equations = Equations(reading, substitute=False)
        rows = stack([r for share in equations.shares(reading.densities) for r in share.rows])
        table, size = equations.table({}, 1), fit.problem.equations.size
        matrix = rows.at(table[:, 0], equations.size)
        self._signs = np.broadcast_to(table[rows.weight], (len(rows), 1))
        self._design, self._response = matrix[:, :size], matrix[:, size:]
        self._conditional = fit.problem.only
        if fit.problem.equations.affine.jacobians:
            own = Rows(self._design, np.zeros(size, int), np.arange(size), rows.weight)
            self._conditional = System([own], size).condition(table, 1e-9)
        self._values = {name: reading.trace(snapshot.stored[name]) for name in snapshot.main}
        linear = forms.join([equations.affine(v) for v in self._values.values()]).linear()
        self._report = linear.at(equations.table({}, 1)[:, 0], size)

    def _estimates(self, y: Array) -> Array:
        """Estimates (scalars, batch) from observations (observations, batch)."""
        x = np.zeros((self._design.shape[1], y.shape[1]))
        x[0], shift = 1, self._response @ y
        for _ in range(2):  # the second pass restores digits lost to collinearity
            gradient = self._design.T @ (self._signs * (self._design @ x + shift))
            x -= self._conditional.solve(gradient)
        return self._report @ x

    @cached_property
    def _rows(self) -> list[str]:
        return [r for k, v in self._values.items() for r in self._labels.rows(k, v.shape)]

    @cached_property
    def weights(self) -> pd.DataFrame:
        """How much each estimate (row) moves with each observation (column)."""
        count, observations = self._report.shape[0], self._response.shape[1]
        what = f"The {count:,} × {observations:,} weights"
        require_room(float(count) * sum(self._design.shape), what, "Call the rule instead.")
        with workers.job("Computing weights"):
            pulled = self._design @ self._conditional.solve(self._report.T.toarray())
            weights = -(scipy.sparse.csr_array(self._response.T) @ (self._signs * pulled)).T
        columns = [r for k, v in self._observed.items() for r in self._labels.rows(k, v.shape)]
        return pd.DataFrame(weights, self._rows, columns)

    @cached_property
    def offset(self) -> pd.Series:
        """The estimates when every observation is zero: the prior's contribution."""
        with workers.job("Estimating"):
            zeros = np.zeros((self._response.shape[1], 1))
            return pd.Series(self._estimates(zeros)[:, 0], self._rows, name="offset")

    @cached_property
    def mse(self) -> pd.Series:
        """The mean squared error of each estimate, which no observed value affects."""
        reading = self._fit.problem.reading
        named = [Quantity(k, reading.trace(reading.snapshot.stored[k])) for k in self._values]
        with workers.job("Computing variances"):
            group = Group(self._fit, self._fit.problem, named)
            sds = [group.moments.sd[group.places[name]] for name in self._values]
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
        with workers.job("Estimating"):
            stacked = np.concatenate(y, axis=1).T
            parts = workers.pieces(count, 2**21 // self._design.shape[0])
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
        title = f"Linear estimator from {self._response.shape[1]:,} observations"
        return title, pd.concat([self.offset, self.mse], axis=1), []


def _with_unknown_responses(fitted: Reading) -> Reading:
    snapshot = fitted.snapshot
    reading = Reading(snapshot, responses_too=True)
    variables = [(rv, "prior") for rv in snapshot.free + snapshot.observed]
    variables += [(var, "potential") for var in snapshot.potentials]
    reading.densities = [reading.density(*pair) for pair in variables]
    everything = sum(unknown.bit for unknown in reading.unknowns.values())
    reading.proof = proof = Linearity(everything, reading.size)
    proof.require_all([demand for density in reading.densities for demand in density.demands()])
    culprits = reading.names(~proof.gaussian)
    # A container that holds a response must not also be a predictor.
    probe = Reading(snapshot).tracer
    for var in set(ancestors([snapshot.values[rv] for rv in snapshot.observed])):
        if var in snapshot.shared:
            probe.known[var] = ex.variable(var.name, snapshot.shared[var].shape, STRAY)
    for rv in snapshot.observed + snapshot.free:
        probe.known[rv] = reading.unknowns[rv.name].value
    for var, _ in variables:
        inputs = [v for v in var.owner.inputs if not (v.owner and is_random(v.owner))]
        if any(ex.deps(probe(v)) & STRAY for v in inputs):
            culprits.append(var.name)
    if culprits:
        raise UnsupportedModelError(
            "The posterior mean is not linear in the observations: a response is on a log "
            f"scale or is also a predictor (see {quoted(culprits)}). Use solve() on each data set."
        )
    return reading
