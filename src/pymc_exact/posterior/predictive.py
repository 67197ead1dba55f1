"""The predictive distribution at new data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_exact import workers
from pymc_exact.detector import algebra as al
from pymc_exact.detector import densities, named_dims
from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Program, Value
from pymc_exact.detector.reading import Reading, blaming
from pymc_exact.detector.trace import Tracer
from pymc_exact.errors import InvalidModelError, SolveError, UnsupportedModelError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.posterior import draws as drawing
from pymc_exact.posterior import extension, relabelling
from pymc_exact.posterior.distribution import Distribution, Names, chosen
from pymc_exact.posterior.draws import Seed
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.quantities import Quantity

type Sampler = Callable[[dict[str, Array], int, np.random.Generator], Array]


class Predictive(Distribution):
    """New observations, and Deterministics, with all the unknowns integrated out.

    By default its summaries cover the observed variables that the new data affect.
    """

    def __init__(
        self,
        fit: Fit,
        data: Mapping[str, Any],
        coords: Mapping[str, Any] | None,
        streamed: frozenset[str],
    ) -> None:
        fitted = fit.problem.reading.snapshot
        self._data = data = fitted.columns(data)
        self._snapshot = snapshot = fitted.with_data(data, coords)
        self._reading = reading = Reading(snapshot)
        reading.require_shapes()
        problem, inputs = extension.extend(fit, reading, data)
        super().__init__(fit, problem, snapshot)

        self._tracer = tracer = Tracer(snapshot.shared)
        tracer.known.update({reading.unknowns[name].rv: value for name, value in inputs.items()})
        self._variables = {v.name: v for v in (*snapshot.observed, *snapshot.deterministics)}
        self._uses = {name: self._inputs(var) for name, var in self._variables.items()}
        self._streamed = streamed
        changed = {snapshot.data[name] for name in data}
        changed |= {
            reading.unknowns[k].rv
            for k, v in inputs.items()
            if v.op != "input" or v.shape != fit.problem.reading.unknowns[k].value.shape
        }
        self._require_effect(reading)
        affected = [k for k, used in self._uses.items() if used & changed or not changed]
        self._affected = affected or list(self._variables)
        observed = [rv.name for rv in snapshot.observed]
        self._default = [k for k in self._affected if k in observed] or self._affected
        self._samplers: dict[str, Sampler] = {}
        self._noises: dict[str, densities.Noise | None] = {}
        for rv in snapshot.observed:
            if rv.name in self._default:
                self._declare(rv)

    def _inputs(self, var: Variable) -> set[Variable]:
        """What a variable's value or parameters are computed from, back to the unknowns."""
        snapshot = self._snapshot
        return set(ancestors(relabelling.parameters_of(var, snapshot), snapshot.free))

    def _require_effect(self, reading: Reading) -> None:
        snapshot = self._snapshot
        used = set[Variable]().union(*self._uses.values())
        used |= set(ancestors([v for rv in snapshot.free for v in rv.owner.inputs], snapshot.free))
        responses = set(ancestors([snapshot.values[rv] for rv in snapshot.observed]))
        idle = [name for name in self._data if snapshot.data[name] not in used]
        # A dummy response, as pm.set_data would need, does no harm beside real inputs.
        if len(idle) < len(self._data):
            idle = [name for name in idle if snapshot.data[name] not in responses]
        if idle:
            raise InvalidModelError(
                f"Replacing {quoted(idle)} affects no prediction: no observed variable or "
                "Deterministic is computed from it. Pass the predictors instead."
            )

    def _declare(self, rv: Variable) -> Value:
        """Make an observed variable an input of its new shape, which can be drawn."""
        tracer, snapshot = self._tracer, self._snapshot
        if rv in tracer.known:
            return tracer.known[rv]
        self._prepare(rv.name)
        with blaming(rv.name, "cannot be predicted at the new data"):
            noise = self._noises[rv.name] = densities.noise(tracer, rv)
            op = rv.owner.op
            if noise is not None:
                parameters = [noise.mean, noise.scale]
                shapes = [noise.mean.shape, noise.scale.shape[: -1 if noise.correlated else None]]
            elif isinstance(op, RandomVariable) and op.ndim_supp == 0 and not any(op.ndims_params):
                parameters = [tracer(p) for p in op.dist_params(rv.owner)]
                shapes = [p.shape for p in parameters]
            else:
                raise NotImplementedError(
                    f"predict() does not cover its {densities.family(rv)} distribution, but "
                    "pm.sample_posterior_predictive takes the result of sample()"
                )
            shape = self._shape(rv, np.broadcast_shapes(*shapes))
            example = self._example(parameters)
            if noise is not None and not noise.correlated and (example[1] <= 0).any():
                raise ValueError("its scale must be positive")
        if not all(np.isfinite(value).all() for value in example):
            inputs = [k for k in self._data if snapshot.data[k] in self._uses[rv.name]]
            bad = [k for k in inputs if not np.isfinite(snapshot.value_of(k)).all()]
            where = (
                quoted(bad) or f"what '{rv.name}' computes from {quoted(inputs) or 'the coords'}"
            )
            raise InvalidModelError(f"There is NaN or infinity in {where}. Drop those rows.")
        program = Program(
            [
                ex.padded(p, len(shape) + (bool(noise and noise.correlated) and p is parameters[1]))
                for p in parameters
            ]
        )

        def sampler(values: dict[str, Array], count: int, rng: np.random.Generator) -> Array:
            given = program(values, count)
            if noise is None:
                # NumPy wants counts as integers, and pm.Data may hold them as floats.
                typed = [v.astype(int) if (v == np.round(v)).all() else v for v in given]
                return op.rng_fn(rng, *typed, size=(count, *shape))
            shocks = rng.standard_normal((count, *shape))
            shocks = (
                (given[1] @ shocks[..., None])[..., 0] if noise.correlated else given[1] * shocks
            )
            return np.exp(given[0] + shocks) if noise.logarithmic else given[0] + shocks

        self._samplers[rv.name] = sampler
        tracer.known[rv] = ex.variable(rv.name, shape, 0)
        return tracer.known[rv]

    def _example(self, values: list[Value]) -> list[Array]:
        """Some values at the mode of θ, with every other input set to one."""
        program = Program(values)
        ones = {
            node.info: np.ones((1, *node.shape)) for node in program.nodes if node.op == "input"
        }
        return program(ones | self._fit.nodes.values, 1)

    def _prepare(self, name: str) -> None:
        """Check a variable's containers, and declare the responses that it is built on."""
        snapshot, used = self._snapshot, self._uses[name]
        if stale := [k for k in self._streamed if snapshot.data[k] in used and k not in self._data]:
            raise InvalidModelError(
                f"Predicting '{name}' also needs new values for {quoted(stale)}."
            )
        var, fitted = self._variables[name], self._fit.problem.reading.snapshot
        relabelling.require_pointwise(var, used, snapshot, self._data)
        relabelling.require_meaning(var, fitted, snapshot, self._data)
        relabelling.require_same_past(var, self._fit, self._reading)
        for rv in snapshot.observed:
            if rv in used:
                self._declare(rv)

    def _shape(self, rv: Variable, computed: tuple[int, ...]) -> tuple[int, ...]:
        """The parameters' shape; where they are broadcast, the dims' or the response's."""
        snapshot = self._snapshot
        response = self._tracer(snapshot.values[rv]).shape
        shape = [1] * (rv.ndim - len(computed)) + list(computed)
        dims = snapshot.dims_of(rv.name)
        stretched = [n == 1 and self._is_broadcast(rv, axis) for axis, n in enumerate(shape)]
        for axis in np.flatnonzero(stretched):
            length = snapshot.lengths.get(dims[axis])
            shape[axis] = response[axis] if length is None else int(self._tracer(length))
        return tuple(shape)

    def _is_broadcast(self, rv: Variable, axis: int) -> bool:
        plain, axes = named_dims.plain(rv)
        while not hasattr(plain.owner.op, "dist_params"):
            plain = plain.owner.inputs[0]
        return all(p.type.shape[axes[axis]] == 1 for p in plain.owner.op.dist_params(plain.owner))

    def _value(self, name: str) -> Value:
        var = self._variables[name]
        if var in self._snapshot.observed:
            return self._declare(var)
        self._prepare(name)
        with blaming(name, "cannot be predicted at the new data"):
            return self._tracer(var)

    def _is_usable(self, name: str) -> bool:
        """Whether a Deterministic can be computed, and without a response that is stale."""
        snapshot = self._snapshot
        responses = set(ancestors([snapshot.values[rv] for rv in snapshot.observed]))
        if any(
            v in responses & self._uses[name]
            for k, v in snapshot.data.items()
            if k not in self._data
        ):
            return False
        try:
            self._value(name)
        except SolveError:
            return False
        return True

    def _names(self, var_names: Names) -> list[str]:
        return chosen(var_names, self._default, self._variables)

    def _quantity(self, name: str) -> Quantity:
        value, noise = self._value(name), self._noises.get(name)
        built_on = [rv.name for rv in self._snapshot.observed if rv in self._uses[name]]
        if built_on or (name in self._noises and noise is None):
            why = f"is built on the response {quoted(built_on)}" if built_on else "is not Gaussian"
            raise UnsupportedModelError(
                f"'{name}' {why}, so it has no exact summary. Use sample()."
            )
        if noise is None:
            return Quantity(name, value)
        variance = al.square(noise.scale)
        variance = al.total(variance, [-1]) if noise.correlated else variance
        mean = ex.broadcast(noise.mean, value.shape)
        return Quantity(name, mean, ex.padded(variance, value.ndim), noise.logarithmic)

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 4,
        random_seed: Seed = None,
        var_names: Names = None,
    ) -> xr.DataTree:
        """Independent joint draws, in the group `predictions`."""
        usual = [name for name in self._affected if name in self._default or self._is_usable(name)]
        with workers.job("Drawing"):
            outputs = {k: self._value(k) for k in chosen(var_names, usual, self._variables)}
            rng, shape = drawing.generator(random_seed), (chains, draws)
            needed = set[Variable]().union(*(self._uses[k] | {self._variables[k]} for k in outputs))
            given = {k: s for k, s in self._samplers.items() if self._variables[k] in needed}
            found = drawing.draw(self._fit, self._problem, outputs, shape, rng, given)
        data = {"predictions_constant_data": {k: self._snapshot.value_of(k) for k in self._data}}
        return drawing.tree(self._fit, self._labels, {"predictions": found}, data, shape)

    def _describe(self) -> tuple[str, pd.DataFrame, list[str]]:
        try:
            return "Predictive distribution", self.summary(), []
        except UnsupportedModelError as error:
            return "Predictive distribution", pd.DataFrame(), [str(error)]
