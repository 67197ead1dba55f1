"""The public `Posterior`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_exact import workers
from pymc_exact.detector import densities
from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Value
from pymc_exact.detector.reading import blaming
from pymc_exact.detector.structure import Structure
from pymc_exact.detector.trace import STRAY
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted
from pymc_exact.files import PathLike
from pymc_exact.posterior import draws as drawing
from pymc_exact.posterior import loo, storage, updating
from pymc_exact.posterior.distribution import Distribution, Names, chosen
from pymc_exact.posterior.draws import Seed
from pymc_exact.posterior.estimator import Estimator
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.predictive import Predictive
from pymc_exact.posterior.quantities import Group, Quantity


class Posterior(Distribution):
    """A model's exact posterior: a mixture of Gaussians over nodes in θ.

    Made by `solve`, `load` and `update`. It is a snapshot, which later changes to the
    model's data do not alter.
    """

    def __init__(self, fit: Fit, streamed: frozenset[str] = frozenset()) -> None:
        """`streamed` names the containers whose rows have been compressed away."""
        self._reading = reading = fit.problem.reading
        self._snapshot, self._streamed, self._error = reading.snapshot, streamed, fit.rounding
        super().__init__(fit, fit.problem, reading.snapshot)

    def _settle(self) -> Posterior:
        """Integrate the free variables, so that any refusal comes now.

        The Gaussian block goes apart: its nodes are dearer, and it often needs fewer.
        """
        for names in (self.structure.gaussian, self.structure.hyperparameters):
            if names and names[0] not in self._groups:
                group = Group(self._fit, self._problem, [self._quantity(k) for k in names])
                self._error = max(self._error, group.moments.error)
                self._groups |= dict.fromkeys(names, group)
        return self

    @property
    def structure(self) -> Structure:
        """What the detector found."""
        return self._reading.structure

    @property
    def method(self) -> str:
        """ "closed-form" or "quadrature"."""
        return "quadrature" if self._fit.integrator else "closed-form"

    @property
    def error(self) -> float:
        """The estimated numerical error of the means and sds, in posterior sds."""
        return self._error

    def _names(self, var_names: Names) -> list[str]:
        return chosen(var_names, self._snapshot.main, self._snapshot.stored)

    def _needs_rows(self, var: Any) -> bool:
        containers = {self._snapshot.data[name] for name in self._streamed}
        roots = ancestors([var], self._reading.tracer.given) if containers else ()
        values = self._snapshot.values
        observed = [values[rv] for rv in roots if rv in self._snapshot.observed]
        used = ancestors([var, *observed], self._snapshot.free) if containers else ()
        return not containers.isdisjoint(used)

    def _require_rows(self, what: str) -> None:
        if self._streamed:
            raise UnsupportedModelError(
                f"{what} needs the raw rows of {quoted(sorted(self._streamed))}, which a "
                "posterior from batches or updates does not keep. Solve with all the rows "
                "in the model, or use predict() for the rows of interest."
            )

    def _value(self, name: str) -> Value:
        var = self._snapshot.stored[name]
        if self._needs_rows(var):
            self._require_rows(f"'{name}'")
        value = self._reading.trace(var)
        if ex.deps(value) & STRAY:
            raise UnsupportedModelError(
                f"'{name}' depends on a random variable that is not part of the model. "
                "Declare it in the model, or leave this one out with var_names."
            )
        return value

    def _quantity(self, name: str) -> Quantity:
        return Quantity(name, self._value(name))

    def mode(self, var_names: Names = None) -> xr.Dataset:
        """The peak of each scalar's marginal, in natural coordinates."""
        return self._labelled(
            var_names, lambda name: self._marginally(name, lambda m: m.mode(), 1, smooth=True)
        )

    def cov(self, var_names: Names = None) -> pd.DataFrame:
        """The covariance matrix, labelled like the rows of `summary`."""
        names = self._names(var_names)
        with workers.job("Computing covariances"):
            group = Group(self._fit, self._problem, [self._quantity(name) for name in names])
            covariance = group.covariance()
        order = np.concatenate([np.arange(group.size)[group.places[name]] for name in names])
        rows = [row for k in names for row in self._labels.rows(k, group.by_name[k].value.shape)]
        return pd.DataFrame(covariance[np.ix_(order, order)], rows, rows)

    def pdf(self, name: str, x: Any) -> Any:
        """The marginal density at x, or the mass if the variable is discrete.

        `name` is a variable or one row of `summary`, such as "beta[0]". For a scalar the
        result has the shape of x. For an array the variable's own axes follow x's.
        """
        variable, element = name, None
        if name not in self._snapshot.stored:
            owners = [k for k in self._snapshot.stored if name.startswith(f"{k}[")]
            (variable,) = self._names(max(owners, key=len, default=name))
            rows = self._labels.rows(variable, self._value(variable).shape)
            element = rows.index(chosen(name, (), dict.fromkeys(rows))[0])
        points = np.asarray(x, float)
        with workers.job("Computing densities"):
            group = self._group(variable)
            shape = group.by_name[variable].value.shape if element is None else ()
            out = np.empty((points.size, int(np.prod(shape))))
            for at, mixture in group.mixtures(variable, smooth=True, only=element):
                for k, point in enumerate(points.flat):
                    out[k, at] = mixture.pdf(np.full(len(mixture), point))
        return out.reshape(points.shape + shape)[()]

    def log_evidence(self) -> float:
        """The log marginal likelihood, log p(y)."""
        if found := self._reading.unnormalised():
            reasons = "; ".join(
                f"the prior of '{k}' is {why}" for k, why in list(found.items())[:8]
            )
            raise InvalidModelError(
                f"The evidence is undefined, because {reasons}. Use proper, normalised "
                "priors, or compare models with loo()."
            )
        with workers.job("Integrating"):
            return self._fit.rule.log_total

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 4,
        random_seed: Seed = None,
        var_names: Names = None,
        log_likelihood: bool = False,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Independent joint draws, in the groups that `pm.sample` returns."""
        snapshot, reading = self._snapshot, self._reading
        usual = [k for k in snapshot.sampled if not self._needs_rows(snapshot.stored[k])]
        with workers.job("Drawing", progressbar):
            names = chosen(var_names, usual, snapshot.stored)
            outputs = {("posterior", name): self._value(name) for name in names}
            for rv in snapshot.observed if log_likelihood else ():
                self._require_rows("The log likelihood")
                with blaming(rv.name):
                    pointwise = densities.pymc_logp(reading.tracer, rv, reading.trace(rv))
                outputs["log_likelihood", rv.name] = pointwise
            rng = drawing.generator(random_seed)
            found = drawing.draw(self._fit, self._problem, outputs, (chains, draws), rng)
        groups: dict[str, dict[str, Any]] = {"posterior": {}}
        for (group, name), values in found.items():
            groups.setdefault(group, {})[name] = values
        groups["sample_stats"] = {"diverging": np.zeros((chains, draws), bool)}
        return drawing.tree(self._fit, self._labels, groups, self._data(), (chains, draws))

    def _free_draws(self, count: int, seed: int) -> xr.Dataset:
        """Draws of the PyMC model's own free variables, whatever is reported."""
        outputs = {name: unknown.value for name, unknown in self._reading.unknowns.items()}
        with workers.job("Drawing"):
            found = drawing.draw(
                self._fit, self._problem, outputs, (1, count), drawing.generator(seed)
            )
        return self._labels.dataset(found, {"chain": [0], "draw": np.arange(count)})

    def _data(self) -> dict[str, dict[str, Any]]:
        snapshot = self._snapshot
        return {
            "observed_data": {
                rv.name: self._reading.trace(rv)
                for rv in snapshot.observed
                if not self._needs_rows(snapshot.values[rv])
            },
            "constant_data": {
                name: snapshot.value_of(name)
                for name in snapshot.data
                if name not in self._streamed
            },
        }

    def predict(
        self, data: Mapping[str, Any], *, coords: Mapping[str, Any] | None = None
    ) -> Predictive:
        """The observed variables and Deterministics at new `pm.Data` values.

        `coords` may add labels to a dimension: new groups, or time steps to forecast.
        """
        with workers.job("Predicting"):
            return Predictive(self._fit, data, coords, self._streamed)

    def loo(self, groups: Any = None) -> Any:
        """Exact leave-one-out, or leave-group-out, in the form that `az.compare` takes.

        `groups` has a label for each observation, or names a pm.Data that does.
        """
        self._require_rows("loo()")
        with workers.job("Cross-validating"):
            return loo.cross_validate(self._fit, self._labels, groups)

    def estimator(self) -> Estimator:
        """The posterior mean as a linear rule in the observations. Closed form only."""
        self._require_rows("estimator()")
        with workers.job("Building the estimator"):
            return Estimator(self._fit, self._labels)

    def update(
        self, data: Mapping[str, Any], *, coords: Mapping[str, Any] | None = None
    ) -> Posterior:
        """A new posterior, given further rows for the model's `pm.Data` containers."""
        with workers.job("Updating"):
            problem, streamed = updating.update(self._fit, data, coords)
            return Posterior(Fit(problem, self._fit.asked), streamed | self._streamed)._settle()

    def save(self, path: PathLike) -> None:
        """Write one netCDF file, which `load` reads."""
        with workers.job("Saving"):
            storage.save(self._fit, self._streamed, path)

    def _title(self) -> str:
        return f"Posterior ({self.method}; estimated error {self.error:.0e} sd)"

    def _describe(self) -> tuple[str, pd.DataFrame, list[str]]:
        sizes = {name: self._value(name).size for name in self._snapshot.main}
        shown = [name for name, size in sizes.items() if size <= 2000]
        hidden = [name for name in sizes if name not in shown]
        notes = [f"Not shown: {quoted(hidden)}. See summary()."] if hidden else []
        return self._title(), self.summary(shown[:40]), notes
