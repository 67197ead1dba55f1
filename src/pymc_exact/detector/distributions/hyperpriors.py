"""The hyperparameters, as functions of one vector of unconstrained coordinates."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.distributions import transforms as pymc_transforms
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.base import Axes
from pymc_exact.detector import named_dims
from pymc_exact.detector.distributions import supports, transforms
from pymc_exact.detector.distributions.base import family, pymc_logp
from pymc_exact.detector.graph import Expr, Program, Value, elements, symbolic
from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.trace import Tracer
from pymc_exact.utils.arrays import LOG_2PI, Array

_LOCATION_SCALE = ("Normal", "LogNormal", "StudentT", "Laplace", "Cauchy", "Logistic")
_MONOTONE = ("log", "logodds", "interval", "log_exp_m1")  # and element by element
_FAR = 700.0  # an unconstrained value at which such a transform has reached its bound
_LONG_SIMPLEX = 4  # shares, past which each gets an axis of its own
_FREE = " unconstrained"


@dataclass(frozen=True)
class Hyperparameter:
    """One variable that is not Gaussian: continuous, or discrete on a range of integers."""

    rv: Variable
    value: Value
    transform: Any = None
    free: Value = None
    """The unconstrained value, as a function of the natural one."""
    support: tuple[int, int] | None = None
    by_shares: bool = False
    """Whether it is a long simplex, which gets an axis for every share."""

    @property
    def name(self) -> str:
        return self.rv.name

    @property
    def axes(self) -> int:
        return 0 if self.support else self.free.size

    @property
    def tied_axes(self) -> int:
        """How many of its last axes its prior or its transform ties together."""
        plain, axes = named_dims.plain(self.rv)
        tied = max(
            plain.owner.op.ndim_supp, bool(self.transform and self.transform.name not in _MONOTONE)
        )
        return self.rv.ndim if tied and axes != tuple(range(self.rv.ndim)) else tied

    @property
    def positive(self) -> bool:
        return self.transform is not None and self.transform.name in ("log", "logodds", "simplex")


def zero_sum_axes(transform: Any, rv: Variable) -> tuple[int, ...]:
    """The axes along which a transform does no more than make a variable sum to zero."""
    if isinstance(transform, pymc_transforms.ZeroSumTransform):
        return tuple(sorted(axis % rv.ndim for axis in transform.zerosum_axes))
    if type(transform).__name__ == "ZeroSumTransform":  # that of pymc.dims
        return tuple(sorted(map(rv.type.dims.index, transform.dims)))
    return ()


def describe(tracer: Tracer, rv: Variable, transform: Any) -> Hyperparameter:
    """How to cover all the values of a free variable."""
    plain, value = named_dims.plain(rv)[0], tracer(rv)
    if supports.is_discrete(rv):
        return Hyperparameter(rv, value, support=supports.finite_range(tracer, rv))
    supports.require_density(rv, tracer.given)
    if plain is rv:
        transform = transform or _usual_transform(rv)
    if transform is not None and transform.name == "circular":
        transform = pymc_transforms.Interval(-np.pi, np.pi)
    if transform is pymc_transforms.simplex and value.ndim == 1 and value.size > _LONG_SIMPLEX:
        return Hyperparameter(rv, value, transform, value, by_shares=True)
    if transform is None:
        return Hyperparameter(rv, value, None, value)
    like = _like(tracer, rv, transform)
    return Hyperparameter(rv, value, transform, tracer(transform.forward(like, *rv.owner.inputs)))


def _like(tracer: Tracer, rv: Variable, transform: Any) -> Variable:
    """The variable, without its named dims if the transform is one for tensors."""
    named = named_dims.is_named(rv.owner.op)
    return rv.values if named and isinstance(transform, pymc_transforms.Interval) else rv


def _usual_transform(rv: Variable) -> Any:
    plain = named_dims.plain(rv)[0]
    return pymc_transforms._default_transform(plain.owner.op, plain)


def is_restricted(tracer: Tracer, rv: Variable, transform: Any) -> bool:
    """Whether a transform keeps a variable from some of the values that its prior allows."""
    usual, plain = _usual_transform(rv), named_dims.plain(rv)[0]
    if transform is None or transform is usual:
        return False
    if usual is None or transform.name not in _MONOTONE or usual.name not in _MONOTONE:
        return usual is None or transform.name != usual.name

    def bounds(transform: Any, rv: Variable) -> list[Value]:
        ends = [np.full(tracer.shape_of(rv), far) for far in (-_FAR, _FAR)]
        return [
            tracer(transform.backward(tracer.placeholder(rv, end), *rv.owner.inputs))
            for end in ends
        ]

    own, full = bounds(transform, rv), bounds(usual, plain)
    if symbolic(*own, *full):
        pairs = zip(own, full, strict=True)
        return not all(symbolic(a) and symbolic(b) and a.digest() == b.digest() for a, b in pairs)
    (low, high), (lowest, highest) = (
        np.sort([end.ravel() for end in ends], axis=0) for ends in (own, full)
    )
    unbounded = high >= _FAR  # softplus gets no further than this
    within = (low <= lowest + 1e-300) & (
        (high >= highest) | (unbounded & (transform.name == "log_exp_m1"))
    )
    return not within.all()


def bounds(tracer: Tracer, h: Hyperparameter) -> Array | None:
    """The ends of a scalar's range, if they are known."""
    if h.transform is None:
        return np.array([-np.inf, np.inf])
    if h.transform.name not in ("log", "logodds", "interval"):
        return None
    far = np.full(h.free.shape, 2 * _FAR)
    ends = [gr.substituted(_by_transform(tracer, h)[:1], {_FREE: end})[0] for end in (-far, far)]
    return None if symbolic(*ends) else np.sort(np.ravel(ends))


