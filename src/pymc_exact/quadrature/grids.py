"""Product rules for a few axes, and the smooth density that they stand for."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy.ndimage
from scipy.interpolate import make_interp_spline

from pymc_exact.quadrature.profiles import Basin, SinhMap
from pymc_exact.quadrature.types import LogDensity, Nodes, log_sum
from pymc_exact.utils.arrays import Array

_CLEAR = 6.0  # sds around each state's peak, which must be free of walls
_ALIGNED_STRETCH = 0.3
_LARGEST_BOX = 2**22
_HIGH_PASS = 6  # the order of differences that leave only what alternates from node to node


class Map(Protocol):
    """Coordinates z in which a peak is close to standard normal."""

    def __call__(self, z: Array) -> Array: ...

    def log_jacobian(self, z: Array) -> Array: ...


class TooLargeError(Exception):
    """A grid would need more nodes than it is allowed."""


def mesh(axes: Sequence[Array]) -> Array:
    """All combinations of the axes' values, (*lengths, axes)."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def _resampled(values: Array, matrices: Sequence[Array]) -> Array:
    for matrix in matrices:
        values = np.tensordot(values, matrix, (0, 1))
    return values


class Grid(ABC):
    """A rule for one basin, on a product grid in the coordinates z of a `Map`."""

    mapping: Map
    rule: Nodes
    bounds: list[tuple[float, float]]
    spacing: float

    def placed(self, z: Array, state: int | None) -> Array:
        """Points u in one state, or in any."""
        return self.mapping(z)

    @property
    def misfit(self) -> float:
        """How far the first and second moments of `density` are from the rule's."""
        return 0.0

    @property
    def aliasing(self) -> float:
        """The share of the mass that varies too fast for `density` to follow between nodes."""
        return 0.0

    @abstractmethod
    def density(self, axes: Sequence[Array], state: int | None) -> Array:
        """The density of z, up to a factor, on another grid: in one state, or all."""


class Hermite(Grid):
    """Gauss-Hermite: a few nodes an axis, for a density that is nearly Gaussian."""

    def __init__(self, basin: Basin, count: int) -> None:
        """`count` is for a Gaussian axis. A skewed one gets more."""
        self.mapping, skewed = basin.nearly_gaussian
        rules = [np.polynomial.hermite_e.hermegauss(2 * count + 2 if s else count) for s in skewed]
        self.points = [points for points, _ in rules]
        z = mesh(self.points).reshape(-1, len(rules))
        u = self.mapping(z)
        excess = self.mapping.log_jacobian(z) + np.square(z).sum(axis=1) / 2
        self.excess = basin.by_state(u) + excess[:, None]
        volume = mesh([np.log(weights) for _, weights in rules]).sum(axis=-1).reshape(-1, 1)
        self.rule = Nodes.of_points(u, self.excess + volume, np.inf)
        self._weight = np.exp(log_sum(self.excess + volume, 1) - self.rule.log_total)
        self.bounds, self.spacing = [(-5.6, 5.6)] * len(rules), 0.5

    def density(self, axes: Sequence[Array], state: int | None) -> Array:
        excess = log_sum(self.excess, 1) if state is None else self.excess[:, state]
        # The interpolant is trusted little beyond the nodes, and is held constant further out.
        matrices = []
        for z, at in zip(axes, self.points, strict=True):
            edge = max(at[-1], min(at[-1] + 1, 3.4))
            spline = make_interp_spline(at, np.eye(len(at)), min(len(at) - 1, 3))
            matrices.append(spline(z.clip(-edge, edge)))
        values = (excess - np.median(excess)).clip(-30).reshape([len(at) for at in self.points])
        return np.exp(_resampled(values, matrices) - sum(np.ix_(*[z**2 / 2 for z in axes])))

    @cached_property
    def misfit(self) -> float:
        axes = [np.arange(-5.5, 5.6, 0.5)] * len(self.points)
        nodes = self._weight.reshape([len(at) for at in self.points])
        gaps = _axis_moments(axes, self.density(axes, None)) - _axis_moments(self.points, nodes)
        return float(np.nan_to_num(np.abs(gaps).max(), nan=np.inf))


