"""Scalars that have a known distribution once a block's coordinates are given."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_exact.blocks.base import Functions
from pymc_exact.blocks.families import LOGNORMAL, NORMAL, Family
from pymc_exact.blocks.gaussian import GaussianBlock
from pymc_exact.gaussian.rows import Linear
from pymc_exact.gaussian.variances import Variances
from pymc_exact.utils.arrays import Array, distinct


@dataclass(frozen=True, eq=False)
class Readout:
    """Each parameter of the family is a function of θ, or zero.

    A `linear` function of x adds its mean to the first, and its variance to the second.
    """

    functions: Functions
    family: Family
    size: int
    parameters: tuple[Array | None, ...]
    linear: Linear | None = None

    def take(self, rows: Array) -> Readout:
        """Some of the scalars."""
        return self if len(rows) == self.size else self.reordered(rows)

    def reordered(self, rows: Array) -> Readout:
        """The scalars at these positions."""
        parameters = tuple(
            None if numbers is None else numbers[rows] for numbers in self.parameters
        )
        linear = self.linear and self.linear.take(rows)
        linear = linear.pruned() if linear and linear.sparse else linear
        return replace(self, size=len(rows), parameters=parameters, linear=linear)


class Reader:
    """A readout, bound to the block that holds all its unknowns."""

    def __init__(self, readout: Readout, block: GaussianBlock) -> None:
        self.readout, self.block, self.system = readout, block, block.system
        self.size, self.family, self.linear = readout.size, readout.family, readout.linear
        if self.linear and block.indices is not None:
            self.linear = self.linear.pruned()
        used = [numbers for numbers in readout.parameters if numbers is not None]
        used += [self.linear.coefficient] if self.linear else []
        numbers = distinct(np.concatenate([np.zeros(1, np.int64), *used]))[0]
        self.table = readout.functions.table(numbers, block.coordinates)
        self.parameters = [
            None if p is None else numbers.searchsorted(p) for p in readout.parameters
        ]
        self.random = bool(self.linear and self.linear.index.any())
        """Whether it involves Gaussian unknowns."""
        if self.linear:
            index = self.linear.index
            index = index if block.indices is None else block.indices.searchsorted(index)
            self.linear = Linear(
                self.linear.matrix, numbers.searchsorted(self.linear.coefficient), index
            )
        if self.linear and self.random:
            self.variances = Variances(self.linear, block.system.size)
            self.system = block.system.holding(*self.variances.wanted)

    @property
    def work(self) -> float:
        return self.table.work + self.size + (self.block.work if self.random else 0)

    @property
    def is_function(self) -> bool:
        """Whether each scalar is a function of the coordinates, with no spread of its own."""
        return self.family in (NORMAL, LOGNORMAL) and not self.random and self.parameters[1] is None

    def batches(self, count: int) -> list[slice]:
        return self.block.batches(count, self.size + self.table.width, factored=self.random)

    def __call__(self, points: Array, allowed: Array) -> list[Array]:
        """The family's parameters, each (scalars, nodes)."""
        out = [np.zeros((self.size, len(points))) for _ in self.parameters]

        def fill(at: slice) -> None:
            table = self.table(points[at])
            for numbers, values in zip(self.parameters, out, strict=True):
                if numbers is not None:
                    values[:, at] = table[numbers]
            if self.linear and self.random:
                conditional = self.block.condition(points[at], allowed[at], self.system)[1]
                out[0][:, at] += self.linear(table, conditional.mean())
                out[1][:, at] += self.variances.variances(conditional, table, allowed[at])
            elif self.linear:
                out[0][:, at] += self.linear(table, np.ones((1, table.shape[1])))

        self.block.run(fill, self.batches(len(points)))
        return out

    def moments(self, points: Array, allowed: Array) -> tuple[Array, Array]:
        """Means and variances, each (scalars, nodes)."""
        return self.family.moments(*self(points, allowed))

    def sizes(self, points: Array) -> Array:
        """How the scalars grow with θ: their means at an arbitrary x, and then their own sds."""
        x = np.append(1, np.random.default_rng(0).normal(size=self.system.size - 1))[:, None]
        table = self.table(points)
        given = [
            np.zeros((self.size, len(points))) if p is None else table[p] for p in self.parameters
        ]
        if self.linear:
            given[0] = given[0] + self.linear(table, np.repeat(x, len(points), axis=1))
        means, variances = self.family.moments(*given)
        return np.concatenate([means, np.sqrt(variances)])
