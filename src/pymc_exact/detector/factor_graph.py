"""A whole model as a factor graph: its densities traced, and its unknowns sorted by kind."""

import copy
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pymc.distributions.multivariate import ZeroSumNormalRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.random.op import RandomVariable

import pymc_exact.detector.graph as gr
from pymc_exact.detector import named_dims
from pymc_exact.detector.cross_check import CrossCheck, parameters
from pymc_exact.detector.distributions import conjugate, gaussian, hyperpriors, supports
from pymc_exact.detector.distributions.base import Density, family
from pymc_exact.detector.distributions.hyperpriors import Hyperparameter
from pymc_exact.detector.graph import Expr, Value, symbolic
from pymc_exact.detector.graph.linearity import Linearity
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.detector.structure import Obstacle
from pymc_exact.detector.trace import STRAY, Tracer
from pymc_exact.errors import (
    BroadcastWarning,
    InvalidModelError,
    SolveError,
    UnsupportedModelError,
    quoted,
)
from pymc_exact.utils.arrays import Array

_USE_MCMC = "Use pm.sample for this model."


@contextmanager
def blaming(name: str, failure: str = "has no valid density") -> Iterator[None]:
    """Turn whatever goes wrong with a variable's graph into a refusal that names it."""
    try:
        yield
    except SolveError:
        raise
    except NotImplementedError as error:
        raise UnsupportedModelError(f"'{name}' is not supported: {error}. {_USE_MCMC}") from error
    except (ValueError, IndexError, TypeError, RuntimeError) as error:
        reason = str(error).strip().split("\n")[0].rstrip(".")
        raise InvalidModelError(
            f"'{name}' {failure}: {reason}. Check its parameters and data."
        ) from error


@dataclass(frozen=True)
class Unknown:
    """A free variable."""

    rv: Variable
    value: Expr
    zero_sum: tuple[int, ...]
    """The axes along which it sums to zero."""

    @property
    def name(self) -> str:
        return self.rv.name

    @property
    def bit(self) -> int:
        return self.value.deps


