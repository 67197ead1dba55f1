"""Draws against the exact posterior, in Monte Carlo standard errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from scipy import stats

from pymc_exact.errors import InvalidModelError, quoted
from pymc_exact.posterior.posterior import Posterior
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

FALSE_ALARMS = 0.005
MAX_R_HAT = 1.02
MIN_ESS = 200

_TAIL = 0.05
_RESOLUTION = 1e-14  # an sd, relative to the mean, below which a scalar counts as constant
_CUTS = np.linspace(0.03, 0.97, 9)  # quantiles of a discrete scalar at which it is compared
_REFERENCE_DRAWS = 4000
_MOST_PAIRED = 1000  # scalars searched for correlations
_PAIRS = 100


@dataclass(frozen=True)
class Comparison:
    """z-scores for each scalar and for some joint directions, and the sampler's health."""

    table: pd.DataFrame
    joint: pd.Series
    threshold: float
    tests: int
    divergences: int
    draws: Array
    """The compared draws, (scalars, chains, draws)."""

    @property
    def scores(self) -> pd.Series:
        """The largest |z| of each scalar and direction, worst first."""
        each = self.table[["z_mean", "z_sd", "z_tail"]].abs().max(axis=1)
        return pd.concat([each, self.joint.abs()]).dropna().sort_values(ascending=False)

    @property
    def failures(self) -> list[str]:
        """The sampler's own diagnostics that fail."""
        r_hat, ess = self.table["r_hat"], self.table["ess_bulk"]
        found = [f"{self.divergences:,} divergences"] if self.divergences else []
        if (r_hat > MAX_R_HAT).any():
            found.append(f"R-hat of {r_hat.max():.3f} for '{r_hat.idxmax()}'")
        if not self.tests:
            found.append("nothing that could be compared")
        if not (ess >= MIN_ESS).all():
            ess = ess.fillna(0)
            found.append(f"only {ess.min():.0f} effective draws of '{ess.idxmin()}'")
        return found


def flatten(dataset: xr.Dataset, names: list[str], leading: tuple[str, ...] = ()) -> Array:
    """Variables as one array, (scalars, *leading)."""
    lengths = [dataset.sizes[dim] for dim in leading]
    blocks = [dataset[k].transpose(..., *leading).to_numpy().reshape(-1, *lengths) for k in names]
    return np.concatenate(blocks, dtype=float)


def _aligned(sampled: xr.Dataset, exact: xr.Dataset) -> xr.Dataset:
    """The draws, with axes and labels in the posterior's order."""
    aligned = {}
    for name, mean in exact.items():
        draws = sampled[name]
        if set(mean.dims) <= set(draws.dims):
            draws = draws.transpose("chain", "draw", *mean.dims, ...)
        if draws.shape[2:] != mean.shape:
            raise InvalidModelError(
                f"The draws of '{name}' have shape {draws.shape[2:]}, and the posterior's is "
                f"{mean.shape}. Pass draws of the same model."
            )
        for dim in set(mean.dims) & set(draws.indexes):
            if mean.indexes[dim].is_unique and set(draws.indexes[dim]) == set(mean.indexes[dim]):
                draws = draws.isel({dim: draws.indexes[dim].get_indexer_for(mean.indexes[dim])})
        aligned[name] = draws.variable
    return xr.Dataset(aligned)


def _ess(draws: Array, method: str = "mean") -> Array:
    parts = parallel.pieces(len(draws), 64)
    found = parallel.run(lambda at: array_stats.ess(draws[at], method=method), parts)
    return np.concatenate([np.zeros(0), *found])


def _share_scores(inside: Array, expected: Array | float, extra: float) -> Array:
    """z for how often something happens. `extra` is 1 / the draws behind `expected`."""
    ess = np.fmin(_ess(inside.astype(float)), inside[0].size)
    # The arcsine makes a share's error nearly normal, with a known variance.
    gap = 2 * (np.arcsin(np.sqrt(inside.mean(axis=(1, 2)))) - np.arcsin(np.sqrt(expected)))
    return gap / np.sqrt(1 / ess + extra)


