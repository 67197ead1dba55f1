"""What is common to every distribution: its factor of the joint density, and its name."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random import basic as random
from pytensor.tensor.random.op import RandomVariable

import pymc_exact.detector.graph as gr
from pymc_exact.detector import named_dims
from pymc_exact.detector.graph import Value
from pymc_exact.detector.graph.quadratic import Quadratic
from pymc_exact.detector.trace import Tracer
from pymc_exact.utils.arrays import Array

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
class Residual:
    """The density of `value` under Normal(0, scale), element by element.

    Only the fraction `free` of the elements counts towards the normalising constant.
    """

    value: Value
    scale: Value
    free: float = 1.0


@dataclass
class Density:
    """One factor of the joint density: `power` times the sum of all its parts."""

    name: str
    role: str
    family: str = "Potential"
    power: float = 1.0
    residuals: list[Residual] = field(default_factory=list)
    quadratic: Quadratic = field(default_factory=Quadratic)
    general: list[Value] = field(default_factory=list)
    """Terms that are to be proven quadratic."""
    opaque: list[Value] = field(default_factory=list)
    """Terms that no Gaussian unknown may enter."""
    statistics: list[tuple[Value, Array]] = field(default_factory=list)
    """If there are any, the opaque terms add up to Σ value·count over these."""

    def demands(self) -> list[tuple[Value, int, str]]:
        """Each value, with the highest degree in x that it may have, and its place."""
        of = f"of '{self.name}'"
        products, constants = self.quadratic.products, self.quadratic.constants
        scales = [s.scale for s in self.residuals] + [w for w, *_ in products]
        residuals = [s.value for s in self.residuals] + [r for _, r, _ in products]
        return [
            *((v, 0, f"the {self.family} density {of}") for v in self.opaque),
            *((v, 0, f"the scale {of}") for v in scales + [v for _, v in constants]),
            *((v, 1, f"the mean {of}") for v in residuals),
            *((v, 2, f"the density {of}") for v in self.general),
        ]

    @functools.cached_property
    def deps(self) -> int:
        return functools.reduce(int.__or__, (gr.deps(v) for v, *_ in self.demands()), 0)

    def add_constant(self, value: Value, times: float = 1.0) -> None:
        self.quadratic.constants.append((np.full(value.shape, times), value))


def family(rv: Variable) -> str:
    """The distribution's name, as the modeller knows it."""
    op = named_dims.plain(rv)[0].owner.op
    if isinstance(op, PartialObservedRV | MinibatchRandomVariable):
        return family(rv.owner.inputs[0])
    name = op._print_name[0]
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
    value = gr.transpose(value, np.argsort(axes).tolist())
    if isinstance(rv.owner.op, PartialObservedRV) and rv.owner.op.ndim_supp and rv.index == 0:
        whole = pymc_logp(tracer, rv.owner.inputs[0], with_imputed(tracer, rv, value))
        return gr.reshape(whole, (-1,))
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
    return gr.transpose(logp, axes) if logp.ndim == len(axes) else logp


def with_imputed(tracer: Tracer, rv: Any, value: Value) -> Value:
    """The whole response, from its observed part."""
    whole, mask = rv.owner.inputs
    missing = np.broadcast_to(tracer(mask), tracer.shape_of(whole))

    def joined(seen: Any, unseen: Any) -> Any:
        out = np.empty(missing.shape, seen.dtype)
        out[~missing], out[missing] = seen.ravel(), unseen.ravel()
        return out

    return gr.rearrange(joined, [value, tracer(rv.owner.outputs[1])])
