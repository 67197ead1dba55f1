"""Choosing each copy's rule: finding its modes, and measuring how fine a rule it needs.

Copies with like needs are then put on a plate together, so that an odd one slows no other.
"""

import numpy as np

from pymc_exact.blocks.plate import Plate
from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.quadrature.copies import Laplace
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

MAX_MODES = 6

_NEGLIGIBLE = 20.0  # nats below a copy's main mode
_SAME_MODE = 2.0  # sds within which two climbs have found the same one
_LADDER = 2.0 ** np.arange(1, 14.5, 0.5)  # in sds, from a mode along each axis
_FARTHEST = 24.0  # on a logarithmic axis
_DISPLACEMENT = 4.0  # of the starts on either side of a mode, on a logarithmic axis
_LOWEST_LEVEL, _HIGHEST_LEVEL = -1, 14
_OWN_ERROR = 1e-3  # of one copy's integral, which is enough for its own distribution
_ROUNDING = 1e-13  # relative to a log density, below which two levels cannot be told apart
_LARGEST_PLATE = 2_000  # copies under shared hyperparameters, so that their marginals fit in memory
_OVERHEAD = 3_000  # nodes times copies that cost as much as having one more plate


class UnresolvedError(AccuracyError):
    """Some copies cannot be integrated by a plate's rules."""

    def __init__(self, plate: Plate, copies: Array, why: str) -> None:
        self.coordinates = plate.local[copies].ravel()
        names = quoted(plate.axes.names[copies].ravel())
        super().__init__(
            f"In {len(copies):,} of its groups, the posterior of {names} {why}, so it cannot be "
            "integrated. Give it a smooth, proper prior that is narrower, or use pm.sample."
        )


