"""Climbing to a mode, without gradients and in any units."""

from dataclasses import dataclass

import numpy as np

from pymc_exact.gaussian.arrays import Array
from pymc_exact.quadrature.target import Target

_STEP = 0.2  # of the finite differences, in sds
_LENGTHS = np.array([0.03, 0.3, 1.0, 2.5, 8.0, 40.0])  # tried along each Newton step
_LADDER = 2.0 ** np.arange(-42, 42.1, 0.25)


@dataclass(frozen=True)
class Mode:
    """A peak, with `root @ root.T` the covariance of its Laplace approximation."""

    centre: Array
    root: Array
    height: float
    settled: bool

    @property
    def log_mass(self) -> float:
        return self.height + np.linalg.slogdet(self.root)[1]

    def distance(self, u: Array) -> Array:
        """In sds, to each of some points."""
        return np.linalg.norm(np.linalg.solve(self.root, (u - self.centre).T), axis=0)


class PriorRange:
    """Where each axis's prior has its mass, from a ladder of steps along it."""

    def __init__(self, target: Target) -> None:
        size = target.dimension
        states = np.arange(target.states)
        starts = np.broadcast_to(target.start, (len(states), size))
        self.state = int(target.log_prior(starts, states).argmax()) if states[-1] else 0
        ladder = _LADDER[:: 4 if target.only_scales else 1]
        offsets = np.concatenate([-ladder[::-1], [0], ladder])
        points = target.start + offsets[:, None] * np.eye(size)[:, None, :]
        flat = points.reshape(-1, size)
        values = target.log_prior(flat, np.full(len(flat), self.state)).reshape(size, -1)
        self.knots, self.levels, self.width = [], [], np.empty(size)
        for axis, heights in enumerate(values):
            within = np.abs(offsets) <= (32 if target.logarithmic[axis] else np.inf)
            x, heights = offsets[within], heights[within]
            drop = np.nan_to_num(heights.max() - heights, nan=0.0, posinf=np.inf)
            wide = np.abs(x[drop < 2]).max()
            self.width[axis] = min(wide, 1.0) if target.logarithmic[axis] else wide
            # Scans are spread by a flattened prior, and evenly if there is none.
            mass = np.exp(-np.minimum(drop[1:], drop[:-1]) / 2) * np.diff(x)
            # A gap in the support may have more support beyond it.
            span = 8 * np.abs(x[drop < 20]).max()
            mass += (
                (not target.logarithmic[axis])
                * np.where(np.isinf(drop[1:] + drop[:-1]) & (np.abs(x[1:]) < span), 0.2, 0)
                * np.diff(x)
            )
            if wide == _LADDER[-1]:
                self.width[axis], mass = 1.0, np.ones(len(mass))
            levels = np.concatenate([[0], np.cumsum(mass)])
            self.knots.append(target.start[axis] + x)
            self.levels.append(levels / levels[-1])
        self.width = np.maximum(self.width, 1e-9 * np.abs(target.start))

    def spread(self, axis: int, fractions: Array) -> Array:
        """Positions along an axis, at some fractions of the flattened prior."""
        return np.interp(fractions, self.levels[axis], self.knots[axis])


