"""Short forms of the commonest likelihoods under their usual links.

PyMC's own graph evaluates both branches of every switch and checks parameters that the link
has already made valid, which takes about four times as long.
"""

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random import basic as random
from scipy.special import gammaln, xlogy

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, symbolic
from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.graph.logarithms import argument_of
from pymc_exact.detector.trace import Tracer
from pymc_exact.utils.arrays import Array


def _poisson(rate: Array, y: Array) -> Array:
    terms = y * np.log(rate) - rate
    return terms if rate.min(initial=1) > 0 else np.where(rate < 0, -np.inf, xlogy(y, rate) - rate)


_POISSON = gr.Function("a Poisson density", _poisson)


def log_likelihood(tracer: Tracer, rv: Variable, y: Array) -> Value | None:
    """For a Bernoulli or Binomial with a logit link, or a Poisson with a log link or a switch."""
    op = rv.owner.op
    if type(op) not in (random.BernoulliRV, random.BinomialRV, random.PoissonRV):
        return None
    *trials, parameter = map(tracer, op.dist_params(rv.owner))
    linear = argument_of(el.exp if type(op) is random.PoissonRV else el.sigmoid, parameter)
    n, y = (
        trials[0] if trials else np.array(np.inf if type(op) is random.PoissonRV else 1),
        y.astype(float),
    )
    if symbolic(n) or not ((y >= 0) & (y <= n) & (y == np.round(y))).all():
        return None
    if linear is None:
        is_rate = type(op) is random.PoissonRV and symbolic(parameter) and parameter.op is el.where
        return gr.subtract(_POISSON(parameter, y), gammaln(y + 1)) if is_rate else None
    if type(op) is random.PoissonRV:
        return gr.subtract(gr.subtract(gr.multiply(linear, y), parameter), gammaln(y + 1))
    if type(op) is random.BernoulliRV:
        return gr.negative(el.softplus(gr.multiply(linear, 1 - 2 * y)))
    ways = gammaln(n + 1.0) - gammaln(y + 1) - gammaln(n - y + 1)
    misses = gr.multiply(el.softplus(linear), n - y)
    return gr.subtract(ways, gr.add(gr.multiply(el.softplus(gr.negative(linear)), y), misses))
