"""The marginals of scalars that belong to one block, averaged over a part's rule for θ."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from pymc_exact.blocks.families import LOGNORMAL, NORMAL
from pymc_exact.blocks.mixture import Mixture, Normals, is_lumpy, mixture
from pymc_exact.blocks.plate_readout import PlateReader
from pymc_exact.blocks.readout import Reader
from pymc_exact.errors import AccuracyError
from pymc_exact.limits import require_room
from pymc_exact.posterior.fit import PartFit
from pymc_exact.quadrature import sampling
from pymc_exact.quadrature.levels import Rule
from pymc_exact.quadrature.marginals import marginal
from pymc_exact.quadrature.moments import Divergent, Moments
from pymc_exact.quadrature.tails import of_powers
from pymc_exact.quadrature.types import REPLICATES, Nodes
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

type Mixtures = Iterator[tuple[Array | slice, Mixture]]
"""The marginals of some of the scalars asked for at a time, and which ones they are."""

_FEW = 48  # functions of θ alone that get a continuous marginal each
_MOST_LINES = 1000  # states times the cube of the axes, which is about what such a marginal costs
_FEW_NODES = 512  # closely packed ones, which do for scalars that θ moves by under an sd
_LIGHT = 1e-9  # the weight below which a node is left out of a mixture
_DENSE = (2**12, 2**16)  # the fewest and the most closely packed nodes to start from
_DENSE_SECONDS = 0.3
_SKEW = 3  # times finer than for draws, since a function's values are blurred on their own scale
_MOST_DENSE = 2**21
_PLATE_COMPONENTS = 2**25  # scalars times components of a plate's mixture


class Marginals(ABC):
    """Means, sds and whole distributions of some scalars."""

    @property
    @abstractmethod
    def error(self) -> float:
        """Of the means and sds, in sds."""

    @abstractmethod
    def moment(self, which: str) -> Array:
        """Each scalar's "mean" or "sd"."""

    @abstractmethod
    def mixtures(self, rows: Array, smooth: bool) -> Mixtures:
        """With `smooth`, a continuous scalar always gets a density, and not point masses."""


@dataclass(eq=False)
class _OverTheta(Marginals):
    fit: PartFit
    names: str

    @property
    @abstractmethod
    def moments(self) -> Moments: ...

    @property
    def error(self) -> float:
        return self.moments.error

    def moment(self, which: str) -> Array:
        return self.moments.mean if which == "mean" else self.moments.sd

    def _require_room(self, size: int, nodes: int) -> None:
        what = f"The marginals of {self.names} at {nodes:,} nodes"
        require_room(2.0 * size * nodes, what, "Ask for fewer with var_names, or use sample().")


