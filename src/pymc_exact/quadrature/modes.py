"""Finding every mode that matters.

Every mode found is a base for finding more: by rival explanations of the data, by scans along
each axis, by swapped labels and in each discrete state. A start is judged only after climbing.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.quadrature.newton import Mode, PriorRange, adapt, climb
from pymc_exact.quadrature.types import LogDensity, Terrain
from pymc_exact.utils.arrays import Array

MAX_MODES = 24

_NEGLIGIBLE = 15.0  # nats, for a share of the mass or of the variance
_DISPLACEMENT = 4.0  # on a logarithmic axis: a scale 55 times too small, whose misfit is 3,000-fold
_ADAPTING_STEPS = 4
_WAY_BACK = np.array([1, 0.8, 0.6, 0.4, 0.25, 0.12, 0])  # fractions of a displacement
_AT_HOME = 0.4  # on a logarithmic axis; within so small a ratio, no scale can change its role
_SPREAD_POINTS = 512


@dataclass(frozen=True)
class _Effort:
    """How much more to search where nodes are cheap. The rival explanations are always tried."""

    climbing: float
    """Seconds for climbs from points spread over the prior."""
    scanning: float
    """Seconds for the scans along all the axes."""
    scan_points: tuple[int, int]
    """The fewest and the most on one axis."""


_EFFORT = {
    Terrain.SCALES: _Effort(0.003, 0.002, (4, 48)),
    Terrain.SMOOTH: _Effort(0.05, 0.03, (16, 512)),
    Terrain.RUGGED: _Effort(0.5, 0.1, (24, 1024)),
}


@dataclass(frozen=True)
class Returns:
    """Lines that lead back towards a mode, from far out on either side of each axis."""

    points: Array
    """(lines, rungs, axes)."""
    values: Array

    def summits(self, tilt: Array | float = 0.0) -> Array:
        """The rung of each line's first summit, since a higher one beyond may be the known mode."""
        return (np.diff(self.values + tilt, axis=1, append=-np.inf) < 0).argmax(axis=1)


@dataclass(frozen=True)
class Search:
    modes: list[Mode]
    """Those with mass, highest first; none if the density is nowhere finite."""
    returns: list[Returns]


def find_modes(density: LogDensity, prior: PriorRange, first: Mode | None = None) -> Search:
    """`first` is where an earlier climb from the start ended."""
    size, terrain = density.dimension, density.terrain
    per_climb = 4 * (size + 3) * (size + 4)
    most = 3 * (size - 1) if terrain == Terrain.SCALES else 16
    extra = density.affordable(_EFFORT[terrain].climbing, 0, most * per_climb) // per_climb
    extra = max(extra, 2) if terrain == Terrain.RUGGED else extra
    fractions = np.random.default_rng(0).uniform(0.05, 0.95, (size, _SPREAD_POINTS))
    spread = np.stack([prior.spread(axis, fractions[axis]) for axis in range(size)], 1)
    basis = np.diag(prior.width / 2)
    modes = climb(
        density,
        np.vstack([first.centre if first else density.start, spread[:extra]]),
        first.root if first else basis,
    )
    if not modes:
        modes = climb(density, spread[np.argsort(-density(spread))[:4]], basis)
    explored, returns = list[Mode](), list[Returns]()
    while modes and modes[0].settled:
        density = density.knowing(modes[0].value)
        modes = distinct(density, modes)
        if (base := next((m for m in modes if not _near(explored, m.centre)), None)) is None:
            return Search(modes, returns)
        if len(explored) > 4 * MAX_MODES:
            raise _too_many(density, list(range(size)))
        starts = [*_along_axes(density, prior, base), *_swapped(density, base)]
        if size > 1:
            returns.append(_displaced(density, prior, base))
            starts += rival_explanations(density, base, returns[-1])
        if not explored and density.states > 1:
            starts += _in_each_state(density, base)
        if len(explored) == 1 and size > 1 and terrain != Terrain.SCALES:  # two suggest more
            starts += list(spread[extra : extra + 4 * max(extra, 2)])
        explored.append(base)
        if starts := [start for start in starts if not _near(modes, start)]:
            modes += climb(density, np.array(starts), base.root, known=modes)
            modes.sort(key=lambda mode: -mode.value)
    return Search(modes[:1], returns)


