"""A model's joint density as numbers, given the natural values of all that is not Gaussian."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.detector.distributions.base import Density, pymc_logp
from pymc_exact.detector.factor_graph import FactorGraph, blaming
from pymc_exact.detector.graph import Program, Value
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.rows import Layout
from pymc_exact.gaussian import dual
from pymc_exact.gaussian.factor import Conditional
from pymc_exact.gaussian.system import System
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils.arrays import Array

_ROUNDING = 1e-9  # let pass where two models are compared


@dataclass(frozen=True)
class Statistics:
    """What some data say: a factor for each observed variable, on a table of its own."""

    table: Coefficients
    factors: dict[str, GaussianFactor]

    def on(
        self,
        table: Coefficients,
        indices: Array | None = None,
        inputs: Mapping[str, Value] | None = None,
    ) -> dict[str, GaussianFactor]:
        """The factors on another table, given what has become of each index and hyperparameter."""
        places = table.adopt(self.table, inputs)
        index = None if indices is None else indices.take
        return {
            name: factor.renumbered(places.take, index) for name, factor in self.factors.items()
        }


class Joint:
    """The rows and terms of a model whose structure has been proven."""

    def __init__(
        self,
        graph: FactorGraph,
        carried: Callable[[Layout], Mapping[str, GaussianFactor]] | None = None,
        substitute: bool = True,
    ) -> None:
        """`carried` gives factors that stand in for the model's own of the same names."""
        self.graph, self.layout = graph, Layout(graph, substitute and carried is None)
        self.priors: dict[str, list[Value]] = {}
        """The terms that involve neither data nor Gaussian unknowns."""
        rest = []
        for density in graph.densities:
            alone = density.role != "likelihood" and not density.deps & self.layout.gaussian
            if alone and (density.deps or density.role == "prior"):
                self.priors[density.name] = self._prior_terms(density)
            else:
                rest.append(density)
        self.declared = dict(zip([d.name for d in rest], self.layout.factors(rest), strict=True))
        self.factors = self.declared | dict(carried(self.layout) if carried else {})
        self.total = GaussianFactor.product([self.layout.volume, *self.factors.values()])
        self.table = self.layout.table

    def _prior_terms(self, density: Density) -> list[Value]:
        if len(density.demands()) == len(density.opaque) + len(density.general):
            return density.opaque + density.general
        unknown = self.graph.unknowns[density.name]
        with blaming(density.name):
            return [pymc_logp(self.graph.tracer, unknown.rv, unknown.value)]

    @cached_property
    def system(self) -> System:
        return dual.system(self.total.rows, self.layout.size)

    def condition(self, values: Mapping[str, Array], count: int) -> tuple[Array, Conditional]:
        """The table, and the distribution of x."""
        table = self.table(values, count)
        return table, self.system.condition(table, _ROUNDING)

    def log_likelihood(self, values: Mapping[str, Array], count: int) -> Array:
        """Everything but the priors, with x integrated out."""
        table, conditional = self.condition(values, count)
        return self.total.log_terms(table) + conditional.log_mass

    def log_prior(self, values: Mapping[str, Array], count: int) -> Array:
        terms = [gr.total(term) for terms in self.priors.values() for term in terms]
        return sum(Program(terms)(values, count), np.zeros(count))

    def statistics(self) -> Statistics:
        """The factors that are not priors, with each index an element of a variable."""
        source = Joint(self.graph, substitute=False) if self.layout.affine.jacobians else self
        return Statistics(
            source.table, {k: v for k, v in source.factors.items() if k not in self.graph.unknowns}
        )
