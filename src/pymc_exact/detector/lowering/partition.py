"""Splitting a model into independent parts, and each part into shared scalars and copies.

The input is which scalars each factor depends on. Scalars that no factor links, once the
shared ones are given, are independent.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from pymc_exact import limits
from pymc_exact.utils.arrays import Array, Grouping

type Incidence = scipy.sparse.csr_array
"""(factors, scalars)."""

_FEWEST_COPIES = 5  # below which one rule over all their scalars is as quick as a plate
_FEWEST_IN_A_FUNNEL = 3
_CANDIDATES = 2 * limits.MAX_HYPERPARAMETERS  # scalars that are tried as shared ones
_LARGEST_COPY = 300  # scalars; a larger independent part gains nothing from being on a plate


@dataclass(frozen=True)
class Scalars:
    """The coordinates, and then the Gaussian unknowns."""

    numerical: Array
    """Whether each is integrated numerically."""
    states: Array
    variable_size: Array
    alone: Array
    """Whether it must not be put on a plate."""
    funnel: bool
    """Whether some have an unknown scale, which a plate copes with better than one rule does."""

    @property
    def fewest_copies(self) -> int:
        return _FEWEST_IN_A_FUNNEL if self.funnel else _FEWEST_COPIES

    def __getitem__(self, at: Array) -> Scalars:
        return Scalars(
            self.numerical[at], self.states[at], self.variable_size[at], self.alone[at], self.funnel
        )

    def fit_a_copy(self, labels: Array) -> Array:
        """For each label: whether its scalars are few enough to be one copy of a plate."""
        count = np.bincount(labels, self.numerical)
        log_states = np.bincount(labels, np.log(np.maximum(self.states, 1)))
        few = (count <= limits.MAX_LOCAL) & (log_states < np.log(limits.MAX_LOCAL_STATES + 0.5))
        return few & (np.bincount(labels, self.alone) == 0)

    @property
    def within_limits(self) -> bool:
        return within_limits(self.states[self.numerical])


def within_limits(states: Array) -> bool:
    """Whether some coordinates can be integrated together. A continuous one has 0 states."""
    few = np.log(np.maximum(states, 1)).sum() < np.log(limits.MAX_DISCRETE_STATES + 0.5)
    return bool(few and (states == 0).sum() <= limits.MAX_HYPERPARAMETERS)


@dataclass(frozen=True)
class Partition:
    """Each scalar belongs to a *unit*. Unit k is what part k shares, and later ones are copies.

    Part 0 has no shared hyperparameters.
    """

    unit: Array
    part: Array
    """The part of each unit."""
    parts: int
    in_theta: Array
    """Whether each scalar is shared by copies, or is otherwise integrated with its part."""

    def unit_of(self, incidence: Incidence | None, only_theta: bool = False) -> Array:
        """The unit that holds all of each row's scalars, given θ; or -1 if there is none."""
        assert incidence is not None
        filled = np.diff(incidence.indptr) > 0
        unit, shared = self.unit[incidence.indices], self.in_theta[incidence.indices]
        starts, out = incidence.indptr[:-1][filled], np.zeros(len(filled), int)
        if len(starts):
            last = np.maximum.reduceat(unit, starts)  # a copy comes after every shared unit
            each = np.repeat(last, np.diff(incidence.indptr)[filled])
            fits = np.where(shared, unit == self.part[each], (unit == each) & (not only_theta))
            out[filled] = np.where(np.logical_and.reduceat(fits, starts), last, -1)
        return out


def _components(incidence: Incidence) -> Array:
    """A label for each scalar. Linking each to the first in its factor is enough to join them."""
    size, counts = incidence.shape[1], np.diff(incidence.indptr)
    firsts = np.repeat(incidence.indices[incidence.indptr[:-1][counts > 0]], counts[counts > 0])
    links = scipy.sparse.coo_array(
        (np.ones(len(firsts), bool), (firsts, incidence.indices)), (size, size)
    )
    return connected_components(links, directed=False)[1]


def _without(incidence: Incidence, shared: Array) -> Array:
    """The components once some scalars are given. Each of those is then alone in its own."""
    kept = np.ones(incidence.shape[1], bool)
    kept[shared] = False
    used = kept[incidence.indices]
    starts = np.append(0, used.cumsum())[incidence.indptr]
    parts = incidence.data[used], incidence.indices[used], starts
    return _components(scipy.sparse.csr_array(parts, incidence.shape))


