"""Finding every mode that matters, without gradients and in any units."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.quadrature.target import Target

MAX_MODES = 24

_STEP = 0.2  # of the finite differences, in sds
_LENGTHS = np.array([0.03, 0.3, 1.0, 2.5, 8.0, 40.0])  # tried along each Newton step
_LADDER = 2.0 ** np.arange(-42, 43)
_NEGLIGIBLE = 15.0  # nats, for a share of the mass or of the variance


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
        offsets = np.concatenate([-_LADDER[::-1], [0], _LADDER])
        points = target.start + offsets[:, None] * np.eye(size)[:, None, :]
        flat = points.reshape(-1, size)
        values = target.log_prior(flat, np.full(len(flat), self.state)).reshape(size, -1)
        self.knots, self.levels, self.width = [], [], np.empty(size)
        for axis, heights in enumerate(values):
            within = np.abs(offsets) <= (32 if target.logarithmic[axis] else np.inf)
            x, heights = offsets[within], heights[within]
            drop = np.nan_to_num(heights.max() - heights, nan=0.0)
            wide = np.abs(x[drop < 2]).max()
            self.width[axis] = min(wide, 1.0) if target.logarithmic[axis] else wide
            # Scans are spread by a flattened prior, and evenly if there is none.
            mass = np.exp(-np.minimum(drop[1:], drop[:-1]) / 2) * np.diff(x)
            if wide == _LADDER[-1]:
                self.width[axis], mass = 1.0, np.ones(len(mass))
            levels = np.concatenate([[0], np.cumsum(mass)])
            self.knots.append(target.start[axis] + x)
            self.levels.append(levels / levels[-1])
        self.width = np.maximum(self.width, 1e-9 * np.abs(target.start))

    def spread(self, axis: int, fractions: Array) -> Array:
        """Positions along an axis, at some fractions of the flattened prior."""
        return np.interp(fractions, self.levels[axis], self.knots[axis])


def climb(target: Target, starts: Array, basis: Array) -> list[Mode]:
    """Newton's method from several points at once, on stencils that learn the scale."""
    size = target.dimension
    eye, (i, j) = np.eye(size), np.tril_indices(size, -1)
    stencil = _STEP * np.concatenate([eye, -eye, eye[i] + eye[j]])
    u, height = starts.copy(), target(starts)
    bases = np.tile(basis, (len(u), 1, 1))
    roots, settled = bases.copy(), np.zeros(len(u), bool)
    active = np.isfinite(height)
    for _ in range(120):
        if not (at := np.flatnonzero(active)).size:
            break
        rise = target(u[at, None] + stencil @ bases[at].mT) - height[at, None]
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
            values = target(trials, quick=True)
            gain[moving] = np.maximum(values.max(axis=1) - height[k], 0)
            better = gain[moving] > 0
            u[k[better]] = trials[np.arange(len(k)), values.argmax(axis=1)][better]
            height[k] = np.maximum(height[k], values.max(axis=1))
        settled[at] = steady & (gain < 0.02)
        active[at] = ~settled[at] & (np.abs(u[at] * target.logarithmic).max(axis=1) < 200)
        _drop_followers(u, height, roots, active)
    return [
        Mode(u[k], _balanced(roots[k]), height[k], settled[k])
        for k in np.argsort(-height)
        if np.isfinite(height[k]) and np.linalg.norm(roots[k], axis=1).min() > 0
    ]


def _drop_followers(u: Array, height: Array, roots: Array, active: Array) -> None:
    """Stop the climbs that have come within reach of the best one."""
    if len(u) > 1:
        best = height.argmax()
        offsets = np.linalg.lstsq(roots[best], (u - u[best]).T)[0]
        near = (np.square(offsets).sum(axis=0) < 0.5) & (height > height[best] - 1)
        near[best] = False
        active[near], height[near] = False, -np.inf


def _balanced(root: Array) -> Array:
    """The root of the same covariance that stays closest to the original axes."""
    sds = np.linalg.norm(root, axis=1, keepdims=True)
    left, values, _ = np.linalg.svd(root / sds)
    return sds * (left * np.maximum(values, 1e-14)) @ left.T


