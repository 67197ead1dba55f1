"""A model as numbers: the Gaussian block and the log density at any nodes of θ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pymc_exact import workers
from pymc_exact.detector import densities, smoothness
from pymc_exact.detector import expr as ex
from pymc_exact.detector.densities import Density
from pymc_exact.detector.equations import Equations, Share
from pymc_exact.detector.hyperpriors import Space
from pymc_exact.detector.reading import Reading, blaming
from pymc_exact.detector.table import Table
from pymc_exact.gaussian import wide
from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.factor import Conditional
from pymc_exact.gaussian.system import System
from pymc_exact.quadrature.target import Target


@dataclass(frozen=True)
class Evidence:
    """What some data say: a share for each observed variable, on a table of its own."""

    table: Table
    shares: dict[str, Share]

    def on(self, table: Table, indices: Array | None = None) -> dict[str, Share]:
        """The shares on another table, given the new place of each index."""
        places = table.adopt(self.table)
        return {name: share.moved(places, indices) for name, share in self.shares.items()}


@dataclass(frozen=True)
class Nodes:
    """A batch of values of θ, with the table and the Gaussian block there."""

    values: dict[str, Array]
    table: Array
    conditional: Conditional

    @property
    def count(self) -> int:
        return self.table.shape[1]


class Problem:
    """The joint density of a model whose structure has been proven."""

    def __init__(
        self,
        reading: Reading,
        carried: Callable[[Equations], Mapping[str, Share]] | None = None,
        substitute: bool = True,
    ) -> None:
        """`carried` gives shares that stand in for the model's own of the same names."""
        self.reading = reading
        self.equations = equations = Equations(reading, substitute and carried is None)
        priors, rest = [], []
        for density in reading.densities:
            alone = density.role != "likelihood" and not density.deps & equations.gaussian
            if alone and (density.deps or density.role == "prior"):
                priors += self._prior_terms(density)
            else:
                rest.append(density)
        self.declared = dict(zip([d.name for d in rest], equations.shares(rest), strict=True))
        self.shares = self.declared | dict(carried(equations) if carried else {})
        self.total = Share.joined([equations.volume, *self.shares.values()])
        self.space = Space(reading.tracer, reading.hyperparameters, priors)
        self.system = wide.system(self.total.rows, equations.size)
        self.table = equations.table
        self.allowed = 1e-7 if self.closed_form else 1e-5
        """The rounding error that is let pass at a node that matters."""
        self._highest, self._repairing = -np.inf, False

    def centre(self, names: Collection[str]) -> None:
        """Change the coordinates of θ. See `Space`."""
        self.space, self._highest = self.space.centring(names), -np.inf

    def _prior_terms(self, density: Density) -> list[ex.Value]:
        if density.role == "potential":
            return density.general
        if len(density.demands()) == len(density.opaque):
            return density.opaque
        unknown = self.reading.unknowns[density.name]
        with blaming(density.name):
            return [densities.pymc_logp(self.reading.tracer, unknown.rv, unknown.value)]

    @property
    def closed_form(self) -> bool:
        return not self.space.variables

    @cached_property
    def work(self) -> float:
        """Roughly the nanoseconds that one node takes."""
        return self.system.work + self.space.work + 2 * (self.table.program.work + self.table.size)

    def batches(self, count: int, extra: int = 0, factored: bool = True) -> list[slice]:
        """Nodes in batches that fit the cache, given `extra` more numbers for each."""
        width = self.table.size + self.table.program.width + extra
        if self.closed_form or not factored:
            return workers.pieces(count, max(8, 2**19 // (width + self.system.size)))
        width += self.system.width
        lanes = max(
            (2**18 if self.system.threaded else 2**20) // width,
            min(self.system.lanes, 2**25 // width),
        )
        if count * self.work > 8e6 and self.system.threaded:
            lanes = min(lanes, max(-(-count // 2), self.system.lanes))
        return workers.pieces(count, lanes)

    def run[T, R](self, function: Callable[[T], R], batches: Sequence[T]) -> list[R]:
        """Work through batches of nodes, on all cores if that helps."""
        if self.closed_form:
            return workers.run(function, batches)
        room = 2**26 // (self.system.width * self.system.lanes)  # each thread holds a batch
        return workers.run(function, batches, min(max(room, 2), 8) if self.system.threaded else 1)

    @cached_property
    def only(self) -> Conditional:
        """The Gaussian block of a closed-form model."""
        table = self.table({}, 1)
        if self.system.repairable(table).all() and self.system.small:
            self.system.always_qr = True
        conditional = self.system.condition(table, 1e-8)
        if not self.system.always_qr and not conditional.losses().max() <= 1e-8:
            conditional = self.system.condition(table, 0.0)
        return conditional

    def at(
        self,
        values: dict[str, Array],
        count: int,
        allowed: Array | float | None = None,
        table: Table | None = None,
        system: System | None = None,
    ) -> Nodes:
        """Condition on θ. A query may bring a longer table and a wider pattern."""
        system, coefficients = system or self.system, (table or self.table)(values, count)
        if self.closed_form and system is self.system:
            return Nodes(values, coefficients, self.only)
        allowed = 1e-9 if self.closed_form else self.allowed if allowed is None else allowed
        return Nodes(values, coefficients, system.condition(coefficients, allowed))

    def log_likelihood(self, nodes: Nodes) -> Array:
        """Everything in the log density of θ but its own prior, with x integrated out."""
        return self.total.log_factor(nodes.table) + nodes.conditional.log_mass

    def _log_prior(self, u: Array, state: Array) -> Array:
        values, jacobian = self.space(u, state)
        return _usable(self.space.log_prior(values, len(u)) + jacobian)

    def _evaluate(self, u: Array, state: Array, allowed: float) -> Array:
        values, jacobian = self.space(u, state)
        prior = self.space.log_prior(values, len(u)) + jacobian

        def batch(at: slice) -> Array:
            count = at.stop - at.start
            nodes = self.at({k: v[at] for k, v in values.items()}, count, allowed)
            rest = prior[at] + self.total.log_factor(nodes.table)
            possible = np.isfinite(rest) & np.isfinite(nodes.table).all(axis=0)
            loss = np.where(possible, nodes.conditional.loss, 0)
            return np.stack([rest + nodes.conditional.log_mass, loss])

        return np.concatenate(self.run(batch, self.batches(len(u))), axis=1)

    def log_density(self, u: Array, state: Array, quick: bool = False) -> Array:
        """The unnormalised log density of θ, repaired where lost digits would matter."""
        if not len(u):
            return np.zeros(0)
        height, loss = self._evaluate(u, state, np.inf)
        sound = np.isfinite(height) & (loss < 1e-2)
        self._highest = max(self._highest, height[sound].max(initial=-np.inf))
        depth = self._highest - height
        spoilt = ~(loss <= self.allowed * np.exp(np.clip(depth / 2, 0, 8)))
        spoilt &= (loss != 0) & ~(sound & (depth > 300))
        if quick and not self._repairing:
            spoilt &= depth < 300
        if spoilt.any() and not self.system.always_qr:
            height[spoilt], loss[spoilt] = self._evaluate(u[spoilt], state[spoilt], 0.0)
            self._repairing |= bool((height[spoilt] > self._highest - 5).any())
        # Without a correct digit a point counts as empty, unless it is plainly far down.
        # The fit is refused if the mass reaches such points.
        return _usable(
            np.where(
                (loss < 0.3) | (height < self._highest - 300) | (self._highest == -np.inf),
                height,
                np.nan,
            )
        )

    def natural(self, u: Array, state: Array) -> Array:
        """The hyperparameters' scalars, (scalars, nodes)."""
        values = self.space(u, state)[0].values()
        return np.concatenate([v.reshape(len(u), -1).T for v in values], dtype=float)

    def target(self) -> Target:
        """The posterior of θ, for the integrator."""
        space = self.space
        steps = self.table.program.nodes
        only_scales = bool(space.logarithmic.all()) and smoothness.only_scales(steps)
        smooth = space.smoothness(space.steps, comparisons=False) == 2
        smooth &= space.smoothness(steps, comparisons=not only_scales) >= 2 - only_scales
        return Target(
            self.log_density,
            partial(self.log_density, quick=True),
            self._log_prior,
            self.natural,
            space.start,
            space.names,
            space.logarithmic,
            len(space.states),
            self.work,
            only_scales,
            smooth,
        )

    def evidence(self) -> Evidence:
        """The observed variables' shares, with each index an element of a variable."""
        source = self
        if self.equations.affine.jacobians:
            source = Problem(self.reading, substitute=False)
        shares = {k: v for k, v in source.shares.items() if k not in self.reading.unknowns}
        return Evidence(source.table, shares)


def _usable(height: Array) -> Array:
    """PyMC rejects a point whose density is NaN; an infinite one has only overflowed."""
    return np.where(np.isfinite(height), height, -np.inf)
