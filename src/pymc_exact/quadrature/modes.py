"""Finding every mode that matters."""

import itertools
from typing import Any

import numpy as np

from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.quadrature.search import Mode, PriorRange, climb
from pymc_exact.quadrature.target import Target

MAX_MODES = 24

_NEGLIGIBLE = 15.0  # nats, for a share of the mass or of the variance


def find_modes(target: Target, prior: PriorRange) -> list[Mode]:
    """The modes with mass, highest first; none if the density is nowhere finite.

    Every mode found is a base for finding more, until none is left unexplored.
    """
    size, scales = target.dimension, target.only_scales
    per_climb = 4 * (size + 3) * (size + 4)
    extra = target.affordable(0.005 if scales else 0.5, 0, 16 * per_climb) // per_climb
    extra = min(extra, 3 * (size - 1)) if scales else max(extra, 2)
    fractions = np.random.default_rng(0).uniform(0.05, 0.95, (size, 512))
    spread = np.stack([prior.spread(axis, fractions[axis]) for axis in range(size)], 1)
    basis = np.diag(prior.width / 2)
    modes = climb(target, np.vstack([target.start, spread[:extra]]), basis)
    if not modes:
        modes = climb(target, spread[np.argsort(-target(spread))[:4]], basis)
    explored: list[Mode] = []
    while modes and modes[0].settled:
        modes = _distinct(target, modes)
        if (base := next((m for m in modes if not _near(explored, m.centre)), None)) is None:
            return modes
        if len(explored) > 4 * MAX_MODES:
            raise _too_many(target, list(range(size)))
        starts = [*_along_axes(target, prior, base), *_swapped(target, base)]
        if not explored and target.states > 1:
            starts += _in_each_state(target, base)
        if len(explored) == 1 and size > 1 and not scales:  # two modes suggest more
            starts += list(spread[extra : 5 * extra])
        explored.append(base)
        if starts := [start for start in starts if not _near(modes, start)]:
            modes += climb(target, np.array(starts), base.root)
            modes.sort(key=lambda mode: -mode.height)
    return modes[:1]


def _near(modes: list[Mode], point: Array, sds: float = 1.0) -> bool:
    return any(mode.distance(point[None])[0] < sds for mode in modes)


def _swapped(target: Target, mode: Mode) -> list[Array]:
    """The mode with two labels exchanged, in one variable or in all of its size."""
    names, points = np.array(target.names), []
    variables = [np.flatnonzero(names == name) for name in dict.fromkeys(target.names)]
    for length in {len(axes) for axes in variables if len(axes) > 1}:
        alike = [axes for axes in variables if len(axes) == length]
        for group, pair in itertools.product(
            [alike, *([axes] for axes in alike if alike[1:])],
            itertools.combinations(range(length), 2),
        ):
            points.append(mode.centre.copy())
            for axes in group:
                points[-1][axes[list(pair)]] = mode.centre[axes[list(pair[::-1])]]
    if not points:
        return []
    # Only a swap that leaves the density almost as it was, or far from the mode, is news.
    heights, distances = target(np.array(points), quick=True), mode.distance(np.array(points))
    surprise = np.where(distances > 3, heights - mode.height + np.minimum(distances**2 / 8, 40), -1)
    return [points[k] for k in np.argsort(-surprise)[:6] if surprise[k] > 0]


def _in_each_state(target: Target, mode: Mode) -> list[Array]:
    """The peaks of those discrete states that have mass somewhere else."""
    states = np.arange(target.states)
    peaks = climb(target, np.tile(mode.centre, (len(states), 1)), mode.root, states)
    apart = [mode]
    for peak in peaks:
        if _matters(peak, mode) and not _near(apart, peak.centre, 3) and len(apart) < 4 * MAX_MODES:
            apart.append(peak)
    return [peak.centre for peak in apart[1:]]


def _matters(mode: Mode, best: Mode) -> bool:
    reach = mode.log_mass + 2 * np.log1p(best.distance(mode.centre[None])[0])
    return bool(reach > best.log_mass - _NEGLIGIBLE)


def _along_axes(target: Target, prior: PriorRange, mode: Mode) -> list[Array]:
    """Local maxima on the axes through a mode, scanned more finely where it is rough."""
    size = target.dimension
    if target.only_scales:
        count = target.affordable(0.002 / size, 4, 48)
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
            peaks = peaks[height[peaks] > mode.height - 1e7]  # lower ones are rounding noise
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
    return [point for _, point in found[: min(close, 4 * MAX_MODES)] + low[:3]]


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
        if min(distances) < 1 or not _matters(mode, modes[0]):
            continue
        nearest = kept[int(np.argmin(distances))]
        path = np.linspace(nearest.centre, mode.centre, 9)[1:-1]
        # A spike on a broad mode has no dip before it, but is too narrow to be a shoulder.
        if (
            target(path).min() < mode.height - 1
            or abs(np.linalg.slogdet(np.linalg.solve(nearest.root, mode.root))[1]) > 3
        ):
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
