"""A model, read once: its structure, a plan for solving it, and its named quantities."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

import pymc_exact.detector.graph as gr
from pymc_exact.detector.analysis import roles, unobserved
from pymc_exact.detector.distributions import likelihood
from pymc_exact.detector.distributions.base import pymc_logp
from pymc_exact.detector.distributions.responses import Responses, Sampler
from pymc_exact.detector.factor_graph import FactorGraph, blaming
from pymc_exact.detector.frontends import snapshot_of
from pymc_exact.detector.graph import Value
from pymc_exact.detector.lowering.joint import Joint
from pymc_exact.detector.lowering.plan import Choices, Plan, usual_plan
from pymc_exact.detector.lowering.readouts import Quantity
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.detector.structure import Structure
from pymc_exact.detector.trace import STRAY, Tracer, is_random
from pymc_exact.errors import InvalidModelError, SolveError, UnsupportedModelError, quoted
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.quadrature.accuracy import GRID_AXES
from pymc_exact.utils.arrays import Array

type Carried = Callable[[Layout], Mapping[str, GaussianFactor]]


def take_snapshot(model: Any, lasting: bool = True) -> Snapshot:
    """What we read of a model. A `lasting` snapshot survives later edits to its arrays."""
    snapshot = snapshot_of(model)
    if lasting:
        snapshot.freeze()
    return snapshot


class CompiledModel:
    """All that the rest of the library knows of a model."""

    def __init__(
        self,
        graph: FactorGraph,
        carried: Carried | None = None,
        streamed: frozenset[str] = frozenset(),
    ) -> None:
        """`carried` stands in for the rows of the `streamed` containers, which are not kept."""
        self.graph, self.snapshot, self._carried, self.streamed = (
            graph,
            graph.snapshot,
            carried,
            streamed,
        )

    @classmethod
    def of(cls, snapshot: Snapshot) -> CompiledModel:
        graph = FactorGraph(snapshot)
        if names := unobserved.best_generated(graph):
            other = cls(FactorGraph(snapshot.generating(names)))
            with suppress(SolveError):  # we may be unable to draw them
                if not other.graph.read() and other._forward:
                    return other
        return cls(graph)

    @cached_property
    def core(self) -> CompiledModel | None:
        """The model without the Gaussian unknowns that no observation depends on, if it has any."""
        graph = self.graph
        idle = [] if self._carried else unobserved.unobserved(graph)
        bits = sum(graph.unknowns[rv.name].bit for rv in idle)
        if not bits or bits & ~graph.proof.gaussian:
            return None
        proof = copy.copy(graph.proof)
        proof.gaussian &= ~bits
        kept = [density for density in graph.densities if density.name not in graph.names(bits)]
        return CompiledModel(graph.with_densities(kept, proof))

    @cached_property
    def _forward(self) -> tuple[Tracer, Responses, dict[str, likelihood.Response]]:
        """A reading in which the generated variables are inputs, and how to draw them."""
        tracer, responses, found = copy.copy(self.graph.tracer), Responses(), {}
        tracer.known = dict(tracer.known)
        for rv in self.snapshot.generated:
            with blaming(rv.name):
                found[rv.name], shape = likelihood.response(tracer, rv), tracer.shape_of(rv)
            responses.add_plain(rv.name, found[rv.name], shape)
            tracer.known[rv] = gr.variable(rv.name, shape, 0)
        return tracer, responses, found

    def samplers(self, values: Iterable[Value]) -> dict[str, Sampler]:
        """How to draw the generated variables that some values need."""
        return self._forward[1].samplers(values) if self.snapshot.generated else {}

    @cached_property
    def joint(self) -> Joint:
        return Joint(self.graph, self._carried)

    @cached_property
    def plan(self) -> Plan:
        """The usual plan. It may be past the limits, which `checked` refuses."""
        return usual_plan(self.joint)

    def replanned(self, choices: Choices) -> Plan:
        return Plan(self.joint, choices)

    @cached_property
    def structure(self) -> Structure:
        """What the detector found. Only a model that might have to be split is planned for this."""
        graph, plan = self.graph, None
        if not graph.read():
            held = [h for h in graph.hyperparameters if h.name not in graph.conjugates]
            if sum(h.axes for h in held) > GRID_AXES or any(h.support for h in held):
                with graph.recording(held[0].name):
                    plan = self.plan
        return roles.structure(graph, plan)

    def checked(self) -> CompiledModel:
        """This model, unless it is unsupported or is not read as PyTensor evaluates it."""
        self.structure.require()
        self.graph.cross_check(self.plan.typical)
        return self

    def require_normalised(self) -> None:
        """Refuse unless the joint density integrates to one, Potentials aside."""
        if found := self.graph.unnormalised():
            observed = {rv.name for rv in self.snapshot.observed}
            reasons = "; ".join(
                f"the {'likelihood' if k in observed else 'prior'} of '{k}' is {why}"
                for k, why in list(found.items())[:8]
            )
            raise InvalidModelError(
                f"The evidence is undefined, because {reasons}. Use proper, normalised "
                "densities, or compare models with loo()."
            )

    def needs_rows(self, name: str) -> bool:
        """Whether a named variable is computed from rows that have been compressed away."""
        return self._needs_rows(self.snapshot.stored[name])

    def keeps_rows(self, name: str) -> bool:
        """Whether an observed variable still has all its rows."""
        return not self._needs_rows(next(rv for rv in self.snapshot.observed if rv.name == name))

    def _needs_rows(self, var: Variable) -> bool:
        snapshot = self.snapshot
        if not (containers := {snapshot.data[name] for name in self.streamed}):
            return False
        roots = ancestors([var], self.graph.tracer.given)
        observed = [snapshot.values[rv] for rv in roots if rv in snapshot.observed]
        return not containers.isdisjoint(ancestors([var, *observed], snapshot.free))

    def require_rows(self, what: str) -> None:
        if self.streamed:
            raise UnsupportedModelError(
                f"{what} needs the raw rows of {quoted(sorted(self.streamed))}, which a "
                "posterior from batches or updates does not keep. Solve with all the rows "
                "in the model, or use predict() for the rows of interest."
            )

    def value(self, name: str) -> Value:
        """What a fit reports under a name."""
        if self.needs_rows(name):
            self.require_rows(f"'{name}'")
        with blaming(name):
            tracer = self._forward[0] if self.snapshot.generated else self.graph.tracer
            value = tracer(self.snapshot.stored[name])
        if gr.deps(value) & STRAY:
            raise UnsupportedModelError(
                f"'{name}' depends on a random variable that is not part of the model. "
                "Declare it in the model, or leave this one out with var_names."
            )
        return value

    def quantity(self, name: str) -> Quantity:
        if self.snapshot.generated and (response := self._forward[2].get(name)):
            return Quantity(name, self.value(name), response.family, response.summary)
        return Quantity.of(name, self.value(name))

    @property
    def unknowns(self) -> dict[str, Value]:
        """The PyMC model's own free variables, whatever is reported."""
        return {name: unknown.value for name, unknown in self.graph.unknowns.items()}

    @property
    def observed(self) -> list[str]:
        return [rv.name for rv in self.snapshot.observed]

    def log_density(self, name: str) -> Value:
        """PyMC's own log density of a free or observed variable, term by term."""
        rv = next(rv for rv in self.graph.tracer.given if rv.name == name)
        if rv in self.snapshot.observed:
            self.require_rows("The log likelihood")
        with blaming(name):
            return pymc_logp(self.graph.tracer, rv, self.graph.trace(rv))

    def data(self) -> dict[str, dict[str, Array]]:
        """The observed values and the containers, in ArviZ's groups."""
        snapshot = self.snapshot
        kept = [rv for rv in snapshot.observed if not self._needs_rows(snapshot.values[rv])]
        return {
            "observed_data": {rv.name: self.graph.trace(rv) for rv in kept},
            "constant_data": {
                k: snapshot.value_of(k) for k in snapshot.data if k not in self.streamed
            },
        }

    def deriving(self, expressions: Mapping[str, Any]) -> CompiledModel:
        """The same model and plan, with some more Deterministics."""
        snapshot, found = self.snapshot, {}
        own = {*self.graph.tracer.given, *snapshot.generated, *snapshot.data.values()}
        names = {var.name for var in (*own, *snapshot.potentials)} | {
            *snapshot.stored,
            *snapshot.lengths,
            "chain",
            "draw",
        }
        for name, expression in expressions.items():
            if name in names:
                raise InvalidModelError(f"The name '{name}' is taken in the model. Choose another.")
            if not (isinstance(expression, Variable) and hasattr(expression.type, "ndim")):
                raise TypeError(
                    f"'{name}' must be a PyTensor expression of the model's variables, such as "
                    f"model['a'] * 2, not {type(expression).__name__}"
                )
            for var in ancestors([expression], own):
                foreign = is_random(var.owner) if var.owner else type(var) is pt.TensorVariable
                if var not in own and (foreign or var.name in snapshot.data):
                    raise InvalidModelError(
                        f"'{name}' uses {quoted([var.name]) if var.name else 'a variable'}, "
                        "which is not part of the model "
                        "that was solved. Take variables from that model, as in model['a']."
                    )
            found[name] = expression
        other = copy.copy(self)
        vars(other).pop("_forward", None)
        other.snapshot = snapshot.deriving(found)
        other.graph = self.graph.with_snapshot(other.snapshot)
        return other
