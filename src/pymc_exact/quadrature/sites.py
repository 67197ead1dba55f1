"""A Gaussian times one-dimensional factors, or *sites*, as in expectation propagation (EP).

Each site is a smooth factor times an edge: a bound, a power or a Laplace's kink. EP fits a Gaussian
stand-in to each of the two. The stand-ins only guide the search and shape the proposal of
`sequential`, whose weights make the result exact.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from scipy.special import expit, gammaln, log_ndtr

from pymc_exact.gaussian import stacked
from pymc_exact.quadrature.knots import KNOTS
from pymc_exact.quadrature.truncated import Truncated
from pymc_exact.utils.arrays import EPS, LOG_2PI, Array, log_sum

SMOOTH, EDGE = 0, 1

_DAMPING = 0.75  # of each update, since all the sites move at once
_SETTLED = 0.03  # sds of movement, within which EP's stationary evidence is good to 1e-3 a site
_MOST_SWEEPS = 60
_FEW_SWEEPS = 6  # for a point that is far too low to matter
_IRRELEVANT_DEPTH = 200.0  # nats below the highest point
_KEPT = 1e-4  # of a marginal's precision, which a cavity keeps so that it is never flat
_SIMPLEX = 1e4  # the precision of a simplex's total, over the largest that the data give a share
_LARGEST_ERROR = 0.3  # nats of rounding error, past which a value shows nothing
_TAIL = 40.0  # sets the range of a Student-t's log variances, to where about e⁻¹⁰ is left
_VARIANCES = 32  # points in that range


class Kind(IntEnum):
    """The log density of a standardised site t, within its bounds and up to a constant."""

    NORMAL = 0
    """-t² / 2."""
    EXPONENTIAL = 1
    """-t."""
    LAPLACE = 2
    """-|t|, with no bounds."""
    STUDENT = 3
    """Student's t, whose degrees of freedom are the `shape`."""
    POWER = 4
    """(shape - 1)·log t: a Uniform, or a share of a Dirichlet."""


@dataclass(frozen=True)
class Sites:
    """One such density at each of some nodes. Arrays are (nodes, sites) unless stated.

    Its *stand-ins* exp(pull·t - precision·t² / 2) are an array (nodes, 2 factors, 2, sites) of
    precisions and pulls.
    """

    matrix: Array
    """The Gaussian is exp(constant - [t, 1]ᵀ matrix [t, 1] / 2). Only the lower half is read."""
    constant: Array
    gross: Array
    """The matrix's diagonal as it would be without cancellation."""
    low: Array
    high: Array
    shape: Array
    kind: Array
    """(sites,)."""
    simplex: Array
    """(sites,): which simplex each is a share of, or -1."""

    def take(self, nodes: Array) -> Sites:
        varying = "matrix", "constant", "gross", "low", "high", "shape"
        return replace(self, **{name: getattr(self, name)[nodes] for name in varying})

    @property
    def size(self) -> int:
        return len(self.kind)

    @property
    def kinked(self) -> Array:
        return self.kind == Kind.LAPLACE

    @property
    def bounded(self) -> Array:
        return (np.isfinite(self.low) | np.isfinite(self.high)).any(axis=0)

    @property
    def powered(self) -> Array:
        """The shares of a Dirichlet that is not flat."""
        return (self.kind == Kind.POWER) & (self.shape != 1).any(axis=0)

    def tied(self) -> tuple[Sites, Array]:
        """With a narrow Gaussian on each simplex's total, and the log of its normaliser.

        That factor is one on the simplex itself, so it changes no density there.
        """
        matrix, log_normaliser = self.matrix, np.zeros(len(self.matrix))
        for group in range(self.simplex.max() + 1):
            contrast = np.append(self.simplex == group, -1.0)
            shares = np.flatnonzero(contrast > 0)
            largest = self.matrix[:, shares, shares].max(axis=1)
            precision = _SIMPLEX * (largest + len(shares) ** 2)
            matrix = matrix + precision[:, None, None] * np.outer(contrast, contrast)
            log_normaliser += (np.log(precision) - LOG_2PI) / 2
        return replace(self, matrix=matrix), log_normaliser

    def log_sites(self, t: Array) -> Array:
        """The log of the product of the sites, (nodes, points), at t (nodes, sites, points)."""
        total = np.zeros(t[:, 0].shape)
        for kind in np.unique(self.kind):
            own = self.kind == kind
            total += log_site(kind, t[:, own], self.shape[:, own, None]).sum(axis=1)
        return total

    def factor(self, stand_ins: Array) -> tuple[Array, Array]:
        """The Cholesky factor of the Gaussian times the stand-ins, and the log of its mass."""
        matrix, sites = self.matrix.copy(), np.arange(self.size)
        precision, pull = np.moveaxis(stand_ins.sum(axis=1), 1, 0)
        matrix[:, sites, sites] += precision
        matrix[:, -1, :-1] -= pull
        corner = matrix[:, -1, -1].copy()
        matrix[:, -1, -1] = 1e300  # the last pivot may rightly be zero or negative
        lower = stacked.cholesky(matrix)
        squares = corner - np.square(lower[:, -1, :-1]).sum(axis=1)
        log_volume = self.size * LOG_2PI / 2 - np.log(lower[:, sites, sites]).sum(axis=1)
        return lower, self.constant + log_volume - squares / 2

    def first_stand_ins(self) -> Array:
        """Each about as wide as its site. Those of Normal and Exponential factors are exact."""
        stand_ins = np.zeros((len(self.matrix), 2, 2, self.size))
        stand_ins[:, SMOOTH, 0] = (self.kind == Kind.NORMAL) + (self.kind == Kind.STUDENT) / 2
        stand_ins[:, SMOOTH, 1] = -1.0 * (self.kind == Kind.EXPONENTIAL)
        width = np.minimum(self.high - self.low, 2.0)
        width = width / np.where(
            self.simplex < 0, 1, np.bincount(self.simplex + 1)[self.simplex + 1]
        )
        centre = np.clip(0, self.low + width / 2, self.high - width / 2)
        stand_ins[:, EDGE, 0] = precision = (self.bounded | self.kinked) * 2 / width**2
        stand_ins[:, EDGE, 1] = precision * centre - stand_ins[:, SMOOTH, 1]
        return stand_ins


