"""Importance sampling of a Gaussian times sites, by sequential conditioning.

Each site in turn, from the last, is drawn from its Gaussian conditional with the stand-in for
its edge swapped for the edge itself. That is a truncated normal or two, so it takes one uniform
number, and its normaliser is a factor of the weight.

A Gaussian stand-in is too light for a heavy tail that the data leave open. But a Laplace or a
Student-t is a scale mixture of normals, so such a site first has its variance drawn.
"""

import numpy as np
from scipy.special import expit, ndtri, ndtri_exp

from pymc_exact.quadrature import knots
from pymc_exact.quadrature.knots import KNOTS
from pymc_exact.quadrature.sites import (
    EDGE,
    SMOOTH,
    Cavity,
    Kind,
    Sites,
    log_mixing,
    log_site,
    log_stand_in,
    marginals,
)
from pymc_exact.utils.arrays import LOG_2PI, Array

_DEFENCE = 0.15  # the height of all the flattened copies together
_FLATTENED = 4.0


def mix(sites: Sites, stand_ins: Array, mixed: Array, uniform: Array) -> tuple[Array, Array]:
    """Stand-ins with a drawn variance for each of the `mixed` sites, and the log weights."""
    mean, covariance = marginals(sites.factor(stand_ins)[0])
    stand_ins, log_weight = stand_ins.copy(), np.zeros(len(mean))
    mean, covariance = mean.T[mixed], covariance.transpose(1, 2, 0)[mixed][:, mixed]
    factors, updates = np.empty((2, *covariance.shape))
    for k, site in enumerate(mixed):
        # The site's covariances with later ones, given the variances drawn so far.
        column = covariance[k:, k] - np.einsum("ijn,jn->in", factors[k:, :k], updates[k, :k])
        kind, shape = sites.kind[site], sites.shape[:, site]
        own = stand_ins[:, EDGE if kind == Kind.LAPLACE else SMOOTH, :, site]
        cavity = Cavity(mean[k], 1 / column[0], own[:, 0], own[:, 1])
        square = mean[k] ** 2 + column[0]
        likely = np.sqrt(square) + 0.7 if kind == Kind.LAPLACE else (shape + square) / (shape + 1)
        variances = likely * np.exp(KNOTS)
        spread = variances + cavity.sd**2
        heights = log_mixing(kind, np.log(likely) + KNOTS, variances, shape)
        heights -= (np.log(spread) + cavity.mean**2 / spread) / 2
        if kind == Kind.STUDENT:  # a flattened copy, so that a light second mode is met
            heights -= heights.max(axis=0)
            heights = np.logaddexp(heights, heights / _FLATTENED + np.log(_DEFENCE / len(mixed)))
        offset, log_proposal = knots.draw(heights, uniform[:, k])
        log_variance = np.log(likely) + offset
        variance = np.exp(log_variance)
        log_weight += log_mixing(kind, log_variance, variance, shape) - log_proposal
        log_weight -= (log_variance + LOG_2PI) / 2
        change = 1 / variance - own[:, 0]
        slack = np.maximum(1 + change * column[0], cavity.precision * column[0])
        mean[k:] -= column * (own[:, 1] + change * mean[k]) / slack
        factors[k:, k], updates[k:, k] = column, column * change / slack
        own[:, 0], own[:, 1] = 1 / variance, 0
    return stand_ins, log_weight


def _kinked(cavity: Cavity, uniform: Array) -> tuple[Array, Array]:
    inside, log_share, log_masses = cavity.halves()
    negative = expit(log_masses[1] - log_masses[0])
    below = uniform < negative
    level = np.where(below, uniform / negative, (1 - uniform) / (1 - negative))
    size = np.where(below, *inside[::-1]) - ndtri_exp(
        np.log(level) + np.where(below, *log_share[::-1])
    )
    log_mass = np.where(
        below, log_masses[1] - np.log(negative), log_masses[0] - np.log1p(-negative)
    )
    return np.where(below, -size, size) * cavity.sd, log_mass


