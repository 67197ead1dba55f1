"""Randomised quasi-Monte Carlo: scrambled Sobol points through one adaptive proposal.

The proposal is fitted to a few trials, and is fitted again to its own points as a rule grows.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

import numpy as np
from scipy.stats import qmc

from pymc_exact.quadrature.profiles import Basin, GreedyBasin
from pymc_exact.quadrature.proposals import Proposal, TransportMap
from pymc_exact.quadrature.types import REPLICATES, Nodes, efficiency, log_sum
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

REFITS = (2**10, 2**12, 2**14)
"""The lengths of sequence to whose points the proposal is fitted again."""

_CACHED = 2048  # points of each sequence that are kept, since scrambling takes milliseconds
_PILOT = 64  # points of each sequence by which a proposal is first judged
_CHUNK = 2**13  # points of each sequence that are weighed at once
_CACHE = 2**12  # points that a core's cache holds
_GOOD_ENOUGH = 0.7  # the efficiency above which adapting would cost more than it saves
_FAIR = 0.45  # the same, where points are costly
_REFIT_SECONDS = 1.0
_POOR = 0.3  # and below which a transport alone will not do, even for draws
_ROUNDS = 8  # the most trials for a transport, and then for a mixture
_TRIAL_SECONDS = 0.1
_TRIAL_POINTS = 1024  # the fewest in a trial, and the most for each axis
_PLATEAU = 1.15  # the gain in efficiency that is worth another trial
_WEIGHTLESS = 1e6  # nats below the mode, which no reweighting could make up
_STRESSED = 3.0  # sds out, at which a point counts double

type Powers = Callable[[], Array]
"""For each hyperparameter, its highest moment that exists: 0, 1 or 2."""


@functools.lru_cache(16)
def _first_points(axes: int) -> Array:
    return np.stack([qmc.Sobol(axes, rng=seed).random(_CACHED) for seed in range(REPLICATES)], 1)


def sobol(axes: int, start: int, stop: int) -> Array:
    """Part of each scrambled sequence, strictly inside the cube: (points, replicates, axes)."""
    if stop <= _CACHED:
        return _first_points(axes)[start:stop] + 2.0**-31
    engines = [qmc.Sobol(axes, rng=seed) for seed in range(REPLICATES)]
    parts = [(e.fast_forward(start) if start else e).random(stop - start) for e in engines]
    return np.stack(parts, axis=1) + 2.0**-31


@dataclass(frozen=True)
class Points:
    """Points of a proposal, with a log weight for each of some states."""

    u: Array
    state: Array
    log_weight: Array
    log_share: Array
    """The basin's share of the density at each point, which the weights include."""

    @classmethod
    def joined(cls, parts: list[Points]) -> Points:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    @property
    def log_total(self) -> Array:
        return log_sum(self.log_weight, 1)

    def likeliest(self, noise: Array | float = 0.0) -> Array:
        """Each point's heaviest state. With Gumbel noise, that is a draw of its state."""
        return self.state[np.arange(len(self.u)), (self.log_weight + noise).argmax(axis=1)]

    def nodes(self, replicate: Array | None = None) -> Nodes:
        weights = self.log_weight - np.log(len(self.u))
        return Nodes.of_points(self.u, weights, np.inf, replicate, self.state)