def calibrated(plate: Plate, probes: Array, allowed: float) -> list[Plate]:
    """Plates that integrate each copy to `allowed` nats at these values of θ."""
    plates = []
    for chunk in np.array_split(
        np.arange(len(plate)), -(-len(plate) // _LARGEST_PLATE) if probes.size else 1
    ):
        some = plate.only(chunk)
        seeds, counts = _modes(some, probes)
        for count in np.unique(counts):
            own = _flat(seeds[:, :count])
            plates += _by_level(
                some.changed(seeds=own).only(np.flatnonzero(counts == count)), probes, allowed
            )
    return plates


def _flat(seeds: Laplace) -> Laplace:
    """(states, modes, copies) as (components, copies)."""
    return seeds.map(lambda a, _: a.reshape(len(a) * a.shape[1], *a.shape[2:]))


def _located(plate: Plate, probes: Array, seeds: Laplace) -> Laplace:
    """(probes, states, modes, copies), from seeds (states, modes, copies)."""
    found = parallel.run(lambda probe: plate.located(probe[None], _flat(seeds)), list(probes))
    return _joined(found, 0).map(
        lambda a, _: a.reshape(len(probes), *seeds.value.shape[:2], *a.shape[2:])
    )


def _joined(parts: list[Laplace], axis: int) -> Laplace:
    columns = zip(*((part.centre, part.root, part.value) for part in parts), strict=True)
    return Laplace(*(np.concatenate(column, axis) for column in columns))


def _modes(plate: Plate, probes: Array) -> tuple[Laplace, Array]:
    """Seeds (states, modes, copies) that lead to each mode with mass, and how many are needed."""
    size, shape = plate.dimension, (len(plate.states), 1, len(plate))
    start = np.broadcast_to(plate.axes.start[:, :size], (*shape, size))
    seeds = Laplace(start, np.broadcast_to(np.eye(size) / 2, (*shape, size, size)), np.zeros(shape))
    counts = np.ones(len(plate), int)
    if not size:
        return seeds, counts
    seeds = _located(plate, probes[:1], seeds)[0]
    known = _located(plate, probes, seeds)
    rivals = _joined(
        [_rivals(plate, probe[None], known[k], start) for k, probe in enumerate(probes)], 0
    )
    mass = np.nan_to_num(rivals.value + rivals.log_volume, nan=-np.inf)
    best = np.fmax(mass.max(axis=(1, 2)), (known.value + known.log_volume).max(axis=(1, 2)))
    fresh = mass > best[:, None, None] - _NEGLIGIBLE
    while True:
        fresh &= ~(known.squared_distance(rivals.centre[:, :, None]) < _SAME_MODE**2).any(axis=2)
        if not (unmet := fresh.any(axis=(0, 1, 2))).any():
            return seeds, counts
        if counts.max() == MAX_MODES:
            raise UnresolvedError(plate, np.flatnonzero(unmet), "has too many separate peaks")
        # Each state takes its heaviest fresh rival, or else repeats its first seed.
        score = np.moveaxis(np.where(fresh, mass - best[:, None, None], -np.inf), 0, 1)
        probe, which = np.divmod(
            score.reshape(shape[0], -1, shape[2]).argmax(axis=1), mass.shape[2]
        )
        at = probe, np.arange(shape[0])[:, None], which, np.arange(shape[2])
        new, taken = rivals[at], fresh[at]
        for own, first in zip(
            (new.centre, new.root, new.value), (seeds.centre, seeds.root, seeds.value), strict=True
        ):
            own[~taken] = first[:, 0][~taken]
        fresh[at], counts = False, counts + unmet
        seeds, known = _joined([seeds, new[:, None]], 1), _located(plate, probes, new[:, None])


def _rivals(plate: Plate, theta: Array, known: Laplace, start: Array) -> Laplace:
    """The modes reached from far out on each axis, and from the summits of a scan along it."""
    size, states = plate.dimension, len(plate.states)
    given, state = plate.problems(theta, states)
    sds, centre = np.linalg.norm(known.root, axis=-1), known.centre
    starts = [start, 2 * start - centre]
    for axis in range(size):
        unit, logarithmic = np.eye(size)[axis], plate.logarithmic[:, axis, None]
        for sign in (1, -1):
            steps = sds[..., axis, None] * np.append(0, _LADDER)[:, None, None]
            ladder = centre + sign * np.where(logarithmic, steps.clip(max=_FARTHEST), steps) * unit
            values = plate.evaluate(given, ladder, state)[0]
            summits = np.where(np.diff(values, axis=1) > 0, values[:, 1:], -np.inf)
            far = np.where(logarithmic, _DISPLACEMENT, 8 * sds[..., axis, None]) * sign * unit
            summit = np.take_along_axis(
                ladder, summits.argmax(axis=1)[:, None, :, None] + 1, axis=1
            )
            rises = np.isfinite(summits).any(axis=1)[:, None, :, None]
            # On one axis, the scan has seen all that a climb from far out would.
            starts.append(np.where(rises, summit, centre + far * (size > 1)))
    centres = np.concatenate(starts, axis=1)
    roots = np.broadcast_to(known.root, (*centres.shape, size))
    return _located(plate, theta, Laplace(centres, roots, np.zeros(centres.shape[:-1])))


def _by_level(plate: Plate, probes: Array, allowed: float) -> list[Plate]:
    """Refine each copy's rule until the next level changes its integral by little enough."""
    assert plate.seeds
    levels, coarse, errors = np.zeros((3, len(plate)))
    todo, some, modes = np.arange(len(plate)), plate, plate.located(probes, plate.seeds)
    unsure, coarse[:] = np.ones(len(plate), bool), np.nan

    def totals(level: int) -> Array:
        def batch(at: slice) -> Array:
            found = some.nodes_at(probes[at], level, modes[at])
            return np.stack([found.log_total, found.error, found.loss])

        return np.concatenate(some.in_batches(batch, len(probes), level), axis=1)

    before = totals(_LOWEST_LEVEL)
    for level in range(_LOWEST_LEVEL, _HIGHEST_LEVEL):
        if not plate.rule(level + 1):
            break
        after = totals(level + 1)
        gap = 1.5 * np.abs(after[0] - before[0])
        gap = np.where((after[0] == before[0]) & bool(probes.size), 0, gap)  # an impossible θ
        floor = _ROUNDING * np.abs(np.nan_to_num(after[0], neginf=0)) + after[2]
        settled = (before[1] < _OWN_ERROR).all(axis=0)  # two levels may agree by luck
        enough = unsure & settled & (gap <= allowed + floor).all(axis=0)
        first = unsure & settled & (gap <= _OWN_ERROR + floor).all(axis=0) & np.isnan(coarse[todo])
        coarse[todo[first]] = level
        levels[todo[enough]], errors[todo[enough]] = level, gap.max(axis=0)[enough]
        unsure, before = unsure & ~enough, after
        if not unsure.any():
            return _grouped(plate, levels.astype(int), np.fmin(coarse, levels), errors)
        if 2 * unsure.sum() <= len(unsure):
            kept = np.flatnonzero(unsure)
            todo, some, modes, before = (
                todo[kept],
                some.only(kept),
                modes[:, :, kept],
                before[..., kept],
            )
            unsure = unsure[kept]
    raise UnresolvedError(plate, todo[unsure], "is improper, too wide or too rough")


def _grouped(plate: Plate, levels: Array, coarse: Array, errors: Array) -> list[Plate]:
    """One plate for each level, except where joining a finer one wastes less than it saves."""
    groups: list[list[int]] = []
    for level in np.unique(levels)[::-1].tolist():
        nodes = [len(plate.rule(k) or ()) for k in (groups[-1][0] if groups else level, level)]
        if groups and (levels == level).sum() * (nodes[0] - nodes[1]) < _OVERHEAD:
            groups[-1].append(level)
        else:
            groups.append([level])
    plates = []
    for group in groups:
        kept = np.flatnonzero(np.isin(levels, group))
        changes = {
            "level": group[0],
            "coarse_level": int(coarse[kept].max()),
            "error": errors[kept].sum(),
        }
        plates.append(plate.only(kept).changed(**changes))
    return plates
