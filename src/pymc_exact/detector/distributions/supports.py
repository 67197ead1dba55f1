"""The values that a prior allows, and whether its density integrates to one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.scalar.basic as ps
from pymc.distributions import continuous, multivariate
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV, PartialObservedRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

from pymc_exact.detector import named_dims
from pymc_exact.detector.distributions.base import family
from pymc_exact.detector.graph import symbolic
from pymc_exact.detector.rules.registry import dtype_of
from pymc_exact.detector.trace import Tracer, is_random

# These map a range of values to one, which gives that one a probability of its own.
_FLATTENING = (
    *(ps.Clip, ps.Maximum, ps.Minimum, ps.ScalarMaximum, ps.ScalarMinimum, ps.Sign),
    *(ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero),
)
_COUNTS = ("Poisson", "NegativeBinomial", "Geometric", "Binomial", "BetaBinomial", "HyperGeometric")


def _is_custom(op: Any) -> bool:
    return isinstance(op, CustomSymbolicDistRV) or named_dims.is_custom(op)


def components(rv: Variable, given: Sequence[Variable]) -> Iterator[Variable]:
    """A distribution, and all those that it is built from and that the model does not name."""
    yield (rv := named_dims.plain(rv)[0])
    op = rv.owner.op
    inner = op.inner_outputs if _is_custom(op) else ()
    if isinstance(op, TruncatedRV) and _is_custom(op.base_rv_op):
        inner = op.base_rv_op.inner_outputs
    for var in (
        () if isinstance(op, RandomVariable) else ancestors([*rv.owner.inputs, *inner], given)
    ):
        is_draw = var.owner and is_random(var.owner) and dtype_of(var).kind != "O"
        if is_draw and var not in given:
            yield from components(var, given)


def is_discrete(rv: Variable) -> bool:
    op = named_dims.plain(rv)[0].owner.op
    if isinstance(op, TruncatedRV):  # PyMC may hold a truncated count as a float
        base = op.base_rv_op
        if isinstance(base, RandomVariable):
            return np.dtype(base.dtype).kind != "f"
        if _is_custom(base):
            return dtype_of(base.inner_outputs[0]).kind != "f"
    return dtype_of(rv).kind != "f"


def require_density(rv: Variable, given: Sequence[Variable]) -> None:
    """Refuse a real variable that takes single values with positive probability."""
    for part in components(rv, given):
        op = part.owner.op
        if isinstance(op, DiracDeltaRV | CensoredRV) or is_discrete(part) or _flattens(op):
            raise NotImplementedError(
                "its prior has point masses, which a density cannot describe. Write it with a "
                "discrete unknown, as in pm.Bernoulli(...) * slab, or fix it with pm.do"
            )


def _flattens(op: Any) -> bool:
    random: set[Variable] = set()
    for node in toposort(op.inner_outputs) if _is_custom(op) else ():
        if is_random(node) or not random.isdisjoint(node.inputs):
            random.update(node.outputs)
            if isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, _FLATTENING):
                return True
    return False


def finite_range(tracer: Tracer, rv: Variable) -> tuple[int, int]:
    """The least and the greatest value of a discrete variable."""
    rv = named_dims.plain(rv)[0]
    op, name = rv.owner.op, family(rv)
    inputs = (
        rv.owner.inputs
        if isinstance(op, TruncatedRV | PartialObservedRV)
        else op.dist_params(rv.owner)
    )
    low, high = np.array(-np.inf), np.array(np.inf)
    if isinstance(op, PartialObservedRV):
        return finite_range(tracer, inputs[0])
    given = list(map(tracer, inputs))
    if isinstance(op, TruncatedRV):
        low, high = [value for value in given if value is not None][-2:]
        if (
            not symbolic(low)
            and not _is_custom(op.base_rv_op)
            and op.base_rv_op._print_name[0] in _COUNTS
        ):
            low = np.maximum(low, 0)
    elif _is_custom(op) or isinstance(op, CustomDistRV):
        pass
    elif name in ("Categorical", "Bernoulli"):
        low, high = np.array(0), np.array(1 if name == "Bernoulli" else given[0].shape[-1] - 1)
    elif name == "DiscreteUniform":
        low, high = given
    elif name in ("Binomial", "BetaBinomial", "HyperGeometric"):
        low, high = np.array(0), given[2 if name == "HyperGeometric" else 0]
    if symbolic(low, high) or not np.isfinite(float(high.max()) - float(low.min())):
        raise NotImplementedError("a discrete unknown needs a known, finite range of values")
    return int(low.min()), int(high.max())


def is_improper(rv: Variable, given: Sequence[Variable]) -> bool:
    """Whether a density has infinite mass, or leaves its constant out."""
    kinds = continuous.FlatRV, continuous.HalfFlatRV, multivariate.CARRV, multivariate.ICARRV
    return any(isinstance(part.owner.op, kinds) for part in components(rv, given))


def why_unnormalised(rv: Variable, given: Sequence[Variable]) -> str | None:
    """Why a density cannot be relied on to integrate to one."""
    for part in components(rv, given):
        op = part.owner.op
        if isinstance(op, continuous.FlatRV | continuous.HalfFlatRV):
            return f"improper ({family(part)})"
        if isinstance(op, multivariate.CARRV | multivariate.ICARRV):
            return f"unnormalised ({family(part)})"
        if isinstance(op, CustomDistRV) or (_is_custom(op) and not op.inline_logprob):
            return "a custom logp, which need not integrate to one"
    return None
