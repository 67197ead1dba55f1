"""Some of a model's coefficients, as functions of only the coordinates that they depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Expr, Program, Value, elements, linalg, smoothness
from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.lowering import pieces
from pymc_exact.detector.lowering.coefficients import Coefficients, Run, filled
from pymc_exact.quadrature.types import Terrain
from pymc_exact.utils.arrays import EPS, Array, distinct

_COSTLY = 2000  # nanoseconds a point, past which a program is worth rewriting


@dataclass(frozen=True, eq=False)
class Tabulator:
    """The `Functions` of a model or of a query. The table must have stopped growing."""

    coefficients: Coefficients
    inputs: Mapping[str, Value]
    """Each natural value, as an expression in the coordinates."""
    continuous: int
    positive: int
    """The bits of the variables that are continuous, and of those that are positive too."""
    pieces: Mapping[Expr, Array]
    """The scalars that are integrated piece by piece, and the ends of those."""
    priors: frozenset[Expr] = frozenset()
    """The sources that are no part of the likelihood."""
    _done: dict[Expr, Value] = field(default_factory=dict)

    def of(self, coefficients: Coefficients) -> Tabulator:
        """For another table, in the same coordinates."""
        return replace(self, coefficients=coefficients, _done={})

    def in_coordinates(self, values: list[Value]) -> list[Value]:
        return gr.substituted(values, self.inputs, self._done)

    @cached_property
    def _operands(self) -> Array:
        """The two coefficients that each is made from, or zeros."""
        operands = np.zeros((2, self.coefficients.size), np.int64)
        for run in self.coefficients.runs:
            if run.kind != "source":
                operands[:, run.start : run.stop] = run.operands
        return operands

    @cached_property
    def _starts(self) -> Array:
        return np.array([run.start for run in self.coefficients.runs], np.int64)

    def _needed(self, numbers: Array) -> tuple[Array, list[tuple[Run, slice]]]:
        """Some coefficients with all that they are made from, and the share of each run in them."""
        needed = distinct(np.append(0, numbers))[0]
        while len(more := distinct(np.append(needed, self._operands[:, needed]))[0]) > len(needed):
            needed = more
        which = self._starts.searchsorted(needed[1:], side="right") - 1
        runs, firsts = np.unique(which, return_index=True)
        cuts = [*(firsts + 1).tolist(), len(needed)]
        return needed, [
            (self.coefficients.runs[k], slice(*cuts[n : n + 2])) for n, k in enumerate(runs)
        ]

    def table(self, numbers: Array, coordinates: Array | None) -> CompiledTable:
        needed, shares = self._needed(numbers)
        runs, declared, wanted = [], [], []
        for run, at in shares:
            operands = (
                ()
                if run.kind == "source"
                else tuple(needed.searchsorted(self._operands[:, needed[at]]))
            )
            runs.append(Run(at.start, at.stop, run.kind, operands))
            if run.kind == "source":
                declared.append(run.operands[0])
                wanted.append(needed[at] - run.start)
        declared = pieces.settled(declared, self.pieces)
        pairs = list(zip(self.in_coordinates(declared), wanted, strict=True))
        if coordinates is None:
            sources = [v if len(at) == v.size else gr.gather([v], at) for v, at in pairs]
        else:
            own, order = (
                gr.variable("", coordinates.shape, 1, gr.COORDINATES),
                coordinates.argsort(),
            )
            ordered = coordinates[order]

            def source(at: Array) -> Value:
                if not len(order):  # only a branch that is not taken can ask
                    return np.zeros(at.shape)
                return gr.gather([own], order.take(ordered.searchsorted(at), mode="clip"))

            sources = elements.selected(pairs, source)
        places = None if np.array_equal(needed, numbers) else needed.searchsorted(numbers)
        program = Program(sources)
        program = Program(linalg.contracted(sources)) if program.work > _COSTLY else program
        return CompiledTable(self, declared, program, runs, len(needed), places)

    def dependence(self, numbers: Array, most: int) -> Array:
        """The coordinates that each coefficient depends on, as `elements.dependence` lists them."""
        needed, shares = self._needed(numbers)
        sources = [run.operands[0] for run, _ in shares if run.kind == "source"]
        of_sources = iter(elements.dependence(self.in_coordinates(sources), most))
        found = np.full((len(needed), 1), -1, np.int32)
        for run, at in shares:
            if run.kind == "source":
                lists = next(of_sources)
                lists = lists if len(lists) == 1 else lists[needed[at] - run.start]
            else:
                lists = elements.united(
                    list(found[needed.searchsorted(self._operands[:, needed[at]])]), most
                )
            if (more := lists.shape[1] - found.shape[1]) > 0:
                found = np.pad(found, [(0, 0), (0, more)], constant_values=-1)
            found[at, : lists.shape[1]] = lists
        return found[needed.searchsorted(numbers)]


@dataclass(frozen=True, eq=False)
class CompiledTable:
    """A `blocks.base.Table`."""

    tabulator: Tabulator
    declared: list[Value]
    """Its sources, as expressions in the natural values."""
    program: Program
    runs: list[Run]
    size: int
    places: Array | None

    @property
    def work(self) -> float:
        return self.program.work + self.size

    @property
    def width(self) -> int:
        return self.program.width + self.size

    @cached_property
    def smoothness(self) -> int:
        return smoothness.smoothness(
            self.declared, self.tabulator.continuous, self.tabulator.positive
        )

    @cached_property
    def is_continuous(self) -> bool:
        return any(
            gr.symbolic(v) and (v.deps & self.tabulator.continuous or not v.deps)
            for v in self.declared
        )

    @cached_property
    def is_discrete(self) -> bool:
        smooth = self.tabulator.continuous & ~sum(
            variable.deps for variable in self.tabulator.pieces
        )
        inputs = [node for node in gr.ancestry(self.declared) if not node.args]
        return any(not node.deps & smooth for node in inputs)

    @cached_property
    def explodes(self) -> bool:
        return smoothness.explodes(self.declared)

    @cached_property
    def terrain(self) -> Terrain:
        if smoothness.oscillates(self.declared) or self.smoothness == gr.JUMPS:
            return Terrain.RUGGED
        likelihood = [v for v in self.declared if gr.symbolic(v) and v not in self.tabulator.priors]
        return Terrain.SCALES if smoothness.only_rescales(likelihood) else Terrain.SMOOTH

    def _filled(self, sources: list[Array], count: int) -> Array:
        table = filled(self.runs, sources, self.size, count)
        return table if self.places is None else table.take(self.places, axis=0)

    def __call__(self, points: Array) -> Array:
        return self._filled(self.program({"": points}, len(points)), len(points))

    @cached_property
    def _with_cancelling(self) -> Program | None:
        """The program, and after it the size of each term that is apt to cancel."""
        steps = [node for node in self.program.nodes if node.op.cancels]
        sizes = [
            gr.multiply(
                gr.total(el.absolute(node)), np.array(self.program.width / max(node.size, 1))
            )
            for node in steps
        ]
        return Program(self.program.outputs + sizes) if steps else None

    def with_loss(self, points: Array) -> tuple[Array, Array]:
        if self._with_cancelling is None:
            return self(points), np.zeros(len(points))
        results, count = self._with_cancelling({"": points}, len(points)), len(self.program.outputs)
        return self._filled(results[:count], len(points)), EPS * np.nan_to_num(
            sum(results[count:]), posinf=0
        )
