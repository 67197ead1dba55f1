"""Forecasting a regression on lags of its own response, such as a vector autoregression.

The series is one container, which both the mean and `observed=` slice. Each future row is drawn
in turn, and is fed back as the next one's lag.
"""

from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

import pymc_exact.detector.graph as gr
from pymc_exact.detector.analysis import relabelling
from pymc_exact.detector.distributions.likelihood import Response
from pymc_exact.detector.distributions.responses import Sampler
from pymc_exact.detector.graph import Expr, Program, Value, elements
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.errors import UnsupportedModelError
from pymc_exact.utils.arrays import Array


@dataclass(frozen=True)
class Feedback:
    """A container that is longer under the new coords, with its future rows as an input."""

    container: str
    future: Expr
    series: Value


def find(snapshot: Snapshot, rv: Variable) -> Feedback | None:
    for name in relabelling.lagged(snapshot, rv):
        past, labels = snapshot.value_of(name), snapshot.coords.get(snapshot.dims_of(name)[0], ())
        if len(labels) > len(past):
            future = gr.variable(rv.name, (len(labels) - len(past), *past.shape[1:]), 0)
            return Feedback(name, future, gr.concatenate([past, future]))
    return None


def sampler(feedback: Feedback, response: Response, observed: Value) -> Sampler:
    """`response` and `observed` are read with the whole series in the container."""
    future, (sources, at) = feedback.future, gr.unmoved(observed)
    steps, start = future.shape[0], sum(source.size for source in sources) - future.size
    last = start + np.arange(future.size).reshape(future.shape)
    if sources[-1] is not future or not np.array_equal(at[-steps:], last):
        raise NotImplementedError(
            f"its observed values are not the last rows of '{feedback.container}'"
        )

    def program(row: int) -> Program:
        positions = [
            np.arange(p.size).reshape(p.shape)[[row if p.shape[0] > 1 else 0]]
            for p in response.parameters
        ]
        chosen = elements.selected(list(zip(response.parameters, positions, strict=True)))
        return Program(chosen)

    programs = [program(row) for row in range(-steps, 0)]

    def draw(values: dict[str, Array], count: int, rng: np.random.Generator) -> Array:
        rows = np.full((count, *future.shape), np.nan)
        for step, parameters in enumerate(programs):
            given = parameters(values | {future.info: rows}, count)
            if any(np.isnan(value).all(axis=0).any() for value in given):
                raise UnsupportedModelError(
                    f"'{future.info}' cannot be forecast, because its parameters use the present "
                    f"or the future of '{feedback.container}'. Compute them from its lags alone."
                )
            rows[:, [step]] = response.draw(rng, (count, 1, *future.shape[1:]), given)
        return rows

    return draw
