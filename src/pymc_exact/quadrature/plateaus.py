"""A grid for each mode, such that no mass falls between them.

A mode's long tail may be fewer sds from another mode. It then falls to that mode's share, whose
grid stops at the valley between the two. The grid that does reach it must take it over.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_exact.quadrature.grids import Trapezoid
from pymc_exact.quadrature.profiles import Basin
from pymc_exact.utils.arrays import Array, log_sum

_STRANDED = 3.0  # nats above a grid's depth, by which mass is clear of its ragged edge


class _Heir(Basin):
    """A basin that shares each point only with those whose grids reached it."""

    def __init__(self, own: Basin, basins: Sequence[Basin], grids: Sequence[Trapezoid]) -> None:
        super().__init__(own.density, own.modes, own.which)
        self.others = [pair for pair in zip(basins, grids, strict=True) if pair[0] is not own]

    def log_share(self, u: Array, values: Array) -> Array:
        pulls = self.pulls(u)
        for basin, grid in self.others:
            pulls[basin.which, ~grid.reached(basin.mapping.inverse(u))] = -np.inf
        return pulls[self.which] - log_sum(pulls, 0)


def covering(
    basins: Sequence[Basin], grow: Callable[[Basin, Basin], Trapezoid], depth: float
) -> list[Trapezoid]:
    """`grow(share, basin)` integrates a share of the density, in a basin's coordinates."""
    grids = [grow(basin, basin) for basin in basins]
    if len(basins) == 1:
        return grids
    least = max(grid.rule.log_weight.max() for grid in grids) - depth + _STRANDED
    heirs, stranded = [_Heir(basin, basins, grids) for basin in basins], False
    for basin, heir, rule in zip(basins, heirs, (grid.rule for grid in grids), strict=True):
        gain = heir.log_share(rule.u, rule.log_weight) - basin.log_share(rule.u, rule.log_weight)
        stranded |= bool((rule.log_weight + np.log(np.expm1(gain)) > least).any())
    return list(map(grow, heirs, basins, strict=True)) if stranded else grids
