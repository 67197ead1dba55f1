"""A model's observed variables and Deterministics, read again at new data."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RandomVariable

import pymc_exact.detector.graph as gr
from pymc_exact.detector import named_dims
from pymc_exact.detector.analysis import relabelling
from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.distributions import gaussian, likelihood, series
from pymc_exact.detector.distributions.responses import Responses, Sampler
from pymc_exact.detector.factor_graph import FactorGraph, blaming
from pymc_exact.detector.graph import Program, Value
from pymc_exact.detector.lowering.readouts import Quantity
from pymc_exact.detector.queries import extension, feedback
from pymc_exact.detector.trace import Tracer, is_random
from pymc_exact.errors import InvalidModelError, SolveError, UnsupportedModelError, quoted


class Prediction:
    """The variables at new data, as values in the unknowns of `model`."""

    def __init__(
        self,
        fitted: CompiledModel,
        data: Any,
        coords: Mapping[str, Any] | None,
        probes: extension.Probes,
        processes: bool = False,
    ) -> None:
        """With `processes`, the data are a Gaussian process's fitted points and then new ones."""
        self._probes, self._processes = probes, processes
        self._fitted, self._data = fitted, fitted.snapshot.columns(data)
        self.snapshot = snapshot = fitted.snapshot.with_data(self._data, coords)
        self._graph = graph = FactorGraph(snapshot)
        for obstacle in graph.obstacles:
            raise InvalidModelError(
                f"{obstacle.cause} Under new data or coords, an unknown must take its shape from "
                "its dims alone, so leave out steps= and shape=."
            )
        self.model, inputs = extension.extend(fitted, graph, self._data, probes)
        """The fitted model, or one that also has the new groups or time steps."""

        self._tracer = Tracer(snapshot.shared)
        if self.model.graph.tracer is graph.tracer and self.model.joint.layout.affine.jacobians:
            # The same steps have the same sparse forms.
            known = graph.tracer.known
            self._tracer.known.update({v: known[v] for v in known.keys() - snapshot.observed})
        self._tracer.known.update(
            {graph.unknowns[name].rv: value for name, value in inputs.items()}
        )
        self.variables = {v.name: v for v in (*snapshot.observed, *snapshot.deterministics)}
        if processes:  # a process that is not reparameterised is itself an unknown
            self.variables |= {
                rv.name: rv for rv in snapshot.free if type(rv.owner.op) is MvNormalRV
            }
        self._uses = {name: self._inputs(var) for name, var in self.variables.items()}
        changed = {snapshot.data[name] for name in self._data}
        changed |= {
            graph.unknowns[k].rv
            for k, v in inputs.items()
            if v.op is not gr.INPUT or v.shape != fitted.unknowns[k].shape
        }
        self._require_effect()
        affected = [k for k, used in self._uses.items() if used & changed or not changed]
        self._affected = affected or list(self.variables)
        self.main = [k for k in self._affected if k in fitted.observed] or self._affected
        """The names that a summary covers by default."""
        self.dimensions, self._responses = snapshot.dimensions, Responses()
        self.data = {name: snapshot.value_of(name) for name in self._data}
        self._quantities: dict[str, Quantity] = {}
        self._lagged = {
            rv: found for rv in snapshot.observed if (found := feedback.find(snapshot, rv))
        }
        for found in self._lagged.values():
            self._tracer.known[snapshot.data[found.container]] = found.series
        for rv in snapshot.observed:
            if rv.name in self.main or rv in self._lagged:
                self._declare(rv)

    @property
    def sampled(self) -> list[str]:
        """The names that draws cover by default."""
        return [name for name in self._affected if name in self.main or self._is_usable(name)]

    def _inputs(self, var: Variable) -> set[Variable]:
        """What a variable's value or parameters are computed from, back to the unknowns."""
        snapshot = self.snapshot
        return set(ancestors(relabelling.parameters_of(var, snapshot), snapshot.free))

    def _require_effect(self) -> None:
        snapshot = self.snapshot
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

    def _declare(self, rv: Variable) -> Quantity:
        """Make an observed variable an input of its new shape, which can be drawn."""
        if rv.name not in self._quantities:
            self._prepare(rv.name)
            with blaming(rv.name, "cannot be predicted at the new data"):
                if rv in self._lagged:
                    quantity = self._fed_back(rv, self._lagged[rv])
                else:
                    quantity = self._continued(rv) or self._replicated(rv)
            self._quantities[rv.name], self._tracer.known[rv] = quantity, quantity.value
        return self._quantities[rv.name]

    def _replicated(self, rv: Variable) -> Quantity:
        """A response that is independent of the fitted one, given the unknowns."""
        response = likelihood.response(self._tracer, rv)
        shape = self._shape(rv, response.shape)
        self._require_valid(rv, response)
        self._responses.add_plain(rv.name, response, shape)
        return Quantity(rv.name, gr.variable(rv.name, shape, 0), response.family, response.summary)

    def _continued(self, rv: Variable) -> Quantity | None:
        """A series or a process: its fitted values, and later ones given those."""
        axis, fitted = series.time_axis(rv), self._fitted.graph
        noise = gaussian.noise(self._tracer, rv) if self._processes else None
        if axis is not None:
            length = len(self.snapshot.coords.get(self.snapshot.dims_of(rv.name)[axis], ()))
        elif noise and noise.correlated:
            axis, length = rv.ndim - 1, noise.scale.shape[-1]
        else:
            return None
        if length <= (past := fitted.response(rv)).shape[axis]:
            return None
        if noise:
            extension.require_same_process(self._fitted, rv, noise, self._probes())
        response = series.future(self._tracer, rv, past, length)
        shape = (*past.shape[:axis], length - past.shape[axis], *past.shape[axis + 1 :])
        self._require_valid(rv, response)
        self._responses.add_plain(rv.name, response, shape)
        value, *summary = (
            gr.concatenate([before, gr.broadcast(after, shape)], axis)
            for before, after in zip(
                (past, past, 0.0 * past),
                (gr.variable(rv.name, shape, 0), *response.summary),
                strict=False,
            )
        )
        return Quantity(rv.name, value, response.family, tuple(summary))

    def _fed_back(self, rv: Variable, found: feedback.Feedback) -> Quantity:
        """A regression on its own lags. It is labelled like the container that holds it."""
        response = likelihood.response(self._tracer, rv)
        sampler = feedback.sampler(found, response, self._tracer(self.snapshot.values[rv]))
        self._responses.add(rv.name, sampler, response.parameters)
        dims = {**self.dimensions.dims, rv.name: tuple(self.snapshot.dims_of(found.container))}
        self.dimensions = replace(self.dimensions, dims=dims)
        return Quantity(rv.name, found.series, None, ())

    def _require_valid(self, rv: Variable, response: likelihood.Response) -> None:
        """Refuse new data at which a response has no distribution."""
        snapshot, program = self.snapshot, Program(response.parameters)
        ones = {node.info: np.ones((1, *node.shape)) for node in program.inputs}
        example = program(ones | self.model.plan.typical, 1)
        scipy = response.family and response.family.scipy
        if response.noise and not response.noise.correlated and (example[1] <= 0).any():
            raise ValueError("its scale must be positive")
        inputs = [k for k in self._data if snapshot.data[k] in self._uses[rv.name]]
        bad = [k for k in inputs if not np.isfinite(snapshot.value_of(k)).all()]
        # A bound may rightly be infinite, but a mean or a scale may not.
        is_faulty = (lambda a: ~np.isfinite(a)) if response.noise or bad else np.isnan
        if any(is_faulty(value).any() for value in example):
            where = (
                quoted(bad) or f"what '{rv.name}' computes from {quoted(inputs) or 'the coords'}"
            )
            raise InvalidModelError(f"There is NaN or infinity in {where}. Drop those rows.")
        if scipy and not gr.symbolic(first := response.summary[0]) and (first < 0).any():
            raise ValueError("a count, a rate or a shape among its parameters is negative")

    def samplers(self, values: Iterable[Value]) -> dict[str, Sampler]:
        """How to draw each response that some values need, in order."""
        return self._responses.samplers(values)

    def quantity(self, name: str) -> Quantity:
        var = self.variables[name]
        if var in self.snapshot.observed:
            return self._declare(var)
        self._prepare(name)
        if generated := self._uses[name].intersection(self.snapshot.generated):
            raise UnsupportedModelError(
                f"'{name}' is computed from {quoted(rv.name for rv in generated)}, which has no "
                "data and is not predicted. Predict the observed variable instead."
            )
        with blaming(name, "cannot be predicted at the new data"):
            return Quantity.of(name, self._tracer(var))

    def _prepare(self, name: str) -> None:
        """Check a variable's containers, and declare the responses that it is built on."""
        snapshot, used = self.snapshot, self._uses[name]
        if stale := [
            k for k in self._fitted.streamed if snapshot.data[k] in used and k not in self._data
        ]:
            raise InvalidModelError(
                f"Predicting '{name}' also needs new values for {quoted(stale)}."
            )
        var, fitted = self.variables[name], self._fitted.snapshot
        inputs = [k for k, own in snapshot.data.items() if own in used and k not in self._data]
        if unfilled := [
            k for k in inputs if fitted.value_of(k).size > snapshot.value_of(k).size == 0
        ]:
            raise InvalidModelError(
                f"Predicting '{name}' also needs values of {quoted(unfilled)} for the new labels."
            )
        if not self._processes:
            relabelling.require_meaning(var, fitted, snapshot, self._data)
        relabelling.require_same_past(
            var, self._fitted.graph, self._fitted.plan.typical, self._graph
        )
        for rv in snapshot.observed:
            if rv in used:
                self._declare(rv)

    def _shape(self, rv: Variable, computed: tuple[int, ...]) -> tuple[int, ...]:
        """The parameters' shape; where they are broadcast, the dims' or the response's."""
        snapshot = self.snapshot
        response = self._tracer(snapshot.values[rv]).shape
        shape = [1] * (rv.ndim - len(computed)) + list(computed)
        dims = snapshot.dims_of(rv.name)
        stretched = [n == 1 and self._is_broadcast(rv, axis) for axis, n in enumerate(shape)]
        for axis in np.flatnonzero(stretched):
            length = snapshot.lengths.get(dims[axis])
            shape[axis] = response[axis] if length is None else int(self._tracer(length))
        return tuple(shape)

    def _is_broadcast(self, rv: Variable, axis: int) -> bool:
        """Whether no parameter has been declared to vary along an axis."""
        plain, axes = named_dims.plain(rv)
        node = plain.owner
        inputs = node.op.dist_params(node) if isinstance(node.op, RandomVariable) else node.inputs
        tensors = [var for var in inputs if hasattr(var.type, "shape") and var.ndim >= rv.ndim > 0]
        return all(
            self._is_broadcast(var, axes[axis])
            if var.owner and is_random(var.owner) and var not in self._graph.tracer.given
            else var.type.shape[axes[axis]] == 1
            for var in tensors
        )

    def _is_usable(self, name: str) -> bool:
        """Whether a Deterministic can be computed, and without a response that is stale."""
        snapshot = self.snapshot
        responses = set(ancestors([snapshot.values[rv] for rv in snapshot.observed]))
        if any(
            v in responses & self._uses[name]
            for k, v in snapshot.data.items()
            if k not in self._data
        ):
            return False
        try:
            self.quantity(name)
        except SolveError:
            return False
        return True
