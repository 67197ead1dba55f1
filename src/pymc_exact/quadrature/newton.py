"""Climbing to a mode, without gradients and in any units."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from pymc_exact.quadrature.types import LogDensity, Terrain
from pymc_exact.utils.arrays import Array

_STEP = 0.2  # of the finite differences, in sds
_LENGTHS = np.array([0.03, 0.3, 1.0, 2.5, 8.0, 40.0])  # tried along each Newton step
_LADDER = 2.0 ** np.arange(-42, 42.1, 0.25)  # offsets that span any units a model may have
_MOST_STEPS = 120
FLATTEST = 1e-2  # the least curvature believed, so that a step on a plateau is finite
LONGEST_STEP = 2.0  # on a logarithmic axis, before the line search lengthens it
_OVERFLOW = 200.0  # on a logarithmic axis, past which squares leave double precision
_OUT_OF_REACH = 40.0  # nats below the best state, after four times the gain that is predicted
_PRIOR_SPAN = 32.0  # on a logarithmic axis: 14 powers of ten on either side of the start


@dataclass(frozen=True)
class Mode:
    """A basin, with `root @ root.T` the covariance of its Laplace approximation."""

    centre: Array
    root: Array
    value: float
    settled: bool
    shoulder: bool = False
    """Whether it is the peak of a second moment, and not of the density."""

    @cached_property
    def _whitening(self) -> Array:
        return np.linalg.inv(self.root).T

    @property
    def log_mass(self) -> float:
        return self.value + np.linalg.slogdet(self.root)[1]

    def distance(self, u: Array) -> Array:
        """In sds, to each of some points."""
        white = (u - self.centre) @ self._whitening
        return np.sqrt(np.vecdot(white, white))


@dataclass(frozen=True)
class Peaks:
    """Where several climbs ended, as `Mode` with a leading axis."""

    centre: Array
    root: Array
    value: Array
    settled: Array

    def __getitem__(self, at: Array) -> Peaks:
        return Peaks(self.centre[at], self.root[at], self.value[at], self.settled[at])

    @cached_property
    def log_mass(self) -> Array:
        return np.nan_to_num(
            self.value + np.linalg.slogdet(self.root)[1], nan=-np.inf, neginf=-np.inf
        )

    def mode(self, k: int) -> Mode:
        return Mode(self.centre[k], _balanced(self.root[k]), self.value[k], self.settled[k])

    def or_heavier(self, other: Peaks) -> Peaks:
        """Of each pair, the one with more mass."""
        both = Peaks(
            *(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self))
        )
        count = len(self.value)
        return both[np.arange(count) + count * (other.log_mass > self.log_mass)]


class PriorRange:
    """Where each axis's prior has its mass, from a ladder of steps along it."""

    def __init__(self, density: LogDensity) -> None:
        size = density.dimension
        states = np.arange(density.states)
        starts = np.broadcast_to(density.start, (len(states), size))
        self.state = int(density.log_prior(starts, states).argmax()) if states[-1] else 0
        ladder = _LADDER[:: 4 if density.terrain == Terrain.SCALES else 1]
        offsets = np.concatenate([-ladder[::-1], [0], ladder])
        points = density.start + offsets[:, None] * np.eye(size)[:, None, :]
        flat = points.reshape(-1, size)
        values = density.log_prior(flat, np.full(len(flat), self.state)).reshape(size, -1)
        self.knots, self.levels, self.width = [], [], np.empty(size)
        for axis, heights in enumerate(values):
            within = np.abs(offsets) <= (_PRIOR_SPAN if density.logarithmic[axis] else np.inf)
            x, heights = offsets[within], heights[within]
            drop = np.nan_to_num(heights.max() - heights, nan=0.0, posinf=np.inf)
            wide = np.abs(x[drop < 2]).max()
            self.width[axis] = min(wide, 1.0) if density.logarithmic[axis] else wide
            # Scans are spread by a flattened prior, and evenly if there is none.
            mass = np.exp(-np.minimum(drop[1:], drop[:-1]) / 2) * np.diff(x)
            # A gap in the support may have more support beyond it.
            span = 8 * np.abs(x[drop < 20]).max()
            mass += (
                (not density.logarithmic[axis])
                * np.where(np.isinf(drop[1:] + drop[:-1]) & (np.abs(x[1:]) < span), 0.2, 0)
                * np.diff(x)
            )
            if wide == _LADDER[-1]:
                self.width[axis], mass = 1.0, np.ones(len(mass))
            levels = np.concatenate([[0], np.cumsum(mass)])
            self.knots.append(density.start[axis] + x)
            self.levels.append(levels / levels[-1])
        self.width = np.maximum(self.width, 1e-9 * np.abs(density.start))

    def spread(self, axis: int, fractions: Array) -> Array:
        """Positions along an axis, at some fractions of the flattened prior."""
        return np.interp(fractions, self.levels[axis], self.knots[axis])


