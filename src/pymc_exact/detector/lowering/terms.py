"""A joint density on one table of coefficients, with the prior of θ kept apart from the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, elements
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.tables import Tabulator
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils.arrays import Array


@dataclass(frozen=True)
class Tabulated:
    functions: Tabulator
    prior: GaussianFactor
    rest: GaussianFactor
    natural: Array
    """The coefficients that hold the hyperparameters as they were declared."""

    @property
    def whole(self) -> GaussianFactor:
        return GaussianFactor.product([self.rest, self.prior])


@dataclass(frozen=True)
class Untabulated:
    """Rows and terms on the joint density's own table, and expressions that are yet to join it."""

    functions: Tabulator
    total: GaussianFactor
    priors: list[Value]
    ratios: list[Value]
    """What conjugate variables leave once they are integrated out."""
    natural: list[Value]

    def tabulated(self, apart: bool) -> Tabulated:
        """On a new table, with a term for each element if they are kept `apart`."""
        table = self.functions.coefficients.copy()
        known = len(table.sources)
        prior = _totals(table, self.priors, apart)
        functions = replace(self.functions.of(table), priors=frozenset(table.sources[known:]))
        natural = [np.zeros(0, int), *(table.source(value).ravel() for value in self.natural)]
        total = _by_element(table, self.total) if apart else self.total
        rest = GaussianFactor.product([total, _totals(table, self.ratios, apart)])
        return Tabulated(functions, prior, rest, np.concatenate(natural))


def _totals(
    table: Coefficients, values: Sequence[Value], apart: bool, weights: Array | None = None
) -> GaussianFactor:
    found = []
    for value, weight in zip(
        values, np.ones(len(values)) if weights is None else weights, strict=True
    ):
        pieces = elements.summands(value, weight) if apart else [(gr.total(value), weight)]
        for piece, times in pieces:
            if gr.symbolic(piece):
                (piece,) = elements.with_local_checks([piece]) if apart else (piece,)
                found.append(GaussianFactor.of_terms(table.source(piece), times))
            else:
                found.append(GaussianFactor(constant=times * float(piece.sum())))
    return GaussianFactor.product(found)


def _by_element(table: Coefficients, total: GaussianFactor) -> GaussianFactor:
    """With each term that is a total replaced by its summands."""
    totals = {
        run.start: run.operands[0]
        for run in table.runs
        if run.kind == "source" and run.stop - run.start == 1
    }
    whole = np.isin(total.coefficients, list(totals))
    terms = _totals(
        table, [totals[k] for k in total.coefficients[whole]], True, total.counts[whole]
    )
    rest = replace(total, coefficients=total.coefficients[~whole], counts=total.counts[~whole])
    return GaussianFactor.product([rest, terms])
