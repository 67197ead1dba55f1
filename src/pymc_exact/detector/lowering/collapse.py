"""Integrating conjugate variables out of a joint density."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.conjugate import Pair
from pymc_exact.detector.distributions.conjugate import STATISTICS, Prior
from pymc_exact.detector.graph import Value
from pymc_exact.detector.lowering.joint import Joint
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils.arrays import Array


@dataclass(frozen=True)
class Conjugate:
    """A variable's posterior, given the hyperparameters of its prior."""

    pair: Pair
    parameters: tuple[Value, ...]

    @property
    def typical(self) -> Array:
        """A possible value, on a leading axis of length one."""
        shape = self.parameters[0].shape
        return np.full((1, *shape), 1 / shape[-1] if self.pair.simplex else 0.5)

    def at(self, values: Mapping[str, Array]) -> list[Array]:
        """Its parameters at one value of the hyperparameters."""
        return gr.Program(self.parameters)(values, 1)

    @property
    def marginal(self) -> tuple[Value, ...]:
        """The parameters of each scalar's own distribution."""
        if not self.pair.simplex:
            return self.parameters
        (own,) = self.parameters
        return own, gr.subtract(gr.reshape(gr.total(own, [-1]), (*own.shape[:-1], 1)), own)


def log_ratio(pair: Pair, parameters: tuple[Value, ...], counts: list[Array]) -> Value:
    """The terms of the log marginal likelihood of some counts."""
    name = f"the evidence of a {'Dirichlet' if pair.simplex else pair.log_marginal.__name__}"
    if not (pair.simplex and gr.symbolic(*parameters)):
        return gr.Function(name, pair.log_marginal)(*parameters, *counts)
    return gr.Expr(
        gr.Batched(name, pair.log_marginal, (1, 1)), [*parameters, *counts], counts[0].shape
    )


def collapsed(
    joint: Joint, priors: Mapping[str, Prior]
) -> tuple[dict[str, Conjugate], GaussianFactor, list[Value]]:
    """Their posteriors, what is left of the density, and the terms that take their place."""
    if not priors:
        return {}, joint.total, []
    total, table, posteriors, ratios = joint.total, joint.table.copy(), {}, []
    numbers = {
        k: [table.source(s.of(p.value)) for s in STATISTICS[p.pair]] for k, p in priors.items()
    }
    left = np.bincount(total.coefficients, total.counts, table.size)
    for name, prior in priors.items():
        counts = [left[at].copy() for at in numbers[name]]
        for at in numbers[name]:
            left[at] = 0
        ratios.append(log_ratio(prior.pair, prior.parameters, counts))
        posteriors[name] = Conjugate(
            prior.pair, tuple(map(gr.add, prior.parameters, counts, strict=True))
        )
    return (
        posteriors,
        replace(total, coefficients=np.flatnonzero(left), counts=left[left != 0]),
        ratios,
    )
