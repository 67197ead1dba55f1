"""What the integrator is given, and the weighted nodes that it works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import Protocol

import numpy as np

from pymc_exact.utils.arrays import Array, log_sum

REPLICATES = 8  # independent copies of a randomised rule, whose scatter shows its error

_PROPOSAL_WORK = 200  # nanoseconds for each axis of a point
_GUIDE_WORK = 100  # and for each state that a guide weighs
_LIGHT_STATE = 350.0  # nats; leaving out one observation can make a very light state count
_FEW_AXES = 3  # of θ, which a thousand Sobol points cover well
_MOST_REPEATS = 32, 8  # without and with axes that the inner sampler draws once for each θ

type AtNodes = Callable[[Array, Array], Array]
"""A function of points u, (nodes, axes), and of each point's discrete state."""


class Terrain(IntEnum):
    """What the graph proves of how θ acts, which sets how finely the search must look."""

    SCALES = 0
    """It only rescales things, so that no peak is much narrower than its basin."""
    SMOOTH = 1
    RUGGED = 2
    """It may oscillate or jump."""


class Inner(Protocol):
    """An importance sampler for further axes, given θ. Several points may share one θ."""

    @property
    def axes(self) -> tuple[int, int]:
        """The uniform numbers that it takes for each θ, and for each point."""

    @property
    def work(self) -> tuple[float, float]:
        """Roughly the nanoseconds for each θ, and for each point."""

    @property
    def efficiency(self) -> float: ...

    def __call__(self, u: Array, outer: Array, inner: Array) -> tuple[Array, Array]:
        """Values (θ, points, axes), and log weights whose mean is the density of θ."""


def efficiency(log_weight: Array) -> float:
    """The effective number of some weighted points, over their number."""
    weight = np.exp(log_weight - log_weight.max())
    return float(np.nan_to_num(weight.mean() ** 2 / np.square(weight).mean()))


@dataclass(frozen=True)
class LogDensity:
    """An unnormalised density over unconstrained axes and a few discrete states.

    It is a pure function. A value that could not be computed is NaN, and not -inf.
    """

    evaluate: Callable[[Array, Array, float], Array]
    """At some points and states. Accuracy is spent only on values near the third argument."""
    log_prior: AtNodes
    natural: AtNodes
    """The hyperparameters as the modeller declared them, (scalars, nodes)."""
    start: Array
    names: Sequence[str]
    logarithmic: Array
    """The axes on which a unit is a ratio, such as the log of a scale."""
    states: int
    work: float
    """Roughly the nanoseconds that one node takes."""
    terrain: Terrain = Terrain.RUGGED
    smooth: bool = False
    highest: float = -np.inf
    """The highest value known so far."""
    guide: Callable[[Array, Array], tuple[Array, Array]] | None = None
    """Among many states, picks one for each point from a uniform number; with its log chance."""
    peaks: tuple[Array, Array] | None = None
    """If there are many states, each with one peak: their centres and covariances' roots."""
    inner: Inner | None = None
    """If there is one, `evaluate` is only a guide, and nodes have its axes after those of θ."""

    @property
    def dimension(self) -> int:
        return len(self.start)

    @property
    def repeats(self) -> int:
        """The nodes that share each value of θ, where that is costly and has few axes."""
        if not self.inner or self.dimension > _FEW_AXES:
            return 1
        (shared, own), most = self.inner.work, _MOST_REPEATS[bool(self.inner.axes[0])]
        return int(np.clip(2 ** round(np.log2(4 * shared / own)), 2, most))

    def knowing(self, value: float) -> LogDensity:
        """The same density, which is known to reach this value."""
        return replace(self, highest=value) if value > self.highest else self

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """About how many points can be evaluated in some time, within bounds."""
        return int(max(least, min(most, 1e9 * seconds / (self.work * self.states))))

    def sampled(self, seconds: float, least: int, most: int) -> int:
        """As `affordable`, for importance sampling."""
        work = self.work + _GUIDE_WORK * self.states if self.guide else self.work * self.states
        work += _PROPOSAL_WORK * self.dimension
        if self.inner:
            work += self.inner.work[0] + self.repeats * self.inner.work[1] - self.work
        return int(max(least, min(most, 1e9 * seconds / work)))

    def only(self, kept: Array) -> LogDensity:
        """The density in some of the states."""
        return replace(
            self,
            evaluate=lambda u, state, highest: self.evaluate(u, kept[state], highest),
            log_prior=lambda u, state: self.log_prior(u, kept[state]),
            natural=lambda u, state: self.natural(u, kept[state]),
            states=len(kept),
        )

    def at(self, u: Array, state: Array) -> Array:
        """The log density, with -inf for what could not be computed. `walls` checks that."""
        values = self.evaluate(u, state, self.highest) if len(u) else np.zeros(0)
        return np.where(np.isfinite(values), values, -np.inf)

    def by_state(self, u: Array) -> Array:
        """The log density in every state, (points, states)."""
        states = np.tile(np.arange(self.states), len(u))
        return self.at(np.repeat(u, self.states, axis=0), states).reshape(len(u), self.states)

    def __call__(self, u: Array) -> Array:
        """The log density summed over the states, for points on any leading axes."""
        return log_sum(self.by_state(u.reshape(-1, self.dimension)), 1).reshape(u.shape[:-1])