class FactorGraph:
    """The free variables of a snapshot. Everything else is traced when asked for."""

    def __init__(
        self, snapshot: Snapshot, responses_too: bool = False, held: Collection[str] = ()
    ) -> None:
        """With `responses_too`, observed variables count as unknowns as well.

        The variables named in `held` are kept out of the Gaussian block.
        """
        self._held = held
        self.snapshot, self.tracer = snapshot, Tracer(snapshot.shared)
        self.tracer.given = snapshot.free + snapshot.observed
        self.tracer.aliases = {rv: snapshot.values[rv] for rv in snapshot.observed}
        self.unknowns: dict[str, Unknown] = {}
        self.obstacles: list[Obstacle] = []
        for position, rv in enumerate(self.tracer.given if responses_too else snapshot.free):
            with self.recording(rv.name):
                value = gr.variable(rv.name, self.tracer.shape_of(rv), 2 * STRAY << position)
                plain, axes = named_dims.plain(rv)
                sums = plain.owner.op.ndim_supp if type(plain.owner.op) is ZeroSumNormalRV else 0
                zero_sum = tuple(k for k, axis in enumerate(axes) if axis >= rv.ndim - sums)
                if type(plain.owner.op) is NormalRV:
                    zero_sum = hyperpriors.zero_sum_axes(snapshot.transforms.get(rv), rv)
                self.tracer.known[rv] = value
                self.unknowns[rv.name] = Unknown(rv, value, zero_sum)

    @contextmanager
    def recording(self, name: str) -> Iterator[None]:
        try:
            with blaming(name):
                yield
        except SolveError as error:
            cause, _, remedy = str(error).rpartition(". ")
            self.obstacles.append(Obstacle(name, f"{cause}.", remedy, type(error)))

    def require_shapes(self) -> None:
        """Refuse unless every unknown could be read."""
        for obstacle in self.obstacles:
            raise obstacle.error(str(obstacle))

    def read(self) -> list[Obstacle]:
        """Trace every density and describe every hyperparameter; return what stands in the way."""
        if not self.hyperparameters and not self.snapshot.free and not self.obstacles:
            remedy = "Declare at least one variable without observed=."
            self.obstacles.append(
                Obstacle("", "The model has no unknowns.", remedy, InvalidModelError)
            )
        return self.obstacles

    def like(self, other: FactorGraph, variables: Sequence[tuple[Variable, str]]) -> FactorGraph:
        """With only some densities, under the split of another graph of the same model."""
        self.require_shapes()
        densities = []
        for var, role in variables:
            with blaming(var.name):
                densities.append(self.density(var, role))
        check = Linearity(other.proof.gaussian, self.size)
        check.require_all([demand for density in densities for demand in density.demands()])
        if check.causes:
            raise UnsupportedModelError(
                f"With the new data, {quoted(self.names(sum(check.causes)))} no longer enters "
                "the model linearly. Solve it anew."
            )
        return self.with_densities(densities, other.proof)

    def with_snapshot(self, snapshot: Snapshot) -> FactorGraph:
        """The same graph, for a snapshot that differs only by more Deterministics."""
        other = copy.copy(self)
        other.snapshot, other.tracer = snapshot, copy.copy(self.tracer)
        other.tracer.shared, other.tracer.known = snapshot.shared, dict(self.tracer.known)
        return other

    def with_densities(self, densities: list[Density], proof: Linearity) -> FactorGraph:
        """The same variables, with these factors in place of the model's."""
        other = copy.copy(self)
        vars(other).pop("conjugates", None)
        other.densities, other.proof = densities, proof
        return other

    def trace(self, var: Variable) -> Value:
        """The value of a named variable of the model."""
        with blaming(var.name):
            return self.tracer(var)

    def names(self, bits: int) -> list[str]:
        return [name for name, unknown in self.unknowns.items() if unknown.bit & bits]

    def size(self, bits: int) -> int:
        return sum(self.unknowns[name].value.size for name in self.names(bits))

    def density(self, var: Variable, role: str) -> Density:
        """The factor of the joint density that a variable or Potential brings."""
        density = Density(var.name, role)
        if role == "potential":
            density.general.append(self.tracer(var))
        else:
            density.family = family(var)
            value = self.response(var) if role == "likelihood" else self.tracer(var)
            gaussian.build(self.tracer, density, var, value)
            if role == "likelihood" and density.opaque and (terms := self.conjugate_terms(var)):
                density.statistics = terms.statistics()
        if density.deps & STRAY:
            raise InvalidModelError(
                f"'{var.name}' depends on a random variable that is not part of the "
                "model, so it has no density. Declare that variable in the model, in "
                "place of calling .dist()."
            )
        return density

    @cached_property
    def _conjugate_priors(self) -> dict[str, conjugate.Prior]:
        found = {}
        for name, unknown in self.unknowns.items():
            transform = self.snapshot.transforms.get(unknown.rv)
            prior = conjugate.prior(self.tracer, unknown.rv)
            if prior and not hyperpriors.is_restricted(self.tracer, unknown.rv, transform):
                found[name] = prior
        return found

    def conjugate_terms(self, rv: Variable) -> conjugate.Likelihood | None:
        """The sufficient statistics of a response, if it is conjugate to its unknowns' priors."""
        priors = self._conjugate_priors
        return conjugate.likelihood(self.tracer, rv, self.response(rv), priors) if priors else None

    @cached_property
    def conjugates(self) -> dict[str, conjugate.Prior]:
        """The variables that enter nothing but likelihoods that they are conjugate to."""
        others = 0
        for density in self.densities:
            own = self.unknowns[density.name].bit if density.name in self.unknowns else 0
            others |= 0 if density.statistics else density.deps & ~own
        return {
            k: prior for k, prior in self._conjugate_priors.items() if not prior.value.deps & others
        }

    def response(self, rv: Variable) -> Value:
        """The observed values, stretched as PyMC's density stretches them."""
        value = self.tracer(rv)
        if symbolic(value):
            raise ValueError("its observed values depend on an unknown")
        if self.snapshot.transforms.get(rv) is not None:
            raise NotImplementedError("a transform on an observed variable changes its density")
        if not np.isfinite(value).all():
            if np.isinf(value).any():
                raise ValueError("its observed values include infinity")
            raise InvalidModelError(
                f"The observed values of '{rv.name}' include NaN, which PyMC does not impute "
                "when they come through pm.Data or pm.observe. To declare them missing, pass "
                "the array itself as observed=, or drop those rows."
            )
        plain = named_dims.plain(rv)[0]
        if not isinstance(plain.owner.op, RandomVariable):
            return value
        declared = self.tracer.shape_of(rv)
        if declared == value.shape:
            return value
        static = self.snapshot.values[rv].type.shape
        if any(
            n != m != 1 and s != 1 for n, m, s in zip(value.shape, declared, static, strict=True)
        ):
            raise ValueError(
                f"it has shape {declared}, but its observed values have shape {value.shape}"
            )
        stretched = gr.broadcast(value, np.broadcast_shapes(value.shape, declared))
        if stretched.size > value.size:
            warnings.warn(
                f"'{rv.name}' has shape {declared} and its observed values have shape "
                f"{value.shape}, so each is counted {stretched.size // value.size} times. It "
                "is solved as declared; if that is not meant, give them the same shape.",
                BroadcastWarning,
                stacklevel=2,
            )
        return stretched

    @cached_property
    def densities(self) -> list[Density]:
        snapshot, found = self.snapshot, []
        for role, variables in (
            ("prior", snapshot.free),
            ("likelihood", snapshot.observed),
            ("potential", snapshot.potentials),
        ):
            for var in variables if len(self.unknowns) == len(snapshot.free) else ():
                with self.recording(var.name):
                    found.append(self.density(var, role))
        return found

    @cached_property
    def proof(self) -> Linearity:
        """The largest Gaussian block that we can prove."""
        proof = Linearity(sum(unknown.bit for unknown in self.unknowns.values()), self.size)
        for density in self.densities:
            if unknown := self.unknowns.get(density.name):
                transform = self.snapshot.transforms.get(unknown.rv)
                if density.opaque or supports.is_discrete(unknown.rv):
                    proof.hold(unknown.bit, f"its {density.family} prior is not Gaussian", "")
                elif unknown.name in self._held:
                    proof.hold(unknown.bit, "it was one when the posterior was saved", "")
                elif transform is not None and not (
                    unknown.zero_sum
                    and unknown.zero_sum == hyperpriors.zero_sum_axes(transform, unknown.rv)
                ):
                    why = f"its {transform.name} transform restricts its values"
                    proof.hold(unknown.bit, why, "")
                    with self.recording(unknown.name):
                        bounds = transform.forward(unknown.rv, *unknown.rv.owner.inputs)
                        proof.hold(
                            self.tracer(bounds).deps,
                            "a bound",
                            f"the transform of '{unknown.name}'",
                        )
        proof.require_all([demand for density in self.densities for demand in density.demands()])
        return proof

    @cached_property
    def predictors(self) -> set[Variable]:
        """All that any distribution or Potential is computed from, back to named variables."""
        variables = (*self.tracer.given, *self.snapshot.potentials)
        return set(ancestors([v for var in variables for v in var.owner.inputs], self.tracer.given))

    def why_held(self, name: str) -> str:
        cause = self.proof.causes[self.unknowns[name].bit]
        if not cause.place:
            return cause.operation
        return f"it enters {cause.operation + ' in ' if cause.operation else ''}{cause.place}"

    @cached_property
    def hyperparameters(self) -> list[Hyperparameter]:
        found = []
        for name in self.names(~self.proof.gaussian):
            with self.recording(name):
                rv = self.unknowns[name].rv
                found.append(
                    hyperpriors.describe(self.tracer, rv, self.snapshot.transforms.get(rv))
                )
        return found

    def unnormalised(self) -> dict[str, str]:
        """The variables whose densities may not integrate to one, and why."""
        found, given = {}, self.tracer.given
        for rv in given:
            with blaming(rv.name):
                if why := supports.why_unnormalised(rv, given):
                    found[rv.name] = why
                elif hyperpriors.is_restricted(self.tracer, rv, self.snapshot.transforms.get(rv)):
                    found[rv.name] = "cut off by a transform, and not renormalised"
        return found

    def improper(self) -> list[str]:
        """The unknowns whose priors have infinite mass, or leave out their constants."""
        return [
            k for k, u in self.unknowns.items() if supports.is_improper(u.rv, self.tracer.given)
        ]

    def cross_check(self, typical: Mapping[str, Array]) -> None:
        """Refuse unless, at one point, every parameter is read as PyTensor evaluates it."""
        rng = np.random.default_rng(0)
        point = {k: rng.standard_normal((1, *u.value.shape)) / 4 for k, u in self.unknowns.items()}
        check, given = CrossCheck(self.tracer, point | dict(typical)), self.tracer.given
        variables = {var.name: var for var in (*given, *self.snapshot.potentials)}
        for density in self.densities:
            var = variables[density.name]
            with blaming(var.name):
                check.require(
                    var.name, [var] if density.role == "potential" else parameters(var, given)
                )

    def bad_data(self, name: str) -> InvalidModelError:
        """The refusal of a density whose constants are not all finite."""
        snapshot = self.snapshot
        every = (*snapshot.free, *snapshot.observed, *snapshot.potentials)
        var = next(var for var in every if var.name == name)
        used = set(ancestors(var.owner.inputs, self.tracer.given))
        culprits = [
            key
            for key, container in snapshot.data.items()
            if container in used and not np.isfinite(snapshot.value_of(key)).all()
        ]
        source = f"pm.Data {quoted(culprits)}" if culprits else "its predictors or parameters"
        return InvalidModelError(
            f"The density of '{name}' is not finite: there is NaN or infinity in {source}. "
            "Drop or fill those rows, or model the predictor so that PyMC imputes it."
        )
