"""Explaining a plan: the role of each variable, and why a part is past the limits."""

import numpy as np

from pymc_exact import limits
from pymc_exact.detector.distributions.base import family
from pymc_exact.detector.factor_graph import FactorGraph
from pymc_exact.detector.lowering.plan import Plan
from pymc_exact.detector.structure import Obstacle, Role, Structure
from pymc_exact.errors import quoted
from pymc_exact.utils.arrays import Array

_EXPLAINED = 3  # variables, the largest, whose reasons a refusal gives


def structure(graph: FactorGraph, plan: Plan | None) -> Structure:
    """What the detector found. Without a plan, the model is small or could not be read."""
    obstacles, conjugate, local, joined = (
        list(graph.obstacles),
        list[str](),
        list[str](),
        list[str](),
    )
    if not obstacles:
        conjugate = list(graph.conjugates)
    if plan:
        obstacles += [_oversized(graph, plan, coordinates) for coordinates in plan.oversized]
        on_plates = {name for part in plan.parts for p in part.plates for name in p.axes.names.flat}
        local = [name for name in graph.unknowns if name in on_plates]
        slots = plan.joint.layout.slots if len(plan.joined) else {}
        joined = [name for name, at in slots.items() if np.isin(at, plan.joined).any()]
    gaussian = [name for name in graph.names(graph.proof.gaussian) if name not in joined]
    other = {*gaussian, *conjugate}
    numerical = [name for name in graph.unknowns if name not in other]
    kinds = dict.fromkeys(gaussian, ("Gaussian", "it enters every density linearly"))
    kinds |= dict.fromkeys(
        conjugate, ("conjugate", "every likelihood that it enters is conjugate to it")
    )
    kinds |= dict.fromkeys(
        joined, ("hyperparameter", "it is linear, but ties the copies of a plate together")
    )
    kinds |= dict.fromkeys(
        plan.choices.sites if plan else (),
        ("coefficient", "it enters linearly, under a prior that is not Normal"),
    )
    for name in numerical:
        kinds.setdefault(name, ("local" if name in local else "hyperparameter", ""))
    method = None if obstacles else "quadrature" if numerical else "closed-form"
    names = map(tuple, (gaussian, numerical, conjugate, local))
    return Structure(method, *names, tuple(obstacles), _roles(graph, kinds, obstacles))  # type: ignore[arg-type,call-arg]


def _roles(
    graph: FactorGraph, kinds: dict[str, tuple[str, str]], obstacles: list[Obstacle]
) -> tuple[Role, ...]:
    blocked, snapshot = {obstacle.variable for obstacle in obstacles}, graph.snapshot
    read, roles = {density.name: density for density in graph.densities}, []
    for var in (*snapshot.free, *snapshot.observed, *snapshot.potentials):
        density = read.get(var.name)
        if density is None:
            role, why = "unread", "see below" if var.name in blocked else "not reached"
        elif var.name in kinds:
            role, why = kinds[var.name]
            why = why or graph.why_held(var.name)
        else:
            role = "observed" if density.role == "likelihood" else "potential"
            linear = graph.names(density.deps & graph.proof.gaussian)
            why = (
                f"Gaussian in {quoted(linear, 4)}"
                if linear
                else "nothing is integrated out of it in closed form"
            )
            if density.statistics:
                why = f"it has sufficient statistics for {quoted(graph.names(density.deps), 4)}"
        value = graph.tracer.known.get(var)
        shape, name = None if value is None else value.shape, density.family if density else "?"
        roles.append(Role(var.name, name, shape, "obstacle" if var.name in blocked else role, why))
    for rv in snapshot.generated:
        why = "no observation depends on it, so it is drawn afterwards"
        roles.append(Role(rv.name, family(rv), graph.tracer.shape_of(rv), "generated", why))
    return tuple(roles)


def _oversized(graph: FactorGraph, plan: Plan, coordinates: Array) -> Obstacle:
    sites = {name: prior.scale.size for name, prior in plan.choices.sites.items()}
    axes = plan.coordinates.axes[coordinates]
    if sum(sites.values()) > limits.MAX_COEFFICIENTS:
        name = max(sites, key=sites.__getitem__)
        cause = (
            f"{quoted(sites)} has {sum(sites.values()):,} coefficients whose prior is not Normal, "
            f"and at most {limits.MAX_COEFFICIENTS} can be integrated."
        )
        return Obstacle(name, cause, f"Give '{name}' a Normal prior, or use pm.sample.")
    axes = axes[np.flatnonzero(~np.isin(axes.names, list(sites)))]
    if (axes.states == 0).sum() <= limits.MAX_HYPERPARAMETERS + sum(
        h.by_shares for h in plan.variables
    ):
        names = list(dict.fromkeys(axes.names[axes.states > 0]))
        cause = (
            f"{quoted(names)} can take more than {limits.MAX_DISCRETE_STATES:,} "
            "combinations of values, which is too many to enumerate."
        )
        return Obstacle(
            names[0], cause, "Narrow the support, sum labels out with pm.Mixture, or use pm.sample."
        )
    continuous, counts = np.unique(axes.names[axes.states == 0].astype(str), return_counts=True)
    largest = np.argsort(-counts, kind="stable")[:_EXPLAINED]
    reasons = [
        f"'{continuous[k]}' ({counts[k]:,}) is one because {graph.why_held(continuous[k])}"
        for k in largest
    ]
    cause = (
        f"The model ties together {counts.sum():,} scalar hyperparameters, and at most "
        f"{limits.MAX_HYPERPARAMETERS} can be integrated, besides {limits.MAX_LOCAL} in each of "
        f"any number of groups that are independent given those: {'; '.join(reasons)}."
    )
    name = str(continuous[largest[0]])
    return Obstacle(name, cause, f"{_advice(graph, name)}, or fix it with pm.do, or use pm.sample.")


def _advice(graph: FactorGraph, name: str) -> str:
    """What would let this variable be integrated, in view of what it is."""
    bit, held = graph.unknowns[name].bit, next(h for h in graph.hyperparameters if h.name == name)
    others = [d for d in graph.densities if d.opaque and d.role == "likelihood" and d.deps & bit]
    if others:
        return (
            f"The {others[0].family} likelihood of '{others[0].name}' is not Gaussian. "
            "Use a Normal "
            f"one if it is adequate, or give each observation just one element of '{name}' and "
            "make those independent"
        )
    if held.positive:
        return f"Use fewer elements of '{name}', or let each belong to one independent group"
    if graph.proof.causes[bit].place:
        return f"Let '{name}' enter means linearly"
    return f"Give '{name}' a Normal, Laplace or Student-t prior, with no transform"