def _displaced(density: LogDensity, prior: PriorRange, mode: Mode) -> Returns:
    """Each axis in turn is held far out on either side while the others adapt, and is let back."""
    size, sds = density.dimension, np.linalg.norm(mode.root, axis=1)
    held, signs = np.repeat(np.arange(size), 2), np.tile([-1.0, 1.0], size)
    edges = np.concatenate([prior.spread(axis, np.array([0.02, 0.98])) for axis in range(size)])
    far = np.where(density.logarithmic, _DISPLACEMENT, 8 * sds)[held]
    far = np.maximum(far, signs * (edges - mode.centre[held]))
    offsets = (signs * far)[:, None] * np.eye(size)[held]
    for _ in range(4):  # come nearer while a point is beyond double precision
        if not (lost := np.isinf(density(mode.centre + offsets))).any():
            break
        offsets[lost] /= 2
    stencil = np.where(density.logarithmic, sds.clip(0.1, 0.5), sds)
    adapted = adapt(density, mode.centre + offsets, held, stencil, _ADAPTING_STEPS)
    lines = adapted[:, None] + (_WAY_BACK[:, None] - 1) * offsets[:, None]
    return Returns(lines, density(lines))


def rival_explanations(density: LogDensity, mode: Mode, returns: Returns) -> list[Array]:
    """Starts at which some other hyperparameters explain what one of them does at a mode.

    Two scales can explain the same variation, as signal or as noise, and going from one
    explanation to the other moves both. A displaced axis either returns or finds such a rival.
    """
    held, sds = np.repeat(np.arange(density.dimension), 2), np.linalg.norm(mode.root, axis=1)
    starts = returns.points[np.arange(len(held)), returns.summits()]
    distance = np.abs(starts - mode.centre)[np.arange(len(held)), held]
    away = distance > np.maximum(2 * sds, _AT_HOME * density.logarithmic)[held]
    starts = starts[away & np.isfinite(returns.values).any(axis=1)]
    # Where the way from a start to the mode is concave, it is on that mode's own slope.
    paths = density(mode.centre + np.linspace(0, 1, 6)[:, None] * (starts - mode.centre)[:, None])
    slopes = np.diff(paths, axis=1)
    own = (slopes[:, 0] < 0) & (np.diff(slopes, axis=1) < 0).all(axis=1)
    return list(starts[~own])


def _near(modes: list[Mode], point: Array, sds: float = 1.0) -> bool:
    return any(mode.distance(point[None])[0] < sds for mode in modes)


def _swapped(density: LogDensity, mode: Mode) -> list[Array]:
    """The mode with two labels exchanged, in one variable or in all of its size."""
    names, points = np.array(density.names[: density.dimension]), []
    variables = [np.flatnonzero(names == name) for name in dict.fromkeys(names)]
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
    values, distances = density(np.array(points)), mode.distance(np.array(points))
    surprise = np.where(distances > 3, values - mode.value + np.minimum(distances**2 / 8, 40), -1)
    return [points[k] for k in np.argsort(-surprise)[:6] if surprise[k] > 0]


def _in_each_state(density: LogDensity, mode: Mode) -> list[Array]:
    """The peaks of those discrete states that have mass somewhere else."""
    states = np.arange(density.states)
    peaks = climb(density, np.tile(mode.centre, (len(states), 1)), mode.root, states)
    apart = [mode]
    for peak in peaks:
        if _matters(peak, mode) and not _near(apart, peak.centre, 3) and len(apart) < 4 * MAX_MODES:
            apart.append(peak)
    return [peak.centre for peak in apart[1:]]


