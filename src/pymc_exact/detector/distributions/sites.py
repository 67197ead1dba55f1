"""The priors that can be one-dimensional factors beside a Gaussian likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from pymc.distributions import continuous
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Variable
from pytensor.tensor.random import basic as random

import pymc_exact.detector.graph as gr
from pymc_exact.detector import named_dims
from pymc_exact.detector.graph import Value, symbolic
from pymc_exact.detector.trace import Tracer
from pymc_exact.limits import MAX_HYPERPARAMETERS
from pymc_exact.quadrature.sites import Kind

_SPARSEST = 0.25  # the least concentration whose tail towards zero the knots reach the end of


@dataclass(frozen=True)
class SitePrior:
    """(value - location) / scale has the density that `kind` describes."""

    kind: Kind
    location: Value = 0.0
    scale: Value = 1.0
    low: Value = -np.inf
    high: Value = np.inf
    shape: Value = 1.0
    simplex: bool = False
    """Whether the last axis sums to one."""

    @property
    def parameters(self) -> list[Value]:
        return [self.location, self.scale, self.low, self.high, self.shape]


def _dirichlet(a: Value) -> SitePrior | None:
    """A pole at zero gives the last share wild weights, so a short simplex is left to θ."""
    if symbolic(a) or (a < (_SPARSEST if a.shape[-1] > MAX_HYPERPARAMETERS else 1)).any():
        return None
    return SitePrior(Kind.POWER, low=0.0, shape=a, simplex=True)


_PRIORS: dict[type, Callable[..., SitePrior | None]] = {
    random.LaplaceRV: lambda *given: SitePrior(Kind.LAPLACE, *given),
    random.StudentTRV: lambda nu, mu, sigma: SitePrior(Kind.STUDENT, mu, sigma, shape=nu),
    random.CauchyRV: lambda *given: SitePrior(Kind.STUDENT, *given),
    random.HalfNormalRV: lambda low, scale: SitePrior(Kind.NORMAL, low, scale, low),
    random.ExponentialRV: lambda scale: SitePrior(Kind.EXPONENTIAL, 0.0, scale, 0.0),
    random.UniformRV: lambda a, b: SitePrior(
        Kind.POWER, a, gr.subtract(gr.multiply(b, 1.0), a), a, b
    ),
    random.DirichletRV: _dirichlet,
    continuous.TruncatedNormalRV: lambda *given: SitePrior(Kind.NORMAL, *given),
    continuous.HalfStudentTRV: lambda nu, scale: SitePrior(Kind.STUDENT, 0.0, scale, 0.0, shape=nu),
    continuous.HalfCauchyRV: lambda scale: SitePrior(Kind.STUDENT, 0.0, scale, 0.0),
}


def site_prior(tracer: Tracer, rv: Variable) -> SitePrior | None:
    """A variable's prior, with each parameter in the variable's shape."""
    plain, axes = named_dims.plain(rv)
    op, shape = plain.owner.op, tracer(rv).shape
    base = op.base_rv_op if type(op) is TruncatedRV else op
    if type(base) not in _PRIORS or (base.ndim_supp and axes[-1] != rv.ndim - 1):
        return None
    given = list(map(tracer, plain.owner.inputs[2:]))  # after rng and size
    prior = _PRIORS[type(base)](*(given if base is op else given[:-2]))
    if prior and base is not op:
        if prior.kind == Kind.LAPLACE or symbolic(*given[-2:], prior.low, prior.high):
            return None
        low, high = np.maximum(prior.low, given[-2]), np.minimum(prior.high, given[-1])
        prior = replace(prior, low=low, high=high)
    if prior is None:
        return None
    values = [v if symbolic(v) else np.asarray(v, float) for v in prior.parameters]
    full = [gr.broadcast(gr.transpose(gr.padded(v, rv.ndim), axes), shape) for v in values]
    return SitePrior(prior.kind, *full, simplex=prior.simplex)  # type: ignore[misc]
