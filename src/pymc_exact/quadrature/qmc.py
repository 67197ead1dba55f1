"""Scrambled Sobol points through a fitted proposal, for many axes or a rough density."""

import functools
import itertools

import numpy as np
from scipy.stats import qmc

from pymc_exact.quadrature.profiles import Basin
from pymc_exact.quadrature.proposals import Proposal, StudentMixture, TransportMap
from pymc_exact.quadrature.types import REPLICATES, Nodes, efficiency, log_sum
from pymc_exact.utils.arrays import Array

_CACHED = 2048  # points of each sequence that are kept, since scrambling takes milliseconds
_PILOT = 64  # points of each sequence by which the first proposal is judged
_GOOD_ENOUGH = 0.7  # its efficiency, above which adapting would cost more than it saves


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


class SobolSample:
    """Importance sampling of one basin, on independent Sobol sequences of any length."""

    def __init__(self, basin: Basin, defensive: bool) -> None:
        """`defensive` insists on a mixture, whose heavy tails guard against rare huge weights."""
        self.basin, self.defensive, self.inner = basin, defensive, basin.density.inner
        self._own = basin.density.dimension + 2
        outer, inner = self.inner.axes if self.inner else (0, 0)
        self._outer, self._axes = self._own + outer, self._own + outer + inner
        self._segments: dict[int, tuple[Array, Array]] = {}
        self.proposal = Proposal(TransportMap.from_profiles(basin))
        self.pilot = self._piloted()
        if defensive or self._efficiency(self.pilot.log_weight) < _GOOD_ENOUGH:
            self.proposal = self._adapted()
            self.pilot = self._piloted()

    def _efficiency(self, log_weight: Array) -> float:
        """That of the proposal for θ, leaving aside the inner sampler's."""
        return efficiency(log_weight) / (self.inner.efficiency if self.inner else 1)

    def _piloted(self) -> Nodes:
        uniform = sobol(self._axes, 0, _PILOT).reshape(-1, self._axes)
        _, u, weights = self._weigh(self.proposal, uniform)
        return Nodes.of_points(u, weights - np.log(len(u)), np.inf)

    def _segment(self, start: int, stop: int) -> tuple[Array, Array]:
        """Points of every sequence, interleaved, and their log weights in each state."""
        repeats, uniform = self.basin.density.repeats, sobol(self._axes, start, stop)
        inner = None
        if repeats > 1:  # these axes are scrambled independently of the others
            inner = sobol(self._axes, start * repeats, stop * repeats)[..., self._outer :]
            inner = inner.reshape(stop - start, repeats, REPLICATES, -1).swapaxes(1, 2)
            inner = inner.reshape(-1, *inner.shape[2:])
        return self._weigh(self.proposal, uniform.reshape(-1, self._axes), inner)[1:]

    def rule(self, length: int) -> Nodes:
        """The first `length` values of θ in every sequence. It is a power of two."""
        stops = [_PILOT << k for k in range((length // _PILOT).bit_length())]
        for start, stop in itertools.pairwise([0, *stops]):
            if stop not in self._segments:
                self._segments[stop] = self._segment(start, stop)
        u, weights = map(np.concatenate, zip(*map(self._segments.get, stops), strict=True))
        replicate = np.arange(len(u)) // self.basin.density.repeats % REPLICATES
        return Nodes.of_points(u, weights - np.log(len(u)), np.inf, replicate)

    def _weigh(
        self, proposal: Proposal, uniform: Array, inner: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Points as z and as u, and their log weights in each state."""
        z, u, volume = proposal(uniform[:, : self._own])
        if not self.inner:
            return z, u, self.basin.by_state(u) + volume[:, None]
        inner = uniform[:, None, self._outer :] if inner is None else inner
        values, weights = self.inner(u, uniform[:, self._own : self._outer], inner)
        weights = self.basin.share_of(weights, u) + volume[:, None]
        u = np.hstack([np.repeat(u, inner.shape[1], axis=0), values.reshape(weights.size, -1)])
        return z, u, weights.reshape(-1, 1)

    def at_random(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Independent points, and their log weights in each state."""
        return self._weigh(self.proposal, rng.random((count, self._axes)))[1:]

    def _trial(
        self, proposal: Proposal, rng: np.random.Generator, count: int
    ) -> tuple[Array, Array, Array]:
        """Points as z and as u, with log weights that stress the tails which set the sds."""
        z, u, weights = self._weigh(proposal, rng.random((count, self._axes)))
        total = log_sum(weights, 1)
        values = self.basin.density.natural(u, weights.argmax(axis=1))
        return z, u[:, : z.shape[1]], total + stress(values, _tempered(total, 50))

    def _adapted(self) -> Proposal:
        """Refit the transport to its weighted points; if it still wastes many, add a mixture."""
        density, rng = self.basin.density, np.random.default_rng(0)
        count, size = density.affordable(0.3, 1024, 1024 * density.dimension), density.dimension
        proposal, tried = self.proposal, list[tuple[float, Proposal]]()
        for _ in range(8):
            _, u, needs = self._trial(proposal, rng, count)
            tried.append((self._efficiency(needs), proposal))
            if len(tried) > 2 and 0.1 < tried[-1][0] < 1.15 * tried[-2][0]:
                break
            proposal = Proposal(
                TransportMap.from_points(u, _tempered(needs, 12 * size), density.logarithmic)
            )
        proposal = max(tried, key=lambda pair: pair[0])[1]
        # A few huge weights may turn up only now and then, so every trial has a say.
        if min(score for score, _ in tried[-2:]) > 0.45 and not self.defensive:
            return proposal
        count, tried = density.affordable(0.5, 2048, 2048 * size), []
        points, pooled = list[Array](), list[Array]()
        for _ in range(8):
            z, _, needs = self._trial(proposal, rng, count)
            tried.append((self._efficiency(needs), proposal))
            if len(tried) > 3 and min(score for score, _ in tried[-2:]) > 0.5:
                break
            points, pooled = [*points[-2:], z], [*pooled[-2:], needs]
            weight = _tempered(np.concatenate(pooled), count / 30)
            proposal = Proposal(
                proposal.transport, StudentMixture.fit(np.concatenate(points), weight, rng)
            )
        return max(tried[-3:], key=lambda pair: pair[0])[1]


def stress(values: Array, weight: Array) -> Array:
    """The log of a factor that doubles a point's weight where any value is three sds out."""
    values = np.where(weight > 0, values, 0)
    squares = np.square(values - (values @ weight)[:, None])
    scores = np.nan_to_num(squares / (squares @ weight)[:, None], nan=0.0, posinf=0.0)
    return np.log1p(scores.max(axis=0) / 9)


def _tempered(log_weight: Array, effective: float) -> Array:
    """Normalised weights, flattened until enough points carry them."""
    possible = np.isfinite(log_weight)
    while (
        efficiency(log_weight) * len(log_weight) < effective and np.ptp(log_weight[possible]) > 1
    ):
        log_weight = 0.8 * log_weight
    return np.exp(log_weight - log_sum(log_weight, 0))
