"""From a joint density to independent parts, each a quadrature over blocks."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact import limits
from pymc_exact.blocks.base import Axes
from pymc_exact.blocks.gaussian import GaussianBlock
from pymc_exact.blocks.part import Part
from pymc_exact.detector.distributions.hyperpriors import Coordinates
from pymc_exact.detector.distributions.sites import SitePrior
from pymc_exact.detector.graph import Value, smoothness
from pymc_exact.detector.lowering import pieces, sites, splitting
from pymc_exact.detector.lowering.collapse import collapsed
from pymc_exact.detector.lowering.incidence import Columns, X
from pymc_exact.detector.lowering.joint import Joint
from pymc_exact.detector.lowering.partition import Scalars, within_limits
from pymc_exact.detector.lowering.tables import Tabulator
from pymc_exact.detector.lowering.terms import Tabulated, Untabulated
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.quadrature.accuracy import GRID_AXES
from pymc_exact.utils.arrays import Array

_FEWEST_SITES = 3  # scalars, below which they are as quickly integrated with θ


@dataclass(frozen=True)
class Choices:
    """Ways to depart from the usual plan, for when a fit finds that it must."""

    centred: Collection[str] = ()
    """Variables that keep their declared coordinates."""
    alone: Collection[int] = ()
    """Coordinates that are to be on no plate."""
    collapse: bool = True
    """Whether conjugate variables are integrated out in closed form."""
    every_state: bool = False
    """Whether even the discrete states with no mass are kept."""
    sites: Mapping[str, SitePrior] = field(default_factory=dict)
    """Linear coefficients with other priors, which are integrated out given θ."""


class Plan:
    """The parts of a model. Its *scalars* are the coordinates, and then the elements of x."""

    def __init__(self, joint: Joint, choices: Choices = Choices()) -> None:
        graph, layout = joint.graph, joint.layout
        self.joint, self.choices, self.size = joint, choices, layout.size
        self.conjugates, total, ratios = collapsed(
            joint, graph.conjugates if choices.collapse else {}
        )
        self.variables = [h for h in graph.hyperparameters if h.name not in self.conjugates]
        ends = (
            {} if choices.sites else pieces.edges(graph.tracer, joint.table.sources, self.variables)
        )
        self.coordinates = coordinates = Coordinates(
            graph.tracer, self.variables, layout.size, choices.centred, choices.sites, ends
        )
        self.columns = Columns(coordinates.size, layout.size)
        density = self._density(total, ratios, ends)
        self.functions = density.functions
        every, split = np.arange(coordinates.size), None
        if not choices.sites and (len(every) > GRID_AXES or not self._within_limits(every)):
            split = splitting.split(
                joint, density.tabulated(apart=True), self._scalars(), self._axes
            )
        self.partition = split.partition if split else None
        self.joined = split.joined if split else np.zeros(0, int)
        """The elements of x that tie copies together, and so are integrated with θ."""
        self.parts = split.parts if split else (self._whole(density.tabulated(apart=False)),)
        shared = [every if p.block.coordinates is None else p.block.coordinates for p in self.parts]
        self.oversized = [theta for theta in shared if not self._within_limits(theta)]
        """The coordinates of each part that is past the limits."""

    def _density(
        self, total: GaussianFactor, ratios: list[Value], ends: Mapping[str, Array]
    ) -> Untabulated:
        """The joint density, with the prior of θ in its coordinates."""
        coordinates, unknowns = self.coordinates, self.joint.graph.unknowns
        x = gr.gather([coordinates.vector], coordinates.size + np.arange(self.size))
        inputs = coordinates.natural | coordinates.middles | {X: x}
        replaced = self.conjugates.keys() | coordinates.standardised.keys()
        priors = [t for k, terms in self.joint.priors.items() if k not in replaced for t in terms]
        for name, terms in (coordinates.log_jacobians | coordinates.standardised).items():
            inputs[f"{name} in coordinates"] = terms
            priors.append(gr.variable(f"{name} in coordinates", terms.shape, 0))
        continuous = [h for h in self.variables if not h.support]
        functions = Tabulator(
            self.joint.table,
            inputs,
            sum(h.value.deps for h in continuous),
            sum(h.value.deps for h in continuous if h.positive),
            {unknowns[name].value: own for name, own in ends.items()},
        )
        return Untabulated(functions, total, priors, ratios, [h.value for h in self.variables])

    @property
    def typical(self) -> dict[str, Array]:
        """A possible value of each variable that is not Gaussian, as a batch of one."""
        return self.coordinates.typical | {k: c.typical for k, c in self.conjugates.items()}

    def log_jacobian(self, point: Array, values: dict[str, Array]) -> float:
        """Of the change from the model's variables to the coordinates and x, at one point."""
        terms = gr.Program(list(self.coordinates.log_jacobians.values()))({"": point}, 1)
        volume = self.joint.layout.volume
        table = self.joint.table(values, 1) if len(volume.counts) else np.ones((1, 1))
        return float(sum(term.sum() for term in terms) + volume.log_terms(table)[0])

    def _whole(self, density: Tabulated) -> Part:
        functions, coordinates = density.functions, self.coordinates
        block = GaussianBlock.of(functions, density.whole, self.size)
        prior = GaussianBlock.of(functions, density.prior, 1)
        part = Part(coordinates.axes, block, prior, functions.table(density.natural, None))
        if not (self.choices.sites and self._within_limits(np.arange(coordinates.size))):
            return part
        given = self.joint, self.choices.sites, functions, density.rest, prior, coordinates.size
        return replace(part, sites=sites.site_block(*given, self._typical_x()))

    def _scalars(self) -> Scalars:
        count, variable_size = (
            self.coordinates.size,
            np.ones(self.coordinates.size + self.size, int),
        )
        for place in self.coordinates.places.values():
            variable_size[place] = place.stop - place.start
        for slots in self.joint.layout.slots.values():
            variable_size[count + slots] = slots.size
        numerical, alone = np.arange(len(variable_size)) < count, np.zeros(len(variable_size), bool)
        alone[np.asarray(self.choices.alone, int)] = True
        if smoothness.oscillates(self.joint.table.sources):  # a copy may have any number of peaks
            alone = numerical
        return Scalars(
            numerical,
            np.append(self.coordinates.axes.states, np.zeros(self.size, int)),
            variable_size,
            alone,
            bool(self.coordinates.non_centred),
        )

    def _within_limits(self, coordinates: Array) -> bool:
        """A long simplex has one axis more than it has unknowns, which does not count."""
        if len(coordinates) <= GRID_AXES and not self.coordinates.axes.states.any():
            return True
        apart = sum(prior.scale.size for prior in self.choices.sites.values())
        if apart > limits.MAX_COEFFICIENTS:
            return False
        spare = [self.coordinates.places[h.name].start for h in self.variables if h.by_shares]
        spare += range(self.coordinates.size - apart, self.coordinates.size)
        counted = np.setdiff1d(coordinates, spare)
        states = np.append(self.coordinates.axes.states, 0).take(counted, mode="clip")
        return within_limits(states)

    def _typical_x(self) -> Array:
        """Its mean, given the typical θ."""
        if self.size == 1:
            return np.ones(1)
        return np.nan_to_num(
            self.joint.condition(self.typical, 1)[1].mean()[:, 0], posinf=0, neginf=0
        )

    def _axes(self, joined: Array) -> Axes:
        """Those of every scalar."""
        names, start = np.full(self.size, "", object), np.zeros(self.size)
        if len(joined):
            for name, slots in self.joint.layout.slots.items():
                names[slots] = name
            start = self._typical_x()
        own, none = self.coordinates.axes, np.zeros(self.size, int)
        return Axes(
            np.append(own.names, names),
            np.append(own.start, start),
            np.append(own.logarithmic, none > 0),
            np.append(own.states, none),
        )


def usual_plan(joint: Joint) -> Plan:
    """Plates and small independent parts if there are any, and otherwise sites."""
    plan = Plan(joint)
    axes = plan.coordinates.axes
    whole = sum(bool(part.dimension) for part in plan.parts) == 1
    whole &= not any(part.plates for part in plan.parts)
    if len(axes.start) <= GRID_AXES or axes.states.any() or not (whole or plan.oversized):
        return plan
    found = sites.find(joint, plan.variables)
    if sum(prior.scale.size for prior in found.values()) < _FEWEST_SITES and not plan.oversized:
        return plan
    other = Plan(joint, Choices(sites=found)) if found else plan
    return other if plan.oversized or not other.oversized else plan
