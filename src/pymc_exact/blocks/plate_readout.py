"""Scalars that each belong to one copy of a plate, with that copy's own scalars integrated out."""

from collections.abc import Callable

import numpy as np

from pymc_exact.blocks.families import LOGNORMAL, NORMAL
from pymc_exact.blocks.plate import Plate, WeightedNodes
from pymc_exact.blocks.readout import Reader, Readout
from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.quadrature.copies import BLUR
from pymc_exact.quadrature.moments import Divergent
from pymc_exact.utils.arrays import Array, log_sum

_LOST = 1e-4  # the weight of nodes that may be without a value
_ROUNDING = 1e-6  # the relative error allowed in a variance
_WIDEST_LEVEL = 12  # whose rule reaches as far as double precision does
_DIVERGING = 0.02  # the boundary's share of a moment there, past which it does not exist


class PlateReader:
    """Arrays have the axes (scalars, θ, components, points)."""

    def __init__(self, readout: Readout, plate: Plate, owner: Array) -> None:
        """`owner` is each scalar's copy, by its position on the plate."""
        used, self.owner = np.unique(owner, return_inverse=True)
        self.plate = plate.only(used)
        self.reader = Reader(readout, self.plate.block)
        self.size, self.family = readout.size, readout.family

    def take(self, rows: Array) -> PlateReader:
        """Some of the scalars."""
        if len(rows) == self.size:
            return self
        return PlateReader(self.reader.readout.take(rows), self.plate, self.owner[rows])

    def reduced[R](
        self, theta: Array, level: int, reduce: Callable[[WeightedNodes, Array, list[Array]], R]
    ) -> list[R]:
        """For batches of θ: `reduce(the nodes, each scalar's weights, its family's parameters)`."""
        plate = self.plate

        def batch(at: slice) -> R:
            found = plate.nodes_at(theta[at], level)
            given, state = plate.problems(theta[at], plate.components)
            points = plate.points(given, found.u.reshape(len(given), *found.u.shape[2:]), state)
            weight = np.moveaxis(found.weight, -1, 0)[self.owner]
            parameters = self.reader(points, np.full(len(points), _ROUNDING))
            return reduce(found, weight, [values.reshape(weight.shape) for values in parameters])

        return plate.in_batches(batch, len(theta), level, self.size)

    def _moments(self, theta: Array, level: int) -> Array:
        """The mean, the variance, and the boundary's shares of the upper, lower and square."""

        def reduce(found: WeightedNodes, weight: Array, parameters: list[Array]) -> Array:
            means, variances = (
                np.where(weight > 0, v, 0) for v in self.family.moments(*parameters)
            )
            mean = np.vecdot(weight, means).sum(axis=2)
            squares = weight * (np.square(means - mean[..., None, None]) + variances)
            if len(theta) > 1:
                return np.stack([mean, squares.sum(axis=(2, 3))])
            halves = [
                weight * (np.maximum(sign * means, 0) + np.sqrt(variances)) for sign in (1, -1)
            ]
            whole = [both := halves[0] + halves[1], both, squares]
            shares = [
                (part @ found.rule.boundary).sum(axis=2) / (total.sum(axis=(2, 3)) + 1e-300)
                for part, total in zip([*halves, squares], whole, strict=True)
            ]
            return np.stack([mean, squares.sum(axis=(2, 3)), *shares])

        return np.concatenate(self.reduced(theta, level, reduce), axis=2)

    def settled(self, centre: Array, tolerance: float) -> tuple[int, Divergent, float]:
        """At one θ: the level that meets a tolerance, the infinite moments, and the error."""
        plate, theta = self.plate, centre[None]
        before, widest = (
            self._moments(theta, plate.coarse_level)[..., 0],
            plate.finest(_WIDEST_LEVEL),
        )
        divergent = np.zeros((3, self.size), bool)
        if not (before[2:] < tolerance / 10).all():
            divergent = ~(self._moments(theta, widest)[2:, :, 0] < _DIVERGING)
            divergent[2] |= divergent.any(axis=0)
        for level in range(plate.coarse_level, max(widest, plate.level + 1)):
            after = self._moments(theta, level + 1)[..., 0]
            sds = np.sqrt([before[1], after[1]])
            unit = (
                np.where(divergent[2], np.abs(after[0]), sds[1]) + 1e-10 * np.abs(after[0]) + 1e-300
            )
            gaps = np.where(divergent[:2].any(axis=0), 0, np.abs(after[0] - before[0]))
            gaps = np.maximum(gaps, np.where(divergent[2], 0, np.abs(sds[1] - sds[0]))) / unit
            if (error := 2 * float(gaps.max(initial=0))) <= tolerance:
                return level, divergent, error
            before = after
        raise AccuracyError(
            f"The moments that depend on {quoted(plate.axes.names.ravel())} lie too far out to be "
            "integrated in some groups. Narrow its prior, or use quantiles."
        )

    def moments(self, theta: Array, level: int) -> tuple[Array, Array]:
        """Means and variances given θ, (scalars, nodes)."""
        means, variances, *_ = self._moments(theta, level)
        return means, variances

    def components(self, theta: Array, level: int) -> list[Array]:
        """Weights and parameters of a smooth mixture given θ, each (scalars, θ, components)."""
        blurs = self.family in (NORMAL, LOGNORMAL) and (
            self.reader.random or self.reader.table.is_continuous
        )

        def reduce(found: WeightedNodes, weight: Array, parameters: list[Array]) -> Array:
            if blurs:
                means, variances = parameters
                slopes, bends = found.rule.differences(means)
                bends = np.where(bends**2 < slopes, bends, 0)
                # Nodes that are less than an sd apart already make a smooth whole.
                apart = np.nansum(weight * (slopes - variances), axis=(2, 3), keepdims=True) > 0
                widened = variances + BLUR**2 / 2 * found.rule.differences(variances)[1]
                parameters = [
                    np.where(apart, means + BLUR**2 / 2 * bends, means),
                    np.where(apart, widened.clip(0) + BLUR**2 * slopes, variances),
                ]
                weight = np.where(apart, found.rule.sharpened(weight), weight)
            out = np.stack([weight, *parameters]).reshape(-1, *weight.shape[:2], weight[0, 0].size)
            # A node with no weight may have overflowed, so it takes the place of the heaviest.
            idle = ~(out[0] > 1e-12) | ~np.isfinite(out).all(axis=0)
            out[0][idle] = 0
            heaviest = np.take_along_axis(out, out[0].argmax(axis=-1)[None, ..., None], axis=-1)
            out[1:] = np.where(idle, heaviest[1:], out[1:])
            out[0] /= out[0].sum(axis=-1, keepdims=True)
            return out

        return list(np.concatenate(self.reduced(theta, level, reduce), axis=2))

    def _left_out(self, theta: Array, level: int) -> Array:
        def reduce(found: WeightedNodes, weight: Array, parameters: list[Array]) -> Array:
            without, within = self.family.moments(*parameters)
            log_weight = np.moveaxis(found.log_weight - found.log_total[:, None, None], -1, 0)[
                self.owner
            ]
            lost = (np.isnan(without) * weight).sum(axis=(2, 3)) > _LOST
            terms = [np.nan_to_num(log_weight + t, nan=-np.inf) for t in (-without, within)]
            totals = [log_sum(t.reshape(*t.shape[:2], -1), 2) for t in terms]
            shares = np.exp(terms[0] - totals[0][..., None, None]).sum(axis=2)
            error = (
                shares @ found.rule.boundary
                + np.abs(shares @ found.rule.alternating.T).max(axis=-1, initial=0) ** 2
            )
            return np.stack([-totals[0], totals[1], np.where(lost, np.inf, error)])

        return np.concatenate(self.reduced(theta, level, reduce), axis=2)

    def left_out(self, theta: Array, tolerance: float) -> tuple[Array, Array]:
        """For the family `LEFT_OUT`: log densities without and with each observation's own data.

        Without it a copy's posterior is wider, so its rule is refined until it covers that too.
        The first is NaN where no rule does.
        """
        out, todo, level = (
            np.full((2, self.size, len(theta)), np.nan),
            np.arange(self.size),
            self.plate.coarse_level + 1,
        )
        while len(todo) and level <= _WIDEST_LEVEL and self.plate.rule(level):
            *found, error = self.take(todo)._left_out(theta, level)
            sure = error <= tolerance / 3
            out[0, todo] = np.where(sure, found[0], out[0, todo])
            out[1, todo] = found[1]
            todo, level = todo[np.isnan(out[0, todo]).any(axis=1)], level + 2
        return out[0], out[1]
