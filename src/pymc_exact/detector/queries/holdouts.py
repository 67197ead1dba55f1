"""Each observation's density given θ, in the terms that leaving it out needs."""

import itertools
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.conjugate import log_rising
from pymc_exact.blocks.families import LEFT_OUT
from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.distributions import gaussian, likelihood, series
from pymc_exact.detector.distributions.base import Density
from pymc_exact.detector.distributions.conjugate import Likelihood
from pymc_exact.detector.factor_graph import FactorGraph
from pymc_exact.detector.graph import Shape, Value, elements, quadratic
from pymc_exact.detector.lowering.plan import Plan
from pymc_exact.detector.lowering.readouts import Quantity
from pymc_exact.errors import InvalidModelError, UnsupportedModelError
from pymc_exact.utils.arrays import LOG_2PI, Array, distinct, distinct_pairs

_RISING = gr.Function("a rising factorial", log_rising)


@dataclass(frozen=True)
class Terms:
    """Given x, θ and the other units, an observation's log density is base - white² / 2."""

    white: Value
    base: Value


class Observations:
    """All the observed variables, laid end to end."""

    def __init__(self, model: CompiledModel, plan: Plan) -> None:
        self.graph, self.plan = model.graph, plan
        self.variables = model.snapshot.observed
        if not self.variables:
            raise InvalidModelError("The model has no observed variable to leave out.")
        self.densities = {density.name: density for density in self.graph.densities}
        self.shapes = {
            rv.name: shape_of_terms(self.graph, rv, self.densities[rv.name], "loo()")
            for rv in self.variables
        }
        ends = np.cumsum([0] + [int(np.prod(shape)) for shape in self.shapes.values()])
        self.places = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self.count = int(ends[-1])

    def quantities(self, codes: Array | None) -> list[tuple[Quantity, Array]]:
        """Terms under the family `LEFT_OUT`, and the unit that each is part of.

        `codes` has the group of each observation, if they are not left out one by one.
        """
        found, conjugate = [], []
        for rv, at in zip(self.variables, self.places, strict=True):
            units = np.arange(at.start, at.stop) if codes is None else codes[at]
            pair = self.graph.conjugate_terms(rv) if self.densities[rv.name].statistics else None
            if pair and all(v.info in self.plan.conjugates for v in pair.variables):
                conjugate.append((pair, units))
                continue
            own = terms(self.graph, rv, self.densities[rv.name], None if codes is None else units)
            white, base = (
                gr.reshape(gr.broadcast(v, self.shapes[rv.name]), [-1])
                for v in (own.white, own.base)
            )
            found.append((Quantity(rv.name, base, LEFT_OUT, (white, None, base, None)), units))
        return found + [
            pair for name in self.plan.conjugates for pair in self._of_conjugate(name, conjugate)
        ]

    def _of_conjugate(
        self, name: str, likelihoods: list[tuple[Likelihood, Array]]
    ) -> list[tuple[Quantity, Array]]:
        """A ratio of normalising constants, with and without each unit's own counts."""
        columns = []
        for terms, units in likelihoods:
            units, start = np.repeat(units, terms.positions.size // max(len(units), 1)), 0
            for variable in terms.variables:
                positions, start = terms.positions.ravel() - start, start + variable.size
                own = (positions >= 0) & (positions < variable.size) & (variable.info == name)
                if own.any():
                    columns.append(
                        [a.ravel()[own] for a in (units, positions, terms.constant, *terms.counts)]
                    )
        if not columns:
            return []
        posterior = self.plan.conjugates[name]
        units, positions, *numbers = map(np.concatenate, zip(*columns, strict=True))
        units, positions, pair = distinct_pairs(units, positions)
        constant, *counts = (np.bincount(pair, values) for values in numbers)

        def terms_of(
            ratio: gr.Function, parameters: list[Value], counts: list[Array], constant: Array
        ) -> Quantity:
            without = ratio(*map(gr.subtract, parameters, counts, strict=True), *counts)
            sign = np.array(1.0 if constant.ndim else -1.0)
            base, gain = (
                gr.multiply(without, sign),
                gr.multiply(gr.subtract(ratio(*parameters, *counts), without), sign),
            )
            return Quantity(
                f"{name} {sign}", base, LEFT_OUT, (np.zeros(()), None, gr.add(base, constant), gain)
            )

        parameters = [gr.gather([p], positions) for p in posterior.parameters]
        if not posterior.pair.simplex:
            ratio = gr.Function(f"the evidence for {name}", posterior.pair.log_marginal)
            return [(terms_of(ratio, parameters, counts, constant), units)]
        # A simplex has a term for each share, less one for their total.
        owners, simplexes, pair = distinct_pairs(
            units, positions // posterior.parameters[0].shape[-1]
        )
        totals = [gr.gather([gr.total(posterior.parameters[0], [-1])], simplexes)]
        whole = terms_of(_RISING, totals, [np.bincount(pair, counts[0])], np.zeros(()))
        return [(terms_of(_RISING, parameters, counts, constant), units), (whole, owners)]

    def without(self, removed: Array) -> CompiledModel:
        """The model with some observations left out."""
        graph, found = self.graph, dict(self.densities)
        for rv, at in zip(self.variables, self.places, strict=True):
            if not (kept := ~removed[at].reshape(self.shapes[rv.name])).all():
                found[rv.name] = partial(graph, rv, found[rv.name], kept)
        return CompiledModel(graph.with_densities(list(found.values()), graph.proof))


def shape_of_terms(graph: FactorGraph, rv: Variable, density: Density, method: str) -> Shape:
    """That of the response, less the axes of a vector that is not Gaussian."""
    shape, own = graph.response(rv).shape, density.opaque + density.general
    if rv in graph.predictors:
        raise _not_covered(density, method, "is also a predictor")
    if density.power != 1:
        raise _not_covered(density, method, "has total_size")
    single = len(own) == len(density.demands()) == 1 and series.time_axis(rv) is None
    if single and (own[0].shape == shape or (density.opaque and own[0].shape == shape[:-1])):
        return own[0].shape
    if series.time_axis(rv) is not None:
        raise UnsupportedModelError(
            f"'{rv.name}' is a time series, whose later values depend on each one that loo() "
            "would leave out. Use lfo(start), which leaves out the future."
        )
    if not gaussian.noise(graph.tracer, rv):
        raise _not_covered(density, method)
    return shape


def partial(graph: FactorGraph, rv: Variable, whole: Density, kept: Array) -> Density:
    """The density of only some of a response's values, with any sufficient statistics."""
    density = likelihood.partial(graph.tracer, whole, rv, graph.response(rv), kept)
    if whole.statistics and (pair := graph.conjugate_terms(rv)):
        margins = (1,) * (pair.constant.ndim - kept.ndim)
        density.statistics = pair.statistics(kept.reshape(kept.shape + margins))
    return density


def summed(
    quantities: list[tuple[Quantity, Array]], plan: Plan
) -> list[tuple[Quantity, Array]] | None:
    """One term for each unit, if no Gaussian unknown enters any."""
    if any(
        gr.deps(quantity.parameters[0]) & plan.joint.layout.gaussian for quantity, _ in quantities
    ):
        return None
    units, place = distinct(np.concatenate([units for _, units in quantities]))
    bases, gains = [], []
    for quantity, _ in quantities:
        white, _, base, gain = quantity.parameters
        bases.append(
            gr.broadcast(gr.subtract(base, gr.multiply(gr.square(white), 0.5)), quantity.shape)
        )
        gains.append(gr.broadcast(np.zeros(()) if gain is None else gain, quantity.shape))
    base, gain = (
        gr.scatter(gr.concatenate(values), place, units.shape) for values in (bases, gains)
    )
    return [(Quantity("groups", base, LEFT_OUT, (np.zeros(()), None, base, gain)), units)]


def _not_covered(density: Density, method: str = "loo()", why: str = "") -> UnsupportedModelError:
    return UnsupportedModelError(
        f"'{density.name}' {why or f'has the distribution {density.family}'}, so leaving out one "
        f"of its values is not covered by {method}. Compare models by log_evidence()."
    )


def _of_quadratic(graph: FactorGraph, density: Density, term: Value) -> Terms:
    """A custom density, if it is a weighted square for each observation."""
    products = quadratic.split(term, graph.proof.gaussian).products
    if (
        len(products) != 1
        or products[0][1] is not products[0][2]
        or products[0][1].shape != term.shape
    ):
        raise _not_covered(density)
    weight, residual, _ = products[0]
    white = gr.multiply(residual, gr.sqrt(gr.multiply(weight, -2.0)))
    zeros = {k: np.zeros(graph.unknowns[k].value.shape) for k in graph.names(graph.proof.gaussian)}
    return Terms(white, *gr.substituted([gr.add(term, gr.multiply(gr.square(white), 0.5))], zeros))


def terms(graph: FactorGraph, rv: Variable, density: Density, codes: Array | None) -> Terms:
    y, noise = graph.response(rv), gaussian.noise(graph.tracer, rv)
    if noise is None:
        (term,) = elements.with_local_checks(density.opaque + density.general)
        return (
            _of_quadratic(graph, density, term)
            if gr.deps(term) & graph.proof.gaussian
            else Terms(np.zeros(()), term)
        )
    base = -LOG_2PI / 2 - (np.log(y) if noise.logarithmic else np.zeros(()))
    residual = gr.subtract(noise.mean, np.log(y) if noise.logarithmic else y)
    if not noise.correlated:
        base = gr.subtract(base, gr.log(noise.scale))
        return Terms(gr.divide(residual, noise.scale), gr.broadcast(base, y.shape))

    # With precision P, the rows left out have precision P_gg and residual P_gg⁻¹(P r)_g.
    inverse = gr.solve_lower(noise.scale, np.eye(y.shape[-1]))
    precision = gr.matmul(gr.swap(inverse), inverse)
    pulled = gr.matmul(precision, gr.reshape(residual, (*y.shape, 1)))
    if codes is None:
        root = gr.sqrt(gr.diagonal(precision))
        white = gr.divide(gr.reshape(pulled, y.shape), root)
    else:
        codes = codes.reshape(y.shape)
        together = codes[..., :, None] == codes[..., None, :]
        lower = gr.cholesky(gr.where(together, precision, np.zeros(())))
        root, white = gr.diagonal(lower), gr.reshape(gr.solve_lower(lower, pulled), y.shape)
    return Terms(white, gr.broadcast(gr.add(base, gr.log(root)), y.shape))