def climb(
    density: LogDensity,
    starts: Array,
    basis: Array,
    states: Array | None = None,
    known: Sequence[Mode] = (),
) -> list[Mode]:
    """The modes that `ascend` reaches, highest first."""
    found = ascend(density, starts, basis, states, known)
    sound = np.isfinite(found.value) & (np.linalg.norm(found.root, axis=2).min(axis=1) > 0)
    return [found.mode(k) for k in np.argsort(-found.value) if sound[k]]


def ascend(
    density: LogDensity,
    starts: Array,
    basis: Array,
    states: Array | None = None,
    known: Sequence[Mode] = (),
) -> Peaks:
    """Newton's method from several points at once, on stencils that learn the scale.

    With `states`, each climb keeps to one discrete state. A climb ends early once it is plainly
    on the slope of the best one, or of a `known` mode.
    """

    def evaluate(climbs: Array, points: Array) -> Array:
        if states is None:
            return density(points)
        flat = points.reshape(-1, density.dimension)
        return density.at(flat, np.repeat(states[climbs], points.shape[1])).reshape(
            points.shape[:2]
        )

    size = density.dimension
    eye, (i, j) = np.eye(size), np.tril_indices(size, -1)
    stencil = _STEP * np.concatenate([eye, -eye, eye[i] + eye[j]])
    u, value = starts.copy(), evaluate(np.arange(len(starts)), starts[:, None])[:, 0]
    bases = np.broadcast_to(basis, (len(u), size, size)).copy()
    roots, settled = bases.copy(), np.zeros(len(u), bool)
    active = np.isfinite(value)
    for _ in range(_MOST_STEPS):
        if not (at := np.flatnonzero(active)).size:
            break
        density = density.knowing(value.max())
        rise = evaluate(at, u[at, None] + stencil @ bases[at].mT) - value[at, None]
        slope, curvature, axes = _local_quadratic(rise, size)
        axes = bases[at] @ axes
        step = (axes @ (slope / curvature)[:, :, None])[:, :, 0]
        predicted = (slope**2 / curvature).sum(axis=1) / 2
        roots[at] = axes / np.sqrt(curvature)[:, None]

        # Far from the mode, a stencil of one sd would be lost in rounding.
        unit = np.maximum(1, np.maximum(1e-7 * np.abs(value[at]), 1e-2 * predicted))
        change = np.clip(np.sqrt(unit[:, None] / curvature), 1e-3, 4)
        blocked = ~np.isfinite(rise).all(axis=1)
        change[blocked] = np.minimum(change[blocked], 0.3)
        change = np.minimum(change, 4 / np.abs(axes * density.logarithmic[:, None]).max(axis=1))
        bases[at] = axes * change[:, None]
        steady = ((change > 0.4) & (change < 2.5)).all(axis=1)

        gain = np.zeros(len(at))
        # In its own state, a climb that is near its top and far below the best cannot catch up.
        behind = (
            (states is not None)
            & steady
            & (value[at] + 4 * predicted < value.max() - _OUT_OF_REACH)
        )
        if (moving := np.flatnonzero(((predicted > 1e-3) | ~steady) & ~behind)).size:
            k = at[moving]
            lengths = _LENGTHS[1:4] if predicted.max() < 3 and steady.all() else _LENGTHS
            trials = u[k, None] + lengths[:, None] * _capped(density, step[moving])[:, None]
            gain[moving] = _move_to_best(u, value, k, trials, evaluate(k, trials))
        settled[at] = steady & (gain < 0.1)
        active[at] = ~settled[at] & (np.abs(u[at] * density.logarithmic).max(axis=1) < _OVERFLOW)
        if states is None and len(u) + len(known) > 1:
            best = value.argmax()
            followers = _follow(Mode(u[best], roots[best], value[best], False), u, value)
            followers[best] = False
            for mode in known:
                followers |= _follow(mode, u, value)
            active[followers], value[followers] = False, -np.inf
    return Peaks(u, roots, value, settled)


