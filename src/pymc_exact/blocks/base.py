"""What a block is, and the arrays that the detector builds blocks from.

A *point* is a vector of coordinates: unconstrained values of continuous hyperparameters, and
the values of discrete ones. Batches of points are (nodes, coordinates).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Protocol

from pymc_exact.quadrature.types import Terrain
from pymc_exact.utils.arrays import Array


@dataclass(frozen=True)
class Axes:
    """What is known of some coordinates before any is integrated."""

    names: Array
    start: Array
    """Near the centre of the prior. For a discrete coordinate, its least value."""
    logarithmic: Array
    """Whether a unit is a ratio, as in the log of a scale."""
    states: Array
    """How many values a discrete coordinate has. A continuous one has 0."""

    def __getitem__(self, at: Array) -> Axes:
        return Axes(*(getattr(self, field.name)[at] for field in fields(self)))


class Table(Protocol):
    """Some functions of θ, ready to evaluate."""

    @property
    def work(self) -> float:
        """Roughly the nanoseconds that one point takes."""

    @property
    def width(self) -> int:
        """The most numbers that it holds at once for one point."""

    @property
    def smoothness(self) -> int:
        """0 if they may jump, 1 if they may kink, and otherwise 2."""

    @property
    def terrain(self) -> Terrain: ...

    @property
    def is_continuous(self) -> bool:
        """Whether any continuous hyperparameter enters them."""

    @property
    def is_discrete(self) -> bool:
        """Whether any discrete coordinate may enter them."""

    @property
    def explodes(self) -> bool:
        """Whether they may grow faster than any power."""

    def __call__(self, points: Array) -> Array:
        """Their values, (functions, nodes)."""

    def with_loss(self, points: Array) -> tuple[Array, Array]:
        """Their values, and at each node the nats that may be lost in cancellation."""


class Functions(Protocol):
    """Every function of θ that a model or a query uses, each known by its number."""

    def table(self, numbers: Array, coordinates: Array | None) -> Table:
        """Some of them, as functions of some coordinates (or all) that they depend on alone."""


class Block(ABC):
    """A part of a model that can be integrated out, given the hyperparameters θ."""

    work: float
    """Roughly the nanoseconds that one value of θ takes."""

    @abstractmethod
    def log_marginal(self, theta: Array, allowed: Array | float) -> tuple[Array, Array]:
        """The log marginal likelihood of each copy, and its error, both (copies, nodes).

        A block works harder at the nodes where the error would be over `allowed`.
        """