def compare(posterior: Posterior, idata: Any, seed: int) -> Comparison:
    """Compare the means, sds, tails and joint directions of the posterior's variables."""
    if "posterior" not in idata:
        raise InvalidModelError("idata has no `posterior` group. Pass what pm.sample returns.")
    sampled = xr.Dataset(dict(idata["posterior"].data_vars))
    exact = posterior.mean()
    names = list(map(str, exact))
    if missing := [name for name in names if name not in sampled]:
        raise InvalidModelError(
            f"idata has no draws of {quoted(missing)}. Keep every free variable."
        )
    sampled = _aligned(sampled, exact)
    draws = flatten(sampled, names, ("chain", "draw"))
    if not np.isfinite(draws).all() or draws.shape[2] < 4:
        raise InvalidModelError("idata needs at least 4 draws a chain, all of them finite.")
    summary = posterior.summary(ci_prob=1 - 2 * _TAIL, ci_kind="eti")
    mean, sd, low, high = summary.to_numpy().T
    count = int(np.clip(1e8 / len(mean), 500, _REFERENCE_DRAWS))
    own = posterior.sample(count, chains=2, random_seed=seed, var_names=names)["posterior"].dataset
    reference = flatten(own, names, ("chain", "draw"))
    discrete = np.repeat([own[k].dtype.kind != "f" for k in names], [exact[k].size for k in names])
    varies = sd > _RESOLUTION * np.abs(np.nan_to_num(mean, posinf=0, neginf=0))
    # Measured from the exact median, since a mean that is large beside its sd spoils the sums.
    origin = np.median(reference, axis=(1, 2))
    given, draws, reference = (
        draws,
        draws - origin[:, None, None],
        reference - origin[:, None, None],
    )
    mean, low, high = mean - origin, low - origin, high - origin
    slack = max(posterior.error, 1e-6)

    sampled_mean, sampled_sd = draws.mean(axis=(1, 2)), draws.std(axis=(1, 2))
    ess_mean, ess_sd = _ess(draws), _ess(draws, "sd")
    # ArviZ's errors shrink when a chain misses a tail, so the exact ones are a floor.
    kurtosis = np.maximum(stats.kurtosis(reference, axis=(1, 2), fisher=False), 2)
    mean_error = np.maximum(sampled_sd, sd) / np.sqrt(ess_mean)
    sd_error = np.fmax(
        array_stats.mcse(draws, method="sd") / sampled_sd, np.sqrt((kurtosis - 1) / (4 * ess_sd))
    )
    z_mean = (sampled_mean - mean) / np.hypot(mean_error, slack * sd)
    z_sd = np.log(sampled_sd / sd) / np.hypot(sd_error, slack)
    tails = [
        _share_scores(inside, _TAIL, 25 * slack**2 + 1e-5)
        for inside in (draws < low[:, None, None], draws > high[:, None, None])
    ]
    z_tail = np.where(np.abs(tails[0]) > np.abs(tails[1]), *tails)
    z_tail[discrete], cuts = _discrete_scores(
        posterior,
        summary.index[discrete],
        given[discrete],
        reference[discrete] + origin[discrete, None, None],
        slack,
    )
    # A scalar that cannot vary must be met exactly.
    astray = ~varies & (np.abs(sampled_mean - mean) > 1e3 * _RESOLUTION * np.abs(origin) + 1e-9)
    # With a very heavy tail, the sample moments have no usable error.
    light = np.isfinite(sd) & varies
    r_hat = array_stats.rhat(draws) if draws.shape[1] > 1 else np.full(len(mean), np.nan)
    table = pd.DataFrame(
        {
            "exact_mean": mean + origin,
            "sampled_mean": sampled_mean + origin,
            "z_mean": np.where(light, z_mean, np.where(astray, np.inf, np.nan)),
            "exact_sd": sd,
            "sampled_sd": sampled_sd,
            "z_sd": np.where(light & ~discrete & (kurtosis < 30), z_sd, np.nan),
            "z_tail": np.where(varies, z_tail, np.nan),
            "ess_bulk": np.where(varies, _ess(draws, "bulk"), draws[0].size),
            "r_hat": np.where(varies, r_hat, np.nan),
        },
        summary.index,
    )
    sizes = np.repeat(lengths := [exact[name].size for name in names], lengths)
    paired = np.flatnonzero(varies & ~discrete)
    paired = np.sort(paired[np.argsort(sizes[paired], kind="stable")[:_MOST_PAIRED]])
    joint = _joint_scores(draws[paired], reference[paired], summary.index[paired])
    tests = (
        int(table[["z_mean", "z_sd", "z_tail", "z_tail"]].notna().to_numpy().sum())
        + len(joint)
        + cuts
    )
    # Student's t allows for the effective sample sizes being estimates.
    threshold = float(stats.t.isf(FALSE_ALARMS / (2 * max(tests, 1)), 150))
    health = idata.get("sample_stats", {})
    divergences = int(health["diverging"].sum()) if "diverging" in health else 0
    return Comparison(table, joint, threshold, tests, divergences, given)


