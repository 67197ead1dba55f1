"""Each distribution's log density, as squares of residuals and terms that are free of x.

The families that are common, or that PyMC writes with dense algebra, have a rule here.
Other Gaussian families go through PyMC's own `logp` graph, which is then proven
quadratic. Everything else is opaque: whatever it touches becomes a hyperparameter.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import continuous, multivariate, timeseries
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.assumptions import assume
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.math import Dot
from pytensor.tensor.random import basic as random
from pytensor.tensor.random.op import RandomVariable

from pymc_exact.detector import algebra as al
from pymc_exact.detector import expr as ex
from pymc_exact.detector import named_dims, spatial
from pymc_exact.detector.expr import Value, symbolic
from pymc_exact.detector.quadratic import Quadratic
from pymc_exact.detector.trace import Tracer
from pymc_exact.errors import InvalidModelError
from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.factor import LOG_2PI
from pymc_exact.limits import require_room

IMPROPER = (continuous.FlatRV, continuous.HalfFlatRV)
UNNORMALISED = (*IMPROPER, multivariate.CARRV, multivariate.ICARRV)

# Their densities are the same graph whether or not their parameters are constants.
_USUAL_PRIORS = (
    random.HalfNormalRV,
    random.ExponentialRV,
    random.GammaRV,
    random.InvGammaRV,
    random.UniformRV,
    random.BetaRV,
)


@dataclass(frozen=True)
class Score:
    """The density of `residual` under Normal(0, scale), element by element.

    Only the fraction `free` of the elements counts towards the normalising constant.
    """

    residual: Value
    scale: Value
    free: float = 1.0


@dataclass(frozen=True)
class Noise:
    """A response that is `mean` plus Gaussian noise, possibly on the log scale."""

    mean: Value
    scale: Value
    correlated: bool = False
    """If so, `scale` is a Cholesky factor for the last axis."""
    logarithmic: bool = False


@dataclass
class Density:
    """One factor of the joint density: `power` times the sum of all its parts."""

    name: str
    role: str
    family: str = "Potential"
    power: float = 1.0
    scores: list[Score] = field(default_factory=list)
    quadratic: Quadratic = field(default_factory=Quadratic)
    general: list[Value] = field(default_factory=list)
    opaque: list[Value] = field(default_factory=list)

    def demands(self) -> list[tuple[Value, int, str]]:
        """Each value, with the highest degree in x that it may have, and its place."""
        of = f"of '{self.name}'"
        products, constants = self.quadratic.products, self.quadratic.constants
        scales = [s.scale for s in self.scores] + [w for w, *_ in products]
        residuals = [s.residual for s in self.scores] + [r for _, r, _ in products]
        return [
            *((v, 0, f"the {self.family} density {of}") for v in self.opaque),
            *((v, 0, f"the scale {of}") for v in scales + [v for _, v in constants]),
            *((v, 1, f"the mean {of}") for v in residuals),
            *((v, 2, f"the density {of}") for v in self.general),
        ]

    @property
    def deps(self) -> int:
        return functools.reduce(int.__or__, (ex.deps(v) for v, *_ in self.demands()), 0)

    def add_constant(self, value: Value, times: float = 1.0) -> None:
        self.quadratic.constants.append((np.full(value.shape, times), value))


def family(rv: Variable) -> str:
    """The distribution's name, as the modeller knows it."""
    op = named_dims.plain(rv)[0].owner.op
    if isinstance(op, PartialObservedRV | MinibatchRandomVariable):
        return family(rv.owner.inputs[0])
    name = getattr(op, "_print_name", (type(op).__name__,))[0]
    return {"MultivariateNormal": "MvNormal", "_lkjcholeskycov": "LKJCholeskyCov"}.get(name, name)


@functools.cache
def _logp_graph(op: RandomVariable, precision: str) -> tuple[Variable, list[Variable], Variable]:
    """A scalar's value, its parameters, and its log density, which is slow to build."""
    value, *parameters = (pt.scalar(dtype=precision) for _ in range(1 + len(op.ndims_params)))
    rv = op.make_node(pt.random.rng(), None, *parameters).outputs[1]
    return value, parameters, pm.logp(rv, value)


