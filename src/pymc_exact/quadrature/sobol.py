"""Scrambled Sobol points through a fitted proposal, for many axes or a rough density."""

import numpy as np
from scipy.stats import qmc

from pymc_exact.gaussian.arrays import Array
from pymc_exact.quadrature.peaks import Peak
from pymc_exact.quadrature.proposals import Blend, Proposal, Warp
from pymc_exact.quadrature.target import REPLICATES, Rule, log_sum


class Cloud:
    """Independent Sobol sequences for one peak, which can be made longer."""

    def __init__(self, peak: Peak, blended: bool) -> None:
        """`blended` insists on a blend, whose heavy tails guard against rare huge weights."""
        self.blended = blended
        self.peak, self._axes = peak, peak.target.dimension + 2
        self._restart(Proposal(Warp.from_profiles(peak)))
        self.rule(64)
        if (blended or _efficiency(log_sum(self._weights, 2)) < 0.7) and (
            better := self._adapted()
        ) is not self.proposal:
            self._restart(better)

    def _restart(self, proposal: Proposal) -> None:
        size = self.peak.target.dimension
        self.proposal = proposal
        self._engines = [qmc.Sobol(self._axes, rng=seed) for seed in range(REPLICATES)]
        self._u = np.zeros((0, REPLICATES, size))
        self._weights = np.zeros((0, REPLICATES, self.peak.target.states))

    def rule(self, length: int) -> Rule:
        """The first `length` points of every sequence. It is a power of two."""
        if (more := length - len(self._u)) > 0:
            uniform = np.stack([engine.random(more) for engine in self._engines], axis=1)
            _, u, weights = self._weigh(self.proposal, uniform.reshape(-1, self._axes) + 2.0**-31)
            self._u = np.concatenate([self._u, u.reshape(more, REPLICATES, -1)])
            self._weights = np.concatenate([self._weights, weights.reshape(more, REPLICATES, -1)])
        count = length * REPLICATES
        u, weights = self._u[:length].reshape(count, -1), self._weights[:length]
        weights = weights.reshape(count, -1) - np.log(count)
        return Rule.of_points(u, weights, np.inf, np.arange(count) % REPLICATES)

    def _weigh(self, proposal: Proposal, uniform: Array) -> tuple[Array, Array, Array]:
        """Points as z and as u, and their log weights in each state."""
        z, u, volume = proposal(uniform)
        return z, u, self.peak.by_state(u) + volume[:, None]

    def _trial(
        self, proposal: Proposal, rng: np.random.Generator, count: int
    ) -> tuple[Array, Array, Array]:
        """Points as z and as u, with log weights that stress the tails which set the sds."""
        z, u, weights = self._weigh(proposal, rng.random((count, self._axes)))
        total = log_sum(weights, 1)
        weight = _tempered(total, 50)
        values = np.where(weight > 0, self.peak.target.natural(u, weights.argmax(axis=1)), 0)
        squares = np.square(values - (values @ weight)[:, None])
        scores = np.nan_to_num(squares / (squares @ weight)[:, None], nan=0.0, posinf=0.0)
        return z, u, total + np.log1p(scores.max(axis=0) / 9)

    def _adapted(self) -> Proposal:
        """Refit the warp to its own weighted points; if it still wastes many, add a blend."""
        target, rng = self.peak.target, np.random.default_rng(0)
        count, size = target.affordable(0.3, 1024, 1024 * target.dimension), target.dimension
        proposal, tried = self.proposal, list[tuple[float, Proposal]]()
        for _ in range(8):
            _, u, needs = self._trial(proposal, rng, count)
            tried.append((_efficiency(needs), proposal))
            if len(tried) > 2 and 0.1 < tried[-1][0] < 1.15 * tried[-2][0]:
                break
            proposal = Proposal(
                Warp.from_points(u, _tempered(needs, 12 * size), target.logarithmic)
            )
        proposal = max(tried, key=lambda pair: pair[0])[1]
        # A few huge weights may turn up only now and then, so every trial has a say.
        if min(efficiency for efficiency, _ in tried[-2:]) > 0.45 and not self.blended:
            return proposal
        count, tried = target.affordable(0.5, 2048, 2048 * size), []
        points, pooled = list[Array](), list[Array]()
        for _ in range(8):
            z, _, needs = self._trial(proposal, rng, count)
            tried.append((_efficiency(needs), proposal))
            if len(tried) > 3 and min(efficiency for efficiency, _ in tried[-2:]) > 0.5:
                break
            points, pooled = [*points[-2:], z], [*pooled[-2:], needs]
            weight = _tempered(np.concatenate(pooled), count / 30)
            proposal = Proposal(proposal.warp, Blend.fit(np.concatenate(points), weight, rng))
        return max(tried[-3:], key=lambda pair: pair[0])[1]

    def draw(self, rng: np.random.Generator, count: int, length: int) -> tuple[Array, Array]:
        """Independent draws and their states, by rejection from the proposal."""
        seen = log_sum(self._weights[:length], 2).ravel()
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
