"""Many small integrals at once, each on a rule that is centred and scaled for it alone.

This is adaptive quadrature in the sense of lme4, with a trapezoid rule on sinh-stretched axes
in place of Gauss-Hermite, since that also copes with skew and heavy tails.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from pymc_exact.quadrature.newton import FLATTEST, LONGEST_STEP
from pymc_exact.utils.arrays import Array

type CopyDensity = Callable[[Array, Array], Array]
"""For some of the problems, the log density at points (problems, points, copies, axes)."""

_STEP = 0.5  # of the finite differences, in sds
_MOST_STEPS = 80
_CLOSE = 0.1  # nats still to gain, within which one more Newton step centres a rule well enough
_MOST_NODES = 150_000
_FARTHEST = 130.0  # sds; squares of exponentials overflow not far beyond
BLUR = 0.5
"""The sd, in cells, with which the nodes of a rule read as a continuous distribution."""


@dataclass(frozen=True)
class Laplace:
    """Modes (..., copies, axes), with `root @ root.T` the covariance at each."""

    centre: Array
    root: Array
    value: Array

    def __getitem__(self, key: object) -> Laplace:
        return Laplace(self.centre[key], self.root[key], self.value[key])  # type: ignore[call-overload]

    def map(self, change: Callable[[Array, int], Array]) -> Laplace:
        """Change each array, given how many axes follow those of `value`."""
        return Laplace(change(self.centre, 1), change(self.root, 2), change(self.value, 0))

    @functools.cached_property
    def log_volume(self) -> Array:
        root = self.root
        return (
            np.log(np.abs(root[..., 0, 0])) if root.shape[-1] == 1 else np.linalg.slogdet(root)[1]
        )

    def placed(self, z: Array) -> Array:
        """Standardised points (points, axes) as (..., points, copies, axes)."""
        u = np.repeat(self.centre[..., None, :, :], len(z), axis=-3)
        for axis in range(z.shape[1]):
            u += self.root[..., None, :, :, axis] * z[:, None, None, axis]
        return u

    def squared_distance(self, u: Array) -> Array:
        """In sds, to points (..., points, copies, axes)."""
        inverse = np.linalg.inv(np.where(np.isfinite(self.root), self.root, np.eye(u.shape[-1])))
        gaps = u - self.centre[..., None, :, :]
        return np.square(np.einsum("...cij,...kcj->...kci", inverse, gaps)).sum(axis=-1)


def locate(density: CopyDensity, start: Laplace, logarithmic: Array) -> Laplace:
    """Newton's method for every problem and copy at once. Each stops by its own test."""
    size = start.centre.shape[-1]
    eye, (i, j) = np.eye(size), np.tril_indices(size, -1)
    stencil = _STEP * np.concatenate([np.zeros((1, size)), eye, -eye, eye[i] + eye[j]])
    centre, root = start.centre.copy(), start.root.copy()
    best, step = np.full(centre.shape[:-1], -np.inf), np.zeros(centre.shape)
    stride, active = np.ones(best.shape), np.ones(best.shape, bool)
    for _ in range(_MOST_STEPS):
        if not (at := np.flatnonzero(active.any(axis=1))).size:
            break
        trial = Laplace(centre[at] + step[at], root[at], best[at])
        values = density(at, trial.placed(stencil))
        value = values[:, 0]
        better = active[at] & (value >= best[at] - 1e-9 * np.abs(value)) & np.isfinite(value)
        slope, curvature, axes = _local_quadratic(values[:, 1:] - value[:, None], size)
        axes = trial.root * axes if size == 1 else trial.root @ axes
        newton = np.einsum("pcij,pcj->pci", axes, slope / curvature)
        predicted = (slope**2 / curvature).sum(axis=-1) / 2

        # Far from the mode, a stencil of one sd would be lost in rounding.
        unit = np.maximum(1, np.maximum(1e-7 * np.abs(value), 1e-2 * predicted))
        change = np.clip(np.sqrt(unit[..., None] / curvature), 1e-2, 4)
        change = np.minimum(
            change, LONGEST_STEP / np.abs(axes * logarithmic[..., None]).max(axis=-2)
        )
        done = better & (predicted < _CLOSE) & ((change > 0.5) & (change < 2)).all(axis=-1)

        # On an exponential flank every step falls short, so steps that keep their direction grow.
        onward = better & ((newton * step[at]).sum(axis=-1) > 0) & (predicted > 30)
        stride[at] = np.where(onward, np.minimum(2 * stride[at], 16), 1)
        newton /= np.maximum(1, np.abs(newton * logarithmic).max(axis=-1) / LONGEST_STEP)[..., None]
        stuck = ~better & (np.abs(step[at]) <= 1e-2 * np.abs(root[at]).max(axis=-1)).all(axis=-1)
        centre[at] = np.where(
            better[..., None], trial.centre + done[..., None] * newton, centre[at]
        )
        root[at] = np.where(better[..., None, None], axes * change[..., None, :], root[at])
        best[at] = np.where(better, value + done * predicted, best[at])
        step[at] = np.where(better[..., None], newton * stride[at, :, None], step[at] / 4)
        active[at] &= ~(done | stuck)
    return Laplace(centre, root, best)


