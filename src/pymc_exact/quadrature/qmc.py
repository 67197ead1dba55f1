"""Scrambled Sobol points through a fitted proposal, for many axes or a rough density."""

import functools
import itertools

import numpy as np
from scipy.stats import qmc

from pymc_exact.quadrature.profiles import Basin
from pymc_exact.quadrature.proposals import Proposal, StudentMixture, TransportMap
from pymc_exact.quadrature.types import REPLICATES, Nodes, log_sum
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
        self.basin, self.defensive, self._axes = basin, defensive, basin.density.dimension + 2
        self.proposal = Proposal(TransportMap.from_profiles(basin))
        self._segments: dict[int, tuple[Array, Array]] = {}
        if defensive or _efficiency(log_sum(self._points(_PILOT)[1], 1)) < _GOOD_ENOUGH:
            self.proposal, self._segments = self._adapted(), {}

    def _points(self, length: int) -> tuple[Array, Array]:
        """The first points of every sequence, interleaved, and their log weights in each state."""
        stops = [_PILOT << k for k in range((length // _PILOT).bit_length())]
        for start, stop in itertools.pairwise([0, *stops]):
            if stop not in self._segments:
                uniform = sobol(self._axes, start, stop).reshape(-1, self._axes)
                self._segments[stop] = self._weigh(self.proposal, uniform)[1:]
        u, weights = zip(*(self._segments[stop] for stop in stops), strict=True)
        return np.concatenate(u), np.concatenate(weights)

    def rule(self, length: int) -> Nodes:
        """The first `length` points of every sequence. It is a power of two."""
        u, weights = self._points(length)
        return Nodes.of_points(u, weights - np.log(len(u)), np.inf, np.arange(len(u)) % REPLICATES)

    def _weigh(self, proposal: Proposal, uniform: Array) -> tuple[Array, Array, Array]:
        """Points as z and as u, and their log weights in each state."""
        z, u, volume = proposal(uniform)
        return z, u, self.basin.by_state(u) + volume[:, None]

    def _trial(
        self, proposal: Proposal, rng: np.random.Generator, count: int
    ) -> tuple[Array, Array, Array]:
        """Points as z and as u, with log weights that stress the tails which set the sds."""
        z, u, weights = self._weigh(proposal, rng.random((count, self._axes)))
        total = log_sum(weights, 1)
        weight = _tempered(total, 50)
        values = np.where(weight > 0, self.basin.density.natural(u, weights.argmax(axis=1)), 0)
        squares = np.square(values - (values @ weight)[:, None])
        scores = np.nan_to_num(squares / (squares @ weight)[:, None], nan=0.0, posinf=0.0)
        return z, u, total + np.log1p(scores.max(axis=0) / 9)

    def _adapted(self) -> Proposal:
        """Refit the transport to its weighted points; if it still wastes many, add a mixture."""
        density, rng = self.basin.density, np.random.default_rng(0)
        count, size = density.affordable(0.3, 1024, 1024 * density.dimension), density.dimension
        proposal, tried = self.proposal, list[tuple[float, Proposal]]()
        for _ in range(8):
            _, u, needs = self._trial(proposal, rng, count)
            tried.append((_efficiency(needs), proposal))
            if len(tried) > 2 and 0.1 < tried[-1][0] < 1.15 * tried[-2][0]:
                break
            proposal = Proposal(
                TransportMap.from_points(u, _tempered(needs, 12 * size), density.logarithmic)
            )
        proposal = max(tried, key=lambda pair: pair[0])[1]
        # A few huge weights may turn up only now and then, so every trial has a say.
        if min(efficiency for efficiency, _ in tried[-2:]) > 0.45 and not self.defensive:
            return proposal
        count, tried = density.affordable(0.5, 2048, 2048 * size), []
        points, pooled = list[Array](), list[Array]()
        for _ in range(8):
            z, _, needs = self._trial(proposal, rng, count)
            tried.append((_efficiency(needs), proposal))
            if len(tried) > 3 and min(efficiency for efficiency, _ in tried[-2:]) > 0.5:
                break
            points, pooled = [*points[-2:], z], [*pooled[-2:], needs]
            weight = _tempered(np.concatenate(pooled), count / 30)
            proposal = Proposal(
                proposal.transport, StudentMixture.fit(np.concatenate(points), weight, rng)
            )
        return max(tried[-3:], key=lambda pair: pair[0])[1]

    def draw(self, rng: np.random.Generator, count: int, length: int) -> tuple[Array, Array]:
        """Independent draws and their states, by rejection from the proposal."""
        seen = log_sum(self._points(length)[1], 1)
        top = seen.max()
        ordered = np.sort(np.exp(seen - top))[::-1]
        # The envelope may leave this little of the mass above it.
        above = ordered.cumsum() - ordered * np.arange(1, len(ordered) + 1)
        bound = ordered[above < 2e-4 * ordered.sum()][-1]
        rate = np.minimum(ordered / bound, 1).mean()
        points, states, have = [], [], 0
        while have < count:
            tries = min(int((count - have) / rate * 1.03) + 32, 2**17)
            _, u, weights = self._weigh(self.proposal, rng.random((tries, self._axes)))
            total = log_sum(weights, 1)
            kept = rng.random(tries) * bound < np.exp(total - top)
            shares = np.exp(weights[kept] - total[kept, None]).cumsum(axis=1)
            states.append((shares[:, :-1] < rng.random((len(shares), 1))).sum(axis=1))
            points.append(u[kept])
            have += len(shares)
        return np.concatenate(points)[:count], np.concatenate(states)[:count]


def _efficiency(log_weight: Array) -> float:
    weight = np.exp(log_weight - log_weight.max())
    return float(weight.mean() ** 2 / np.square(weight).mean())


def _tempered(log_weight: Array, effective: float) -> Array:
    """Normalised weights, flattened until enough points carry them."""
    possible = np.isfinite(log_weight)
    while (
        _efficiency(log_weight) * len(log_weight) < effective and np.ptp(log_weight[possible]) > 1
    ):
        log_weight = 0.8 * log_weight
    return np.exp(log_weight - log_sum(log_weight, 0))