def _matters(mode: Mode, best: Mode) -> bool:
    reach = mode.log_mass + 2 * np.log1p(best.distance(mode.centre[None])[0])
    return bool(reach > best.log_mass - _NEGLIGIBLE)


def _along_axes(density: LogDensity, prior: PriorRange, mode: Mode) -> list[Array]:
    """Local maxima on the axes through a mode, scanned more finely where it is rough."""
    size = density.dimension
    effort, scales = _EFFORT[density.terrain], density.terrain == Terrain.SCALES
    count = density.affordable(effort.scanning / size, *effort.scan_points)
    finest = density.affordable(20, 2048, 2**17)
    sds = np.linalg.norm(mode.root, axis=1)
    axes, found = list(range(size)), []
    while axes:
        lines = []
        for axis in axes:
            centre = mode.centre[axis]
            rungs = list(np.geomspace(8 * sds[axis], 16, 3)) if density.logarithmic[axis] else []
            if not scales:
                rungs = [*rungs, *sds[axis] * 2.0 ** np.arange(1, 8), abs(2 * centre)]
            around = centre + np.concatenate([np.negative(rungs), [0], rungs])
            across = prior.spread(axis, (np.arange(count) + 0.5) / count)
            lines.append(np.tile(mode.centre, (len(around) + count, 1)))
            lines[-1][:, axis] = np.sort(np.concatenate([around, across]))
        values = np.split(density(np.vstack(lines)), np.cumsum([len(x) for x in lines]))
        rough = []
        for axis, line, value in zip(axes, lines, values, strict=False):
            peaks = _local_maxima(value)
            peaks = peaks[value[peaks] > mode.value - 1e7]  # lower ones are rounding noise
            if len(peaks) > max(3, count / 12):
                rough.append(axis)
                continue
            peaks = peaks[mode.distance(line[peaks]) > 1]
            reach = value[peaks] + 2 * np.log1p(mode.distance(line[peaks]))
            found += list(zip(reach, line[peaks], strict=True))
        axes, count = rough, 4 * count
        if axes and count > finest:
            raise _too_many(density, axes)
    found.sort(key=lambda pair: -pair[0])
    close = sum(reach > mode.value - _NEGLIGIBLE - 3 for reach, _ in found)
    # A low peak on a line may lead to a high one off it.
    low = [pair for pair in found[close:] if pair[0] > mode.value - 200 or not scales]
    return [point for _, point in found[: min(close, 4 * MAX_MODES)] + low[:3]]


def _local_maxima(value: Array) -> Array:
    """Interior or end points that stand above both neighbours by more than noise."""
    padded = np.concatenate([[-np.inf], value, [-np.inf]])
    lower, higher = np.minimum(padded[:-2], padded[2:]), np.maximum(padded[:-2], padded[2:])
    noise = 1e-4 + 1e-6 * (value.max() - value)
    inside = np.isfinite(lower) | (value > higher + noise)
    return np.flatnonzero((value >= higher) & (value > lower + noise) & inside)


def distinct(density: LogDensity, modes: list[Mode]) -> list[Mode]:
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
            density(path).min() < mode.value - 1
            or abs(np.linalg.slogdet(np.linalg.solve(nearest.root, mode.root))[1]) > 3
        ):
            kept.append(mode)
        if len(kept) > MAX_MODES:
            scatter = np.ptp([m.centre for m in kept], axis=0)
            raise _too_many(density, [int(np.argmax(scatter / np.diag(mode.root)))])
    return kept


def _too_many(density: LogDensity, axes: list[int]) -> AccuracyError:
    names = quoted(density.names[axis] for axis in axes)
    return AccuracyError(
        f"The posterior of {names} has too many separate peaks to integrate reliably. "
        "Narrow its prior to the range that is plausible, or fix it with pm.do."
    )
