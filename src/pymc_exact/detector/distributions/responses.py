"""Variables that are drawn, and not integrated: new observations, and generated unknowns."""

from collections.abc import Callable, Iterable

import numpy as np

from pymc_exact.detector.distributions.likelihood import Response
from pymc_exact.detector.graph import Program, Shape, Value, ancestry
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_BATCH = 2**17  # numbers in one step of a program, which then stay in the cache

type Sampler = Callable[[dict[str, Array], int, np.random.Generator], Array]
"""Draws a further input, given the values so far and how many there are of each."""


class Responses:
    """Each is an input of later expressions, under its own name."""

    def __init__(self) -> None:
        self._samplers: dict[str, tuple[Sampler, list[Value]]] = {}

    def add(self, name: str, sampler: Sampler, parameters: list[Value]) -> None:
        self._samplers[name] = sampler, parameters

    def add_plain(self, name: str, response: Response, shape: Shape) -> None:
        program = Program(response.parameters)

        def sampler(values: dict[str, Array], count: int, rng: np.random.Generator) -> Array:
            parts = []
            for at in parallel.pieces(count, _BATCH // program.width):
                some, length = {k: v[at] for k, v in values.items()}, at.stop - at.start
                parts.append(response.draw(rng, (length, *shape), program(some, length)))
            return np.concatenate(parts)

        self.add(name, sampler, response.parameters)

    def samplers(self, values: Iterable[Value]) -> dict[str, Sampler]:
        """How to draw each one that some values need, in order."""
        roots, found = list(values), {}
        for name, (sampler, parameters) in reversed(self._samplers.items()):
            if any(not node.args and node.info == name for node in ancestry(roots)):
                found[name], roots = sampler, roots + parameters
        return dict(reversed(found.items()))
