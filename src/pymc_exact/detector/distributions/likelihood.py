"""One response: its distribution given the unknowns, how to draw it, and how to leave some out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import MixtureRV, _HurdleRV
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pytensor.graph.basic import Variable
from pytensor.tensor.random import basic as random
from pytensor.tensor.random.op import RandomVariable

import pymc_exact.detector.graph as gr
from pymc_exact.blocks import families
from pymc_exact.blocks.families import Family
from pymc_exact.detector import named_dims
from pymc_exact.detector.distributions import gaussian
from pymc_exact.detector.distributions.base import Density, Residual, family
from pymc_exact.detector.distributions.gaussian import Noise
from pymc_exact.detector.graph import Shape, Value
from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.trace import Tracer
from pymc_exact.utils.arrays import LOG_2PI, Array

# The families whose predictions have exact summaries, from PyTensor's parameters.
_FAMILIES: dict[type, tuple[Family, Callable[..., tuple[Value, ...]]]] = {
    random.PoissonRV: (families.POISSON, lambda mean: (mean,)),
    random.BernoulliRV: (families.BINOMIAL, lambda p: (np.ones(()), p)),
    random.BinomialRV: (families.BINOMIAL, lambda n, p: (n, p)),
    random.GeometricRV: (families.GEOMETRIC, lambda p: (p,)),
    random.NegBinomialRV: (families.NEGATIVE_BINOMIAL, lambda n, p: (n, p)),
    random.BetaRV: (families.BETA, lambda a, b: (a, b)),
    random.GammaRV: (families.GAMMA, lambda shape, scale: (shape, el.reciprocal(scale))),
    random.ExponentialRV: (families.GAMMA, lambda scale: (np.ones(()), el.reciprocal(scale))),
    random.StudentTRV: (families.STUDENT_T, lambda nu, mean, scale: (nu, mean, scale)),
}


@dataclass(frozen=True)
class Response:
    """An observed variable's distribution, given all the unknowns."""

    parameters: list[Value]
    """Each has as many axes as the response, apart from any that it has of its own."""
    shape: Shape
    """Of the parameters together. An axis of length one may yet be stretched."""
    draw: Callable[[np.random.Generator, Shape, list[Array]], Array]
    """From a generator, the shape of the result with its leading axis, and the parameters."""
    family: Family | None = None
    summary: tuple[Value, ...] = ()
    """The family's parameters."""
    noise: Noise | None = None


def response(tracer: Tracer, rv: Variable) -> Response:
    if noise := gaussian.noise(tracer, rv):
        return of_noise(noise, rv.ndim)
    plain, axes = named_dims.plain(rv)
    op, inputs = plain.owner.op, plain.owner.inputs
    if axes == tuple(range(rv.ndim)):
        if type(op) is CensoredRV:
            return _censored(
                response(tracer, inputs[0]), *(gr.padded(tracer(v), rv.ndim) for v in inputs[1:])
            )
        if type(op) in (MixtureRV, _HurdleRV) and not op.ndim_supp:
            weights, *parts = op.dist_params(plain.owner)
            return _mixture(
                gr.padded(tracer(weights), rv.ndim + 1), [response(tracer, part) for part in parts]
            )
        if op._print_name[0] == "DiracDelta":
            value = gr.padded(tracer(inputs[-1]), rv.ndim)
            return Response(
                [value], value.shape, lambda _, size, given: np.broadcast_to(given[0], size)
            )
    elif any(op.ndims_params):
        op = None
    if type(op) in (AutoRegressiveRV, RandomWalkRV):
        raise NotImplementedError(
            "a series is forecast from longer coords, so give it dims and pass their new labels"
        )
    if not isinstance(op, RandomVariable):
        raise NotImplementedError(
            f"predict() does not cover its {family(rv)} distribution, but "
            "pm.sample_posterior_predictive takes the result of sample()"
        )
    depth = rv.ndim - op.ndim_supp
    parameters = [
        gr.padded(tracer(p), depth + n)
        for p, n in zip(op.dist_params(plain.owner), op.ndims_params, strict=True)
    ]
    if not any(op.ndims_params):
        parameters = [gr.transpose(p, axes) for p in parameters]
    support = parameters[-1].shape[depth:] if op.ndim_supp else ()

    def draw(rng: np.random.Generator, size: Shape, given: list[Array]) -> Array:
        # NumPy wants counts as integers, and pm.Data may hold them as floats.
        counts = isinstance(op, random.BinomialRV | random.MultinomialRV | random.BetaBinomialRV)
        given = [given[0].astype(int), *given[1:]] if counts else given
        return op.rng_fn(rng, *given, size=size[: depth + 1])

    found = Response(
        parameters, np.broadcast_shapes(*(p.shape[:depth] for p in parameters)) + support, draw
    )
    known = next((entry for kind, entry in _FAMILIES.items() if isinstance(op, kind)), None)
    return replace(found, family=known[0], summary=known[1](*parameters)) if known else found


