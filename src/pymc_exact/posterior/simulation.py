"""Marginals of a quantity that has no known family, from many seeded joint draws."""

from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np

from pymc_exact import detector
from pymc_exact.blocks.mixture import Normals
from pymc_exact.detector import Evaluator, Quantity
from pymc_exact.errors import AccuracyError
from pymc_exact.limits import require_room
from pymc_exact.posterior.draws import Sampler
from pymc_exact.posterior.fit import Fit, PartFit
from pymc_exact.posterior.marginals import Marginals, Mixtures
from pymc_exact.quadrature import sampling
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

TOLERANCE = 1e-2

DRAWS = 98_304  # draws, at which three standard errors are 0.0096 sd, and 0.0048 in probability
_MOST_NUMBERS = 2**28  # draws times scalars that may be spent on the sds
_MOST_DRAWS = 2**24
_NODE_SECONDS = 5.0  # for weighing values of θ, where that needs the density
_UNSTABLE = 0.15  # an sd's relative error, past which the tail may leave no mean


class Simulated(Marginals):
    """Independent draws, whose errors follow from their own moments."""

    def __init__(
        self, fit: Fit, quantity: Quantity, samplers: Mapping[str, detector.Sampler]
    ) -> None:
        self.fit, self.name, self.size = fit, quantity.name, quantity.size
        self.evaluator = Evaluator(fit.plan, {quantity.name: quantity.value}, samplers)
        self.is_ratio = detector.is_heavy_ratio(fit.plan, quantity.value)
        self.tolerance = max(fit.asked or 0, TOLERANCE)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.fit, self.evaluator, self.evaluator.units())

    def _theta(self, found: PartFit, rng: np.random.Generator) -> Array:
        """Values of θ, spread as evenly as their weights allow."""
        if not len(found.centre):
            return np.zeros((DRAWS, 0))
        integrator = found.integrator
        if integrator.settled[0].grids:
            return found.part.points(*sampling.draw(integrator, rng, DRAWS))
        count = integrator.density.sampled(_NODE_SECONDS, 2**14, 2**17)
        nodes = sampling.dense_nodes(
            integrator, max(count * integrator.density.repeats, integrator.points)
        )
        chosen = nodes.weight.cumsum()[:-1].searchsorted((np.arange(DRAWS) + rng.random()) / DRAWS)
        return found.at(nodes)[0][rng.permutation(chosen)]

    def round(self, number: int) -> Array:
        """One set of draws, (scalars, draws)."""
        require_room(
            float(self.size) * DRAWS,
            f"Summarising '{self.name}' by simulation",
            "Derive fewer of its elements, or use sample().",
        )
        rng, out = np.random.default_rng(number), np.empty((DRAWS, self.size))

        def store(key: Hashable, at: slice, value: Array) -> None:
            out[at] = value.reshape(len(value), self.size)

        self._sampler.run(
            [self._theta(found, rng) for found, _ in self._sampler.parts], DRAWS, rng, store
        )
        return out.T

    @cached_property
    def _draws(self) -> Array:
        draws = self.round(0)
        if np.isnan(draws.sum(axis=1)).any() and np.isnan(draws).any():
            raise AccuracyError(
                f"'{self.name}' is NaN at some likely values of the unknowns, so it has no "
                "summary. Check the logs, roots and ratios that it is computed from."
            )
        return draws

    def _powers(self, draws: Array) -> Array:
        """The first four moments about the first draws' mean."""
        gaps = draws - self._mean[:, None]
        squares = gaps * gaps
        return (
            np.stack(
                [
                    gaps.sum(axis=1),
                    squares.sum(axis=1),
                    np.vecdot(squares, gaps),
                    np.vecdot(squares, squares),
                ]
            )
            / DRAWS
        )

    @cached_property
    def _mean(self) -> Array:
        return self._draws.mean(axis=1)

    @cached_property
    def _first(self) -> Array:
        return self._powers(self._draws)

    def _sd_errors(self, powers: Array, rounds: int) -> Array:
        """Three standard errors of each sd.

        A rare event's sd is tiny and cannot be known relative to itself. So that of a scalar
        that is mostly one value is judged against how large it is when it is not.
        """
        sd = np.sqrt(powers[1])
        unit = sd / np.sqrt(self._varying) + 1e-12 * np.abs(self._mean) + 1e-300
        return np.nan_to_num(
            1.5
            * np.sqrt((powers[3] - powers[1] ** 2).clip(0) / (rounds * DRAWS))
            / (sd * unit + 1e-300),
            nan=np.inf,
        )

    @cached_property
    def _varying(self) -> Array:
        """The share of draws that differ from the usual value."""
        usual = np.median(self._draws[:, :101], axis=1, keepdims=True)
        return np.maximum((self._draws != usual).mean(axis=1), 1 / DRAWS)

    @cached_property
    def _sds(self) -> tuple[Array, float]:
        powers, rounds = self._first, 1
        most = max(min(_MOST_NUMBERS // self.size, _MOST_DRAWS) // DRAWS, 4)
        while (error := float(self._sd_errors(powers, rounds).max(initial=0))) > self.tolerance:
            if rounds * (error / self.tolerance) ** 2 > 2 * most:
                raise self._too_heavy("sd")
            powers = (rounds * powers + self._powers(self.round(rounds))) / (rounds + 1)
            rounds += 1
            parallel.report(rounds, int(rounds * (error / self.tolerance) ** 2))
        return np.sqrt((powers[1] - powers[0] ** 2).clip(0)), error

    def _too_heavy(self, moment: str) -> AccuracyError:
        return AccuracyError(
            f"The {moment} of '{self.name}' cannot be integrated: its tail is so heavy that it may "
            "not exist. Use quantile() or cdf(), which do not depend on that."
        )

    @property
    def error(self) -> float:
        return 0.0 if self.is_ratio else max(3 / np.sqrt(DRAWS), self._sds[1])

    def moment(self, which: str) -> Array:
        if self.is_ratio:
            return np.full(self.size, np.nan if which == "mean" else np.inf)
        if which == "sd":
            return self._sds[0]
        if self._sd_errors(self._first, 1).max(initial=0) > 3 * _UNSTABLE:
            raise self._too_heavy("mean")
        return self._mean

    def mixtures(self, rows: Array, smooth: bool) -> Mixtures:
        for at in parallel.pieces(len(rows), 64):
            draws = np.ascontiguousarray(self._draws[rows[at]])
            points = Normals(np.full(DRAWS, 1 / DRAWS), (draws, np.zeros((len(draws), 1))))
            yield at, points.smoothed() if smooth and not points.has_few_values else points
