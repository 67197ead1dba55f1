"""Where a density ends abruptly: at a true wall, or only where the arithmetic fails."""

import itertools
from collections.abc import Sequence

import numpy as np

from pymc_exact.errors import AccuracyError
from pymc_exact.quadrature.newton import Mode
from pymc_exact.quadrature.types import LogDensity, Nodes
from pymc_exact.utils.arrays import Array

_NEAREST = 6  # points without density that are followed back towards the mode
_RUNGS = 16
_FAR_OUT = 12.0  # on a logarithmic axis, from the start
_ROUNDS = 3  # of dividing by `_RUNGS`, after which the two sides of a wall are alike
_NEGLIGIBLE = 12.0  # nats below the mode, past which a wall hides nothing that matters


def cliffs(density: LogDensity, mode: Mode, nodes: Nodes) -> tuple[Array, Array]:
    """Pairs of points just inside and just outside each wall that has mass against it."""
    outside = (
        np.zeros((0, density.dimension))
        if nodes.voids is None
        else nodes.voids[:, : density.dimension]
    )
    outside = outside[np.argsort(mode.distance(outside))[:_NEAREST]]
    inside = np.broadcast_to(mode.centre, outside.shape)
    for _ in range(_ROUNDS if len(outside) else 0):
        ladder = np.linspace(inside, outside, _RUNGS + 1, axis=1)
        values = density(ladder)
        rows, last = np.arange(len(ladder)), np.isfinite(values).argmin(axis=1).clip(1) - 1
        matters = values[rows, last] > mode.value - _NEGLIGIBLE
        inside, outside = ladder[rows, last][matters], ladder[rows, last + 1][matters]
        if not matters.any():
            break
    return inside, outside


def _float_errors(density: LogDensity, u: Array) -> tuple[int, bool]:
    """How often the arithmetic overflows or divides by zero at a point; whether it gives NaN."""
    errors: list[str] = []
    states = np.arange(density.states)
    with np.errstate(over="call", divide="call", call=lambda kind, _: errors.append(kind)):
        values = density.evaluate(np.tile(u, (len(states), 1)), states, density.highest)
    return len(errors), not (values < np.inf).all()


def require_known(
    density: LogDensity, modes: Sequence[Mode], nodes: Nodes, tolerance: float
) -> None:
    """Refuse if the posterior has mass against a point where its density could not be computed."""
    centre = modes[0].centre if modes else density.start
    if density.states > 1 and _float_errors(density, centre)[1]:
        raise _undefined("some values of the discrete unknowns")
    for mode in modes:
        for inside, outside in zip(*cliffs(density, mode, nodes), strict=True):
            errors, undefined = _float_errors(density, outside)
            if undefined or errors > _float_errors(density, inside)[0]:
                axis = np.abs((outside - mode.centre) / np.linalg.norm(mode.root, axis=1)).argmax()
                raise _undefined(f"some likely values of '{density.names[axis]}'")
    _require_resolved_tails(density, nodes, tolerance)


def _undefined(where: str) -> AccuracyError:
    return AccuracyError(
        f"The log density overflows, loses its digits or is NaN at {where}, so double precision "
        "cannot tell how much mass lies there. Write it on the log scale, or give a prior "
        "whose support is the range where it is defined."
    )


def _require_resolved_tails(density: LogDensity, nodes: Nodes, tolerance: float) -> None:
    """Refuse if mass runs on, along a logarithmic axis, to where double precision cannot follow."""
    for axis, sign in itertools.product(np.flatnonzero(density.logarithmic), (1, -1)):
        outward = sign * (nodes.u[:, axis] - density.start[axis])
        if nodes.weight @ (outward > _FAR_OUT) < tolerance / 10:
            continue
        order = np.argsort(-outward)
        node = order[[nodes.weight[order].cumsum().searchsorted(tolerance / 10)]]
        beyond = nodes.u[node, : density.dimension] + 2 * sign * np.eye(density.dimension)[axis]
        if not np.isfinite(density.at(beyond, nodes.state[node])):
            raise AccuracyError(
                f"Some of the posterior mass of '{density.names[int(axis)]}' lies closer to "
                "a bound, or further out, than double precision can resolve. Use a "
                "prior that puts less weight there."
            )
