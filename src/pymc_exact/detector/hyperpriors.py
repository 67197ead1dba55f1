"""The hyperparameters: PyMC's own transforms and priors, evaluated in batches."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.distributions import transforms
from pymc.distributions.distribution import support_point
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_exact.detector import algebra as al
from pymc_exact.detector import coordinates, densities, named_dims, smoothness
from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Expr, Program, Value, symbolic
from pymc_exact.detector.trace import Tracer
from pymc_exact.gaussian.arrays import Array

_LOCATION_SCALE = ("Normal", "LogNormal", "StudentT", "Laplace", "Cauchy", "Logistic")
_FREE = " unconstrained"


@dataclass(frozen=True)
class Hyperparameter:
    """One variable: continuous, on `axes` unconstrained axes, or discrete."""

    rv: Variable
    value: Value
    transform: Any = None
    free: Value = None
    """The unconstrained value, as a function of the natural one."""
    support: Array | None = None
    restricted: bool = False
    by_shares: bool = False
    """Whether it is a long simplex, which gets an axis for every share."""

    @property
    def name(self) -> str:
        return self.rv.name

    @property
    def axes(self) -> int:
        return 0 if self.support is not None else self.free.size

    @property
    def log_states(self) -> float:
        return 0 if self.support is None else self.value.size * np.log(len(self.support))


def is_zero_sum(transform: Any, axes: tuple[int, ...]) -> bool:
    """Whether a transform is no more than a ZeroSumNormal's own."""
    given = getattr(transform, "zerosum_axes", getattr(transform, "dims", ()))
    return type(transform).__name__ == "ZeroSumTransform" and len(given) == len(axes)


def describe(tracer: Tracer, rv: Variable, transform: Any) -> Hyperparameter:
    """How to cover all the values of a free variable."""
    plain, value = named_dims.plain(rv)[0], tracer(rv)
    base = getattr(plain.owner.op, "base_rv_op", rv)  # PyMC may hold a truncated count as a float
    if not (rv.dtype.startswith("float") and base.dtype.startswith("float")):
        return Hyperparameter(rv, value, support=_support(tracer, plain))
    usual = transforms._default_transform(plain.owner.op, plain)
    restricted = transform is not None and transform.name != getattr(usual, "name", "")
    if plain is rv:
        # An interval that the user wrote can cut more than the usual one.
        bounds = [
            getattr(getattr(t, "args_fn", None), "__code__", None) for t in (transform, usual)
        ]
        restricted |= transform is not None and bounds[0] is not bounds[1]
        transform = transform or usual
        if transform is transforms.circular:
            transform = transforms.Interval(-np.pi, np.pi)
    if transform is transforms.simplex and value.ndim == 1 and value.size > 4:
        return Hyperparameter(rv, value, transform, value, restricted=restricted, by_shares=True)
    free = value if transform is None else tracer(transform.forward(rv, *rv.owner.inputs))
    return Hyperparameter(rv, value, transform, free, restricted=restricted)


def _support(tracer: Tracer, rv: Variable) -> Array:
    op, name = rv.owner.op, densities.family(rv)
    truncated = isinstance(op, TruncatedRV)
    given = [tracer(p) for p in (rv.owner.inputs if truncated else op.dist_params(rv.owner))]
    if truncated:
        low, high = [value for value in given if value is not None][-2:]
        low = 0 if not symbolic(low) and np.isinf(low).all() and "Discrete" not in name else low
    elif name == "Categorical":
        low, high = 0, given[0].shape[-1] - 1
    elif name == "Bernoulli":
        low, high = 0, 1
    elif name == "DiscreteUniform":
        low, high = given
    elif name in ("Binomial", "BetaBinomial"):
        low, high = 0, given[0]
    elif name == "HyperGeometric":
        low, high = 0, given[2]
    else:
        low, high = -np.inf, np.inf
    if symbolic(low, high) or not np.isfinite(np.max(high) - np.min(low)):
        raise NotImplementedError("a discrete unknown needs a known, finite range of values")
    return np.arange(int(np.min(low)), int(min(np.max(high), np.min(low) + 1e6)) + 1)