def log_site(kind: int, t: Array, shape: Array) -> Array:
    """The log density that `Kind` describes."""
    match kind:
        case Kind.NORMAL:
            return -(t**2) / 2
        case Kind.EXPONENTIAL:
            return -t
        case Kind.LAPLACE:
            return -np.abs(t)
        case Kind.STUDENT:
            return -(shape + 1) / 2 * np.log1p(t**2 / shape)
    return np.where(shape == 1, 0, (shape - 1) * np.log(t))


def log_stand_in(t: Array, precision: Array, pull: Array) -> Array:
    return t * (pull - precision * t / 2)


class Cavity:
    """A Gaussian with one stand-in divided out of it."""

    def __init__(self, mean: Array, total: Array, precision: Array, pull: Array) -> None:
        """`total` is the precision of the Gaussian, and the other two are the stand-in."""
        removed = np.minimum(precision, (1 - _KEPT) * total)
        self.kept = precision - removed
        """The stand-in's precision that is still in it, centred at the Gaussian's mean."""
        self.precision, slope = total - removed, pull - precision * mean
        self.sd, self.mean = self.precision**-0.5, mean - slope / self.precision
        self.log_mass = (
            np.log(total / self.precision) + slope**2 / self.precision
        ) / 2 - log_stand_in(mean, precision, pull)

    def within(self, low: Array, high: Array) -> Truncated:
        return Truncated((low - self.mean) / self.sd, (high - self.mean) / self.sd)

    def powered_peak(self, shape: Array) -> tuple[Array, Array]:
        """Times a power, the mode and the width of log t."""
        root, product = (
            np.sqrt(self.mean**2 + 4 * shape / self.precision),
            2 * shape / self.precision,
        )
        t = np.where(self.mean > 0, (self.mean + root) / 2, product / (root - self.mean))
        return np.log(t), (shape + self.precision * t**2) ** -0.5

    def log_powered(self, shape: Array, logs: Array) -> Array:
        """Times a power, the log density of log t."""
        squares = self.precision * (np.exp(logs) - self.mean) ** 2
        return shape * logs + (np.log(self.precision) - squares - LOG_2PI) / 2

    def halves(self) -> tuple[Array, Array, Array]:
        """Times a Laplace it is two truncated normals: how many sds each one's mean lies on its
        own side of zero, and the log mass of that side; both with the positive side first. Last
        comes the log of the factor that is common to the two.
        """
        inside = np.stack([self.mean, -self.mean]) / self.sd - self.sd
        log_share = log_ndtr(inside)
        return inside, log_share, log_share + self.sd**2 / 2 + np.stack([-self.mean, self.mean])


type Tilted = tuple[Array, Array, Array]
"""A cavity times a true factor: the log of its mass over the marginal's; its mean and variance."""


def _bounded(cavity: Cavity, sites: Sites, at: Array, variance: Array) -> Tilted:
    part = cavity.within(sites.low[:, at], sites.high[:, at])
    z, spread = part.moments()
    return cavity.log_mass + part.log_mass, cavity.mean + cavity.sd * z, cavity.sd**2 * spread


def _kinked(cavity: Cavity, sites: Sites, at: Array, variance: Array) -> Tilted:
    inside, _, log_masses = cavity.halves()
    z, spread = Truncated(-inside, np.array(np.inf)).moments()
    sizes, positive = inside + z, expit(log_masses[0] - log_masses[1])
    mean = positive * sizes[0] - (1 - positive) * sizes[1]
    between = positive * (1 - positive) * sizes.sum(axis=0) ** 2
    total = positive * spread[0] + (1 - positive) * spread[1] + between
    return cavity.log_mass + log_sum(log_masses, 0), cavity.sd * mean, cavity.sd**2 * total


