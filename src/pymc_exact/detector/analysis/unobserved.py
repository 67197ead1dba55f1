"""The unknowns that no observation depends on. They cannot move the posterior of any other."""

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_exact import limits
from pymc_exact.detector.distributions import hyperpriors, supports
from pymc_exact.detector.factor_graph import FactorGraph


def unobserved(graph: FactorGraph) -> list[Variable]:
    """Those whose priors integrate to one, as do the priors of all that depend on them."""
    snapshot, given = graph.snapshot, graph.tracer.given
    # The imputed part of a variable is a second output of the node that gives its observed part.
    whole = [part for rv in snapshot.observed for part in rv.owner.outputs]
    used = set(ancestors([*whole, *snapshot.potentials]))
    rest = [rv for rv in snapshot.free if rv not in used] if snapshot.observed else []
    tilted = [
        rv
        for rv in rest
        if supports.why_unnormalised(rv, given)
        or hyperpriors.is_restricted(graph.tracer, rv, snapshot.transforms.get(rv))
    ]
    used = set(ancestors(tilted))
    return [rv for rv in rest if rv not in used]


def best_generated(graph: FactorGraph) -> list[str]:
    """Those that are not Gaussian, and all below them, if integrating them is costly or fails."""
    if len(graph.unknowns) < len(graph.snapshot.free) or not (idle := unobserved(graph)):
        return []
    blocked = {obstacle.variable for obstacle in graph.read()}
    awkward = {
        rv
        for rv in idle
        if not graph.unknowns[rv.name].bit & graph.proof.gaussian
        and (rv.name in blocked or set(ancestors(rv.owner.inputs)) & set(graph.snapshot.free))
    }
    few = sum(graph.unknowns[rv.name].value.size for rv in awkward) <= limits.MAX_LOCAL
    if few and not any(rv.name in blocked for rv in awkward):
        return []
    return [rv.name for rv in idle if not awkward.isdisjoint(ancestors([rv]))]
