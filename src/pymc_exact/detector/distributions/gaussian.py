"""The Gaussian families, as squares of residuals and terms that are free of x.

The families that are common, or that PyMC writes with dense algebra, have a rule here.
Other Gaussian families, and custom ones, go through their own `logp` graph, which is then proven
quadratic. Everything else is opaque: whatever it touches becomes a hyperparameter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import continuous, multivariate, timeseries
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.assumptions import assume
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.random import basic as random

import pymc_exact.detector.graph as gr
from pymc_exact.detector import named_dims
from pymc_exact.detector.distributions import glm, spatial
from pymc_exact.detector.distributions.base import Density, Residual, pymc_logp, with_imputed
from pymc_exact.detector.graph import Value, symbolic
from pymc_exact.detector.graph.moves import RESHAPE, TRANSPOSE
from pymc_exact.detector.trace import Tracer
from pymc_exact.errors import InvalidModelError
from pymc_exact.limits import require_room
from pymc_exact.utils.arrays import Array


@dataclass(frozen=True)
class Noise:
    """A response that is `mean` plus Gaussian noise, possibly on the log scale."""

    mean: Value
    scale: Value
    correlated: bool = False
    """If so, `scale` is a Cholesky factor for the last axis."""
    logarithmic: bool = False


def noise(tracer: Tracer, rv: Variable) -> Noise | None:
    """The mean and scale of a Normal, LogNormal or MvNormal; otherwise None."""
    while isinstance(rv.owner.op, MinibatchRandomVariable):
        rv = rv.owner.inputs[0]
    rv, axes = named_dims.plain(rv)
    op = rv.owner.op
    if type(op) not in (random.NormalRV, random.LogNormalRV, random.MvNormalRV):
        return None
    mean, spread = op.dist_params(rv.owner)
    mean = tracer(mean)
    if type(op) is random.MvNormalRV:
        lower = gr.padded(_covariance_factor(tracer, spread), spread.ndim)
        in_order = axes == tuple(range(rv.ndim))
        return Noise(mean, lower, correlated=True) if in_order else None
    scale = tracer(spread)
    if not symbolic(scale) and not ((scale > 0) & (scale < np.inf)).all():
        bad = scale[~((scale > 0) & (scale < np.inf))].flat[0]
        raise ValueError(f"its scale must be positive and finite, but is {bad:g}")
    mean, scale = (gr.transpose(gr.padded(v, rv.ndim), axes) for v in (mean, scale))
    return Noise(mean, scale, logarithmic=type(op) is random.LogNormalRV)


_ASSUMED_LOWER = assume(pt.matrix(), lower_triangular=True).owner.op


def _shuffle(var: Variable) -> Any:
    return var.owner.op if var.owner and isinstance(var.owner.op, DimShuffle) else None


def _covariance_factor(tracer: Tracer, covariance: Variable) -> Value:
    """A `chol=` argument is used as it is, unless PyMC would have multiplied it out."""
    product = covariance
    while _shuffle(product) and _shuffle(product).is_left_expand_dims:
        product = product.owner.inputs[0]
    op = product.owner.op if product.owner else None
    if isinstance(op.core_op if isinstance(op, Blockwise) else op, Dot):
        root, other = product.owner.inputs
        marked = root.owner and root.owner.op == _ASSUMED_LOWER
        mirrored = _shuffle(other) and _shuffle(other).is_matrix_transpose
        folded = all(isinstance(v, Constant) for v in graph_inputs([root]))
        if marked and mirrored and other.owner.inputs[0] is root and not folded:
            return gr.Batched("a given factor", _triangular, (2, 2), keeps_nonzero=True)(
                tracer(root)
            )
    return _factor(tracer(covariance))


def _triangular(lower: Array) -> Array:
    if (np.abs(np.triu(lower, 1)) > 0).any():
        raise InvalidModelError(
            "The `chol` of an MvNormal is not lower triangular, so PyMC's density and its "
            "draws disagree. Pass cov=chol @ chol.T, or a lower triangular factor."
        )
    return lower


def _factor(covariance: Value) -> Value:
    lower = gr.cholesky(covariance)
    if not symbolic(lower) and not np.isfinite(lower).all():
        raise ValueError("its covariance matrix is not finite and positive definite")
    return lower


type Builder = Callable[[Tracer, Density, Any, Value], None]


def build(tracer: Tracer, density: Density, rv: Variable, value: Value) -> None:
    """Add the log density of `value` under `rv`'s distribution."""
    rv, axes = named_dims.plain(rv)
    value = gr.transpose(value, np.argsort(axes).tolist())
    op = rv.owner.op
    if builder := _BUILDERS.get(type(op)):
        builder(tracer, density, rv, value)
    elif isinstance(op, CustomSymbolicDistRV | CustomDistRV) or named_dims.is_custom(op):
        _through_pymc(tracer, density, rv, value)
    elif not symbolic(value) and (short := glm.log_likelihood(tracer, rv, value)) is not None:
        density.opaque.append(short)
    else:
        density.opaque.append(pymc_logp(tracer, rv, value))