@dataclass(frozen=True)
class Nodes:
    """Weighted nodes. The weights add up to the integral."""

    u: Array
    state: Array
    log_weight: Array
    boundary: Array
    """The outermost nodes. Whatever is large there has not been integrated."""
    replicate: Array | None = None
    """For a randomised rule, which independent copy each node belongs to."""
    voids: Array | None = None
    """The points at which the rule found no density."""
    series: object = None
    """Of two rules in one series, the shorter has the first nodes of the longer."""

    @classmethod
    def of_points(
        cls,
        u: Array,
        log_weights: Array,
        depth: float,
        replicate: Array | None = None,
        states: Array | None = None,
    ) -> Nodes:
        """From (points, states) weights, of which the points within `depth` nats count."""
        totals = log_sum(log_weights, 1)
        deep = totals.max(initial=-np.inf) - totals
        point, column = np.nonzero(
            (deep < 2 * depth)[:, None] & (totals[:, None] - log_weights < _LIGHT_STATE)
        )
        state = column if states is None else states[point, column]
        boundary = (totals < totals.max(initial=-np.inf) - depth + 1)[point]
        copies = None if replicate is None else replicate[point]
        return cls(
            u if len(point) == log_weights.size == len(u) else u[point],
            state,
            log_weights[point, column],
            boundary,
            copies,
            u[np.isinf(totals)],
        )

    @classmethod
    def equal(cls, u: Array, state: Array) -> Nodes:
        """Points of equal weight."""
        return cls(u, state, np.zeros(len(u)), np.zeros(len(u), bool))

    @classmethod
    def joined(cls, rules: Sequence[Nodes]) -> Nodes:
        if len(rules) == 1:
            return rules[0]
        columns = [[getattr(rule, field.name) for rule in rules] for field in fields(cls)[:-1]]
        return cls(*(None if c[0] is None else np.concatenate(c) for c in columns))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.state)

    def __getitem__(self, at: slice) -> Nodes:
        return Nodes(self.u[at], self.state[at], self.log_weight[at], self.boundary[at])

    @property
    def replicates(self) -> Array:
        """(nodes, replicates): the factor that turns a weight into a replicate's own."""
        return REPLICATES * (np.asarray(self.replicate)[:, None] == np.arange(REPLICATES))

    @cached_property
    def log_total(self) -> float:
        return float(log_sum(self.log_weight, 0))

    @cached_property
    def weight(self) -> Array:
        """Weights that add up to one."""
        weight = np.exp(self.log_weight - self.log_weight.max())
        return weight / weight.sum()