def pymc_logp(tracer: Tracer, rv: Variable, value: Value) -> Value:
    """PyMC's own log density of a value, term by term."""
    rv, axes = named_dims.plain(rv)
    value = ex.transpose(value, np.argsort(axes).tolist())
    if isinstance(rv.owner.op, PartialObservedRV) and rv.owner.op.ndim_supp and rv.index == 0:
        whole = pymc_logp(tracer, rv.owner.inputs[0], _with_imputed(tracer, rv, value))
        return ex.reshape(whole, (-1,))
    if type(rv.owner.op) in _USUAL_PRIORS and rv.ndim == 0 == value.ndim:
        place, parameters, logp = _logp_graph(rv.owner.op, pytensor.config.floatX)
        known = dict(zip(parameters, map(tracer, rv.owner.op.dist_params(rv.owner)), strict=True))
        return tracer.inner({place: value} | known, [logp])[0]
    if not isinstance(rv.owner.op, RandomVariable):
        # PyMC may rewrite this graph, and must then see other variables as given.
        given = [v for v in tracer.given if v is not rv]
        parents = set(ancestors(rv.owner.inputs, given)).intersection(given)
        if stand_ins := {var: var.type() for var in parents}:
            tracer.aliases.update({new: old for old, new in stand_ins.items()})
            rv = graph_replace(rv, stand_ins)
    logp = tracer(pm.logp(rv, tracer.placeholder(rv, value), warn_rvs=False))
    return ex.transpose(logp, axes) if logp.ndim == len(axes) else logp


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
        lower = ex.padded(_covariance_factor(tracer, spread), spread.ndim)
        in_order = axes == tuple(range(rv.ndim))
        return Noise(mean, lower, correlated=True) if in_order else None
    scale = tracer(spread)
    if not symbolic(scale) and not ((scale > 0) & (scale < np.inf)).all():
        bad = scale[~((scale > 0) & (scale < np.inf))].flat[0]
        raise ValueError(f"its scale must be positive and finite, but is {bad:g}")
    mean, scale = (ex.transpose(ex.padded(v, rv.ndim), axes) for v in (mean, scale))
    return Noise(mean, scale, logarithmic=type(op) is random.LogNormalRV)


_ASSUMED_LOWER = assume(pt.matrix(), lower_triangular=True).owner.op


def _covariance_factor(tracer: Tracer, covariance: Variable) -> Value:
    """A `chol=` argument is used as it is, unless PyMC would have multiplied it out."""
    product = covariance
    while product.owner and getattr(product.owner.op, "is_left_expand_dims", False):
        product = product.owner.inputs[0]
    op = product.owner.op if product.owner else None
    if isinstance(getattr(op, "core_op", op), Dot):
        root, other = product.owner.inputs
        marked = root.owner and root.owner.op == _ASSUMED_LOWER
        mirrored = other.owner and getattr(other.owner.op, "is_matrix_transpose", False)
        folded = all(isinstance(v, Constant) for v in graph_inputs([root]))
        if marked and mirrored and other.owner.inputs[0] is root and not folded:
            return al.function("a Cholesky factor", _triangular, [tracer(root)], tracer(root).shape)
    return _factor(tracer(covariance))


def _triangular(lower: Array) -> Array:
    if (np.abs(np.triu(lower, 1)) > 0).any():
        raise InvalidModelError(
            "The `chol` of an MvNormal is not lower triangular, so PyMC's density and its "
            "draws disagree. Pass cov=chol @ chol.T, or a lower triangular factor."
        )
    return lower


def _factor(covariance: Value) -> Value:
    lower = al.cholesky(covariance)
    if not symbolic(lower) and not np.isfinite(lower).all():
        raise ValueError("its covariance matrix is not finite and positive definite")
    return lower


type Builder = Callable[[Tracer, Density, Any, Value], None]


def build(tracer: Tracer, density: Density, rv: Variable, value: Value) -> None:
    """Add the log density of `value` under `rv`'s distribution."""
    rv, axes = named_dims.plain(rv)
    value = ex.transpose(value, np.argsort(axes).tolist())
    op = rv.owner.op
    if builder := _BUILDERS.get(type(op)):
        builder(tracer, density, rv, value)
    elif (isinstance(op, CustomSymbolicDistRV) or named_dims.is_custom(op)) and op.inline_logprob:
        _through_pymc(tracer, density, rv, value)
    else:
        density.opaque.append(pymc_logp(tracer, rv, value))


def partial(tracer: Tracer, whole: Density, rv: Variable, y: Array, kept: Array) -> Density:
    """The marginal density of some of a response's values, if `noise` or pointwise."""
    density, parameters = Density(whole.name, whole.role, whole.family), noise(tracer, rv)
    if parameters is None:
        density.opaque.append(ex.index(whole.opaque[0], kept))
    elif parameters.correlated:
        # Each value left out becomes an independent standard normal, at its mean.
        covariance = al.matmul(parameters.scale, al.swap(parameters.scale))
        both = kept[..., :, None] & kept[..., None, :]
        lower = al.cholesky(al.where(both, covariance, np.eye(y.shape[-1])))
        _correlated(density, al.where(kept, parameters.mean, y), lower, y)
        density.add_constant(np.array(LOG_2PI / 2), (~kept).sum())
    else:
        mean, scale = (
            ex.index(ex.broadcast(v, y.shape), kept) for v in (parameters.mean, parameters.scale)
        )
        values = np.log(y[kept]) if parameters.logarithmic else y[kept]
        density.scores.append(Score(al.subtract(mean, values), scale))
        density.add_constant(values, -float(parameters.logarithmic))
    return density