def _discrete_scores(
    posterior: Posterior, rows: pd.Index, draws: Array, reference: Array, slack: float
) -> tuple[Array, int]:
    """For each scalar, the worst z of its distribution function at several values; how many."""
    worst, tests = np.zeros(len(rows)), 0
    for k, row in enumerate(rows):
        cuts = np.unique(np.quantile(reference[k], _CUTS, method="inverted_cdf"))
        below = posterior.cdf(row, cuts)
        # Too rare an event has no usable error.
        kept = np.minimum(below, 1 - below) > 10 / draws[k].size
        if kept.any():
            scores = _share_scores(
                draws[k] <= cuts[kept, None, None], below[kept], 25 * slack**2 + 1e-5
            )
            worst[k], tests = scores[np.abs(scores).argmax()], tests + len(scores)
    return worst, tests


def _joint_scores(draws: Array, reference: Array, rows: pd.Index) -> pd.Series:
    """Spread along directions in which the exact posterior is narrow or wide.

    One chain of exact draws chooses the directions, and the other measures them.
    """
    if len(rows) < 2:
        return pd.Series([], dtype=float)
    low, centre, high = np.quantile(reference[:, 0], [0.16, 0.5, 0.84], axis=1)
    scale = np.maximum(high - low, 1e-300)[:, None, None]
    draws, reference = ((a - centre[:, None, None]) / scale for a in (draws, reference))
    correlation = np.corrcoef(reference[:, 0].clip(-3, 3))
    partner = np.abs(correlation - np.eye(len(rows))).argmax(axis=1)
    pairs = {(min(pair), max(pair)) for pair in enumerate(partner) if pair[0] != pair[1]}
    directions = {}
    for a, b in sorted(pairs, key=lambda pair: -abs(correlation[pair]))[:_PAIRS]:
        sign = "-" if correlation[a, b] > 0 else "+"
        vector = directions[f"{rows[a]} {sign} {rows[b]}"] = np.zeros(len(rows))
        vector[[a, b]] = 1, -np.sign(correlation[a, b])
    values, vectors = np.linalg.eigh(correlation)
    usable = np.flatnonzero(values > 1e-9)
    for kind, k in (("narrowest", usable[0]), ("widest", usable[-1])):
        directions[f"the {kind} direction"] = vectors[:, k]
    matrix = np.array(list(directions.values()))
    exact, sampled = matrix @ reference[:, 1], np.tensordot(matrix, draws, 1)
    low, high = np.quantile(exact, [0.1, 0.9], axis=1)[..., None, None]
    scores = _share_scores((sampled < low) | (sampled > high), 0.2, 1 / exact.shape[1])
    return pd.Series(np.where((high - low).ravel() > 1e-7, scores, np.nan), list(directions))
