"""From a joint density to independent parts, each a quadrature over blocks."""

import functools
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.sparse

import pymc_exact.detector.graph as gr
from pymc_exact import limits
from pymc_exact.blocks.base import Axes
from pymc_exact.blocks.gaussian import Factors, GaussianBlock
from pymc_exact.blocks.part import Part
from pymc_exact.blocks.plate import Plate
from pymc_exact.detector.distributions.hyperpriors import Coordinates
from pymc_exact.detector.distributions.sites import SitePrior
from pymc_exact.detector.graph import Value, elements, smoothness
from pymc_exact.detector.lowering import pieces, sites
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.collapse import collapsed
from pymc_exact.detector.lowering.joint import Joint
from pymc_exact.detector.lowering.partition import Incidence, Partition, Scalars, partition
from pymc_exact.detector.lowering.tables import Tabulator
from pymc_exact.gaussian.rows import Linear, Rows, stack
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.quadrature.integrate import GRID_AXES
from pymc_exact.utils.arrays import Array, Grouping, distinct, distinct_pairs

_MOST_LINKED = 2 * limits.MAX_HYPERPARAMETERS  # coordinates in one factor that are worth listing
_FEWEST_SITES = 3  # scalars, below which they are as quickly integrated with θ
_X = " Gaussian unknowns"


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
        self.partition: Partition | None = None
        self.joined = np.zeros(0, int)
        """The elements of x that tie copies together, and so are integrated with θ."""
        self.oversized: list[Array] = []
        """The coordinates of each part that is past the limits."""

        x = gr.gather([coordinates.vector], coordinates.size + np.arange(layout.size))
        inputs = coordinates.natural | coordinates.middles | {_X: x}
        replaced = self.conjugates.keys() | coordinates.standardised.keys()
        priors = [term for k, terms in joint.priors.items() if k not in replaced for term in terms]
        for name, terms in (coordinates.log_jacobians | coordinates.standardised).items():
            inputs[f"{name} in coordinates"] = terms
            priors.append(gr.variable(f"{name} in coordinates", terms.shape, 0))
        continuous = [h for h in self.variables if not h.support]
        varying, positive = [
            sum(h.value.deps for h in group)
            for group in (continuous, [h for h in continuous if h.positive])
        ]
        self._natural = [h.value for h in self.variables]
        self.functions = Tabulator(
            joint.table.copy(),
            inputs,
            varying,
            positive,
            {graph.unknowns[k].value: v for k, v in ends.items()},
        )

        may_split = coordinates.size > GRID_AXES or not self._within_limits(
            np.arange(coordinates.size)
        )
        parts = self._split(total, priors, ratios) if may_split and not choices.sites else None
        self.parts = parts or (self._whole(total, priors, ratios),)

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

    def _terms(
        self, values: list[Value], apart: bool, weights: Array | None = None
    ) -> GaussianFactor:
        """The totals of some values, with a term for each element if they are kept `apart`."""
        table, found = self.functions.coefficients, []
        for value, weight in zip(
            values, np.ones(len(values)) if weights is None else weights, strict=True
        ):
            pieces = elements.summands(value, weight) if apart else [(gr.total(value), weight)]
            for piece, times in pieces:
                if gr.symbolic(piece):
                    (piece,) = elements.with_local_checks([piece]) if apart else (piece,)
                    found.append(GaussianFactor.of_terms(table.source(piece), times))
                else:
                    found.append(GaussianFactor(constant=times * float(piece.sum())))
        return GaussianFactor.product(found)

    def _begin(self, priors: list[Value], apart: bool) -> tuple[GaussianFactor, Array]:
        """Start a table: the prior of θ on it, and the numbers of the natural values."""
        table = self.joint.table.copy()
        self.functions, known = self.functions.of(table), len(table.sources)
        prior = self._terms(priors, apart)
        self.functions = replace(self.functions, priors=frozenset(table.sources[known:]))
        return prior, np.concatenate(
            [np.zeros(0, int), *(table.source(v).ravel() for v in self._natural)]
        )

    def _whole(self, total: GaussianFactor, priors: list[Value], ratios: list[Value]) -> Part:
        prior, natural = self._begin(priors, apart=False)
        rest = GaussianFactor.product([total, self._terms(ratios, apart=False)])
        factor = GaussianFactor.product([rest, prior])
        count, apart = self.coordinates.size, sum(p.scale.size for p in self.choices.sites.values())
        if apart > limits.MAX_COEFFICIENTS or not self._within_limits(np.arange(count - apart)):
            self.oversized = [np.arange(count)]
        block, prior_block = (
            GaussianBlock.of(self.functions, f, n) for f, n in ((factor, self.size), (prior, 1))
        )
        part = Part(self.coordinates.axes, block, prior_block, self.functions.table(natural, None))
        if not apart or self.oversized:
            return part
        given = self.joint, self.choices.sites, self.functions, rest, prior_block, count
        return replace(part, sites=sites.site_block(*given))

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
        return Scalars(
            numerical,
            np.append(self.coordinates.axes.states, np.zeros(self.size, int)),
            variable_size,
            alone,
        )

    def _within_limits(self, coordinates: Array) -> bool:
        """A long simplex has one axis more than it has unknowns, which does not count."""
        if len(coordinates) <= GRID_AXES and not self.coordinates.axes.states.any():
            return True
        spare = [self.coordinates.places[h.name].start for h in self.variables if h.by_shares]
        counted = np.setdiff1d(coordinates, spare)
        states = np.append(self.coordinates.axes.states, 0).take(counted, mode="clip")
        return Scalars(np.ones(len(counted), bool), states, states, states < 0).within_limits

    def incidence(
        self, functions: Tabulator, linear: Linear | None, numbers: list[Array]
    ) -> Incidence | None:
        """The scalars that each row, with its own coefficients, depends on. None if too many."""
        count, columns = self.coordinates.size, self.coordinates.size + self.size
        every = [*numbers, linear.coefficient] if linear else numbers
        used, place = distinct(np.concatenate([np.zeros(0, np.int64), *every]))
        lists = functions.dependence(used, _MOST_LINKED)
        if (lists == elements.TIED).any():
            return None
        starts = np.append(0, (lists >= 0).sum(axis=1).cumsum())
        of_number = scipy.sparse.csr_array(
            (np.ones(starts[-1], bool), lists[lists >= 0], starts), (len(used), columns)
        )
        found = [of_number[at] for at in np.split(place, np.cumsum([len(a) for a in every])[:-1])]
        if linear:
            random = np.flatnonzero(linear.index)
            entries = np.ones(len(random), bool), (random, count + linear.index[random])
            of_monomial = found.pop() + scipy.sparse.csr_array(
                entries, (len(linear.index), columns)
            )
            found.append(scipy.sparse.csr_array(linear.matrix != 0) @ of_monomial)
        return functools.reduce(operator.add, found)

    def with_joined[T: Linear](self, table: Coefficients, linear: T) -> T:
        """The same rows, with the elements of x that have joined θ as coefficients."""
        moved = np.isin(linear.index, self.joined)
        if not moved.any():
            return linear
        coefficient, x = linear.coefficient.copy(), gr.variable(_X, (self.size,), 0)
        values = table.source(gr.gather([x], self.joined))[
            self.joined.searchsorted(linear.index[moved])
        ]
        coefficient[moved] = table.derive("product", coefficient[moved], values)
        return replace(linear, coefficient=coefficient, index=np.where(moved, 0, linear.index))

    def _by_element(self, total: GaussianFactor) -> GaussianFactor:
        """With each term that is a total replaced by its summands."""
        table = self.functions.coefficients
        totals = {
            run.start: run.operands[0]
            for run in table.runs
            if run.kind == "source" and run.stop - run.start == 1
        }
        whole = np.isin(total.coefficients, list(totals))
        terms = self._terms(
            [totals[k] for k in total.coefficients[whole]], True, total.counts[whole]
        )
        rest = replace(total, coefficients=total.coefficients[~whole], counts=total.counts[~whole])
        return GaussianFactor.product([rest, terms])

    def _split(
        self, total: GaussianFactor, priors: list[Value], ratios: list[Value]
    ) -> tuple[Part, ...] | None:
        """The parts, or None if the model is best left whole."""
        prior, natural = self._begin(priors, apart=True)
        factor = GaussianFactor.product(
            [self._by_element(total), prior, self._terms(ratios, apart=True)]
        )
        rows = _stacked(factor.rows)
        functions = self.functions.of(self.functions.coefficients)
        of_terms = self.incidence(functions, None, [factor.coefficients])
        of_rows = None if of_terms is None else self.incidence(functions, rows, [rows.weight])
        if of_terms is None or of_rows is None:
            return None
        scalars = self._scalars()
        if smoothness.oscillates(self.joint.table.sources):  # a copy may have any number of peaks
            scalars = replace(scalars, alone=scalars.numerical)
        found = partition(scipy.sparse.vstack([of_terms, of_rows], format="csr"), scalars)
        if len(found.part) == found.parts == 2:
            return None
        self.partition, count = found, self.coordinates.size
        self.joined = np.flatnonzero(found.in_theta[count:])
        table, units = self.functions.coefficients, len(found.part)

        # The prior of an unknown that has joined θ shows the search where to look for it.
        declared = [
            self.joint.factors[k].rows
            for k, slots in self.joint.layout.slots.items()
            if np.isin(slots, self.joined).any()
        ]
        stacked_priors = _stacked([rows for own in declared for rows in own])
        of_prior_rows = self.incidence(functions, stacked_priors, [stacked_priors.weight])
        prior_rows, rows = self.with_joined(table, stacked_priors), self.with_joined(table, rows)
        rows, row_unit = _compressed(rows, self.unit_of(of_rows))
        joined = (
            table.source(gr.gather([gr.variable(_X, (self.size,), 0)], self.joined))
            if len(self.joined)
            else self.joined
        )
        natural = np.append(natural, joined)
        self.functions = replace(self.functions, _done={})

        term_unit = self.unit_of(of_terms)
        indices = Grouping(
            np.where(
                found.in_theta[count:] | (np.arange(self.size) == 0), units, found.unit[count:]
            ),
            units,
        )
        factors = Factors(
            self.functions,
            replace(factor, rows=[rows]),
            Grouping(term_unit, units),
            Grouping(row_unit, units),
            indices,
        )
        prior_units = [
            self.unit_of(self.incidence(self.functions, None, [prior.coefficients])),
            self.unit_of(of_prior_rows, only_theta=True),
        ]
        no_indices = Grouping(np.zeros(0, int), units)
        prior_factors = Factors(
            self.functions,
            replace(prior, rows=[prior_rows]),
            Grouping(prior_units[0], units),
            Grouping(prior_units[1], units),
            no_indices,
        )
        naturals = Grouping(self.unit_of(self.incidence(self.functions, None, [natural])), units)
        members = Grouping(np.where(found.in_theta | scalars.numerical, found.unit, units), units)
        axes, copies = self._all_axes(), Grouping(found.part, found.parts)

        def part(k: Array) -> Part:
            theta = members.members(k)[0]
            theta = theta[np.argsort(axes.states[theta] > 0, kind="stable")]
            if not self._within_limits(theta):
                self.oversized.append(theta)
            block = factors.block(k, theta, apart=False)
            if not k[0]:
                block = replace(block, factor=replace(block.factor, constant=factor.constant))
            plates = _plates(factors, theta, copies.members(k)[0][1:], members, axes)
            own = self.functions.table(natural[naturals.members(k)[0]], theta)
            return Part(axes[theta], block, prior_factors.block(k, theta, apart=False), own, plates)

        return tuple(map(part, np.arange(found.parts)[:, None]))

    def unit_of(self, incidence: Incidence | None, only_theta: bool = False) -> Array:
        """The unit that holds all of each row's scalars, given θ; or -1 if there is none."""
        assert self.partition and incidence is not None
        found, filled = self.partition, np.diff(incidence.indptr) > 0
        unit, shared = found.unit[incidence.indices], found.in_theta[incidence.indices]
        starts, out = incidence.indptr[:-1][filled], np.zeros(len(filled), int)
        if len(starts):
            last = np.maximum.reduceat(unit, starts)  # a copy comes after every shared unit
            each = np.repeat(last, np.diff(incidence.indptr)[filled])
            fits = np.where(shared, unit == found.part[each], (unit == each) & (not only_theta))
            out[filled] = np.where(np.logical_and.reduceat(fits, starts), last, -1)
        return out

    def _all_axes(self) -> Axes:
        """Those of every scalar. An element of x starts at its mean, given the typical θ."""
        names, start = np.full(self.size, "", object), np.zeros(self.size)
        if len(self.joined):
            for name, slots in self.joint.layout.slots.items():
                names[slots] = name
            start = np.nan_to_num(self.joint.condition(self.typical, 1)[1].mean()[:, 0])
        more = Axes(names, start, np.zeros(self.size, bool), np.zeros(self.size, int))
        pairs = zip(vars(self.coordinates.axes).values(), vars(more).values(), strict=True)
        return Axes(*map(np.concatenate, pairs))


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