def _through_pymc(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    density.general.append(pymc_logp(tracer, rv, value))


def _whitened(density: Density, lower: Value, residual: Value) -> Value:
    """L⁻¹ times each column, with the determinant booked once for each."""
    white = gr.solve_lower(lower, residual)
    log_diagonal = gr.log_scale(gr.diagonal(lower))
    if not symbolic(log_diagonal) and not np.isfinite(log_diagonal).all():
        raise ValueError("its Cholesky factor needs a positive diagonal")
    density.add_constant(gr.total(log_diagonal), -white.size / max(log_diagonal.size, 1))
    return white


def correlated(density: Density, mean: Value, lower: Value, value: Value) -> None:
    residual = gr.subtract(mean, value)
    white = _whitened(density, lower, gr.reshape(residual, (*residual.shape, 1)))
    density.residuals.append(Residual(white, np.ones(())))


def _normal(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    parameters = noise(tracer, rv)
    assert parameters is not None
    scale = parameters.scale.shape[:-1] if parameters.correlated else parameters.scale.shape
    for shape in (parameters.mean.shape, scale):
        if any(n not in (1, m) for n, m in zip(shape[::-1], value.shape[::-1], strict=False)):
            while shape[0] == 1:  # PyMC pads parameters with leading axes
                shape = shape[1:]
            raise ValueError(
                f"its values have shape {value.shape}, but its parameters have shape {shape}"
            )
    if parameters.correlated:
        return correlated(density, parameters.mean, parameters.scale, value)
    if parameters.logarithmic and symbolic(value):
        return density.opaque.append(pymc_logp(tracer, rv, value))
    if parameters.logarithmic:
        if not (value > 0).all():
            raise ValueError("a LogNormal response must be positive")
        value = np.log(value)
    residual = gr.subtract(parameters.mean, value)
    if parameters.logarithmic:
        density.add_constant(value, -1.0)
    density.residuals.append(Residual(residual, parameters.scale))
    return None


def _matrix_normal(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    mean, rows, columns = map(tracer, rv.owner.op.dist_params(rv.owner))
    white = _whitened(density, rows, gr.subtract(mean, value))
    density.residuals.append(Residual(_whitened(density, columns, gr.swap(white)), np.ones(())))


def _kronecker_normal(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    mean, sigma, covariance, *others = map(tracer, rv.owner.op.dist_params(rv.owner))
    remedy = "Write it as a MatrixNormal latent under Normal noise."
    require_room(4.0 * value.shape[-1] ** 2, "A KroneckerNormal covariance", remedy)
    covariance = gr.reshape(covariance, covariance.shape[-2:])
    for other in others:
        a, b = covariance.shape[-1], other.shape[-1]
        outer = gr.reshape(covariance, (a, 1, a, 1)), gr.reshape(other, (1, b, 1, b))
        covariance = gr.reshape(gr.multiply(*outer), (a * b, a * b))
    nugget = gr.multiply(gr.reshape(gr.square(sigma), ()), np.eye(value.shape[-1]))
    correlated(density, mean, _factor(gr.add(covariance, nugget)), value)


def _zero_sum(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    op = rv.owner.op
    sigma, lengths = tracer(op.dist_params(rv.owner)[0]), value.shape[-op.ndim_supp :]
    if not symbolic(sigma) and not (sigma > 0).all():
        raise ValueError("its scale must be positive")
    if symbolic(value) and value.op not in (gr.INPUT, TRANSPOSE, RESHAPE):
        return _through_pymc(tracer, density, rv, value)
    for axis in range(-op.ndim_supp, 0) if not symbolic(value) else ():
        if not np.allclose(value.mean(axis), 0, atol=1e-9):
            raise ValueError("its observed values do not sum to zero")
    density.residuals.append(Residual(value, sigma, float(np.prod(1 - 1 / np.array(lengths)))))
    return None


def _random_walk(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    start, step = rv.owner.inputs[:2]
    path = gr.moveaxis(value, -rv.owner.op.ndim_supp, 0)
    build(tracer, density, start, gr.index(path, np.s_[:1]))
    steps = gr.subtract(gr.index(path, np.s_[1:]), gr.index(path, np.s_[:-1]))
    build(tracer, density, step, steps)


def _car(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    mean, weights, alpha, tau, _ = rv.owner.op.dist_params(rv.owner)
    alpha, tau = tracer(alpha), tracer(tau)
    adjacency = spatial.adjacency(tracer, weights)
    if adjacency is None or alpha.size != 1 or tau.size != 1:
        return _through_pymc(tracer, density, rv, value)
    residual = gr.subtract(value, tracer(mean))
    terms = spatial.car(adjacency, gr.reshape(alpha, ()), gr.reshape(tau, ()), residual)
    density.quadratic.products += terms.products
    density.quadratic.constants += terms.constants
    return None


def _partly_observed(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    """The observed part carries the whole density, and the imputed part none."""
    if rv.index == 0:
        build(tracer, density, rv.owner.inputs[0], with_imputed(tracer, rv, value))


def _total_size(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    inner, *totals = rv.owner.inputs
    for total, length in zip(map(tracer, totals), value.shape or (1,), strict=False):
        density.power *= 1 if total is None else float(total) / length
    build(tracer, density, inner, value)


_BUILDERS: dict[type, Builder] = {
    random.NormalRV: _normal,
    random.LogNormalRV: _normal,
    random.MvNormalRV: _normal,
    continuous.FlatRV: lambda *_: None,
    multivariate.MatrixNormalRV: _matrix_normal,
    multivariate.KroneckerNormalRV: _kronecker_normal,
    multivariate.ZeroSumNormalRV: _zero_sum,
    multivariate.CARRV: _car,
    multivariate.ICARRV: _through_pymc,
    timeseries.RandomWalkRV: _random_walk,
    timeseries.AutoRegressiveRV: _through_pymc,
    timeseries.EulerMaruyamaRV: _through_pymc,
    PartialObservedRV: _partly_observed,
    MinibatchRandomVariable: _total_size,
}
