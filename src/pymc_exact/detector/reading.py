"""A whole model read: its densities traced, and its unknowns split into x and θ."""

import functools
import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pymc.distributions.multivariate import ZeroSumNormalRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_exact import limits
from pymc_exact.detector import densities, hyperpriors, named_dims
from pymc_exact.detector import expr as ex
from pymc_exact.detector.degree import Linearity
from pymc_exact.detector.densities import Density
from pymc_exact.detector.expr import Expr, Value, symbolic
from pymc_exact.detector.hyperpriors import Hyperparameter
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.detector.structure import Obstacle, Role, Structure
from pymc_exact.detector.trace import STRAY, Tracer
from pymc_exact.errors import (
    BroadcastWarning,
    InvalidModelError,
    SolveError,
    UnsupportedModelError,
    quoted,
)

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


class Reading:
    """The free variables of a snapshot. Everything else is traced when asked for."""

    def __init__(self, snapshot: Snapshot, responses_too: bool = False) -> None:
        """With `responses_too`, observed variables count as unknowns as well."""
        self.snapshot, self.tracer = snapshot, Tracer(snapshot.shared)
        self.tracer.given = snapshot.free + snapshot.observed
        self.tracer.aliases = {rv: snapshot.values[rv] for rv in snapshot.observed}
        self.unknowns: dict[str, Unknown] = {}
        self.obstacles: list[Obstacle] = []
        for position, rv in enumerate(self.tracer.given if responses_too else snapshot.free):
            with self._recording(rv.name):
                value = ex.variable(rv.name, self.tracer.shape_of(rv), 2 * STRAY << position)
                plain, axes = named_dims.plain(rv)
                sums = plain.owner.op.ndim_supp if type(plain.owner.op) is ZeroSumNormalRV else 0
                zero_sum = tuple(k for k, axis in enumerate(axes) if axis >= rv.ndim - sums)
                self.tracer.known[rv] = value
                self.unknowns[rv.name] = Unknown(rv, value, zero_sum)

    @contextmanager
    def _recording(self, name: str) -> Iterator[None]:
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

    def read_like(self, other: Reading, variables: Sequence[tuple[Variable, str]]) -> None:
        """Read only some densities, with the split of a reading of the same model."""
        self.require_shapes()
        self.densities = []
        for var, role in variables:
            with blaming(var.name):
                self.densities.append(self.density(var, role))
        self.proof = other.proof
        check = Linearity(other.proof.gaussian, self.size)
        check.require_all([demand for density in self.densities for demand in density.demands()])
        if check.causes:
            raise UnsupportedModelError(
                f"With the new data, {quoted(self.names(sum(check.causes)))} no longer enters "
                "the model linearly. Solve it anew."
            )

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
            density.family = densities.family(var)
            value = self.response(var) if role == "likelihood" else self.tracer(var)
            densities.build(self.tracer, density, var, value)
        if density.deps & STRAY:
            raise InvalidModelError(
                f"'{var.name}' depends on a random variable that is not part of the "
                "model, so it has no density. Declare that variable in the model, in "
                "place of calling .dist()."
            )
        return density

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
        stretched = ex.broadcast(value, np.broadcast_shapes(value.shape, declared))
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
                with self._recording(var.name):
                    found.append(self.density(var, role))
        return found

    @cached_property
    def proof(self) -> Linearity:
        """The largest Gaussian block that we can prove."""
        proof = Linearity(sum(unknown.bit for unknown in self.unknowns.values()), self.size)
        for density in self.densities:
            if unknown := self.unknowns.get(density.name):
                transform = self.snapshot.transforms.get(unknown.rv)
                if density.opaque:
                    proof.hold(unknown.bit, f"its {density.family} prior is not Gaussian", "")
                elif transform is not None and not hyperpriors.is_zero_sum(
                    transform, unknown.zero_sum
                ):
                    why = f"its {transform.name} transform restricts its values"
                    proof.hold(unknown.bit, why, "")
                    with self._recording(unknown.name):
                        bounds = transform.forward(unknown.rv, *unknown.rv.owner.inputs)
                        proof.hold(
                            self.tracer(bounds).deps,
                            "a bound",
                            f"the transform of '{unknown.name}'",
                        )
        proof.require_all([demand for density in self.densities for demand in density.demands()])
        return proof

    def why_held(self, name: str) -> str:
        cause = self.proof.causes[self.unknowns[name].bit]
        if not cause.place:
            return cause.operation
        return f"it enters {cause.operation + ' in ' if cause.operation else ''}{cause.place}"

    @cached_property
    def hyperparameters(self) -> list[Hyperparameter]:
        found = []
        for name in self.names(~self.proof.gaussian):
            with self._recording(name):
                rv = self.unknowns[name].rv
                found.append(
                    hyperpriors.describe(self.tracer, rv, self.snapshot.transforms.get(rv))
                )
        return found

    def _check_limits(self) -> None:
        held = sorted(self.hyperparameters, key=lambda h: -h.axes)
        reasons = [
            f"'{h.name}' ({h.axes:,}) is one because {self.why_held(h.name)}" for h in held[:3]
        ]
        others = [d for d in self.densities if d.opaque and d.deps and d.role == "likelihood"]
        involved = functools.reduce(operator.or_, (density.deps for density in others), 0)
        if (count := self.size(involved)) > limits.MAX_NON_GAUSSIAN_UNKNOWNS:
            cause = (
                f"'{others[0].name}' has a {others[0].family} likelihood, which is not Gaussian. "
                f"Such likelihoods may depend on {limits.MAX_NON_GAUSSIAN_UNKNOWNS} unknown "
                f"scalars, and here they depend on {count:,}: {quoted(self.names(involved))}."
            )
            remedy = "Use a Normal likelihood if one is adequate, or pm.sample."
            self.obstacles.append(Obstacle(others[0].name, cause, remedy))
            return
        if (count := sum(h.axes - h.by_shares for h in held)) > limits.MAX_HYPERPARAMETERS:
            cause = (
                f"The model has {count:,} scalar hyperparameters, and at most "
                f"{limits.MAX_HYPERPARAMETERS} can be integrated: {'; '.join(reasons)}."
            )
            remedy = (
                f"Give '{held[0].name}' an unconstrained Normal prior and let it enter "
                "means linearly, or fix it with pm.do, or use pm.sample."
            )
            self.obstacles.append(Obstacle(held[0].name, cause, remedy))
        discrete = [h for h in self.hyperparameters if h.support is not None]
        if sum(h.log_states for h in discrete) > np.log(limits.MAX_DISCRETE_STATES + 0.5):
            names = [h.name for h in discrete]
            cause = (
                f"{quoted(names)} can take more than {limits.MAX_DISCRETE_STATES:,} "
                "combinations of values, which is too many to enumerate."
            )
            self.obstacles.append(
                Obstacle(names[0], cause, "Narrow the support, or use pm.sample.")
            )

    @cached_property
    def structure(self) -> Structure:
        if not self.snapshot.free:
            cause = "The model has no unknowns."
            remedy = "Declare at least one variable without observed=."
            self.obstacles.append(Obstacle("", cause, remedy, InvalidModelError))
        self._check_limits()
        gaussian, held = self.names(self.proof.gaussian), self.names(~self.proof.gaussian)
        method = None if self.obstacles else "quadrature" if held else "closed-form"
        return Structure(method, tuple(gaussian), tuple(held), tuple(self.obstacles), self._roles())

    def _roles(self) -> tuple[Role, ...]:
        blocked = {obstacle.variable for obstacle in self.obstacles}
        read = {density.name: density for density in self.densities}
        roles = []
        for var in (*self.snapshot.free, *self.snapshot.observed, *self.snapshot.potentials):
            density, unknown = read.get(var.name), self.unknowns.get(var.name)
            if density is None:
                role, why = "unread", "see below" if var.name in blocked else "not reached"
            elif unknown and unknown.bit & self.proof.gaussian:
                role, why = "Gaussian", "it enters every density linearly"
            elif unknown:
                role, why = "hyperparameter", self.why_held(var.name)
            else:
                role = "observed" if density.role == "likelihood" else "potential"
                linear = self.names(density.deps & self.proof.gaussian)
                why = (
                    f"Gaussian in {quoted(linear, 4)}"
                    if linear
                    else "no Gaussian unknown enters it"
                )
            shape = getattr(self.tracer.known.get(var), "shape", None)
            name = density.family if density else "?"
            roles.append(
                Role(var.name, name, shape, "obstacle" if var.name in blocked else role, why)
            )
        return tuple(roles)

    def unnormalised(self) -> dict[str, str]:
        """The free variables whose priors do not integrate to one, and why."""
        found, given = {}, self.tracer.given
        for name, unknown in self.unknowns.items():
            rv = named_dims.plain(unknown.rv)[0]
            for var in (rv, *ancestors(rv.owner.inputs, given)):
                op: Any = var.owner.op if var.owner else None
                if isinstance(op, densities.UNNORMALISED) and (var is rv or var not in given):
                    kind = "improper" if isinstance(op, densities.IMPROPER) else "unnormalised"
                    found[name] = f"{kind} ({densities.family(var)})"
        for held in self.hyperparameters:
            if held.restricted:
                found[held.name] = "cut off by a transform, and not renormalised"
        return found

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