def _local_quadratic(rise: Array, size: int) -> tuple[Array, Array, Array]:
    """From the rises on a stencil: the slope and curvature along each principal axis; the axes."""
    i, j = np.tril_indices(size, -1)
    up, down, both = np.split(_without_walls(rise), [size, 2 * size], 1)
    hessian = -(up + down)[:, :, None] * np.eye(size)
    hessian[:, i, j] = up[:, i] + up[:, j] - both
    curvature, axes = np.linalg.eigh(np.clip(hessian / _STEP**2, -1e150, 1e150))
    slope = np.clip((up - down) / (2 * _STEP), -1e150, 1e150)[:, None] @ axes
    return slope[:, 0], np.maximum(np.abs(curvature), FLATTEST), axes


def _without_walls(rise: Array) -> Array:
    """With a point of no density taken to be a little lower than any other on its stencil."""
    finite = np.isfinite(rise)
    return np.where(finite, rise, np.where(finite, rise, 0).min(axis=1, keepdims=True) - 1)


def _capped(density: LogDensity, steps: Array) -> Array:
    longest = np.abs(steps * density.logarithmic).max(axis=1, keepdims=True)
    return steps / np.maximum(1, longest / LONGEST_STEP)


def _move_to_best(u: Array, value: Array, climbs: Array, trials: Array, found: Array) -> Array:
    """Move each climb to its highest trial, if that is higher. Returns the gains."""
    gain = np.nan_to_num(found.max(axis=1) - value[climbs], nan=0.0).clip(0)
    best = trials[np.arange(len(climbs)), found.argmax(axis=1)]
    u[climbs[gain > 0]], value[climbs[gain > 0]] = best[gain > 0], found.max(axis=1)[gain > 0]
    return gain


def _follow(mode: Mode, u: Array, value: Array) -> Array:
    """The points within three sds of a mode whose values are as its curvature predicts."""
    fall = np.square(np.linalg.lstsq(mode.root, (u - mode.centre).T)[0]).sum(axis=0) / 2
    return (fall < 4) & (np.abs(mode.value - value - fall) < 0.5 + fall / 3)


def adapt(density: LogDensity, starts: Array, held: Array, sds: Array, steps: int) -> Array:
    """A few rough steps uphill from each start, in every axis but the one that it holds.

    Only the curvature along each axis is used, so a step costs no more than a gradient.
    """
    size, u, value = density.dimension, starts.copy(), density(starts)
    free = np.array([np.delete(np.arange(size), axis) for axis in held])
    stencil = np.eye(size)[free] * sds[free][:, :, None]
    active = np.isfinite(value)
    for _ in range(steps):
        if not (at := np.flatnonzero(active)).size:
            break
        points = u[at, None] + np.concatenate([stencil[at], -stencil[at]], axis=1)
        up, down = np.split(_without_walls(density(points) - value[at, None]), 2, axis=1)
        sizes = np.nan_to_num((up - down) / 2 / np.maximum(np.abs(up + down), 1e-300))
        step = (sizes.clip(-1e6, 1e6)[:, None] @ stencil[at])[:, 0]
        step = np.where(density.logarithmic, step.clip(-LONGEST_STEP, LONGEST_STEP), step)
        trials = u[at, None] + _LENGTHS[1:5, None] * step[:, None]
        before = u[at]
        _move_to_best(u, value, at, trials, density(trials))
        active[at] = (np.abs(u[at] - before) > np.maximum(sds, density.logarithmic / 4)).any(axis=1)
    return u


def _balanced(root: Array) -> Array:
    """The root of the same covariance that stays closest to the original axes."""
    sds = np.linalg.norm(root, axis=1, keepdims=True)
    left, values, _ = np.linalg.svd(root / sds)
    return sds * (left * np.maximum(values, 1e-14)) @ left.T
