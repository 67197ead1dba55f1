"""Conjugate pairs: which priors qualify, and each likelihood's sufficient statistics.

A likelihood that is conjugate to its parameter's prior is Σ count·statistic plus a constant,
where a statistic is log p, log(1 - p) or the rate itself. `blocks.conjugate` has the algebra.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random import basic as random
from scipy.special import gammaln, xlogy

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.conjugate import BETA, DIRICHLET, GAMMA, Pair
from pymc_exact.detector import named_dims
from pymc_exact.detector.graph import Expr, Value, symbolic
from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.graph.moves import Move
from pymc_exact.detector.trace import Tracer
from pymc_exact.utils.arrays import Array


class Statistic(gr.Function):
    """A function of a whole variable, which stays recognisable in a table of coefficients."""

    def __init__(self, name: str, build: Callable[[Value], Value]) -> None:
        super().__init__(name, build)

    def of(self, variable: Expr) -> Expr:
        return Expr(self, [variable], variable.shape)

    def rebuilt(self, node: Expr, operands: Sequence[Value]) -> Value:
        (x,) = operands
        if symbolic(x) and x.op is gr.INPUT:
            return self.of(x)
        if symbolic(x) and isinstance(x.op, Move) and x.args[0].op is gr.INPUT:
            return x.op.rebuilt(x, [self.of(x.args[0])])  # it has gained elements
        return self.function(x)


_LOG = Statistic("the log of a parameter", gr.log)
_LOG_COMPLEMENT = Statistic("the log of its complement", lambda p: gr.log1p(gr.negative(p)))
_MINUS = Statistic("minus a rate", gr.negative)

STATISTICS = {BETA: (_LOG, _LOG_COMPLEMENT), GAMMA: (_LOG, _MINUS), DIRICHLET: (_LOG,)}
"""The counts on these are added to the prior's parameters, in order."""


@dataclass(frozen=True)
class Prior:
    """A variable whose prior belongs to a conjugate pair."""

    pair: Pair
    value: Expr
    parameters: tuple[Value, ...]


def prior(tracer: Tracer, rv: Variable) -> Prior | None:
    """A Beta, Gamma or Dirichlet prior, or a special case of one."""
    plain, axes = named_dims.plain(rv)
    op, value = plain.owner.op, tracer(rv)
    if type(op) not in _PRIORS or (op.ndim_supp and axes[-1] != rv.ndim - 1):
        return None
    given = [
        gr.to_float(v) if not symbolic(v) else v for v in map(tracer, op.dist_params(plain.owner))
    ]
    pair, convert = _PRIORS[type(op)]
    if (parameters := convert(*given)) is None:
        return None
    full = [
        gr.broadcast(gr.transpose(gr.padded(p, rv.ndim), axes), value.shape) for p in parameters
    ]
    return Prior(pair, value, tuple(full))


def _unit_interval(low: Value, high: Value) -> list[Value] | None:
    is_unit = not symbolic(low, high) and not low.any() and (high == 1).all()
    return [np.ones(()), np.ones(())] if is_unit else None


_PRIORS: dict[type, tuple[Pair, Callable[..., list[Value] | None]]] = {
    random.BetaRV: (BETA, lambda a, b: [a, b]),
    random.UniformRV: (BETA, _unit_interval),
    random.GammaRV: (GAMMA, lambda shape, scale: [shape, el.reciprocal(scale)]),
    random.ExponentialRV: (GAMMA, lambda scale: [np.ones(()), el.reciprocal(scale)]),
    random.DirichletRV: (DIRICHLET, lambda a: [a]),
}


@dataclass(frozen=True)
class _Monomial:
    """Each element is factor·variable**power, for one element of the joined variables."""

    variables: list[Expr]
    positions: Array
    power: int
    factor: Array


def _monomial(value: Value) -> _Monomial | None:
    sources, at = gr.unmoved(value)
    parts = [part for part in map(_scaled, sources) if part]
    if len(parts) < len(sources) or len({part.power for part in parts}) > 1:
        return None
    starts = np.cumsum([0] + [sum(v.size for v in part.variables) for part in parts])
    positions = [
        (start + part.positions).ravel() for start, part in zip(starts, parts, strict=False)
    ]
    factors = [np.broadcast_to(part.factor, part.positions.shape).ravel() for part in parts]
    variables = [v for part in parts for v in part.variables]
    return _Monomial(
        variables, np.concatenate(positions)[at], parts[0].power, np.concatenate(factors)[at]
    )


def _scaled(value: Value) -> _Monomial | None:
    if not symbolic(value):
        return None
    if value.op is gr.INPUT:
        return _Monomial([value], np.arange(value.size), 1, np.ones(()))
    unknown = [k for k, arg in enumerate(value.args) if symbolic(arg)]
    if value.op not in (el.multiply, el.divide, el.reciprocal) or len(unknown) > 1:
        return None
    if (inner := _monomial(value.args[unknown[0]])) is None:
        return None
    operands = [inner.factor if symbolic(arg) else arg for arg in value.args]
    inverts = value.op is el.reciprocal or (value.op is el.divide and unknown == [1])
    positions = np.broadcast_to(inner.positions, value.shape)
    return _Monomial(
        inner.variables, positions, inner.power * (-1 if inverts else 1), value.op(*operands)
    )