def of_noise(noise: Noise, ndim: int) -> Response:
    mean, scale = gr.padded(noise.mean, ndim), gr.padded(noise.scale, ndim + noise.correlated)

    def draw(rng: np.random.Generator, size: Shape, given: list[Array]) -> Array:
        shocks = rng.standard_normal(size)
        shocks = (given[1] @ shocks[..., None])[..., 0] if noise.correlated else given[1] * shocks
        return np.exp(given[0] + shocks) if noise.logarithmic else given[0] + shocks

    variance = gr.total(gr.square(scale), [-1]) if noise.correlated else gr.square(scale)
    kind = families.LOGNORMAL if noise.logarithmic else families.NORMAL
    shape = np.broadcast_shapes(mean.shape, variance.shape)
    return Response([mean, scale], shape, draw, kind, (mean, variance), noise)


def _censored(base: Response, lower: Value, upper: Value) -> Response:
    def draw(rng: np.random.Generator, size: Shape, given: list[Array]) -> Array:
        return np.clip(base.draw(rng, size, given[:-2]), *given[-2:])

    shape = np.broadcast_shapes(base.shape, lower.shape, upper.shape)
    return Response([*base.parameters, lower, upper], shape, draw)


def _mixture(weights: Value, parts: list[Response]) -> Response:
    """One part for each component, or a single one with the components on its last axis."""
    ends = np.cumsum([1] + [len(part.parameters) for part in parts])
    single = len(parts) == 1 and len(parts[0].shape) == weights.ndim

    def draw(rng: np.random.Generator, size: Shape, given: list[Array]) -> Array:
        whole = (*size, weights.shape[-1]) if single else size
        drawn = [
            part.draw(rng, whole, given[a:b])
            for part, a, b in zip(parts, ends, ends[1:], strict=False)
        ]
        which = (given[0].cumsum(-1)[..., :-1] < rng.random((*size, 1))).sum(-1, keepdims=True)
        return np.take_along_axis(drawn[0] if single else np.stack(drawn, -1), which, -1)[..., 0]

    shapes = [part.shape[: weights.ndim - 1] for part in parts]
    parameters = [weights, *(p for part in parts for p in part.parameters)]
    return Response(parameters, np.broadcast_shapes(weights.shape[:-1], *shapes), draw)


def partial(tracer: Tracer, whole: Density, rv: Variable, y: Array, kept: Array) -> Density:
    """The marginal density of some of a response's values, if `noise` or pointwise."""
    density, parameters = Density(whole.name, whole.role, whole.family), gaussian.noise(tracer, rv)
    if parameters is None:
        density.opaque = [gr.index(term, kept) for term in whole.opaque]
        density.general = [gr.where(kept, term, np.zeros(())) for term in whole.general]
    elif parameters.correlated:
        # Each value left out becomes an independent standard normal, at its mean.
        covariance = gr.matmul(parameters.scale, gr.swap(parameters.scale))
        both = kept[..., :, None] & kept[..., None, :]
        lower = gr.cholesky(gr.where(both, covariance, np.eye(y.shape[-1])))
        gaussian.correlated(density, gr.where(kept, parameters.mean, y), lower, y)
        density.add_constant(np.array(LOG_2PI / 2), (~kept).sum())
    else:
        mean, scale = (
            gr.index(gr.broadcast(v, y.shape), kept) for v in (parameters.mean, parameters.scale)
        )
        values = np.log(y[kept]) if parameters.logarithmic else y[kept]
        density.residuals.append(Residual(gr.subtract(mean, values), scale))
        density.add_constant(values, -float(parameters.logarithmic))
    return density
