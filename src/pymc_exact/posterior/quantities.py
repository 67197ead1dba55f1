"""Named values that are Gaussian given θ, and their marginal distributions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pymc_exact import workers
from pymc_exact.detector import algebra as al
from pymc_exact.detector import expr as ex
from pymc_exact.detector import forms, smoothness
from pymc_exact.detector.degree import Linearity
from pymc_exact.detector.expr import Program, Value
from pymc_exact.errors import UnsupportedModelError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.marginals import Marginals
from pymc_exact.limits import require_room
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.problem import Nodes, Problem
from pymc_exact.quadrature import mixtures, placement
from pymc_exact.quadrature.mixtures import Mixture
from pymc_exact.quadrature.moments import Endless, Moments
from pymc_exact.quadrature.tails import Function, Tails, of_powers
from pymc_exact.quadrature.target import Rule

_FEW = 48  # functions of θ alone that get a continuous marginal each


@dataclass(frozen=True, eq=False)
class Quantity:
    """`value`, plus independent noise of some variance; exponentiated if `logarithmic`."""

    name: str
    value: Value
    noise: Value = None
    logarithmic: bool = False


class Group:
    """Quantities that are evaluated together, laid end to end."""

    def __init__(self, fit: Fit, problem: Problem, quantities: Sequence[Quantity]) -> None:
        """`problem` is the fit's own, or one that has more Gaussian unknowns."""
        self.fit, self.problem = fit, problem
        gaussian = problem.equations.gaussian
        self.random = [q for q in quantities if ex.deps(q.value) & gaussian]
        self.fixed = [q for q in quantities if not ex.deps(q.value) & gaussian]
        self.quantities = self.random + self.fixed
        for quantity in self.random:
            proof = Linearity(gaussian, int.bit_count)
            proof.require([(quantity.value, 1, "")])
            if proof.causes:
                raise UnsupportedModelError(
                    f"'{quantity.name}' is not linear in the Gaussian unknowns (it involves "
                    f"{next(iter(proof.causes.values())).operation}), so it has no exact "
                    "summary. Use sample(), whose draws include it."
                )
        ends = np.cumsum([0] + [q.value.size for q in self.quantities])
        self.size, self.split = int(ends[-1]), int(ends[len(self.random)])
        self.places = {
            q.name: slice(a, b) for q, a, b in zip(self.quantities, ends, ends[1:], strict=False)
        }
        self._lines: dict[tuple[str, int], Mixture] = {}
        self.by_name = {q.name: q for q in quantities}
        self.noisy = [q for q in self.quantities if q.noise is not None]
        self.program = Program([q.value for q in self.fixed] + [q.noise for q in self.noisy])
        self.affine, self.system = problem.equations.affine.fork(), problem.system
        if self.random:
            self.linear = forms.join([self.affine(q.value) for q in self.random]).linear()
            self.marginals = Marginals(self.linear, self.system.size)
            self.system = self.system.holding(*self.marginals.wanted)

    def over(self, rule: Rule, extra: int = 0) -> Iterator[tuple[slice, dict[str, Array], Array]]:
        """Batches of a rule's nodes: where, θ there, and the rounding error allowed."""
        values = self.fit.problem.space(rule.u, rule.state)[0]
        depth = rule.log_weight.max() - rule.log_weight
        allowed = self.problem.allowed * np.exp(np.minimum(depth / 2, 6))
        for at in self.problem.batches(len(rule), self.size + self.program.width + extra):
            yield at, {name: value[at] for name, value in values.items()}, allowed[at]

    def nodes(self, values: dict[str, Array], allowed: Array) -> Nodes:
        return self.problem.at(values, len(allowed), allowed, self.affine.table, self.system)

    def conditional(self, rule: Rule) -> tuple[Array, Array]:
        """Means and variances at each node, before any exponentiation."""
        what = f"The marginals of {quoted(self.places)} at {len(rule):,} nodes"
        require_room(
            2.0 * self.size * len(rule), what, "Ask for fewer with var_names, or use sample()."
        )
        means, variances = np.empty((self.size, len(rule))), np.zeros((self.size, len(rule)))

        def fill(batch: tuple[slice, dict[str, Array], Array]) -> None:
            at, values, allowed = batch
            if self.random:
                nodes = self.nodes(values, allowed)
                means[: self.split, at] = self.linear(nodes.table, nodes.conditional.mean())
                variances[: self.split, at] = self.marginals.variances(
                    nodes.conditional, nodes.table, allowed
                )
            results = iter(self.program(values, len(allowed)))
            for quantities, out in ((self.fixed, means), (self.noisy, variances)):
                for quantity in quantities:
                    result = np.broadcast_to(next(results), (len(allowed), *quantity.value.shape))
                    cells = out[self.places[quantity.name], at]
                    cells[...] = result.reshape(len(allowed), -1).T + (
                        cells if out is variances else 0
                    )

        self.problem.run(fill, list(self.over(rule)))
        return means, variances

    def _natural(self, known: Endless, rule: Rule) -> tuple[Array, Array]:
        """Where an exponential is known to have no sd, its mean is judged alone."""
        means, variances = self.conditional(rule)
        for at in (self.places[q.name] for q in self.quantities if q.logarithmic):
            means[at] = np.exp(means[at] + variances[at] / 2)
            variances[at] = np.where(
                known[2, at, None], 0, means[at] ** 2 * np.expm1(variances[at])
            )
        return means, variances

    def _integrated(self, natural: bool) -> Moments:
        integrator = self.fit.integrator
        tails = integrator.tails if integrator and natural else None
        diverging = self._diverging(tails) if tails else np.zeros((3, self.size), bool)
        evaluate = partial(self._natural, diverging) if natural else self.conditional
        if integrator is None:
            return Moments(self.fit.rule, *evaluate(self.fit.rule))
        steps = ex.ancestry(v for q in self.quantities for v in (q.value, q.noise))
        order = self.problem.space.smoothness(steps)
        return integrator.expect(evaluate, quoted(self.places), order, diverging)[1]

    def _diverging(self, tails: Tails) -> Endless:
        """The moments that are infinite because a quantity grows faster than θ does."""
        found, powers = np.zeros((3, self.size), bool), list[Function]()
        for q in self.quantities:
            at = self.places[q.name]
            if q.logarithmic:
                every = np.broadcast_to(tails.of_exponentials(self.conditional), found.shape)
                found[:, at] = every[:, at]
                continue
            parts = [(q.value, q in self.random)]
            if q.noise is not None:
                sd = al.apply("sqrt", np.sqrt, q.noise)
                parts.append((ex.broadcast(sd, q.value.shape), True))
            for part, either_sign in parts:
                if not ex.deps(part) & ~self.problem.equations.gaussian or part.op == "input":
                    continue
                powers.append(partial(self._evaluate, Program([part])))
                if smoothness.exponential(ex.ancestry([part])):
                    endless = tails.of_overflows(powers[-1])
                    found[:, at] |= endless
                    found[:2, at] |= either_sign & endless[:2].any(axis=0)
        return found | of_powers(tails.outgrown(powers), self.conditional) if powers else found

    def _evaluate(self, program: Program, u: Array, state: Array) -> Array:
        """A function of θ, (elements, points). Gaussian unknowns take arbitrary values."""
        parts, space = workers.pieces(len(u), 2**20 // program.width), self.fit.problem.space
        rng, inputs = np.random.default_rng(0), [n for n in program.nodes if n.op == "input"]
        held = {
            n.info: np.broadcast_to(rng.normal(size=n.shape), (len(u), *n.shape)) for n in inputs
        }
        found = [
            program({k: v[at] for k, v in held.items()} | space(u[at], state[at])[0], len(u[at]))[0]
            for at in parts
        ]
        return np.concatenate(found, dtype=float).reshape(len(u), -1).T

    @cached_property
    def moments(self) -> Moments:
        return self._integrated(natural=True)

    @cached_property
    def _components(self) -> Mixture:
        logs = any(q.logarithmic for q in self.quantities)
        moments = self._integrated(natural=False) if logs else self.moments
        weight = moments.rule.weight
        kept = slice(None) if weight.min() > 1e-9 else weight > 1e-9
        sds = np.sqrt(moments.variances[:, kept].clip(0))
        return Mixture(weight[kept] / weight[kept].sum(), moments.means[:, kept], sds)

    @cached_property
    def _crowded(self) -> Mixture:
        assert self.fit.integrator
        weighed = self.random or not self.fit.integrator.settled[0].grids
        cost = (self.problem.work if weighed else self.program.work) + 30 * self.size
        rule = placement.crowd(self.fit.integrator, int(np.clip(3e8 / cost, 1024, 2**16)))
        means, variances = self.conditional(rule)
        return Mixture(rule.weight, means, np.sqrt(variances.clip(0)))

    def mixtures(
        self, name: str, smooth: bool = False, only: int | None = None
    ) -> Iterator[tuple[Array | slice, Mixture]]:
        """Marginals of some of a quantity's elements at a time, on the Gaussian scale.

        With `smooth`, a continuous quantity always gets a density, not point masses.
        """
        place, integrator = self.places[name], self.fit.integrator
        if only is not None:
            place = slice(place.start + only, place.start + only + 1)
        mixture = self._components[place]
        quantity = self.by_name[name]
        discrete = sum(h.value.deps for h in self.problem.space.variables if h.support is not None)
        if not (integrator and integrator.peaks and ex.deps(quantity.value) & ~discrete):
            yield slice(None), mixture
            return
        lumpy = mixture.lumpy()
        if not lumpy.all():
            yield (
                (np.flatnonzero(~lumpy), mixture[~lumpy]) if lumpy.any() else (slice(None), mixture)
            )
        alone = quantity in self.fixed and quantity.noise is None
        alone &= self.problem.space.smoothness(ex.ancestry([quantity.value])) > 0
        if alone and integrator.settled[0].grids and lumpy.sum() <= _FEW:
            for element in np.flatnonzero(lumpy):
                yield element[None], self._continuous(name, int(element) + (only or 0))
        elif lumpy.any():
            crowded = self._crowded[place][lumpy]
            yield np.flatnonzero(lumpy), crowded.smoothed() if smooth else crowded

    def _continuous(self, name: str, element: int) -> Mixture:
        if (name, element) not in self._lines:
            value = self.by_name[name].value
            program = Program([ex.gather([value], np.array(element))])
            assert self.fit.integrator
            self._lines[name, element] = mixtures.marginal(
                self.fit.integrator, lambda u, state: self._evaluate(program, u, state)[0]
            )
        return self._lines[name, element]

    def covariance(self) -> Array:
        """The covariance of all the elements: within nodes, plus between them."""
        what = f"The covariance matrix of {self.size:,} scalars"
        need = 2.0 * self.size * max(self.size, self.system.size)
        require_room(need, what, "Ask for fewer with var_names, or use std().")
        moments = self.moments
        weight = moments.rule.weight
        gaps = (moments.means - (moments.means @ weight)[:, None]) * np.sqrt(weight)
        covariance = gaps @ gaps.T
        for at, values, allowed in self.over(moments.rule) if self.random else ():
            nodes = self.nodes(values, allowed)
            vectors = np.zeros((nodes.count, self.system.size, self.split))
            vectors[:, self.linear.support[0]] = self.linear.dense_at(nodes.table).mT
            for k, share in enumerate(weight[at]):
                root = nodes.conditional.root(k, vectors[k])
                covariance[: self.split, : self.split] += share * (root.T @ root)
            workers.report(at.stop, len(weight))
        endless = ~np.isfinite(moments.sd)
        covariance[endless], covariance[:, endless] = np.nan, np.nan
        covariance[np.diag_indices(self.size)] = moments.sd**2
        return covariance
