"""The accuracy that is promised, and judging a grid's error from how its estimates move."""

import itertools

import numpy as np

GRID_AXES = 3  # past which a grid that follows the mass has too many nodes
FINE_TOLERANCE, COARSE_TOLERANCE = 1e-3, 1e-2

_RESOLVED_FALL = 4  # the least by which a grid's error falls from one to the next, once resolved
_FASTEST_FALL = 20  # and the most that is believed
_SHARED_FALL = 3  # with several modes, since each grid is coarse where it meets another's
_HERMITE_REACH = 30  # tolerances: a first gap that more Gauss-Hermite nodes may still close


def default_tolerance(dimension: int) -> float:
    """The promised accuracy, in posterior sds and in nats."""
    return FINE_TOLERANCE if dimension <= GRID_AXES else COARSE_TOLERANCE


def _quickening(gaps: list[float]) -> bool:
    """Whether the last few gaps fall as fast as they should for a resolved density."""
    recent = gaps[-3:]
    return all(b < a / _RESOLVED_FALL for a, b in itertools.pairwise(recent))


def grid_error(gaps: list[float], grows: bool, smooth: bool, alone: bool) -> float:
    """The error of a grid, from how far it and its forerunners each moved."""
    if not smooth:  # across a kink, two grids may agree by luck
        return 2 * max(gaps[-2:]) if gaps[1:] else np.inf
    if not grows:
        return 2 * gaps[-1]
    if not gaps[1:]:
        return _RESOLVED_FALL * gaps[-1]
    # A thin arm that the nodes keep missing shows as slow or erratic progress.
    if _quickening(gaps):
        return max(gaps[-1], gaps[-2] / (_FASTEST_FALL if alone else _SHARED_FALL))
    return 2 * max(gaps[-2:])


def promising(gaps: list[float], grows: bool, tolerance: float) -> bool:
    """Whether to go on with a family, when there is another to try."""
    if grows:
        return gaps[-1] < 2 * tolerance or (
            _quickening(gaps) and gaps[-1] < _FASTEST_FALL**2 * tolerance
        )
    return gaps[-1] < _HERMITE_REACH * tolerance / len(gaps) ** 2
