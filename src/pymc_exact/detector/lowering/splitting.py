"""Building a part for each independent set of scalars, and a plate for each kind of copy."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from pymc_exact import limits
from pymc_exact.blocks.base import Axes
from pymc_exact.blocks.gaussian import Factors
from pymc_exact.blocks.part import Part
from pymc_exact.blocks.plate import Plate
from pymc_exact.detector.lowering.incidence import Columns
from pymc_exact.detector.lowering.joint import Joint
from pymc_exact.detector.lowering.partition import Partition, Scalars, partition
from pymc_exact.detector.lowering.terms import Tabulated
from pymc_exact.gaussian.rows import Rows, stack
from pymc_exact.utils.arrays import Array, Grouping, distinct_pairs


@dataclass(frozen=True)
class Split:
    partition: Partition
    joined: Array
    """The elements of x that tie copies together, and so are integrated with θ."""
    parts: tuple[Part, ...]


def split(
    joint: Joint, density: Tabulated, scalars: Scalars, axes: Callable[[Array], Axes]
) -> Split | None:
    """None if the model is best left whole. `axes` has every scalar's, given the joined ones."""
    columns = Columns(int(scalars.numerical.sum()), joint.layout.size)
    factor, table = density.whole, density.functions.coefficients
    rows, before = _stacked(factor.rows), density.functions.of(table)
    of_terms = columns.incidence(before, None, [factor.coefficients])
    of_rows = None if of_terms is None else columns.incidence(before, rows, [rows.weight])
    if of_terms is None or of_rows is None:
        return None
    found = partition(scipy.sparse.vstack([of_terms, of_rows], format="csr"), scalars)
    if len(found.part) == found.parts == 2:
        return None
    units, in_theta = len(found.part), found.in_theta[columns.coordinates :]
    joined = np.flatnonzero(in_theta)

    # The prior of an unknown that has joined θ shows the search where to look for it.
    declared = [k for k, slots in joint.layout.slots.items() if np.isin(slots, joined).any()]
    prior_rows = _stacked([rows for name in declared for rows in joint.factors[name].rows])
    of_prior_rows = columns.incidence(before, prior_rows, [prior_rows.weight])
    prior_rows, rows = (columns.with_joined(table, own, joined) for own in (prior_rows, rows))
    natural = np.append(density.natural, columns.numbers(table, joined))
    functions = density.functions.of(table)  # the table has now stopped growing

    def by_unit(numbers: Array) -> Grouping:
        return Grouping(found.unit_of(columns.incidence(functions, None, [numbers])), units)

    rows, row_unit = _compressed(rows, found.unit_of(of_rows))
    of_x = np.where(
        in_theta | (np.arange(columns.size) == 0), units, found.unit[columns.coordinates :]
    )
    groups = (Grouping(labels, units) for labels in (found.unit_of(of_terms), row_unit, of_x))
    factors = Factors(functions, replace(factor, rows=[rows]), *groups)
    priors = Factors(
        functions,
        replace(density.prior, rows=[prior_rows]),
        by_unit(density.prior.coefficients),
        Grouping(found.unit_of(of_prior_rows, only_theta=True), units),
        Grouping(np.zeros(0, int), units),
    )
    members = Grouping(np.where(found.in_theta | scalars.numerical, found.unit, units), units)
    return Split(
        found,
        joined,
        _parts(found, factors, priors, members, (natural, by_unit(natural)), axes(joined)),
    )


def _parts(
    found: Partition,
    factors: Factors,
    priors: Factors,
    members: Grouping,
    natural: tuple[Array, Grouping],
    axes: Axes,
) -> tuple[Part, ...]:
    """`members` has each unit's coordinates, and `natural` the coefficients that hold them."""
    copies, parts = Grouping(found.part, found.parts), []
    for k in np.arange(found.parts)[:, None]:
        theta = members.members(k)[0]
        theta = theta[np.argsort(axes.states[theta] > 0, kind="stable")]
        block = factors.block(k, theta, apart=False)
        if not k[0]:
            block = replace(block, factor=replace(block.factor, constant=factors.factor.constant))
        plates = _plates(factors, theta, copies.members(k)[0][1:], members, axes)
        own = factors.functions.table(natural[0][natural[1].members(k)[0]], theta)
        parts.append(Part(axes[theta], block, priors.block(k, theta, apart=False), own, plates))
    return tuple(parts)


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
