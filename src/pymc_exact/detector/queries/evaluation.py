"""From draws of the coordinates and of x, to draws of named values."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.detector.distributions.responses import Sampler
from pymc_exact.detector.graph import Program, Value, elements
from pymc_exact.detector.lowering.plan import Plan
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_BATCH = 2**20  # numbers in one step of a program
_FEW_UNITS = 256  # scalars that one element may depend on, if only their units are to be drawn


class Evaluator:
    """Computes some values, drawing any conjugate variables and responses that they need."""

    def __init__(
        self, plan: Plan, outputs: Mapping[Any, Value], samplers: Mapping[str, Sampler] = {}
    ) -> None:
        layout = plan.joint.layout
        self.plan, self.outputs, self.samplers = plan, outputs, samplers
        self.program = Program(list(outputs.values()))
        used = {node.info for node in self.program.inputs}
        everything = bool(samplers or layout.affine.jacobians)
        self.readers = {k: layout.reader(k) for k in layout.slots if k in used or samplers}
        self.natural = Program(list(plan.coordinates.natural.values()))
        self.conjugates = {
            name: (posterior.pair.draw, Program(posterior.parameters))
            for name, posterior in plan.conjugates.items()
            if name in used or everything
        }

    def units(self) -> Array | None:
        """The only units that the values depend on, or None if that is not known."""
        plan, layout = self.plan, self.plan.joint.layout
        plain = all(layout.slots[k].shape == layout.affine.bases[k].shape for k in self.readers)
        if (
            not plan.partition
            or self.samplers
            or self.conjugates
            or layout.affine.jacobians
            or not plain
        ):
            return None
        vector, count = plan.coordinates.vector, plan.coordinates.size
        inputs = plan.coordinates.natural | {
            k: gr.gather([vector], count + layout.slots[k]) for k in self.readers
        }
        lists = elements.dependence(gr.substituted(self.program.outputs, inputs), _FEW_UNITS)
        scalars = np.unique(np.concatenate([each.ravel() for each in lists]))
        return (
            None
            if elements.TIED in scalars
            else np.unique(plan.partition.unit[scalars[scalars >= 0]])
        )

    def __call__(
        self,
        points: Array,
        x: Array,
        rng: np.random.Generator,
        out: Callable[[Hashable, slice, Array], None],
    ) -> None:
        """Pass each value to `out`, a few draws at a time."""
        count = len(points)
        values = dict(
            zip(self.plan.coordinates.natural, self.natural({"": points}, count), strict=True)
        )
        for name, (draw, parameters) in self.conjugates.items():
            values[name] = draw(rng, *parameters(values, count))
        values |= {name: read(values, x) for name, read in self.readers.items()}
        for at in parallel.pieces(count, _BATCH // self.program.width):
            some, length = {name: value[at] for name, value in values.items()}, at.stop - at.start
            for name, sampler in self.samplers.items():
                some[name] = sampler(some, length, rng)
            for key, value in zip(self.outputs, self.program(some, length), strict=True):
                out(key, at, value)