def _stacked(parts: Collection[Rows]) -> Rows:
    """All the rows as one sparse matrix, with a weight for each."""
    none = np.zeros(0, np.int64)
    return stack([Rows(scipy.sparse.csr_array((0, 0)), none, none, none), *parts])


def _compressed(rows: Rows, unit: Array) -> tuple[Rows, Array]:
    """Rows compressed within each unit and never across two, and the unit of each."""
    if not len(rows):
        return rows, unit
    weights, units, pair = distinct_pairs(rows.weight, unit)
    short = replace(rows, weight=pair).compressed()
    return replace(short, weight=weights[short.weight]), units[short.weight]


def _plates(
    factors: Factors, theta: Array, units: Array, members: Grouping, axes: Axes
) -> tuple[Plate, ...]:
    """A plate for each kind of copy: its number of continuous scalars, and its discrete ones."""
    local, copy = members.members(units)
    rank = np.arange(len(copy)) - copy.searchsorted(copy)
    padded = np.full((len(units), limits.MAX_LOCAL), -1)
    padded[copy, rank] = local
    kinds, kind = np.unique(
        np.where(padded < 0, -1, axes.states[padded]), axis=0, return_inverse=True
    )
    plates = []
    for k, states in enumerate(kinds):
        own = padded[kind == k][:, states >= 0]
        plates.append(Plate(factors, theta, units[kind == k], own, axes[own]))
    return tuple(plates)