@dataclass(frozen=True, eq=False)
class Sequences:
    """Importance sampling of one basin by one proposal."""

    basin: Basin
    proposal: Proposal
    _segments: dict[int, Points] = field(default_factory=dict)

    @functools.cached_property
    def _axes(self) -> Array:
        """Where the uniform numbers end: for θ, for the rest of what is shared, and for a point."""
        density = self.basin.density
        more = density.inner.axes if density.inner else (bool(density.guide), 0)
        return np.cumsum([density.dimension + 2, *more])

    def _weighed(self, uniform: Array, inner: Array | None = None) -> Points:
        density, (own, shared, _) = self.basin.density, self._axes
        u, volume = self.proposal(uniform[:, :own])
        theta, state = u, np.broadcast_to(np.arange(density.states), (len(u), density.states))
        if density.inner:
            inner = uniform[:, None, shared:] if inner is None else inner
            values, weights = density.inner(u, uniform[:, own:shared], inner)
            u = np.hstack([np.repeat(u, inner.shape[1], axis=0), values.reshape(weights.size, -1)])
            state = np.zeros((len(u), 1), int)
        elif density.guide:
            chosen, log_chance = density.guide(u, uniform[:, own])
            state, weights = chosen[:, None], (density.at(u, chosen) - log_chance)[:, None]
        else:
            weights = density.by_state(u)
        depth = density.highest - weights.reshape(len(u), -1).max(axis=1)
        share = np.zeros(len(theta))
        if self.basin.modes[1:]:
            values = log_sum(weights, 1) - np.log(len(u) / len(theta))
            share = np.nan_to_num(self.basin.log_share(theta, values))
        weights = np.where(weights > -np.inf, weights + (share + volume)[:, None], -np.inf)
        # What is computed from a point with no weight may overflow, so it is put at the mode.
        u[(depth > _WEIGHTLESS) & (depth < np.inf), : density.dimension] = self.basin.mode.centre
        return Points(u, state, weights.reshape(state.shape), share.repeat(len(u) // len(theta)))

    def at_random(self, rng: np.random.Generator, count: int) -> Points:
        """Independent points."""
        return self._weighed(rng.random((count, self._axes[-1])))

    def _segment(self, start: int, stop: int) -> Points:
        """Points of every sequence, interleaved."""
        repeats, (_, shared, axes), inner = self.basin.density.repeats, self._axes, None
        if repeats > 1:  # these axes are scrambled independently of the others
            inner = sobol(axes, start * repeats, stop * repeats)[..., shared:]
            inner = inner.reshape(stop - start, repeats, REPLICATES, -1).swapaxes(1, 2)
            inner = inner.reshape(-1, *inner.shape[2:])
        return self._weighed(sobol(axes, start, stop).reshape(-1, axes), inner)

    def points(self, length: int) -> Points:
        """The first `length` values of θ in every sequence. It is a power of two."""
        chunk = _CHUNK // self.basin.density.repeats
        stops = [_PILOT << k for k in range((min(length, chunk) // _PILOT).bit_length())]
        stops += range(2 * chunk, length + 1, chunk)
        for start, stop in itertools.pairwise([0, *stops]):
            if stop not in self._segments:
                self._segments[stop] = self._segment(start, stop)
                parallel.report(stop, length)
        return Points.joined([self._segments[stop] for stop in stops])

    @functools.cached_property
    def pilot(self) -> Points:
        if self.basin.density.repeats == 1:
            return self.points(_PILOT)
        return self._weighed(sobol(self._axes[-1], 0, _PILOT).reshape(-1, self._axes[-1]))


class SobolSample:
    """A basin's rules of every length, each by the best proposal that shorter ones lead to."""

    def __init__(self, basin: Basin, powers: Powers) -> None:
        if basin.modes[1:] and not basin.mode.shoulder:
            basin = GreedyBasin(basin.density, basin.modes, basin.which)
        self.basin, self.density, self.powers = basin, basin.density, powers
        self.first = Sequences(basin, Proposal(TransportMap.from_profiles(basin)))
        """The one that is fitted to trials alone."""
        if self._efficiency(self.first.pilot.log_total) < _GOOD_ENOUGH:
            self.first = self._adapted()
        self._refitted = {0: self.first}

    def _efficiency(self, log_weight: Array) -> float:
        """That of the proposal for θ, leaving aside the inner sampler's."""
        return efficiency(log_weight) / (self.density.inner.efficiency if self.density.inner else 1)

    def _needs(self, points: Points) -> tuple[Array, Array]:
        """Values of θ, with log weights that stress the tails which set the sds."""
        total, values = points.log_total, self.density.natural(points.u, points.likeliest())
        stressed = total + stress(values, _tempered(total, 50), self.powers())
        return points.u[:, : self.density.dimension], stressed

    def _fitted(self, u: Array, needs: Array, mixture: bool) -> Sequences:
        weight = _tempered(needs, max(12 * self.density.dimension, mixture * len(needs) / 60))
        return Sequences(self.basin, Proposal.fit(u, weight, self.density.logarithmic, mixture))

    def refitted(self, points: Points, mixture: bool) -> Sequences:
        """With a proposal that is fitted to some points."""
        return self._fitted(*self._needs(points), mixture)

    def _adapted(self) -> Sequences:
        """Refit the transport to its weighted points; if it still wastes most, add a mixture."""
        density, rng, current = self.density, np.random.default_rng(0), self.first
        count = density.sampled(_TRIAL_SECONDS, _TRIAL_POINTS, _TRIAL_POINTS * density.dimension)
        tried, trials = list[tuple[float, Sequences]](), list[tuple[Array, Array]]()
        for attempt in range(2 * _ROUNDS):
            trials.append(self._needs(current.at_random(rng, count)))
            score, before = self._efficiency(trials[-1][1]), tried[-1][0] if tried else 0
            tried.append((score, current))
            pooled = [t for t, (old, _) in zip(trials, tried, strict=True) if 4 * old >= score][-5:]
            u, needs = map(np.concatenate, zip(*pooled, strict=True))
            level = (
                attempt and score > _POOR and (score < _PLATEAU * before or score > _GOOD_ENOUGH)
            )
            mixture = bool(current.proposal.mixture) if level else attempt >= _ROUNDS // 2
            current = self._fitted(u, needs, mixture)
            if level:
                return current
        return max(tried[-3:], key=lambda pair: pair[0])[1]

    def sequences(self, refits: int) -> Sequences:
        """By the proposal that some refits lead to."""
        if refits not in self._refitted:
            earlier, length = self.sequences(refits - 1), REFITS[refits - 1]
            u, needs = self._needs(earlier.points(length))
            repeats = self.density.repeats
            u, needs = u[::repeats], log_sum(needs.reshape(-1, repeats), 1)
            best, score = earlier, self._efficiency(needs)
            # A trial must cost little beside the next rule, unless there is much to gain.
            cheap = self.density.sampled(_REFIT_SECONDS, 0, len(u)) == len(u)
            enough = _GOOD_ENOUGH if cheap else _FAIR
            for mixture in (False, True) if score < enough else ():
                other = self._fitted(u, needs, mixture)
                tested = self._needs(other.points(min(length, REFITS[1])))[1]
                found = self._efficiency(log_sum(tested.reshape(-1, repeats), 1))
                if found > _PLATEAU**mixture * score:  # a mixture breaks up the Sobol pattern
                    best, score = other, found
                if score > enough:
                    break
            self._refitted[refits] = best
        return self._refitted[refits]


def rule(samples: list[SobolSample], length: int, refits: int) -> Nodes:
    """The first `length` values of θ in every sequence of every basin."""
    sources = parallel.run(lambda sample: sample.sequences(refits), samples)

    def nodes(own: Sequences) -> Nodes:
        points = balanced(own.points(length), own, sources, np.ones(len(sources)))
        replicate = np.arange(len(points.u)) // own.basin.density.repeats % REPLICATES
        return replace(points.nodes(replicate), series=own)

    return Nodes.joined(parallel.run(nodes, sources))


def pilots(samples: list[SobolSample]) -> list[Nodes]:
    """The first few nodes of each basin."""
    sources = [sample.first for sample in samples]
    return [balanced(own.pilot, own, sources, np.ones(len(sources))).nodes() for own in sources]


def balanced(points: Points, own: Sequences, sources: list[Sequences], sizes: Array) -> Points:
    """One source's points, weighed as draws from the mixture of all (the balance heuristic)."""
    if len(sources) == 1:
        return points
    basin = own.basin
    theta = points.u[:, : basin.density.dimension]
    parts = np.hstack(
        parallel.run(
            lambda at: np.array([source.proposal.log_density(theta[at]) for source in sources]),
            parallel.pieces(len(theta), _CACHE),
        )
    )
    parts = np.where(parts < np.inf, parts, -np.inf) + np.log(sizes)[:, None]
    share = parts[basin.which] - log_sum(parts, 0)
    change = (share - points.log_share)[:, None]
    weights = np.where(np.isfinite(change), points.log_weight + change, -np.inf)
    return replace(points, log_weight=weights, log_share=share)


def stress(values: Array, weight: Array, powers: Array) -> Array:
    """The log of a factor that grows as the highest moment of each value does, far out."""
    values = np.where(weight > 0, values, 0)
    sizes = np.abs(values - (values @ weight)[:, None]) ** powers[:, None]
    scores = sizes / (sizes @ weight * _STRESSED**powers)[:, None]
    return np.log1p(np.nan_to_num(scores[powers > 0], nan=0.0, posinf=0.0).max(axis=0, initial=0))


def _tempered(log_weight: Array, effective: float) -> Array:
    """Normalised weights, flattened until enough points carry them."""
    possible = np.isfinite(log_weight)
    while efficiency(log_weight) * len(log_weight) < effective and np.ptp(log_weight[possible]) > 1:
        log_weight = 0.8 * log_weight
    return np.exp(log_weight - log_sum(log_weight, 0))