def _local_quadratic(rise: Array, size: int) -> tuple[Array, Array, Array]:
    """From the rises on a stencil: the slope and curvature along each principal axis; the axes."""
    if not (finite := np.isfinite(rise)).all():  # a wall counts as a little lower than the rest
        rise = np.where(finite, rise, np.where(finite, rise, 0).min(axis=1, keepdims=True) - 1)
    up, down, both = np.split(np.moveaxis(rise.clip(-1e150, 1e150), 1, -1), [size, 2 * size], -1)
    slope, curvature, axes = (up - down) / (2 * _STEP), -(up + down), np.ones(())
    if size > 1:
        i, j = np.tril_indices(size, -1)
        hessian = curvature[..., None] * np.eye(size)
        hessian[..., i, j] = up[..., i] + up[..., j] - both
        curvature, axes = np.linalg.eigh(hessian)
        slope = np.einsum("...ij,...i->...j", axes, slope)
    return slope, np.maximum(np.abs(curvature) / _STEP**2, FLATTEST), axes


@dataclass(frozen=True)
class Rule:
    """Standardised nodes on a ball of grid cells, and their log volumes."""

    cells: Array
    z: Array
    log_volume: Array
    boundary: Array
    spacing: float

    def __len__(self) -> int:
        return len(self.z)

    @functools.cached_property
    def _neighbours(self) -> list[tuple[Array, Array]]:
        """Along each axis: the node before and after each, or itself at the boundary."""
        shifted = self.cells - self.cells.min(initial=0) + 1
        box = np.full([shifted.max(initial=0) + 2] * self.cells.shape[1], -1)
        box[tuple(shifted.T)] = own = np.arange(len(self))
        units = np.eye(self.cells.shape[1], dtype=int)
        found = [[box[tuple((shifted + sign * unit).T)] for sign in (-1, 1)] for unit in units]
        return [(np.where(a < 0, own, a), np.where(b < 0, own, b)) for a, b in found]

    @functools.cached_property
    def alternating(self) -> Array:
        """(axes, nodes): +1 on even cells and -1 on odd, to compare two coarser rules."""
        return 1.0 - 2 * (self.cells.T % 2)

    def differences(self, values: Array) -> tuple[Array, Array]:
        """For values on a last axis of nodes: the squared gradient and the Laplacian, per cell."""
        squares, bends = np.zeros(values.shape), np.zeros(values.shape)
        for before, after in self._neighbours:
            low, high = values.take(before, axis=-1), values.take(after, axis=-1)
            squares += np.square(high - low) / 4
            bends += high + low - 2 * values
        return squares, bends

    @functools.cached_property
    def _sharpening(self) -> scipy.sparse.csr_array:
        """The inverse of a blur, to second order in each axis's second difference."""
        identity = result = scipy.sparse.eye_array(len(self), format="csr")
        half = BLUR**2 / 2
        for before, after in self._neighbours:
            second = 2 * identity - identity[before] - identity[after]
            result = result @ (
                identity + half * second + (half / 12 + half**2 / 2) * second @ second
            )
        return result

    def sharpened(self, weights: Array) -> Array:
        """Weights on a last axis of nodes, such that blurring the nodes gives the density."""
        return (weights.reshape(-1, len(self)) @ self._sharpening.T).reshape(weights.shape).clip(0)


def stretch(level: int) -> float:
    """The rate of the sinh map, which rises with the level so as to reach further."""
    return min(0.1 + 0.06 * max(level, 0), 0.5)


def spacing(level: int) -> float:
    """In sds at the centre. Level 0 integrates a Gaussian to 1e-8."""
    return 0.95 * 0.78**level


@functools.lru_cache(64)
def rule(axes: int, level: int) -> Rule | None:
    """A rule that is finer and reaches further at each level; None if it would be too large."""
    rate, step = stretch(level), spacing(level)
    radius = np.arcsinh(rate * min(6 * 1.35**level, _FARTHEST)) / rate / step + 0.5
    if (2 * radius) ** axes > 2 * _MOST_NODES:
        return None
    cells = np.indices([2 * int(radius) + 1] * axes).reshape(axes, -1 if axes else 1).T - int(
        radius
    )
    distance = np.linalg.norm(cells, axis=1)
    cells, distance = cells[distance <= radius], distance[distance <= radius]
    log_volume = np.log(step * np.cosh(rate * step * cells)).sum(axis=1)
    return Rule(cells, np.sinh(rate * step * cells) / rate, log_volume, distance > radius - 1, step)
