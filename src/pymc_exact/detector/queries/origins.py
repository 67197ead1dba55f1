"""Each observation's density given θ and the earlier ones, for leaving out the future."""

import numpy as np
from pytensor.graph.basic import Variable

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.families import LEFT_OUT
from pymc_exact.detector.compiled import CompiledModel
from pymc_exact.detector.distributions import gaussian, series
from pymc_exact.detector.distributions.base import Density
from pymc_exact.detector.distributions.gaussian import Noise
from pymc_exact.detector.graph import Value
from pymc_exact.detector.lowering.readouts import Quantity
from pymc_exact.detector.queries import holdouts
from pymc_exact.detector.queries.holdouts import Terms
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted
from pymc_exact.utils.arrays import LOG_2PI, Array


class Origins:
    """The observed variables, whose first axis is time."""

    def __init__(self, model: CompiledModel) -> None:
        self.graph, self.variables = model.graph, model.snapshot.observed
        self.densities = {density.name: density for density in self.graph.densities}
        shapes = {rv.name: self._shape(rv) for rv in self.variables}
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            raise InvalidModelError(
                "lfo() takes the first axis of every observed variable to be time, so they need "
                f"one of the same length. Their shapes are {shapes or 'none'}."
            )
        self.shapes, self.length = shapes, next(iter(shapes.values()))[0]
        orders = [
            getattr(rv.owner.op, "ar_order", 1)
            for rv in self.variables
            if series.time_axis(rv) == 0
        ]
        self.earliest = max(orders, default=0)
        """The fewest observations that a forecast can be given."""

    def _shape(self, rv: Variable) -> tuple[int, ...]:
        axis = series.time_axis(rv)
        if axis is None:
            return holdouts.shape_of_terms(self.graph, rv, self.densities[rv.name], "lfo()")
        if axis:
            raise UnsupportedModelError(
                f"lfo() takes the first axis to be time, and that of {quoted([rv.name])} is not. "
                "Solve each series by itself."
            )
        return self.graph.response(rv).shape

    def _terms(self, rv: Variable) -> Terms | None:
        """From the first value whose density given the past is a term of its own."""
        graph, y = self.graph, self.graph.response(rv)
        if series.time_axis(rv) is not None:
            found = series.one_step(graph.tracer, rv, y)
            return found and _in_turn(found[1], y[found[0] :])
        noise = gaussian.noise(graph.tracer, rv)
        if noise and noise.correlated:
            return _in_turn(noise, y)
        return holdouts.terms(graph, rv, self.densities[rv.name], None)

    def quantities(self, first: int, last: int) -> list[tuple[Quantity, Array]] | None:
        """The terms of the times in a range, under the family `LEFT_OUT`; and the time of each."""
        found = []
        for rv in self.variables:
            if (own := self._terms(rv)) is None:
                return None
            shape = np.broadcast_shapes(own.white.shape, own.base.shape)
            skipped = self.length - shape[0]
            white, base = (
                gr.reshape(
                    gr.index(gr.broadcast(v, shape), np.s_[first - skipped : last - skipped]), [-1]
                )
                for v in (own.white, own.base)
            )
            times = np.repeat(np.arange(first, last), base.size // (last - first))
            found.append((Quantity(rv.name, base, LEFT_OUT, (white, None, base, None)), times))
        return found

    def until(self, time: int) -> CompiledModel:
        """The model with only the observations before a time."""
        graph, found = self.graph, dict(self.densities)
        for rv in self.variables:
            whole = found[rv.name]
            if series.time_axis(rv) is None:
                kept = np.zeros(self.shapes[rv.name], bool)
                kept[:time] = True
                found[rv.name] = holdouts.partial(graph, rv, whole, kept)
            else:
                found[rv.name] = Density(whole.name, whole.role, whole.family)
                gaussian.build(graph.tracer, found[rv.name], rv, graph.response(rv)[:time])
        return CompiledModel(graph.with_densities(list(found.values()), graph.proof))


def _in_turn(noise: Noise, y: Array) -> Terms:
    """A Cholesky factor whitens each value given the ones before it."""
    residual: Value = gr.subtract(noise.mean, y)
    if not noise.correlated:
        return Terms(
            gr.divide(residual, noise.scale), gr.subtract(-LOG_2PI / 2, gr.log(noise.scale))
        )
    white = gr.reshape(gr.solve_lower(noise.scale, gr.reshape(residual, (*y.shape, 1))), y.shape)
    return Terms(white, gr.subtract(-LOG_2PI / 2, gr.log(gr.diagonal(noise.scale))))
