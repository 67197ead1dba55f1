"""Drawing every copy's own scalars, at each of many values of θ.

A copy's rule is a smooth function of θ. So for many draws, its position and its cumulative
weights are interpolated between a few values of θ, if that is accurate at others held out.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_exact.blocks.plate import Plate, WeightedNodes
from pymc_exact.quadrature import copies
from pymc_exact.quadrature.copies import Laplace
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_BATCH = 2**18  # nodes times copies that are held at once
_DEGREE = 3
_PLACING_DEGREE = 2  # modes are found only roughly, and a higher one would follow their noise
_PER_TERM = 3  # values of θ that are fitted, for each term of the polynomial
_HELD_OUT = 24  # the most outlying values that the polynomial is used for, where it is checked
_OUTLYING = 0.01  # the share of draws, beyond those, that get a rule of their own
_ERROR = 1 / 4  # of the tolerance, in any cumulative probability of any copy


def _cumulative(found: WeightedNodes) -> Array:
    """The running sharpened weights, (θ, copies, nodes of all components)."""
    weight = found.rule.sharpened(np.moveaxis(found.weight, -1, 1))
    running = weight.reshape(*weight.shape[:2], -1).cumsum(axis=-1)
    return running / running[..., -1:]


@dataclass(frozen=True)
class _Polynomial:
    """In θ, standardised. It is used within a radius."""

    centre: Array
    whiten: Array
    radius: float = np.inf

    def distance(self, theta: Array) -> Array:
        return np.linalg.norm((theta - self.centre) @ self.whiten, axis=1)

    def fitted(self, theta: Array, values: Array, degree: int) -> Array:
        """Least-squares coefficients. The terms come in order of degree; the higher get zero."""
        terms = self.terms(theta)
        terms[:, math.comb(theta.shape[1] + degree, degree) :] = 0
        return np.tensordot(np.linalg.pinv(terms), values, 1)

    def terms(self, theta: Array) -> Array:
        z = np.hstack([np.ones((len(theta), 1)), (theta - self.centre) @ self.whiten])
        factors = itertools.combinations_with_replacement(range(z.shape[1]), _DEGREE)
        return z[:, list(factors)].prod(axis=-1)


@dataclass(frozen=True)
class _Interpolant:
    """Coefficients on a polynomial's terms, for a rule's centre, root and cumulative weights."""

    polynomial: _Polynomial
    centre: Array
    root: Array
    cumulative: Array

    def modes(self, theta: Array) -> Laplace:
        terms = self.polynomial.terms(theta)
        centre, root = (np.tensordot(terms, own, 1) for own in (self.centre, self.root))
        return Laplace(centre, root, np.zeros(centre.shape[:-1]))

    def __call__(self, theta: Array) -> tuple[Laplace, Array]:
        return self.modes(theta), np.tensordot(self.polynomial.terms(theta), self.cumulative, 1)


@dataclass(frozen=True, eq=False)
class PlateSampler:
    """For these draws of θ. A node is picked by its sharpened weight, and is then blurred."""

    plate: Plate
    tolerance: float
    every: Array

    @cached_property
    def _level(self) -> int:
        return self.plate.blurring_level(self.tolerance)

    def _exact(self, theta: Array, modes: Laplace | None = None) -> tuple[Laplace, Array]:
        found = self.plate.nodes_at(theta, self._level, modes)
        return found.modes, _cumulative(found)

    @cached_property
    def _alike(self) -> tuple[Laplace, Array]:
        """With no θ, one rule serves every draw. Each copy's weights are laid on one line."""
        modes, cumulative = self._exact(np.zeros((1, 0)))
        return modes, (cumulative[0] + np.arange(len(self.plate))[:, None]).ravel()

    @cached_property
    def interpolant(self) -> _Interpolant | None:
        """None where it would cost as much as it saves, or proves inaccurate."""
        plate, theta = self.plate, self.every
        count = _PER_TERM * math.comb(theta.shape[1] + _DEGREE, _DEGREE)
        simple = plate.components == plate.dimension == 1 and 4 * (count + _HELD_OUT) < len(theta)
        if not (theta.size and simple and (theta != theta.round()).any(axis=0).all()):
            return None
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(theta.T)))
        polynomial = _Polynomial(theta.mean(axis=0), axes / np.sqrt(variances))
        inner = np.argsort(polynomial.distance(theta))[: int((1 - _OUTLYING) * len(theta))]
        polynomial = replace(polynomial, radius=polynomial.distance(theta[inner[-1:]])[0])
        # Half of the fitted values lie near the edge, where a polynomial is at its worst.
        edge, checked = inner[-_HELD_OUT - count // 2 : -_HELD_OUT], inner[-_HELD_OUT:]
        spread = inner[
            np.linspace(0, len(inner) - _HELD_OUT - count, count + _HELD_OUT).astype(int)
        ]
        fitted, checked = (
            theta[np.append(edge, spread[1::2])],
            theta[np.append(checked, spread[:: 2 * (count // _HELD_OUT + 1)])],
        )
        assert plate.seeds
        modes = plate.located(fitted, plate.seeds)
        centre = polynomial.fitted(fitted, modes.centre, _PLACING_DEGREE)
        root = polynomial.fitted(fitted, np.abs(modes.root), _PLACING_DEGREE)
        found = _Interpolant(polynomial, centre, root, np.zeros(0))
        cumulative = self._exact(fitted, found.modes(fitted))[1]
        found = replace(found, cumulative=polynomial.fitted(fitted, cumulative, _DEGREE))
        modes, cumulative = found(checked)
        nodes = plate.nodes_at(checked, self._level, modes)
        error = max(np.abs(cumulative - _cumulative(nodes)).max(), nodes.error.max())
        return found if error <= _ERROR * self.tolerance and (modes.root > 0).all() else None

    def __call__(self, theta: Array, rng: np.random.Generator) -> Array:
        """The block's points: each θ, with a draw of every copy's scalars given it."""
        plate, size = self.plate, len(self.plate)
        nodes = plate.components * len(plate.rule(self._level) or ())
        uniform = rng.random((len(theta), size))
        if not theta.size:
            (modes, line), copy = self._alike, np.arange(size)
            chosen = line.searchsorted((copy + uniform).T, side="right").T - copy * nodes
            return self._blurred(
                theta, modes, np.zeros((1, 1), int), chosen.clip(0, nodes - 1), rng
            )
        quick, points = (
            np.zeros(len(theta), bool),
            np.empty((len(theta), theta.shape[1] + plate.local.size)),
        )
        if interpolant := self.interpolant:
            quick = interpolant.polynomial.distance(theta) <= interpolant.polynomial.radius
        for rows, rule in (
            (np.flatnonzero(quick), interpolant),
            (np.flatnonzero(~quick), self._exact),
        ):
            for at in (
                rows[piece] for piece in parallel.pieces(len(rows), _BATCH // (size * nodes))
            ):
                modes, cumulative = rule(theta[at])  # type: ignore[misc]
                chosen = (cumulative[..., :-1] <= uniform[at, :, None]).sum(axis=-1)
                points[at] = self._blurred(
                    theta[at], modes, np.arange(len(at))[:, None], chosen, rng
                )
        return points

    def _blurred(
        self, theta: Array, modes: Laplace, row: Array, chosen: Array, rng: np.random.Generator
    ) -> Array:
        plate, rule = self.plate, self.plate.rule(self._level)
        assert rule
        component, node = np.divmod(chosen, len(rule))
        cells = rule.cells[node] + copies.BLUR * rng.standard_normal(
            (*chosen.shape, plate.dimension)
        )
        rate, modes = copies.stretch(self._level), modes[row, component, np.arange(len(plate))]
        u = modes.centre + np.einsum(
            "tcij,tcj->tci", modes.root, np.sinh(rate * rule.spacing * cells) / rate
        )
        return plate.points(theta, u[:, None], component // (plate.components // len(plate.states)))
