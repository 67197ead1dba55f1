"""Responses whose values depend on one another: an AR, a random walk and a Gaussian process.

Each gives the distribution of later values given earlier ones.
"""

from typing import Any

import numpy as np
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pytensor.graph.basic import Variable

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.families import NORMAL
from pymc_exact.detector.distributions import gaussian, likelihood
from pymc_exact.detector.distributions.gaussian import Noise
from pymc_exact.detector.distributions.likelihood import Response
from pymc_exact.detector.graph import Shape, Value
from pymc_exact.detector.trace import Tracer
from pymc_exact.utils.arrays import Array


def time_axis(rv: Variable) -> int | None:
    """That of an AR or a random walk."""
    op = rv.owner.op
    return rv.ndim - op.ndim_supp if type(op) in (AutoRegressiveRV, RandomWalkRV) else None


def _autoregression(tracer: Tracer, rv: Any) -> tuple[Value, Value, Value]:
    """The constant, the coefficients and the sd, each with a last axis."""
    rho, sigma = map(tracer, rv.owner.inputs[:2])
    first = int(rv.owner.op.constant_term)
    constant = gr.index(rho, np.s_[..., :1]) if first else np.zeros(1)
    lags = gr.index(rho, np.s_[..., first : first + rv.owner.op.ar_order])
    return constant, lags, gr.reshape(sigma, (*sigma.shape, 1))


def _expected(constant: Value, lags: Value, series: Array) -> Value:
    """Given the values before it, for each value from the order on."""
    windows = np.lib.stride_tricks.sliding_window_view(series[..., :-1], lags.shape[-1], axis=-1)
    products = gr.multiply(gr.reshape(lags, (*lags.shape[:-1], 1, -1)), windows[..., ::-1])
    return gr.add(constant, gr.total(products, [-1]))


def one_step(tracer: Tracer, rv: Variable, y: Array) -> tuple[int, Noise] | None:
    """Where an AR's or a Gaussian walk's innovations start, and the noise of each value on."""
    if type(rv.owner.op) is AutoRegressiveRV:
        constant, lags, sigma = _autoregression(tracer, rv)
        return lags.shape[-1], Noise(_expected(constant, lags, y), sigma)
    step = gaussian.noise(tracer, rv.owner.inputs[1])
    if step is None or step.logarithmic:
        return None
    return 1, Noise(gr.add(step.mean, y[:-1]), step.scale, step.correlated)


def future(tracer: Tracer, rv: Variable, past: Array, length: int) -> Response:
    """The values that follow some, up to a length along the last or the time axis."""
    if type(rv.owner.op) is AutoRegressiveRV:
        return _of_autoregression(tracer, rv, past, length - past.shape[-1])
    if type(rv.owner.op) is RandomWalkRV:
        return _of_walk(tracer, rv, past, length)
    noise, count = gaussian.noise(tracer, rv), past.shape[-1]
    assert noise
    mean = gr.broadcast(noise.mean, (*past.shape[:-1], length))
    old, new = np.s_[:count], np.s_[count:]
    residual = gr.subtract(past, gr.index(mean, (..., old)))
    white = gr.solve_lower(
        gr.index(noise.scale, (..., old, old)), gr.reshape(residual, (*past.shape, 1))
    )
    shift = gr.matmul(gr.index(noise.scale, (..., new, old)), white)
    mean = gr.add(gr.index(mean, (..., new)), gr.reshape(shift, shift.shape[:-1]))
    return likelihood.of_noise(Noise(mean, gr.index(noise.scale, (..., new, new)), True), rv.ndim)


def _of_autoregression(tracer: Tracer, rv: Variable, past: Array, steps: int) -> Response:
    constant, lags, sigma = (gr.padded(v, past.ndim) for v in _autoregression(tracer, rv))
    order, shape = lags.shape[-1], (*past.shape[:-1], steps)
    # What the past gives each step, and a unit shock, are both carried forward by the recursion.
    drive = _expected(constant, lags, np.concatenate([past[..., -order:], np.zeros(shape)], -1))
    band = gr.broadcast(gr.reshape(lags, (*lags.shape[:-1], 1, order)), (*shape, order))
    mean, response = (
        gr.reshape(gr.recur(band, gr.reshape(gr.broadcast(v, shape), (*shape, 1))), shape)
        for v in (drive, 1.0 * (np.arange(steps) == 0))
    )
    variance = gr.multiply(gr.cumsum(gr.square(response)), gr.square(sigma))

    def draw(rng: np.random.Generator, size: Shape, given: list[Array]) -> Array:
        path = given[0] + given[2] * rng.standard_normal(size)
        for t in range(1, steps):
            path[..., t] += np.vecdot(path[..., t - 1 :: -1][..., :order], given[1][..., :t])
        return path

    return Response([drive, lags, sigma], shape, draw, NORMAL, (mean, variance))


def _of_walk(tracer: Tracer, rv: Variable, past: Array, length: int) -> Response:
    """PyMC's steps have time as their first axis."""
    step, axis = likelihood.response(tracer, rv.owner.inputs[1]), time_axis(rv)
    assert axis is not None
    last, count = np.moveaxis(past, axis, 0)[-1], past.shape[axis]
    shape = (length - count, *last.shape)

    def later(value: Value) -> Value:
        if value.shape[0] not in (1, length - 1):
            raise ValueError("the parameters of its steps do not reach the new labels")
        return value if value.shape[0] == 1 else gr.index(value, np.s_[count - 1 :])

    def accumulated(value: Value) -> Value:
        sums = gr.cumsum(gr.moveaxis(gr.broadcast(later(value), shape), 0, -1))
        return gr.moveaxis(sums, -1, axis)

    def draw(rng: np.random.Generator, size: Shape, given: list[Array]) -> Array:
        return np.moveaxis(last + step.draw(rng, (size[0], *shape), given).cumsum(1), 1, axis + 1)

    parameters, own = list(map(later, step.parameters)), np.moveaxis(np.empty(shape), 0, axis).shape
    if step.family is not NORMAL:
        return Response(parameters, own, draw)
    mean, variance = map(accumulated, step.summary)
    return Response(
        parameters, own, draw, NORMAL, (gr.add(mean, np.expand_dims(last, axis)), variance)
    )