def _powered(cavity: Cavity, shape: Array, uniform: Array) -> tuple[Array, Array]:
    peak, width = cavity.powered_peak(shape)
    heights = cavity.log_powered(shape, peak + width * KNOTS[..., None])
    offset, log_proposal = knots.draw(heights.reshape(len(KNOTS), -1), uniform.ravel())
    logs = peak + width * offset.reshape(peak.shape)
    return np.exp(logs), cavity.log_powered(shape, logs) + np.log(width) - log_proposal.reshape(
        peak.shape
    )


def draw(sites: Sites, stand_ins: Array, mixed: Array, uniform: Array) -> tuple[Array, Array]:
    """Points [t, 1] (nodes, sites + 1, points) and their log weights.

    `uniform` is (sites, nodes, points). The `mixed` sites' heavy factors are their stand-ins.
    """
    lower, log_mass = sites.factor(stand_ins)
    count, repeats = uniform.shape[1:]
    t, log_weight = np.ones((count, sites.size + 1, repeats)), np.zeros((count, repeats))
    left = np.ones((sites.simplex.max() + 1, count, repeats))  # of each simplex
    plain = np.isin(np.arange(sites.size), mixed)
    bounded, powered, kinked = sites.bounded, sites.powered, sites.kinked & ~plain
    curved = (sites.kind == Kind.STUDENT) & ~plain
    for j in reversed(range(sites.size)):
        pivot, group = lower[:, j, j, None], sites.simplex[j]
        mean = -(lower[:, None, j + 1 :, j] @ t[:, j + 1 :])[:, 0] / pivot
        edge = stand_ins[:, EDGE, 0, j, None], stand_ins[:, EDGE, 1, j, None]
        if group >= 0 and group not in sites.simplex[:j]:  # the last share is what is left
            value = left[group]
            log_weight += np.log(pivot) - (np.square(pivot * (value - mean)) + LOG_2PI) / 2
            log_weight += log_site(Kind.POWER, value, sites.shape[:, j, None])
            log_weight -= np.where(value > 0, log_stand_in(value, *edge), np.inf)
        elif bounded[j] or kinked[j]:
            cavity = Cavity(mean, pivot**2, *edge)
            if kinked[j]:
                value, log_edge = _kinked(cavity, uniform[j])
            elif powered[j]:
                value, log_edge = _powered(cavity, sites.shape[:, j, None], uniform[j])
            else:
                low = sites.low[:, j, None]
                high = sites.high[:, j, None] if group < 0 else left[group]
                part = cavity.within(low, high)
                value = np.clip(cavity.mean + cavity.sd * part.quantile(uniform[j]), low, high)
                log_edge = part.log_mass
            log_weight += cavity.log_mass + log_edge + cavity.kept * (value - mean) ** 2 / 2
        else:
            value = mean + ndtri(uniform[j]) / pivot
        if curved[j]:
            log_weight += log_site(sites.kind[j], value, sites.shape[:, j, None])
            log_weight -= log_stand_in(value, *stand_ins[:, SMOOTH, :, j].T[..., None])
        t[:, j] = value
        if group >= 0:
            left[group] = left[group] - value
    return t, log_weight + log_mass[:, None]


def log_target(sites: Sites, stand_ins: Array, t: Array) -> Array:
    """The log density that the weights stand for, with the very rounding errors that they have."""
    lower, log_mass = sites.factor(stand_ins)
    white, t = lower[:, :, :-1].mT @ t, t[:, :-1]
    log_peak = np.log(lower.diagonal(0, 1, 2)[:, :-1]).sum(axis=1) - sites.size * LOG_2PI / 2
    stood = log_stand_in(t, *np.moveaxis(stand_ins.sum(axis=1), 1, 0)[..., None])
    return (log_mass + log_peak)[:, None] - (white**2 / 2 + stood).sum(axis=1) + sites.log_sites(t)
