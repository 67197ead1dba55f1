"""Indices into a dimension whose labels have moved.

Such an index is a position in the new order. So it must be given anew, and nothing that
still has the old order may be read with it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.traversal import ancestors, walk
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.errors import quoted


class Lookups:
    """The places where a graph indexes a marked axis."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.found: dict[tuple[Apply, Variable], str] = {}
        self._also: list[Variable] = []

    def adopt(
        self,
        inner: Lookups,
        node: Apply,
        outer: dict[Variable, Variable],
        outputs: Sequence[Variable],
    ) -> None:
        """Take over the lookups of a node's inner graph, whose inputs stand for `outer`."""
        loose = inner._reach(outputs, lambda *use: use in inner.found)
        for (_, index), mark in inner.found.items():
            sources = [var for var in ancestors([index]) if var in outer]
            self.found |= {(node, outer.get(var, var)): mark for var in sources or [index]}
            self._also += [outer[var] for var in sources if var in loose]

    def fault(self, outputs: Sequence[Variable], fresh: Collection[str]) -> str | None:
        """Why the outputs would misread the new order, if only `fresh` containers are new."""

        def harmless(node: Apply, var: Variable) -> bool:
            if (node, var) in self.found:
                return True
            table = set(ancestors(node.inputs[:1], self.snapshot.free)) if _picks(node, var) else ()
            names = self._containers(table)
            renewed = bool(names) and set(names) <= set(fresh)
            return renewed and not any(rv in table for rv in self.snapshot.free)

        loose = self._containers(self._reach([*outputs, *self._also], harmless))
        first: dict[str, tuple[Variable, str]] = {}
        for (_, index), mark in self.found.items():
            sources = self._containers(ancestors([index], self.snapshot.free))
            if not sources or not set(sources) <= set(fresh):
                return f"{quoted(sources) or 'a constant'} indexes {mark} in their old order"
            for name in self._containers(self._reach([index], _picks)):
                other, label = first.setdefault(name, (index, mark))
                if name in loose or label != mark or not equal_computations([other], [index]):
                    return (
                        f"'{name}' indexes {mark}, and is also used for something that does "
                        "not follow them, such as an array without that dimension"
                    )
        return None

    def _containers(self, variables: Iterable[Variable]) -> list[str]:
        used = set(variables)
        return [name for name, var in self.snapshot.data.items() if var in used]

    def _reach(
        self, outputs: Sequence[Variable], skip: Callable[[Apply, Variable], bool]
    ) -> set[Variable]:
        """The variables whose values, not just shapes, are used other than by skipped inputs."""
        given = {*self.snapshot.free, *self.snapshot.observed}

        def expand(var: Variable) -> list[Variable]:
            node = var.owner
            if node is None or var in given or isinstance(node.op, Shape | Shape_i):
                return []
            return [arg for arg in node.inputs if not skip(node, arg)]

        return set(walk(outputs, expand))


def _picks(node: Apply, var: Variable) -> bool:
    return isinstance(node.op, AdvancedSubtensor) and var is not node.inputs[0]
