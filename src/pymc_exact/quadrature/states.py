"""Finding which of many discrete states have mass.

Every state is climbed to its own peak in θ, from each mode that a full search of the leading
states finds. So a state is judged by its mass, and never by its height at another state's θ.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from pymc_exact.gaussian import stacked
from pymc_exact.quadrature.modes import distinct, find_modes
from pymc_exact.quadrature.newton import Mode, Peaks, PriorRange, ascend, climb
from pymc_exact.quadrature.types import LogDensity
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array, log_sum

MANY = 64
"""States, past which it pays to leave out those with no mass."""

_DROPPED = 1e-5  # of the tolerance: the share of mass and of any variance, by Laplace's method
_SCOUTS = 16  # one state in so many is climbed first
_LEADERS = 6  # states that are searched in full
_APART = 3.0  # sds between two peaks, past which neither stands for the other
_ENUMERATED = 16  # states, past which a Sobol point takes only one
_DEGREES_OF_FREEDOM = 10  # of the Student-t that stands for a state's density
_FLATTENED = ((0.75, 1.0), (0.2, 0.3), (0.05, 0.0))  # shares of a choice, and their powers


@dataclass(frozen=True)
class Guide:
    """A `LogDensity.guide`, by each state's peak. Rare states are picked more than their due."""

    peaks: Peaks

    def __call__(self, u: Array, uniform: Array) -> tuple[Array, Array]:
        whiten, power = np.linalg.inv(self.peaks.root), (_DEGREES_OF_FREEDOM + u.shape[1]) / 2

        def batch(at: slice) -> tuple[Array, Array]:
            squares = np.square(whiten @ (u[at].T - self.peaks.centre[..., None])).sum(axis=1)
            logs = self.peaks.value[:, None] - power * np.log1p(squares / _DEGREES_OF_FREEDOM)
            logs = np.nan_to_num(logs - logs.max(axis=0))
            chances = np.zeros(logs.shape)
            for share, flattening in _FLATTENED:
                chances += share * softmax(flattening * logs, axis=0)
            state = (chances.cumsum(axis=0)[:-1] < uniform[at]).sum(axis=0)
            return state, np.log(chances[state, np.arange(len(state))])

        parts = parallel.run(batch, parallel.pieces(len(u), 2**18 // self.peaks.centre.size))
        state, log_chance = map(np.concatenate, zip(*parts, strict=True))
        return state, log_chance


@dataclass(frozen=True)
class Kept:
    """The states with mass, their peaks, and the modes of θ."""

    states: Array
    peaks: Peaks
    modes: list[Mode]
    unimodal: bool
    """Whether no state was found to have a second peak."""

    def informing(self, density: LogDensity) -> LogDensity:
        """A density over these states, with what is known of each."""
        if len(self.states) <= _ENUMERATED:
            return density
        roots = stacked.cholesky(self.peaks.root @ self.peaks.root.mT)
        peaks = (self.peaks.centre, roots) if self.unimodal and np.isfinite(roots).all() else None
        return replace(density, guide=Guide(self.peaks), peaks=peaks)


def _heavy(density: LogDensity, peaks: Peaks, tolerance: float) -> Array:
    """The states that are needed for all but a tiny share of the mass and of each variance."""
    states = np.flatnonzero(np.isfinite(peaks.log_mass))
    weight = np.exp(peaks.log_mass[states] - log_sum(peaks.log_mass[states], 0))
    best = peaks.mode(states[weight.argmax()])
    values = density.natural(peaks.centre[states], states)
    # A state is at least a whole step from another, so a smaller spread is no unit for it.
    squares = np.square(values - (values @ weight)[:, None])
    far = (squares / np.maximum(squares @ weight, 1)[:, None]).max(axis=0)
    shares = weight * (1 + np.nan_to_num(far) + best.distance(peaks.centre[states]) ** 2)
    order = np.argsort(shares)
    return np.sort(states[order[shares[order].cumsum() > _DROPPED * tolerance]])


def _leaders(peaks: Peaks, states: Array) -> list[int]:
    """The heaviest states that lie apart in θ."""
    leaders, states = list[int](), states[np.argsort(-peaks.log_mass[states])]
    while len(states):
        leaders.append(states[0])
        states = states[peaks.mode(states[0]).distance(peaks.centre[states]) > _APART]
    return leaders


def with_mass(density: LogDensity, prior: PriorRange, tolerance: float) -> Kept | None:
    """None if the search fails."""
    start, every = density.start[None], np.arange(density.states)
    first = climb(density, start, np.diag(prior.width / 2), density.by_state(start).argmax(axis=1))
    if not (first and first[0].settled):
        return None

    def from_mode(mode: Mode) -> Peaks:
        """A spread of states goes first. Each other starts from a neighbour's peak, if higher."""
        starts, scouts = np.tile(mode.centre, (len(every), 1)), every[::_SCOUTS]
        near = ascend(density, starts[scouts], mode.root, scouts)[every // _SCOUTS]
        better = density.at(near.centre, every) > density.at(starts, every)
        starts[better] = near.centre[better]
        return ascend(density, starts, np.where(better[:, None, None], near.root, mode.root), every)

    peaks = from_mode(first[0])
    leaders = _leaders(peaks, _heavy(density, peaks, tolerance))
    searched = density.only(np.array(leaders[:_LEADERS]))
    modes = find_modes(searched, PriorRange(searched), peaks.mode(leaders[0])).modes
    unimodal = True
    for mode in modes:
        if not mode.settled:
            return None
        if mode.distance(peaks.centre[leaders]).min() > _APART:
            peaks, unimodal = peaks.or_heavier(from_mode(mode)), False
    kept = _heavy(density, peaks, tolerance)
    if not peaks.settled[kept].all():
        return None
    starts = np.vstack([*(mode.centre for mode in modes), peaks.centre[_leaders(peaks, kept)]])
    whole = density.only(kept)
    return Kept(kept, peaks[kept], distinct(whole, climb(whole, starts, modes[0].root)), unimodal)
