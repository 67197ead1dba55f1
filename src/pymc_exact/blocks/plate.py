"""A plate: many like copies, each with a few scalars of its own that are integrated out.

At every θ, each copy's modes are located afresh and a rule is laid over each. So a plate is a
quadrature over blocks, and is a block itself. Arrays have the axes (θ, components, points,
copies), where a *component* is one mode in one state of the copy's discrete scalars.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pymc_exact.blocks.base import Axes, Block
from pymc_exact.blocks.gaussian import Factors, GaussianBlock
from pymc_exact.quadrature import copies
from pymc_exact.quadrature.accuracy import COARSE_TOLERANCE
from pymc_exact.quadrature.copies import Laplace, Rule
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import EPS, Array, log_sum

_BATCH = 2**18  # points times copies that are evaluated at once
_DEGREES_OF_FREEDOM = 6  # of the Student-t shapes that share a density out between its modes
_LEVELS_PER_FOLD = 1.7, 0.9  # for each factor of e in the tolerance: on one axis, and on more
_SUSPECT = 30  # times the error allowed, past which the rough estimate calls for a finer rule
_REFINEMENTS = 2


@dataclass(frozen=True)
class WeightedNodes:
    """The nodes of every copy's rule at some θ."""

    rule: Rule
    modes: Laplace
    u: Array
    log_weight: Array
    loss: Array
    """The rounding error at the centre of the rule."""

    @cached_property
    def log_total(self) -> Array:
        """(θ, copies)."""
        count, *_, size = self.log_weight.shape
        return log_sum(self.log_weight.reshape(count, -1, size), 1)

    @cached_property
    def weight(self) -> Array:
        total = np.where(self.log_total > -np.inf, self.log_total, 0)
        return np.exp(self.log_weight - total[:, None, None])

    @property
    def error(self) -> Array:
        """A rough relative error: the mass at the boundary, and what half the nodes would miss."""
        weight = self.weight.sum(axis=1)
        coarse = np.abs(self.rule.alternating @ weight).max(axis=1, initial=0)
        return self.rule.boundary @ weight + coarse**3