def _distinct_factors(incidence: Incidence) -> Incidence:
    """One of each set of like rows, which are found by a hash."""
    keys = np.random.default_rng(0).integers(2**62, size=incidence.shape[1])
    pattern = scipy.sparse.csr_array(
        (np.ones(incidence.nnz, np.int64), incidence.indices, incidence.indptr), incidence.shape
    )
    return incidence[np.unique(pattern @ keys, return_index=True)[1]]


def _shared(incidence: Incidence, scalars: Scalars) -> tuple[Array, Array] | None:
    """A few scalars that, once given, leave small copies; and the components that they leave."""
    total = int(scalars.numerical.sum())
    if (
        scalars.within_limits
        and (incidence @ scalars.numerical.astype(int)).max() > total / 2 + limits.MAX_LOCAL
    ):
        return None
    widest = (incidence @ (scalars.numerical & (scalars.states == 0)).astype(int)).max()
    if widest > limits.MAX_HYPERPARAMETERS + limits.MAX_LOCAL:
        return None  # one factor alone has too many
    incidence = _distinct_factors(incidence)

    def separates(shared: Array) -> bool:
        labels = _without(incidence, shared)
        fits = scalars.fit_a_copy(labels)
        fits[labels[shared]] = True
        return bool(fits.all())

    # Whatever is shared is in many factors, and is nearly always a small variable.
    degree = np.bincount(incidence.indices, minlength=incidence.shape[1])
    found = []
    for order in (np.lexsort([-degree, scalars.variable_size]), np.argsort(-degree, kind="stable")):
        few, many = 0, min(_CANDIDATES, len(order))
        if not separates(order[:many]):
            continue
        while many - few > 1:
            middle = (few + many) // 2
            few, many = (few, middle) if separates(order[:middle]) else (middle, many)
        shared = order[:many]
        for scalar in shared[-2::-1]:
            shared = rest if separates(rest := shared[shared != scalar]) else shared
        found.append(shared)
        if len(shared) <= limits.MAX_LOCAL:
            break
    if not found:
        return None
    shared = min(found, key=len)
    labels = _without(incidence, shared)
    local = np.delete(np.arange(len(labels)), shared)
    local = local[scalars.numerical[local]]
    gains = len(np.unique(labels[local])) >= scalars.fewest_copies and len(shared) <= len(local)
    return (
        (shared, labels)
        if within_limits(scalars.states[shared]) and (gains or not scalars.within_limits)
        else None
    )


def partition(incidence: Incidence, scalars: Scalars) -> Partition:
    """A part that is past the limits, and cannot be split, is left whole."""
    component = _components(incidence)
    numerical = np.bincount(component, scalars.numerical) > 0
    small = numerical & scalars.fit_a_copy(component) & (np.bincount(component) <= _LARGEST_COPY)
    small &= small.sum() >= _FEWEST_COPIES
    apart = np.flatnonzero(numerical & ~small)
    of_component = np.zeros(len(numerical), int)
    of_component[apart] = np.arange(1, len(apart) + 1)
    of_component[small] = len(apart) + 1 + np.arange(small.sum())
    unit, part = of_component[component], [*range(len(apart) + 1), *[0] * int(small.sum())]
    in_theta = scalars.numerical & ~small[component]

    counts = np.diff(incidence.indptr)
    first = incidence.indices.take(incidence.indptr[:-1], mode="clip")
    factors = Grouping(np.where(counts > 0, unit[first], 0), len(part))
    members = Grouping(unit, len(part))
    for k in np.arange(1, len(apart) + 1)[:, None]:
        own = members.members(k)[0]
        if scalars.numerical[own].sum() < scalars.fewest_copies and scalars[own].within_limits:
            continue
        rows = incidence[factors.members(k)[0]]
        rows = scipy.sparse.csr_array(
            (rows.data, own.searchsorted(rows.indices), rows.indptr), (rows.shape[0], len(own))
        )
        if (found := _shared(rows, scalars[own])) is not None:
            shared, labels = found
            is_copy = np.bincount(labels, scalars.numerical[own]) > 0
            is_copy[labels[shared]] = False
            local = is_copy[labels]
            unit[own[local]] = len(part) + (is_copy.cumsum() - 1)[labels[local]]
            in_theta[own], in_theta[own[shared]] = False, True
            part += [int(k[0])] * int(is_copy.sum())
    return Partition(unit, np.array(part), len(apart) + 1, in_theta)