def climb(target: Target, starts: Array, basis: Array, states: Array | None = None) -> list[Mode]:
    """Newton's method from several points at once, on stencils that learn the scale.

    With `states`, each climb keeps to one discrete state.
    """

    def heights(climbs: Array, points: Array, quick: bool = False) -> Array:
        if states is None:
            return target(points, quick)
        flat = points.reshape(-1, target.dimension)
        return target.quick(flat, np.repeat(states[climbs], points.shape[1])).reshape(
            points.shape[:2]
        )

    size = target.dimension
    eye, (i, j) = np.eye(size), np.tril_indices(size, -1)
    stencil = _STEP * np.concatenate([eye, -eye, eye[i] + eye[j]])
    u, height = starts.copy(), heights(np.arange(len(starts)), starts[:, None])[:, 0]
    bases = np.tile(basis, (len(u), 1, 1))
    roots, settled = bases.copy(), np.zeros(len(u), bool)
    active = np.isfinite(height)
    for _ in range(120):
        if not (at := np.flatnonzero(active)).size:
            break
        rise = heights(at, u[at, None] + stencil @ bases[at].mT) - height[at, None]
        blocked = ~np.isfinite(rise).all(axis=1)
        floor = np.where(np.isfinite(rise), rise, 0).min(axis=1, keepdims=True) - 1
        up, down, both = np.split(np.where(np.isfinite(rise), rise, floor), [size, 2 * size], 1)
        hessian = -(up + down)[:, :, None] * eye
        hessian[:, i, j] = up[:, i] + up[:, j] - both
        curvature, axes = np.linalg.eigh(np.clip(hessian / _STEP**2, -1e150, 1e150))
        slope = np.clip((up - down) / (2 * _STEP), -1e150, 1e150)[:, None] @ axes
        axes, slope = bases[at] @ axes, slope[:, 0]
        curvature = np.maximum(np.abs(curvature), 1e-2)
        step = (axes @ (slope / curvature)[:, :, None])[:, :, 0]
        promise = (slope**2 / curvature).sum(axis=1) / 2
        roots[at] = axes / np.sqrt(curvature)[:, None]

        # Far from the peak, a stencil of one sd would be lost in rounding.
        unit = np.maximum(1, np.maximum(1e-7 * np.abs(height[at]), 1e-2 * promise))
        change = np.clip(np.sqrt(unit[:, None] / curvature), 1e-3, 4)
        change[blocked] = np.minimum(change[blocked], 0.3)
        reach = np.abs(axes * target.logarithmic[:, None]).max(axis=1)
        change = np.minimum(change, 4 / reach)
        bases[at] = axes * change[:, None]
        steady = ((change > 0.4) & (change < 2.5)).all(axis=1)

        gain = np.zeros(len(at))
        if (moving := np.flatnonzero((promise > 1e-3) | ~steady)).size:
            k, step = at[moving], step[moving]
            step /= np.maximum(1, np.abs(step * target.logarithmic).max(axis=1) / 2)[:, None]
            lengths = _LENGTHS[1:4] if promise.max() < 3 and steady.all() else _LENGTHS
            trials = u[k, None] + lengths[:, None] * step[:, None]
            values = heights(k, trials, quick=True)
            gain[moving] = np.maximum(values.max(axis=1) - height[k], 0)
            better = gain[moving] > 0
            u[k[better]] = trials[np.arange(len(k)), values.argmax(axis=1)][better]
            height[k] = np.maximum(height[k], values.max(axis=1))
        settled[at] = steady & (gain < 0.1)
        active[at] = ~settled[at] & (np.abs(u[at] * target.logarithmic).max(axis=1) < 200)
        if states is None:
            _drop_followers(u, height, roots, active)
    return [
        Mode(u[k], _balanced(roots[k]), height[k], settled[k])
        for k in np.argsort(-height)
        if np.isfinite(height[k]) and np.linalg.norm(roots[k], axis=1).min() > 0
    ]


def _drop_followers(u: Array, height: Array, roots: Array, active: Array) -> None:
    """Stop the climbs that are on the slope of the best one."""
    if len(u) > 1:
        best = height.argmax()
        offsets = np.linalg.lstsq(roots[best], (u - u[best]).T)[0]
        fall = np.square(offsets).sum(axis=0) / 2
        near = (fall < 4) & (np.abs(height[best] - height - fall) < 0.5 + fall / 3)
        near[best] = False
        active[near], height[near] = False, -np.inf


def _balanced(root: Array) -> Array:
    """The root of the same covariance that stays closest to the original axes."""
    sds = np.linalg.norm(root, axis=1, keepdims=True)
    left, values, _ = np.linalg.svd(root / sds)
    return sds * (left * np.maximum(values, 1e-14)) @ left.T