@dataclass(frozen=True, eq=False)
class Plate(Block):
    """Copies with the same numbers of continuous and discrete scalars."""

    factors: Factors
    shared: Array
    """The coordinates of θ."""
    units: Array
    local: Array
    """Each copy's own coordinates, (copies, scalars): the continuous, then the discrete."""
    axes: Axes
    """Of the same shape."""
    seeds: Laplace | None = None
    """Where to start looking for each component's mode."""
    level: int = 0
    """Of the rule that meets the plate's share of the tolerance for the evidence."""
    coarse_level: int = 0
    """Of the rule that is enough for one copy's own distribution."""
    error: float = 0.0
    """The measured error of the log marginal likelihood, summed over the copies."""

    built: list[GaussianBlock] = field(default_factory=list)
    """The block, once it is needed. Plates of the same copies share it."""

    def __len__(self) -> int:
        return len(self.units)

    def only(self, kept: Array) -> Plate:
        """Some of the copies, by their sorted positions."""
        if len(kept) == len(self):
            return self
        seeds = self.seeds and self.seeds[:, kept]
        return replace(
            self,
            units=self.units[kept],
            local=self.local[kept],
            axes=self.axes[kept],
            seeds=seeds,
            built=[],
        )

    def changed(self, **changes: object) -> Plate:
        """The same copies, so the same block, under another rule."""
        return replace(self, **changes)  # type: ignore[arg-type]

    @property
    def block(self) -> GaussianBlock:
        """The copies given their scalars too. Its points are θ and then each copy's scalars."""
        if not self.built:
            self.built.append(
                self.factors.block(self.units, np.append(self.shared, self.local), apart=True)
            )
        return self.built[0]

    @cached_property
    def dimension(self) -> int:
        return int((self.axes.states[0] == 0).sum())

    @cached_property
    def logarithmic(self) -> Array:
        return self.axes.logarithmic[:, : self.dimension]

    @cached_property
    def states(self) -> Array:
        """Each combination of the discrete scalars, above their least values."""
        return np.array(list(itertools.product(*map(range, self.axes.states[0, self.dimension :]))))

    @property
    def components(self) -> int:
        return len(self.seeds.centre) if self.seeds else len(self.states)

    def rule(self, level: int) -> Rule | None:
        return copies.rule(self.dimension, level)

    def finest(self, level: int) -> int:
        """This level, or else the highest that has a rule."""
        return next(k for k in itertools.count(level, -1) if self.rule(k))

    @property
    def work(self) -> float:  # type: ignore[override]
        return self.block.work * self.components * (len(self.rule(self.level) or ()) + 10)

    def points(self, theta: Array, u: Array, state: Array) -> Array:
        """The block's points, from θ (problems, shared) and u (problems, points, copies, axes).

        `state` is (problems, 1 or copies).
        """
        if self.states.size:
            discrete = self.axes.start[:, self.dimension :] + self.states[state][:, None]
            u = np.concatenate(
                [u, np.broadcast_to(discrete, (*u.shape[:-1], discrete.shape[-1]))], -1
            )
        count = u.shape[0] * u.shape[1]
        return np.hstack([np.repeat(theta, u.shape[1], axis=0), u.reshape(count, -1)])

    def problems(self, theta: Array, components: int) -> tuple[Array, Array]:
        """θ and the discrete state, for each θ and component in turn."""
        state = np.arange(components) // (components // len(self.states))
        return np.repeat(theta, components, axis=0), np.tile(state, len(theta))[:, None]

    def evaluate(self, theta: Array, u: Array, state: Array) -> tuple[Array, Array]:
        """The log density and its rounding error, (problems, points, copies)."""
        value, loss = self.block.log_marginal(self.points(theta, u, state), np.inf)
        value = np.where(value < np.inf, value, -np.inf)
        return value.T.reshape(u.shape[:-1]), loss.T.reshape(u.shape[:-1])

    def located(self, theta: Array, seeds: Laplace) -> Laplace:
        """The mode that each seed leads to at each θ, (θ, seeds, copies)."""
        count = len(seeds.centre)
        found = seeds.map(lambda a, _: np.tile(a, (len(theta), *[1] * (a.ndim - 1))))
        given, state = self.problems(theta, count)
        if self.dimension:
            found = copies.locate(
                lambda at, u: self.evaluate(given[at], u, state[at])[0], found, self.logarithmic
            )
        return found.map(lambda a, _: a.reshape(len(theta), count, *a.shape[1:]))

    def nodes_at(self, theta: Array, level: int, modes: Laplace | None = None) -> WeightedNodes:
        rule = self.rule(level)
        assert self.seeds and rule
        modes = modes or self.located(theta, self.seeds)
        u = modes.placed(rule.z)
        given, state = self.problems(theta, self.components)
        value, loss = self.evaluate(given, u.reshape(len(given), *u.shape[2:]), state)
        log_weight = (
            value.reshape(u.shape[:-1]) + rule.log_volume[:, None] + modes.log_volume[:, :, None]
        )
        if self.components > len(self.states):
            log_weight += self._log_shares(modes, u)
        loss = np.nan_to_num(loss[:, len(rule) // 2]).reshape(len(theta), -1, len(self)).max(axis=1)
        # A copy that is narrower than the spacing of doubles has nodes that cannot be told apart.
        blurred = EPS * np.abs(modes.centre) / np.linalg.norm(modes.root, axis=-1)
        loss += np.nan_to_num(blurred).max(axis=(1, 3), initial=0)
        return WeightedNodes(
            rule, modes, u, np.where(log_weight < np.inf, log_weight, -np.inf), loss
        )

    def _log_shares(self, modes: Laplace, u: Array) -> Array:
        """Each mode's share of the density at its own nodes. A point's shares add up to one."""
        count, shares = self.components // len(self.states), np.empty(u.shape[:-1])
        for own in range(self.components):
            rivals = modes[:, own - own % count : own - own % count + count]
            spread = np.log1p(rivals.squared_distance(u[:, own, None]) / _DEGREES_OF_FREEDOM)
            pulls = rivals.value[:, :, None] - (_DEGREES_OF_FREEDOM + self.dimension) / 2 * spread
            shares[:, own] = pulls[:, own % count] - log_sum(pulls, 1)
        return shares

    def in_batches[R](
        self, function: Callable[[slice], R], count: int, level: int, width: int = 0
    ) -> list[R]:
        """Work through values of θ, given `width` more numbers for each point."""
        points = self.components * len(self.rule(level) or ())
        size = _BATCH // (points * (len(self) + width))
        batches = parallel.pieces(count, min(size, parallel.share(count, self.work)))
        return parallel.run(function, batches, 8 if self.block.system.threaded else 1)

    def log_marginal(self, theta: Array, allowed: Array | float) -> tuple[Array, Array]:
        limits = _SUSPECT * np.broadcast_to(allowed, len(theta))

        def batch(at: slice) -> Array:
            found = self.nodes_at(theta[at], self.level)
            value, error = found.log_total.copy(), found.error
            for level in range(self.level + 2, self.level + 2 * _REFINEMENTS + 1, 2):
                if not (self.rule(level) and (unsure := error.max(axis=1) > limits[at]).any()):
                    break
                finer = self.nodes_at(theta[at][unsure], level, found.modes[unsure])
                value[unsure], error[unsure] = finer.log_total, finer.error
            return np.stack([value.T, (found.loss + error / (_SUSPECT * len(self))).T])

        value, error = np.concatenate(self.in_batches(batch, len(theta), self.level), axis=2)
        return value, error

    def blurring_level(self, tolerance: float) -> int:
        """The level whose blurred nodes give probabilities to well within the tolerance."""
        finer = round(np.log(COARSE_TOLERANCE / tolerance) * _LEVELS_PER_FOLD[self.dimension > 1])
        return self.finest(max(self.coarse_level, finer, 1))
