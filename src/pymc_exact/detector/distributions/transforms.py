"""Unconstrained coordinates, for the cases where PyMC's own are hard to integrate in.

Each function takes the unconstrained value, and gives the natural one and the
terms of a log Jacobian.
"""

import numpy as np
from scipy.special import erf, gammaln, log_ndtr, ndtr

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value
from pymc_exact.utils.arrays import LOG_2PI, Array


def by_spread_and_angle(free: Value) -> list[Value]:
    """A packed Cholesky factor from log sds and atanh partial correlations; log Jacobian.

    In PyMC's own coordinates the off-diagonal entries form a funnel with the sds.
    """
    rows, columns = np.tril_indices(int(np.sqrt(2 * free.size)))
    on = rows == columns
    log_sech = gr.Function("log sech", lambda y: np.log(2) - np.logaddexp(y, -y))(free)
    logs = gr.where(on, free, log_sech)
    # Each entry has its row's sd, times the sech of each angle to its left.
    factors = (rows[:, None] == rows) & (on | (columns < columns[:, None]))
    length = gr.exp(gr.linear(factors, logs, free.shape))
    packed = gr.multiply(length, gr.where(on, np.ones(()), gr.tanh(free)))
    return [packed, gr.multiply(logs, np.where(on, rows + 1.0, rows - columns))]


def by_log_shares(free: Value, concentration: float) -> list[Value]:
    """A simplex from the logs of all its shares, so that each edge lies along an axis.

    That is one axis too many. Their total gets a Gamma density, under which the shares of a
    Dirichlet with that total concentration are independent.
    """
    shares = gr.exp(free)
    total = gr.total(shares)
    simplex = gr.divide(shares, total)
    spare = gr.subtract(gr.multiply(gr.log(total), concentration), total)
    spare = gr.subtract(spare, gammaln(concentration))
    return [simplex, gr.add(gr.total(gr.log(simplex)), spare)]


def non_centred(free: Value, location: Value, scale: Value, logarithmic: bool) -> list[Value]:
    """location + scale·free, or its exponential. Centred, the density has no mode."""
    value = gr.add(location, gr.multiply(scale, free))
    slopes = gr.broadcast(gr.log(scale), free.shape)
    if logarithmic:
        return [gr.exp(value), gr.add(slopes, value)]
    return [value, slopes]


def by_normal_score(free: Value, location: Value, scale: Value) -> list[Value]:
    """A Laplace variable from a standard normal one, whose density has no kink."""
    size = gr.Function("Laplace quantile", _laplace_size)(free)
    standard = gr.Function("copysign", np.copysign)(size, free)
    value, slopes = non_centred(standard, location, scale, logarithmic=False)
    bend = gr.add(gr.add(size, gr.multiply(gr.square(free), -0.5)), np.log(2) - LOG_2PI / 2)
    return [value, gr.add(slopes, bend)]


def _laplace_size(score: Array) -> Array:
    """-log P(|Z| > |score|), in the form that keeps its digits."""
    size = np.abs(score)
    return np.where(size < 1, -np.log1p(-erf(size / np.sqrt(2))), -np.log(2) - log_ndtr(-size))


def within_piece(free: Value, piece: Value, ends: Array) -> list[Value]:
    """A value between two of some ends, its log Jacobian, and a value in the middle of the piece.

    `free` is the normal score of a uniform position, or in an unbounded piece an exponential one.
    """
    widths, finite = np.diff(ends), ends[np.isfinite(ends)]
    is_open, below = np.isinf(widths), np.isinf(ends[:-1])
    widths = np.where(is_open, np.ptp(finite) / 4, widths)
    starts, steps = np.where(below, ends[1:], ends[:-1]), np.where(below, -widths, widths)
    start, step, log_width, middle, outer = (
        gr.gather([table], piece)
        for table in (starts, steps, np.log(widths), starts + steps / 2, is_open)
    )
    log_rest = gr.Function("log Φ", log_ndtr)(gr.negative(free))
    share = gr.where(outer, gr.negative(log_rest), gr.Function("Φ", ndtr)(free))
    slope = gr.subtract(gr.multiply(gr.square(free), -0.5), gr.where(outer, log_rest, np.zeros(())))
    return [
        gr.add(start, gr.multiply(step, share)),
        gr.add(gr.add(log_width, slope), -LOG_2PI / 2),
        middle,
    ]
