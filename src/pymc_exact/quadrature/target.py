"""What the integrator is given, and the weighted nodes that it works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_exact.gaussian.arrays import Array

REPLICATES = 8

type AtNodes = Callable[[Array, Array], Array]
"""A function of points u, (nodes, axes), and of each point's discrete state."""


@dataclass(frozen=True)
class Target:
    """An unnormalised density over unconstrained axes and a few discrete states."""

    log_density: AtNodes
    quick: AtNodes
    """As `log_density`, but it may give up on points that look hopeless."""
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
    only_scales: bool
    """Whether θ only rescales things, so that there can be few modes and no narrow ones."""
    smooth: bool

    @property
    def dimension(self) -> int:
        return len(self.start)

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """About how many points can be evaluated in some time, within bounds."""
        return int(np.clip(1e9 * seconds / (self.work * self.states), least, most))

    def by_state(self, u: Array, quick: bool = False) -> Array:
        """The log density in every state, (points, states)."""
        states = np.tile(np.arange(self.states), len(u))
        values = (self.quick if quick else self.log_density)(
            np.repeat(u, self.states, axis=0), states
        )
        return values.reshape(len(u), self.states)

    def __call__(self, u: Array, quick: bool = False) -> Array:
        """The log density summed over the states, for points on any leading axes."""
        values = self.by_state(u.reshape(-1, self.dimension), quick)
        return log_sum(values, 1).reshape(u.shape[:-1])


@dataclass(frozen=True)
class Rule:
    """Weighted nodes. The weights add up to the integral."""

    u: Array
    state: Array
    log_weight: Array
    rim: Array
    """The outermost nodes. Whatever is large there has not been integrated."""
    replicate: Array | None = None
    """For a randomised rule, which independent copy each node belongs to."""

    @classmethod
    def of_points(
        cls,
        u: Array,
        log_weights: Array,
        depth: float,
        replicate: Array | None = None,
    ) -> Rule:
        """From (points, states) weights, of which those within `depth` nats count."""
        below = log_weights.max(initial=-np.inf) - log_weights
        point, state = np.nonzero(below < 2 * depth)
        rim = log_sum(log_weights, 1)
        rim = (rim < rim.max(initial=-np.inf) - depth + 1)[point]
        copies = None if replicate is None else replicate[point]
        return cls(u[point], state, log_weights[point, state], rim, copies)

    @classmethod
    def joined(cls, rules: Sequence[Rule]) -> Rule:
        if len(rules) == 1:
            return rules[0]
        parts = zip(*(vars(rule).values() for rule in rules), strict=False)
        fields = [None if p[0] is None else np.concatenate(p) for p in list(parts)[:5]]
        return cls(*fields)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.state)

    @property
    def copies(self) -> Array:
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


def log_sum(values: Array, axis: int) -> Array:
    """log Σ exp along an axis, without the overhead of SciPy's general version."""
    if values.shape[axis] == 1:
        return values.squeeze(axis)
    top = values.max(axis, keepdims=True, initial=-1e300)
    return np.log(np.exp(values - top).sum(axis)) + top.squeeze(axis)