class Space:
    """All the hyperparameters, as unconstrained axes and a list of discrete states."""

    def __init__(
        self,
        tracer: Tracer,
        variables: Sequence[Hyperparameter],
        priors: Sequence[Value],
        centred: Collection[str] = (),
    ) -> None:
        """`priors` are the terms of the log density that involve θ alone and no data.

        A variable whose scale is unknown gets non-centred axes, unless it is named in `centred`.
        """
        self.variables, self._given = variables, (tracer, variables, priors)
        self.non_centred: dict[str, slice] = {}
        self._prior = Program([al.total(term) for term in priors])
        self._parts: list[tuple[Hyperparameter, slice, Program | None]] = []
        discrete = [h for h in variables if h.support is not None]
        options = [h.support for h in discrete for _ in range(h.value.size)]
        self.states = np.array(list(itertools.product(*options)), np.int64)  # type: ignore[arg-type]
        self.names = [h.name for h in variables for _ in range(h.axes)]
        self.logarithmic = np.zeros(len(self.names), bool)
        self.start = np.zeros(len(self.names))
        held = sum(h.value.deps for h in variables)
        axis, column, typical = 0, 0, dict[str, Array]()
        for h in variables:
            if h.support is not None:
                place, column = slice(column, column + h.value.size), column + h.value.size
                self._parts.append((h, place, None))
                typical[h.name] = self.states[[len(self.states) // 2], place].reshape(
                    1, *h.value.shape
                )
                continue
            place, axis = slice(axis, axis + h.axes), axis + h.axes
            own = None if h.name in centred else _own_coordinates(tracer, h, held)
            outputs, start = own or (None, np.nan)
            if outputs and densities.family(h.rv) in _LOCATION_SCALE and ex.deps(outputs[1]):
                self.non_centred[h.name] = place
            outputs = outputs or (h.transform and _by_transform(tracer, h))
            self._parts.append((h, place, Program(outputs) if outputs else None))
            self.logarithmic[place] = h.transform is not None and "zerosum" not in h.transform.name
            self.start[place] = _typical(tracer, h, typical) if np.isnan(start) else start
            typical[h.name] = self._natural(self._parts[-1], self.start[None], typical)[0]
        self.steps = self._prior.nodes
        self.work = self._prior.work + 20 * len(self.names)

    def centring(self, names: Collection[str]) -> Space:
        """The same hyperparameters, with these and no others centred."""
        return Space(*self._given, names)

    def _natural(
        self, step: tuple[Hyperparameter, slice, Program | None], u: Array, values: dict[str, Array]
    ) -> list[Any]:
        h, place, program = step
        free = u[:, place].reshape(len(u), *h.free.shape)
        return program({**values, _FREE: free}, len(u)) if program else [free, 0.0]

    def __call__(self, u: Array, state: Array) -> tuple[dict[str, Array], Array]:
        """Each variable's natural values at some nodes, and the log Jacobian."""
        values: dict[str, Array] = {}
        jacobian = np.zeros(len(u))
        for step in self._parts:
            h, place, _ = step
            if h.support is not None:
                values[h.name] = self.states[state, place].reshape(len(u), *h.value.shape)
            else:
                values[h.name], log_slope = self._natural(step, u, values)
                jacobian += log_slope
        return values, jacobian

    def smoothness(self, steps: Sequence[Expr], comparisons: bool = True) -> int:
        """0 if some steps may jump as θ moves, 1 if they may kink, and otherwise 2."""
        continuous = [h for h in self.variables if h.support is None]
        positive = [h for h in continuous if getattr(h.transform, "name", "") == "log"]
        bits = [sum(h.value.deps for h in group) for group in (continuous, positive)]
        return smoothness.order(steps, bits[0], bits[1], comparisons)

    def log_prior(self, values: dict[str, Array], count: int) -> Array:
        """The log prior density in natural coordinates."""
        return sum(self._prior(values, count), np.zeros(count))


def _own_coordinates(
    tracer: Tracer, h: Hyperparameter, held: int
) -> tuple[list[Value], float] | None:
    """The natural value and log Jacobian, and where to start, if not by PyMC's transform."""
    op, free = h.rv.owner.op, ex.variable(_FREE, h.free.shape, 0)
    if isinstance(h.transform, transforms.CholeskyCovPacked) and h.rv.ndim == 1:
        return coordinates.by_spread_and_angle(free), np.nan
    if h.by_shares:
        return coordinates.by_log_shares(free), -np.log(free.size)
    family = densities.family(h.rv)
    if family in _LOCATION_SCALE and isinstance(op, RandomVariable) and not h.restricted:
        location, scale = map(tracer, op.dist_params(h.rv.owner)[-2:])
        free_of_x = not (ex.deps(location) | ex.deps(scale)) & ~held
        if family == "Laplace" and free_of_x:
            return coordinates.by_normal_score(free, location, scale), 0.0
        if symbolic(scale) and free_of_x:
            return coordinates.non_centred(free, location, scale, family == "LogNormal"), 0.0
    return None


def _by_transform(tracer: Tracer, h: Hyperparameter) -> list[Value]:
    inputs = h.rv.owner.inputs
    like = h.transform.forward(h.rv, *inputs)
    free = tracer.placeholder(like, ex.variable(_FREE, h.free.shape, 0))
    value = tracer(h.transform.backward(free, *inputs))
    return [value, al.total(tracer(h.transform.log_jac_det(free, *inputs)))]


def _typical(tracer: Tracer, h: Hyperparameter, earlier: dict[str, Array]) -> Array:
    """PyMC's starting point, unconstrained. Gaussian parents count as zero."""
    rv, axes = named_dims.plain(h.rv)
    try:
        point = tracer(support_point(rv))
    except NotImplementedError:
        return np.zeros(h.axes)
    point = ex.broadcast(ex.transpose(ex.padded(point, rv.ndim), axes), h.value.shape)
    inputs = [node for node in ex.ancestry([point, h.free]) if node.op == "input"]
    values = {node.info: np.zeros((1, *node.shape)) for node in inputs} | earlier
    values[h.name] = Program([point])(values, 1)[0].astype(float)
    start = Program([h.free])(values, 1)[0].ravel()
    return np.where(np.isfinite(start), start, 0)