def _axis_moments(axes: Sequence[Array], weight: Array) -> Array:
    """The means of z and of z² / 2 along each axis."""
    every = set(range(len(axes)))
    margins = [weight.sum(tuple(every - {k})) / weight.sum() for k in range(len(axes))]
    return np.array([[z @ m, z**2 @ m / 2] for z, m in zip(axes, margins, strict=True)])


class Trapezoid(Grid):
    """The trapezoid rule, grown outwards for as long as there is mass."""

    def __init__(
        self, basin: Basin | Aligned, mapping: Map, spacing: float, depth: float, most: int
    ) -> None:
        self.mapping, self.spacing, size = mapping, spacing, basin.density.dimension
        half = int(5.6 / spacing)
        if (2 * half + 1) ** size > 2 * most:
            raise TooLargeError
        low = np.full(size, -half)
        todo = np.linalg.norm(mesh([np.arange(-half, half + 1)] * size), axis=-1) <= half
        heights = np.full(todo.shape, np.nan)
        cells, values = [], []
        stride = 1 if basin.density.affordable(0.01, 0, 10**6) < 30**size else round(1.4 / spacing)
        while todo.any():
            cells.append(np.argwhere(todo) + low)
            if sum(map(len, cells)) > most or heights.size > _LARGEST_BOX:
                raise TooLargeError
            z = cells[-1] * spacing
            values.append(basin.by_state(self.mapping(z)) + self.mapping.log_jacobian(z)[:, None])
            heights[todo] = log_sum(values[-1], 1)
            live = heights > np.nanmax(heights) - depth
            if not len(extent := np.argwhere(live)):  # the map has overflowed
                raise TooLargeError
            before = np.maximum(stride - extent.min(axis=0), 0)
            after = np.maximum(extent.max(axis=0) + 1 + stride - live.shape, 0)
            margins, low = np.stack([before, after], axis=1), low - before
            heights, live = np.pad(heights, margins, constant_values=np.nan), np.pad(live, margins)
            unseen = np.isnan(heights)
            front = live & scipy.ndimage.binary_dilation(unseen)
            todo = scipy.ndimage.binary_dilation(front, iterations=stride) & unseen
        self._seen, self._low = ~np.isnan(heights), low
        every, self.values = np.concatenate(cells), np.concatenate(values)
        volume = size * np.log(spacing)
        self.rule = Nodes.of_points(self.mapping(every * spacing), self.values + volume, depth)
        # The interpolant keeps to the nodes that carry the mass.
        height = log_sum(self.values, 1)
        kept = height > height.max() - 22
        every, self.values = every[kept], self.values[kept]
        first, last = every.min(axis=0), every.max(axis=0)
        self.cells = tuple((every - first).T)
        self.axes = [np.arange(a, b + 1) * spacing for a, b in zip(first, last, strict=True)]
        self.bounds = [(z[0] - spacing / 2, z[-1] + spacing / 2) for z in self.axes]

    def reached(self, z: Array) -> Array:
        """Whether it grew as far as each of some points."""
        cells = np.nan_to_num(z / self.spacing).round().astype(int) - self._low
        inside = cells.clip(0, np.array(self._seen.shape) - 1)
        return self._seen[tuple(inside.T)] & (inside == cells).all(axis=1)

    def _root(self, state: int | None) -> Array:
        """The square root of the density at the nodes."""
        values = log_sum(self.values, 1) if state is None else self.values[:, state]
        root = np.zeros([len(z) for z in self.axes])
        root[self.cells] = np.exp((values - values.max()) / 2)
        return root

    @cached_property
    def aliasing(self) -> float:
        root = np.pad(self._root(None), _HIGH_PASS)
        fast = [np.square(np.diff(root, _HIGH_PASS, axis)).sum() for axis in range(root.ndim)]
        return float(sum(fast) / 4**_HIGH_PASS / np.square(root).sum())

    def density(self, axes: Sequence[Array], state: int | None) -> Array:
        root = self._root(state)
        # Sinc interpolation is as accurate as the rule, and a square is never negative.
        gaps = [(z[:, None] - at) / self.spacing for z, at in zip(axes, self.axes, strict=True)]
        nearest = np.ix_(*[np.abs(gap).argmin(axis=1) for gap in gaps])
        return _resampled(root, [np.sinc(gap) for gap in gaps]) ** 2 * (root[nearest] > 0)