@dataclass(eq=False)
class OfBlock(_OverTheta):
    """Scalars whose distribution is known at each θ."""

    reader: Reader
    grows: bool
    _known: dict[int, tuple[object, list[Array]]] = field(default_factory=dict)
    """The parameters on each rule, or at the first nodes of each series of rules."""

    def _parameters(self, nodes: Nodes) -> list[Array]:
        self._require_room(self.reader.size, len(nodes))
        key = nodes.series or nodes
        none = [np.zeros((self.reader.size, 0)) for _ in self.reader.parameters]
        known = self._known.get(id(key), (key, none))[1]
        if (have := known[0].shape[1]) < len(nodes) or not have:
            more = self.reader(*(values[have:] for values in self.fit.at(nodes)))
            known = list(map(np.hstack, zip(known, more, strict=True))) if have else more
            self._known[id(key)] = key, known
        return [values[:, : len(nodes)] for values in known]

    def _given(self, known: Divergent, nodes: Nodes) -> tuple[Array, Array]:
        """Where a scalar is known to have no sd, its mean is judged alone."""
        means, variances = self.reader.family.moments(*self._parameters(nodes))
        if self.reader.family is not NORMAL and known.any():
            means, variances = (
                np.where(np.isnan(means) & known[0, :, None], 0, means),
                np.where(known[2, :, None], 0, variances),
            )
        return means, variances

    def _sizes(self, u: Array, state: Array) -> Array:
        points = self.fit.part.points(u, state)
        return np.hstack(
            [
                self.reader.sizes(points[at])
                for at in parallel.pieces(len(u), 2**20 // self.reader.table.width)
            ]
        )

    def _tails(self) -> tuple[Divergent, float]:
        """The moments that are infinite as a scalar outgrows the density; the reach of others."""
        reader, tails = self.reader, self.fit.integrator.tails
        found, depth = np.zeros((3, reader.size), bool), 0.0
        if (
            reader.family.scipy and not reader.family.discrete
        ):  # a Student-t may have no moments at some θ
            means, variances = reader.family.moments(*self._parameters(self.fit.nodes))
            found |= [*[np.isnan(means).any(axis=1)] * 2, np.isinf(variances).any(axis=1)]
        if tails and reader.family is LOGNORMAL:
            found |= tails.of_exponentials(self._parameters)  # type: ignore[arg-type]
        elif tails and self.grows:
            if reader.table.explodes:
                values, noise = np.split(
                    np.broadcast_to(tails.of_overflows(self._sizes), (3, 2 * reader.size)),
                    2,
                    axis=1,
                )
                found |= values | noise
                found[:2] |= noise[:2].any(axis=0) | (reader.random & values[:2].any(axis=0))
            found |= of_powers(tails.outgrown([self._sizes]), partial(self._given, found))
        if tails and (reader.family is LOGNORMAL or (self.grows and reader.table.explodes)):
            depth = tails.depth_needed(self._log_moments, found, self.fit.tolerance / 10)
        return found, depth

    def _log_moments(self, nodes: Nodes) -> Array:
        """The logs of the first and second absolute moments, which may themselves overflow."""
        parameters = self._parameters(nodes)
        if self.reader.family is LOGNORMAL:
            return np.stack([parameters[0] + parameters[1] / 2, 2 * sum(parameters)])
        means, variances = self.reader.family.moments(*parameters)
        return np.log(np.hypot(means, np.sqrt(variances))) * np.array([1, 2])[:, None, None]

    @cached_property
    def _smoothness(self) -> int:
        return self.reader.table.smoothness if self.fit.part.dimension else 2

    @cached_property
    def moments(self) -> Moments:
        if not len(self.fit.centre):  # there is one node, and so nothing to refine
            one = Nodes.equal(np.zeros((1, 0)), np.zeros(1, int))
            return Moments(one, *self.reader.family.moments(*self._parameters(one))).exact()
        divergent, depth = self._tails()
        given = partial(self._given, divergent)
        return self.fit.integrator.expect(given, self.names, self._smoothness, divergent, depth)[1]

    @cached_property
    def _at_nodes(self) -> tuple[Array, list[Array]]:
        """The weights and parameters on a rule that is fine enough for these scalars."""
        family, integrator = self.reader.family, self.fit.integrator
        if family is NORMAL and not self.grows:
            nodes, parameters = self.moments.rule, [self.moments.means, self.moments.variances]
        elif not len(self.fit.centre):
            nodes, parameters = self.fit.nodes, self._parameters(self.fit.nodes)
        else:  # quantiles exist even where moments do not, so a bounded function sets the rule
            nodes = integrator.expect(self._bounded, self.names, self._smoothness)[0].rule
            parameters = self._parameters(nodes)
        kept = slice(None) if nodes.weight.min() > _LIGHT else nodes.weight > _LIGHT
        return nodes.weight[kept] / nodes.weight[kept].sum(), [p[:, kept] for p in parameters]

    def _spread(self, parameters: list[Array]) -> tuple[Array, Array]:
        """Means and variances, or their like, on the scale where components are compared."""
        if self.reader.family.scipy is None:
            return parameters[0], parameters[1]
        means, variances = self.reader.family.moments(*parameters)
        return np.where(np.isnan(means), parameters[1], means) if len(
            parameters
        ) > 1 else means, np.where(np.isinf(variances), parameters[-1] ** 2, variances)

    @cached_property
    def _unit(self) -> tuple[Array, Array]:
        """A centre and a width for each scalar, from the hyperparameters' own rule."""
        nodes = self.fit.nodes
        means, variances = self._spread(self._parameters(nodes))
        low, centre, high = Normals(nodes.weight, (means, np.zeros((len(means), 1)))).quantile(
            np.array([0.05, 0.5, 0.95])
        )
        return centre[:, None], (high - low + 3 * np.sqrt(variances[:, nodes.weight.argmax()]))[
            :, None
        ] + 1e-300

    def _bounded(self, nodes: Nodes) -> tuple[Array, Array]:
        (means, variances), (centre, width) = self._spread(self._parameters(nodes)), self._unit
        return np.arcsinh((means - centre) / width), np.arcsinh(
            np.sqrt(variances.clip(0)) / width
        ) ** 2

    @cached_property
    def _dense(self) -> Mixture:
        """On closely packed nodes, enough of them that probabilities meet half the tolerance."""
        integrator, reader = self.fit.integrator, self.reader
        weighed = not integrator.settled[0].grids
        cost = reader.work + 30 * reader.size
        count = int(np.clip(1e9 * _DENSE_SECONDS / cost, *_DENSE))
        count = _DENSE[0] if weighed else count
        while count <= _MOST_DENSE:
            nodes = sampling.dense_nodes(integrator, count)
            found = mixture(reader.family, nodes.weight, self._parameters(nodes))
            if nodes.replicate is None or _scatter(found, nodes) <= self.fit.tolerance / 2:
                return found
            count *= 2
        raise AccuracyError(
            f"The quantiles of {self.names} cannot be integrated to the tolerance of "
            f"{self.fit.tolerance:g}. Pass a larger `tolerance`, or use sample()."
        )

    def mixtures(self, rows: Array, smooth: bool) -> Mixtures:
        reader, integrator = self.reader, self.fit.integrator
        weight, parameters = self._at_nodes
        if integrator.is_random and reader.random and len(weight) > _DENSE[0]:
            yield slice(None), self._dense[rows]  # a smooth mixture needs fewer nodes than an sd
            return
        parameters = parameters if len(rows) == reader.size else [p[rows] for p in parameters]
        whole = mixture(reader.family, weight, parameters)
        lumpy = np.zeros(len(rows), bool)
        if integrator.basins and (reader.random or reader.table.is_continuous):
            lumpy = is_lumpy(weight, *self._spread(parameters))
        if not lumpy.all():
            yield (np.flatnonzero(~lumpy), whole[~lumpy]) if lumpy.any() else (slice(None), whole)
        if not lumpy.any():
            return
        if (
            reader.is_function
            and self._smoothness
            and integrator.settled[0].grids
            and not (
                self._by_state
                and integrator.density.states * integrator.density.dimension**3 > _MOST_LINES
            )
            and lumpy.sum() <= _FEW
        ):
            for k in np.flatnonzero(lumpy):
                yield k[None], self._line(int(rows[k]))
            return
        dense = self._dense[rows[lumpy]]
        blurs = smooth and isinstance(dense, Normals) and not dense.has_few_values
        yield np.flatnonzero(lumpy), dense.smoothed() if blurs else dense  # type: ignore[attr-defined]

    @property
    def _by_state(self) -> bool:
        """Whether a function of θ must be followed in each discrete state."""
        return (
            self.reader.table.is_discrete
            or self.fit.integrator.settled[0].level.family is Rule.ALIGNED
        )

    @cached_property
    def _lines(self) -> dict[int, Mixture]:
        return {}

    def _line(self, row: int) -> Mixture:
        """The continuous marginal of one function of θ."""
        if row not in self._lines:
            one = Reader(self.reader.readout.take(np.array([row])), self.reader.block)
            part = self.fit.part
            weight, means, sds = marginal(
                self.fit.integrator,
                lambda u, state: one(part.points(u, state), np.zeros(len(u)))[0][0],
                self._by_state,
            )
            kind = type(mixture(one.family, weight, [means[None], sds[None]]))
            self._lines[row] = kind(weight, (means[None], sds[None]), blurred=True)  # type: ignore[call-arg]
        return self._lines[row]


def _scatter(found: Mixture, nodes: Nodes) -> float:
    """Three standard errors of the probability below the median, between the replicates.

    They are pooled over the worst quarter of the scalars, since each has few degrees of freedom.
    """
    median = found.quantile(np.array([0.5]))[0]
    own = nodes.replicates.T > 0
    shares = [found.components(at).cdf(median) for at in own]
    variances = np.sort(np.var(shares, axis=0))[3 * len(found) // 4 :]
    return 3 * float(np.sqrt(variances.mean() / (REPLICATES - 1)))


@dataclass(eq=False)
class OfPlate(_OverTheta):
    """Scalars that each belong to one copy."""

    reader: PlateReader

    @cached_property
    def _settled(self) -> tuple[int, Divergent, float]:
        return self.reader.settled(self.fit.centre, self.fit.tolerance / 2)

    def _given(self, nodes: Nodes) -> tuple[Array, Array]:
        level, divergent, _ = self._settled
        self._require_room(self.reader.size, len(nodes))
        means, variances = self.reader.moments(self.fit.at(nodes)[0], level)
        return np.where(divergent[:2].any(axis=0)[:, None], 0, means), np.where(
            divergent[2, :, None], 1, variances
        )

    @cached_property
    def moments(self) -> Moments:
        return self.fit.integrator.expect(self._given, self.names, 2, self._settled[1])[1]

    @property
    def error(self) -> float:
        return max(self.moments.error, self._settled[2])

    def _nodes(self, components: int) -> Nodes:
        """Values of θ: enough to make a smooth whole, and no more than memory holds."""
        integrator, moments = self.fit.integrator, self.moments
        nodes, room = moments.rule, _PLATE_COMPONENTS // (self.reader.size * components)
        if integrator.basins:
            given = nodes.weight, moments.means, moments.variances
            if (is_lumpy(*given).any() and nodes.replicate is None) or len(nodes) > max(
                room, _FEW_NODES
            ):
                # Twice the nodes for each further sd by which θ moves a scalar.
                moved = sum(is_lumpy(*given, ratio=sds).any() for sds in (1.0, 2.0, 3.0))
                wanted = _FEW_NODES << (3 if moved and self.fit.tolerance < 1e-2 else moved)
                return sampling.dense_nodes(
                    integrator, 2 ** int(np.log2(np.clip(room, _FEW_NODES, wanted)))
                )
        return nodes

    def mixtures(self, rows: Array, smooth: bool) -> Mixtures:
        reader = self.reader.take(rows)
        level = reader.plate.blurring_level(self.fit.tolerance / _SKEW)
        nodes = self._nodes(reader.plate.components * len(reader.plate.rule(level) or ()))
        kept = nodes.weight > self.fit.tolerance / 100 / len(nodes)
        weight, *parameters = reader.components(self.fit.at(nodes)[0][kept], level)
        weight *= (nodes.weight[kept] / nodes.weight[kept].sum())[:, None]
        found = mixture(
            reader.family,
            weight.reshape(len(rows), -1),
            [p.reshape(len(rows), -1) for p in parameters],
        )
        yield slice(None), found.bounded() if reader.reader.is_function else found