def find_modes(target: Target, prior: PriorRange) -> list[Mode]:
    """The modes with mass, heaviest first; none if the density is nowhere finite."""
    size = target.dimension
    per_climb = 8 * (size + 3) * (size + 4) // 2
    scales = target.only_scales
    extra = target.affordable(0.005 if scales else 0.5, 0, 12 * per_climb) // per_climb
    extra = min(extra, 3 * (size - 1)) if scales else max(extra, 2)
    fractions = np.random.default_rng(0).uniform(0.05, 0.95, (size, 512))
    spread = np.stack([prior.spread(axis, fractions[axis]) for axis in range(size)], 1)
    basis = np.diag(prior.width / 2)
    modes = climb(target, np.vstack([target.start, spread[:extra]]), basis)
    if not modes:
        modes = climb(target, spread[np.argsort(-target(spread))[:4]], basis)
    scanned: list[Mode] = []
    while modes and modes[0].settled and len(scanned) < 4:
        modes = _distinct(target, modes)
        if any(seen.distance(modes[0].centre[None]) < 1 for seen in scanned):
            break
        scanned.append(best := modes[0])
        if len(starts := _other_peaks(target, prior, best)):
            modes = sorted(modes + climb(target, starts, best.root), key=lambda m: -m.height)
    return _distinct(target, modes) if modes and modes[0].settled else modes[:1]


def _other_peaks(target: Target, prior: PriorRange, mode: Mode) -> Array:
    """Local maxima on the axes through a mode, scanned more finely where it is rough."""
    size = target.dimension
    if target.only_scales:
        count = target.affordable(0.002 / size, 6, 48)
    else:
        count = target.affordable(0.1 / size, 24, 1024)
    finest = target.affordable(20, 2048, 2**17)
    sds = np.linalg.norm(mode.root, axis=1)
    axes, found = list(range(size)), []
    while axes:
        lines = []
        for axis in axes:
            centre = mode.centre[axis]
            rungs: Any = np.geomspace(8 * sds[axis], 16, 3) if target.logarithmic[axis] else []
            if not target.only_scales:
                rungs = [*rungs, *sds[axis] * 2.0 ** np.arange(1, 8), abs(2 * centre)]
            around = centre + np.concatenate([np.negative(rungs), [0], rungs])
            across = prior.spread(axis, (np.arange(count) + 0.5) / count)
            lines.append(np.tile(mode.centre, (len(around) + count, 1)))
            lines[-1][:, axis] = np.sort(np.concatenate([around, across]))
        heights = np.split(target(np.vstack(lines), quick=True), np.cumsum([len(x) for x in lines]))
        rough = []
        for axis, line, height in zip(axes, lines, heights, strict=False):
            peaks = _peaks(height)
            if len(peaks) > max(3, count / 12):
                rough.append(axis)
                continue
            peaks = peaks[mode.distance(line[peaks]) > 1]
            reach = height[peaks] + 2 * np.log1p(mode.distance(line[peaks]))
            found += list(zip(reach, line[peaks], strict=True))
        axes, count = rough, 4 * count
        if axes and count > finest:
            raise _too_many(target, axes)
    found.sort(key=lambda pair: -pair[0])
    close = sum(reach > mode.height - _NEGLIGIBLE - 3 for reach, _ in found)
    # A low peak on a line may lead to a high one off it.
    low = [pair for pair in found[close:] if pair[0] > mode.height - 200 or not target.only_scales]
    return np.array([point for _, point in found[: min(close, 4 * MAX_MODES)] + low[:3]])


def _peaks(height: Array) -> Array:
    """Interior or end points that stand above both neighbours by more than noise."""
    padded = np.concatenate([[-np.inf], height, [-np.inf]])
    lower, higher = np.minimum(padded[:-2], padded[2:]), np.maximum(padded[:-2], padded[2:])
    noise = 1e-4 + 1e-6 * (height.max() - height)
    inside = np.isfinite(lower) | (height > higher + noise)
    return np.flatnonzero((height >= higher) & (height > lower + noise) & inside)


def _distinct(target: Target, modes: list[Mode]) -> list[Mode]:
    """Drop repeats, shoulders of another mode, and modes too light to matter."""
    kept = modes[:1]
    for mode in modes[1:]:
        distances = [float(other.distance(mode.centre[None])[0]) for other in kept]
        reach = mode.log_mass + 2 * np.log1p(distances[0])
        if min(distances) < 1 or reach < modes[0].log_mass - _NEGLIGIBLE:
            continue
        nearest = kept[int(np.argmin(distances))]
        path = np.linspace(nearest.centre, mode.centre, 9)[1:-1]
        if target(path).min() < mode.height - 1:
            kept.append(mode)
        if len(kept) > MAX_MODES:
            scatter = np.ptp([m.centre for m in kept], axis=0)
            raise _too_many(target, [int(np.argmax(scatter / np.diag(mode.root)))])
    return kept


def _too_many(target: Target, axes: list[int]) -> AccuracyError:
    names = quoted(target.names[axis] for axis in axes)
    return AccuracyError(
        f"The posterior of {names} has too many separate peaks to integrate reliably. "
        "Narrow its prior to the range that is plausible, or fix it with pm.do."
    )