@dataclass(frozen=True)
class Aligned:
    """A density with each discrete state in its own standardised coordinates.

    The states then all look alike, so that one small grid serves however they differ in θ.
    """

    density: LogDensity
    centre: Array
    root: Array

    def placed(self, v: Array, state: Array | int) -> Array:
        return self.centre[state] + np.matvec(self.root[state], v)

    def by_state(self, v: Array) -> Array:
        states = np.arange(self.density.states)
        u = self.centre + np.tensordot(v, self.root, (1, 2))
        values = self.density.at(u.reshape(-1, v.shape[1]), np.tile(states, len(v)))
        values = values.reshape(len(v), -1) + np.linalg.slogdet(self.root)[1]
        if np.isinf(values[np.linalg.norm(v, axis=1) < _CLEAR]).any():
            raise TooLargeError  # the other rules know how to follow a wall
        return values


class AlignedTrapezoid(Trapezoid):
    def __init__(self, aligned: Aligned, spacing: float, depth: float, most: int) -> None:
        size, self.aligned = aligned.density.dimension, aligned
        rates = np.full(size, _ALIGNED_STRETCH)
        super().__init__(
            aligned, SinhMap(0 * rates, np.eye(size), rates, rates), spacing, depth, most
        )
        self.rule = replace(self.rule, u=aligned.placed(self.rule.u, self.rule.state), voids=None)

    def placed(self, z: Array, state: int | None) -> Array:
        return self.aligned.placed(self.mapping(z), state or 0)


def _sharpened(density: Array, axis: int, variance: float) -> Array:
    """Undo, in advance, a blur along an axis whose variance is given in cells²."""
    side = variance / 2
    kernel = [-side, 1 + 2 * side, -side]
    return scipy.ndimage.correlate1d(density, kernel, axis, mode="constant").clip(0)


def _axes(grid: Grid, spacings: Sequence[float]) -> list[Array]:
    return [
        np.linspace(low, high, int(np.clip((high - low) / step, 8, 4096)))
        for (low, high), step in zip(grid.bounds, spacings, strict=True)
    ]


def place(grid: Grid, state: int | None, uniforms: Array) -> Array:
    """Points u with the grid's density, from uniform numbers (points, axes + 1)."""
    size = len(grid.bounds)
    axes = _axes(grid, [min(grid.spacing, (0.02, 0.1, 0.3, 0.4)[size - 1])] * size)
    density = grid.density(axes, state)
    for axis in range(size):
        density = _sharpened(density, axis, 1 / 12)
    cumulative = density.cumsum()
    cells = np.unravel_index(
        cumulative.searchsorted(uniforms[:, 0] * cumulative[-1]), density.shape
    )
    z = [
        axis[cell] + (axis[1] - axis[0]) * (shift - 0.5)
        for axis, cell, shift in zip(axes, cells, uniforms.T[1:], strict=True)
    ]
    return grid.placed(np.stack(z, axis=1), state)


BLUR = 1.1
"""The sd, in cells, with which a finely spaced line of points reads as continuous."""


def lines(grid: Grid, state: int | None, axis: int) -> tuple[Array, Array]:
    """Points u, (lines, length, axes), fine along one axis, and their weights."""
    size = len(grid.bounds)
    spacings = [min(grid.spacing, (0, 0.25, 0.5)[size - 1]) if size < 4 else 0.9] * size
    spacings[axis] = min(grid.spacing / 2, (0.005, 0.04, 0.1, 0.15)[size - 1])
    axes = _axes(grid, spacings)
    weight = _sharpened(grid.density(axes, state), axis, BLUR**2)
    weight = np.moveaxis(weight, axis, -1).reshape(-1, len(axes[axis]))
    z = np.moveaxis(mesh(axes), axis, -2).reshape(*weight.shape, size)
    kept = weight.sum(axis=1) > 1e-8 * weight.sum()
    return grid.placed(z[kept], state), weight[kept] / weight[kept].sum()