type Counts = tuple[list[Array], Array]
"""For each observation: its counts on the statistics, and the rest of its log density."""


def _log_choose(n: Array, k: Array) -> Array:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def _binomial(y: Array, n: Array) -> Counts:
    return [y, n - y], _log_choose(n, y)


def _gamma(y: Array, shape: Array, scale: Array) -> Counts:
    return [shape, y / scale], xlogy(shape - 1, y) - shape * np.log(scale) - gammaln(shape)


def _multinomial(y: Array, n: Array) -> Counts:
    whole = np.where(y.sum(-1) == n, gammaln(n + 1), -np.inf)
    return [y], whole[..., None] / y.shape[-1] - gammaln(y + 1)


# For each likelihood: the pair, the power to which its last parameter has the variable, and
# its counts from the response, its other parameters, and the constant that multiplies that.
_LIKELIHOODS: dict[type, tuple[Pair, int, Callable[..., Counts]]] = {
    random.BernoulliRV: (BETA, 1, lambda y, _: ([y, 1 - y], np.zeros(()))),
    random.BinomialRV: (BETA, 1, lambda y, n, _: _binomial(y, n)),
    random.GeometricRV: (BETA, 1, lambda y, _: ([np.ones(()), y - 1], np.zeros(()))),
    random.NegBinomialRV: (BETA, 1, lambda y, n, _: ([n, y], _log_choose(y + n - 1, y))),
    random.PoissonRV: (GAMMA, 1, lambda y, t: ([y, t], xlogy(y, t) - gammaln(y + 1))),
    random.ExponentialRV: (GAMMA, -1, lambda y, scale: _gamma(y, np.ones(()), scale)),
    random.GammaRV: (GAMMA, -1, _gamma),
    random.CategoricalRV: (DIRICHLET, 1, lambda y, _: ([np.ones(())], np.zeros(()))),
    random.MultinomialRV: (DIRICHLET, 1, lambda y, n, _: _multinomial(y, n)),
}


@dataclass(frozen=True)
class Likelihood:
    """The terms of a response. A Multinomial has one for each category, and others one each."""

    pair: Pair
    variables: list[Expr]
    positions: Array
    """Each term's element among the joined variables."""
    counts: list[Array]
    constant: Array

    def statistics(self, kept: Array | bool = True) -> list[tuple[Value, Array]]:
        """The log density of the kept terms, as `Density.statistics`."""
        ends = np.cumsum([variable.size for variable in self.variables])
        found: list[tuple[Value, Array]] = [(np.ones(()), np.sum(self.constant * kept))]
        for statistic, counts in zip(STATISTICS[self.pair], self.counts, strict=True):
            totals = np.bincount(self.positions.ravel(), (counts * kept).ravel(), ends[-1])
            found += zip(
                map(statistic.of, self.variables), np.split(totals, ends[:-1]), strict=True
            )
        return found


def likelihood(
    tracer: Tracer, rv: Variable, y: Array, priors: Mapping[str, Prior]
) -> Likelihood | None:
    """A response's terms, if it is conjugate to the priors of all its unknowns."""
    plain, axes = named_dims.plain(rv)
    op = plain.owner.op
    if type(op) not in _LIKELIHOODS or (axes != tuple(range(rv.ndim)) and any(op.ndims_params)):
        return None
    pair, power, count = _LIKELIHOODS[type(op)]
    *others, last = map(tracer, op.dist_params(plain.owner))
    if pair is not DIRICHLET:
        *others, last = (gr.transpose(gr.padded(p, rv.ndim), axes) for p in (*others, last))
    found = None if symbolic(*others) else _monomial(last)
    if not found or found.power != power or (pair is not GAMMA and (found.factor != 1).any()):
        return None
    if not all(v.info in priors and priors[v.info].pair is pair for v in found.variables):
        return None
    positions = found.positions
    if pair is DIRICHLET and not _are_whole_simplexes(found):
        return None
    possible = (y >= 0) & ((y == np.round(y)) | rv.dtype.startswith("float"))
    if type(op) is random.CategoricalRV and (possible := possible & (y < last.shape[-1])).all():
        rows = np.broadcast_to(positions, (*y.shape, last.shape[-1]))
        positions = np.take_along_axis(rows, y.astype(int)[..., None], axis=-1)[..., 0]
    counts, constant = count(y.astype(float), *(np.asarray(p, float) for p in others), found.factor)
    if not (possible.all() and np.isfinite(constant).all() and all((c >= 0).all() for c in counts)):
        raise ValueError("some of its observed values are impossible, or its parameters invalid")
    shape = np.broadcast_shapes(y.shape, positions.shape, constant.shape)
    positions, constant, *counts = (
        np.broadcast_to(a, shape) for a in (positions, constant, *counts)
    )
    return Likelihood(pair, found.variables, positions, counts, constant)


def _are_whole_simplexes(found: _Monomial) -> bool:
    """Whether each vector of probabilities is a Dirichlet's, in any order."""
    length = found.positions.shape[-1]
    ordered = np.sort(found.positions, axis=-1)
    alike = all(variable.shape[-1] == length for variable in found.variables)
    return alike and (ordered == ordered[..., :1] // length * length + np.arange(length)).all()