def log_mixing(kind: int, log_variance: Array, variance: Array, shape: Array) -> Array:
    """The density of a log variance under which normals add up to `log_site`."""
    if kind == Kind.LAPLACE:
        return log_variance - variance / 2
    half = shape / 2
    constant = (half + 0.5) * np.log(half) - gammaln(half + 0.5) + LOG_2PI / 2
    return constant - half * log_variance - half / variance


def _mixed(cavity: Cavity, sites: Sites, at: Array, variance: Array) -> Tilted:
    """A Student-t is a scale mixture of normals, which a trapezoid rule adds up."""
    shape, square = sites.shape[:, at], cavity.mean**2 + cavity.sd**2
    low = -np.log1p(np.sqrt(_TAIL / shape) + _TAIL / 2 / shape)
    high = np.log1p(square / shape) + np.sqrt(_TAIL / shape) + _TAIL / 4 / shape
    logs = np.linspace(low, high, _VARIANCES)
    prior = np.exp(logs)
    spread = prior + cavity.sd**2
    heights = log_mixing(Kind.STUDENT, logs, prior, shape)
    heights -= (np.log(spread) + cavity.mean**2 / spread + LOG_2PI) / 2
    share, kept = np.exp(heights - (log_mass := log_sum(heights, 0))), prior / spread
    mean = (share * kept).sum(axis=0)
    total = (share * (kept * cavity.sd**2 + ((kept - mean) * cavity.mean) ** 2)).sum(axis=0)
    return cavity.log_mass + log_mass + np.log(logs[1] - low), mean * cavity.mean, total


def _powered(cavity: Cavity, sites: Sites, at: Array, variance: Array) -> Tilted:
    """By the trapezoid rule on the knots."""
    (peak, width), shape = cavity.powered_peak(sites.shape[:, at]), sites.shape[:, at]
    logs = peak + width * KNOTS[..., None]
    heights = cavity.log_powered(shape, logs) + np.log(
        width * np.gradient(KNOTS, axis=0)[..., None]
    )
    share, t = np.exp(heights - (log_mass := log_sum(heights, 0))), np.exp(logs)
    mean = (share * t).sum(axis=0)
    return cavity.log_mass + log_mass, mean, (share * (t - mean) ** 2).sum(axis=0)


def marginals(lower: Array) -> tuple[Array, Array]:
    """The means, and the lower half of the covariance, from `Sites.factor`."""
    square = lower[:, :-1, :-1]
    mean = -stacked.solve_lower(square, lower[:, -1, :-1, None], transposed=True)[..., 0]
    return mean, stacked.inverse_from_lower(square)


def sweep(sites: Sites, stand_ins: Array) -> tuple[Array, Array, Array]:
    """One parallel EP update: the new stand-ins, the log evidence, and how far from settled."""
    lower, evidence = sites.factor(stand_ins)
    mean, covariance = marginals(lower)
    variance, new = covariance.diagonal(0, 1, 2), stand_ins.copy()
    unsettled = np.zeros(len(mean))
    for factor, chosen, tilt in (
        (EDGE, sites.bounded & ~sites.powered, _bounded),
        (EDGE, sites.kinked, _kinked),
        (SMOOTH, sites.kind == Kind.STUDENT, _mixed),
        (EDGE, sites.powered, _powered),
    ):
        if not (at := np.flatnonzero(chosen)).size:
            continue
        own, m, v = stand_ins[:, factor][..., at], mean[:, at], variance[:, at]
        log_mass, centre, spread = tilt(Cavity(m, 1 / v, own[:, 0], own[:, 1]), sites, at, v)
        # A stand-in is never convex, so that the product stays proper.
        change = np.maximum(1 / spread - 1 / v, (_KEPT - 1) * own[:, 0])
        new[:, factor, 0, at] += _DAMPING * change
        new[:, factor, 1, at] += _DAMPING * (change * centre + (centre - m) / v)
        moved = np.maximum(np.abs(centre - m) / np.sqrt(v), np.abs(change) * v / 2)
        evidence, unsettled = evidence + log_mass.sum(axis=1), np.maximum(unsettled, moved.max(1))
    loss = EPS * (np.vecdot(sites.gross[:, :-1], variance + mean**2) + sites.gross[:, -1])
    sound = (loss < _LARGEST_ERROR) | (loss < 1e-3 * np.abs(evidence))
    return new, np.where(sound, evidence, np.nan), unsettled


def propagate(sites: Sites, stand_ins: Array, highest: float = -np.inf) -> tuple[Array, Array]:
    """EP from some stand-ins until each node has settled: its stand-ins and log evidence."""
    stand_ins, evidence = stand_ins.copy(), np.empty(len(stand_ins))
    active = np.arange(len(stand_ins))
    for count in range(1, _MOST_SWEEPS + 1):
        stand_ins[active], evidence[active], unsettled = sweep(sites, stand_ins[active])
        going = unsettled > _SETTLED
        if count >= _FEW_SWEEPS:
            going &= evidence[active] > highest - _IRRELEVANT_DEPTH
        if not going.any():
            break
        if not going.all():
            active, sites = active[going], sites.take(going)
    return stand_ins, evidence