def piece_of(name: str) -> str:
    """The input that holds a value in the middle of a variable's piece."""
    return f"the piece of {name}"


class Coordinates:
    """One vector, which holds every continuous axis and then every discrete scalar."""

    def __init__(
        self,
        tracer: Tracer,
        variables: Sequence[Hyperparameter],
        spare: int,
        centred: Collection[str] = (),
        declared: Collection[str] = (),
        pieces: Mapping[str, Array] = {},
    ) -> None:
        """`spare` more coordinates follow, for Gaussian unknowns that may join θ.

        A variable whose scale is unknown gets non-centred axes, unless it is named in `centred`.
        Those in `declared` are their own coordinates, and follow the other continuous ones.
        Each scalar with `pieces`, whose ends are given, has a discrete coordinate as well.
        """
        variables = [
            Hyperparameter(h.rv, h.value, None, h.value) if h.name in declared else h
            for h in variables
        ]
        ordered = sorted(variables, key=lambda h: (h.support is not None, h.name in declared))
        sizes = [h.value.size if h.support else h.axes for h in ordered]
        ends = np.cumsum([0, *sizes])
        self.size = int(ends[-1]) + len(pieces)
        self.pieces = {name: tuple(ends) for name, ends in pieces.items()}
        self.middles: dict[str, Expr] = {}
        """The inputs that `piece_of` names."""
        self.places = {
            h.name: slice(a, b) for h, a, b in zip(ordered, ends, ends[1:], strict=False)
        }
        self.vector = gr.variable("", (self.size + spare,), 1, gr.COORDINATES)
        self.natural: dict[str, Expr] = {}
        self.log_jacobians: dict[str, Expr] = {}
        self.standardised: dict[str, Expr] = {}
        """The log density of the coordinates themselves, for a variable that is not centred."""
        self.non_centred: list[str] = []
        start, states = np.zeros(self.size), np.zeros(self.size, int)
        logarithmic = np.zeros(self.size, bool)
        held, typical = sum(h.value.deps for h in variables), dict[str, Array]()
        for h in variables:
            place = self.places[h.name]
            free = gr.gather([self.vector], np.arange(place.start, place.stop))
            if h.support:
                start[place], states[place] = h.support[0], h.support[1] - h.support[0] + 1
                self.natural[h.name] = gr.reshape(gr.to_integer(free), h.value.shape)
                typical[h.name] = np.full((1, *h.value.shape), sum(h.support) // 2)
                continue
            if h.name in pieces:
                at = self.size - len(pieces) + list(pieces).index(h.name)
                states[at], logarithmic[place] = len(pieces[h.name]) - 1, True
                piece = gr.to_integer(gr.gather([self.vector], np.full(h.value.shape, at)))
                found = transforms.within_piece(
                    gr.reshape(free, h.value.shape), piece, pieces[h.name]
                )
                self.natural[h.name], self.log_jacobians[h.name], self.middles[piece_of(h.name)] = (
                    found
                )
                usual = _typical(tracer, h, typical).reshape(1, *h.free.shape)
                typical[h.name] = _at_zero(_by_transform(tracer, h)[0], typical | {_FREE: usual})
                continue
            own = _own_coordinates(tracer, h, held, h.name in (*centred, *declared))
            outputs, first = own or (_by_transform(tracer, h), None)
            if own and family(h.rv) in _LOCATION_SCALE and gr.deps(outputs[1]):
                self.non_centred.append(h.name)
            logarithmic[place] = h.transform is not None and not zero_sum_axes(h.transform, h.rv)
            start[place] = _typical(tracer, h, typical) if first is None else first
            given = {_FREE: start[place].reshape(1, *h.free.shape)}
            typical[h.name] = _at_zero(outputs[0], typical | given)
            inputs = self.natural | {_FREE: gr.reshape(free, h.free.shape)}
            self.natural[h.name], self.log_jacobians[h.name], *rest = gr.substituted(
                outputs, inputs
            )
            self.standardised |= dict(zip([h.name], rest, strict=False))
        self.typical = typical
        """A value of each variable near the centre of its prior."""
        names = np.repeat(
            np.array([*(h.name for h in ordered), *pieces], object), sizes + [1] * len(pieces)
        )
        self.axes = Axes(names, start, logarithmic, states)


def _own_coordinates(
    tracer: Tracer, h: Hyperparameter, held: int, centred: bool
) -> tuple[list[Value], float | None] | None:
    """The natural value, log Jacobian and any standardised density; and where to start."""
    op, free = h.rv.owner.op, gr.variable(_FREE, h.free.shape, 0)
    if isinstance(h.transform, pymc_transforms.CholeskyCovPacked) and h.rv.ndim == 1:
        return transforms.by_spread_and_angle(free), None
    if h.by_shares:
        given = tracer(op.dist_params(h.rv.owner)[0]) if family(h.rv) == "Dirichlet" else None
        total = free.size if given is None or symbolic(given) else float(given.sum())
        return transforms.by_log_shares(free, total), np.log(total / free.size)
    if not isinstance(op, RandomVariable) or centred or h.transform is not _usual_transform(h.rv):
        return None
    if (name := family(h.rv)) in _LOCATION_SCALE:
        location, scale = map(tracer, op.dist_params(h.rv.owner)[-2:])
        free_of_x = not (gr.deps(location) | gr.deps(scale)) & ~held
        if name == "Laplace" and free_of_x:
            return [
                *transforms.by_normal_score(free, location, scale),
                _standard(tracer, h, free, scale),
            ], 0.0
        if symbolic(scale) and free_of_x:
            found = transforms.non_centred(free, location, scale, name == "LogNormal")
            return [*found, _standard(tracer, h, free, scale)], 0.0
    return None


def _standard(tracer: Tracer, h: Hyperparameter, free: Expr, scale: Value) -> Value:
    """The log density of (value - location) / scale, which a tiny scale rounds out of a value."""
    if family(h.rv) in ("Normal", "LogNormal", "Laplace"):  # the last by its normal score
        density = gr.subtract(gr.multiply(gr.square(free), -0.5), LOG_2PI / 2)
    else:
        op = h.rv.owner.op
        (density,) = elements.with_local_checks(
            [pymc_logp(tracer, op(*op.dist_params(h.rv.owner)[:-2], 0.0, 1.0), free)]
        )
    return gr.rejected_unless(density, el.is_above(scale, 0.0))


def _by_transform(tracer: Tracer, h: Hyperparameter) -> list[Value]:
    value = gr.variable(_FREE, h.free.shape, 0)
    if h.transform is None:
        return [value, np.zeros(())]
    if h.transform is pymc_transforms.log:  # the commonest case, and PyMC's graph is slow to build
        return [el.exp(value), value]
    inputs = h.rv.owner.inputs
    free = tracer.placeholder(h.transform.forward(_like(tracer, h.rv, h.transform), *inputs), value)
    return [
        tracer(h.transform.backward(free, *inputs)),
        tracer(h.transform.log_jac_det(free, *inputs)),
    ]


def _at_zero(value: Value, known: dict[str, Array]) -> Array:
    """A value, given some of its inputs. The others are Gaussian, and count as zero."""
    program = Program([value])
    return program({n.info: np.zeros((1, *n.shape)) for n in program.inputs} | known, 1)[0]


def _typical(tracer: Tracer, h: Hyperparameter, earlier: dict[str, Array]) -> Array:
    """PyMC's starting point, unconstrained."""
    rv, axes = named_dims.plain(h.rv)
    try:
        point = tracer(support_point(rv))
    except NotImplementedError:
        return np.zeros(h.axes)
    point = gr.broadcast(gr.transpose(gr.padded(point, rv.ndim), axes), h.value.shape)
    start = _at_zero(h.free, earlier | {h.name: _at_zero(point, earlier).astype(float)}).ravel()
    return np.where(np.isfinite(start), start, 0)