def _through_pymc(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    density.general.append(pymc_logp(tracer, rv, value))


def _whitened(density: Density, lower: Value, residual: Value) -> Value:
    """L⁻¹ times each column, with the determinant booked once for each."""
    white = al.solve(lower, residual, "lower")
    log_diagonal = al.log(al.diagonal(lower))
    if not symbolic(log_diagonal) and not np.isfinite(log_diagonal).all():
        raise ValueError("its Cholesky factor needs a positive diagonal")
    density.add_constant(al.total(log_diagonal), -white.size / max(log_diagonal.size, 1))
    return white


def _correlated(density: Density, mean: Value, lower: Value, value: Value) -> None:
    residual = al.subtract(mean, value)
    white = _whitened(density, lower, ex.reshape(residual, (*residual.shape, 1)))
    density.scores.append(Score(white, np.ones(())))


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
        return _correlated(density, parameters.mean, parameters.scale, value)
    if parameters.logarithmic and symbolic(value):
        return density.opaque.append(pymc_logp(tracer, rv, value))
    if parameters.logarithmic:
        if not (value > 0).all():
            raise ValueError("a LogNormal response must be positive")
        value = np.log(value)
    residual = al.subtract(parameters.mean, value)
    if parameters.logarithmic:
        density.add_constant(value, -1.0)
    density.scores.append(Score(residual, parameters.scale))
    return None


def _matrix_normal(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    mean, rows, columns = map(tracer, rv.owner.op.dist_params(rv.owner))
    white = _whitened(density, rows, al.subtract(mean, value))
    density.scores.append(Score(_whitened(density, columns, al.swap(white)), np.ones(())))


def _kronecker_normal(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    mean, sigma, covariance, *others = map(tracer, rv.owner.op.dist_params(rv.owner))
    remedy = "Write it as a MatrixNormal latent under Normal noise."
    require_room(4.0 * value.shape[-1] ** 2, "A KroneckerNormal covariance", remedy)
    covariance = ex.reshape(covariance, covariance.shape[-2:])
    for other in others:
        a, b = covariance.shape[-1], other.shape[-1]
        outer = ex.reshape(covariance, (a, 1, a, 1)), ex.reshape(other, (1, b, 1, b))
        covariance = ex.reshape(al.multiply(*outer), (a * b, a * b))
    nugget = al.multiply(ex.reshape(al.square(sigma), ()), np.eye(value.shape[-1]))
    _correlated(density, mean, _factor(al.add(covariance, nugget)), value)


def _zero_sum(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    op = rv.owner.op
    sigma, lengths = tracer(op.dist_params(rv.owner)[0]), value.shape[-op.ndim_supp :]
    if not symbolic(sigma) and not (sigma > 0).all():
        raise ValueError("its scale must be positive")
    if symbolic(value) and value.op not in ("input", "transpose", "reshape"):
        return _through_pymc(tracer, density, rv, value)
    for axis in range(-op.ndim_supp, 0) if not symbolic(value) else ():
        if not np.allclose(value.mean(axis), 0, atol=1e-9):
            raise ValueError("its observed values do not sum to zero")
    density.scores.append(Score(value, sigma, float(np.prod(1 - 1 / np.array(lengths)))))
    return None


def _random_walk(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    start, step = rv.owner.inputs[:2]
    path = ex.moveaxis(value, -rv.owner.op.ndim_supp, 0)
    build(tracer, density, start, ex.index(path, np.s_[:1]))
    steps = al.subtract(ex.index(path, np.s_[1:]), ex.index(path, np.s_[:-1]))
    build(tracer, density, step, steps)


def _car(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    mean, weights, alpha, tau, _ = rv.owner.op.dist_params(rv.owner)
    alpha, tau = tracer(alpha), tracer(tau)
    adjacency = spatial.adjacency(tracer, weights)
    if adjacency is None or alpha.size != 1 or tau.size != 1:
        return _through_pymc(tracer, density, rv, value)
    residual = al.subtract(value, tracer(mean))
    density.quadratic = spatial.car(adjacency, ex.reshape(alpha, ()), ex.reshape(tau, ()), residual)
    return None


def _partly_observed(tracer: Tracer, density: Density, rv: Any, value: Value) -> None:
    """The observed part carries the whole density, and the imputed part none."""
    if rv.index == 0:
        build(tracer, density, rv.owner.inputs[0], _with_imputed(tracer, rv, value))


def _with_imputed(tracer: Tracer, rv: Any, value: Value) -> Value:
    """The whole response, from its observed part."""
    whole, mask = rv.owner.inputs
    missing = np.broadcast_to(tracer(mask), tracer.shape_of(whole))

    def joined(seen: Any, unseen: Any) -> Any:
        out = np.empty(missing.shape, seen.dtype)
        out[~missing], out[missing] = seen.ravel(), unseen.ravel()
        return out

    return ex.rearrange(joined, [value, tracer(rv.owner.outputs[1])])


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
