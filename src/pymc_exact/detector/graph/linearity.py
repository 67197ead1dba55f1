"""The proof: which variables must be held fixed for the rest to enter linearly."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pymc_exact.detector.graph.expr import Expr, Value, ancestry, deps


@dataclass(frozen=True)
class Cause:
    """Why a variable is held fixed: what it enters, and in which density."""

    operation: str
    place: str


class Linearity:
    """Shrinks the set of Gaussian variables until every requirement is met."""

    def __init__(self, gaussian: int, size: Callable[[int], int]) -> None:
        """`size` counts the scalars in a set of variables."""
        self.gaussian, self.size = gaussian, size
        self.causes: dict[int, Cause] = {}

    def hold(self, bits: int, operation: str, place: str) -> None:
        """Make some variables hyperparameters."""
        bits &= self.gaussian
        self.gaussian &= ~bits
        while bits:
            self.causes[bits & -bits] = Cause(operation, place)
            bits &= bits - 1

    def require_all(self, demands: Sequence[tuple[Value, int, str]]) -> None:
        """As `require`, where a degree of zero is allowed too."""
        for value, degree, place in demands:
            if not degree:
                self.hold(deps(value), "", place)
        self.require(demand for demand in demands if demand[1])

    def require(self, demands: Iterable[tuple[Value, int, str]]) -> None:
        """Make each value a polynomial of at most some degree in the Gaussian block."""
        allowed: dict[Expr, tuple[int, str]] = {}
        for value, degree, place in demands:
            _allow(allowed, value, degree, place)
        nodes = ancestry(allowed, lambda node: node.deps & self.gaussian)[::-1]
        # Outright nonlinearities go first, since they may settle the products.
        for products in (False, True):
            limits = dict(allowed)
            for node in nodes:
                if node in limits and node.deps & self.gaussian:
                    degree = self._visit(node, *limits[node], products)
                    for arg in node.args:
                        _allow(limits, arg, degree, limits[node][1])

    def _visit(self, node: Expr, degree: int, place: str, products: bool) -> int:
        """Hold what this step forces; return the degree allowed of its operands."""
        op = node.op
        if op.multiplies and len(node.args) == 1 and degree == 2:  # a square
            return 1
        if not op.passes:
            self.hold(node.deps, op.name, place)
            return degree
        if op.held is not None:
            self.hold(deps(node.args[op.held]), op.name, place)
        if op.multiplies and products:
            sides = [deps(arg) & self.gaussian for arg in node.args]
            if all(sides):
                if degree < 2:
                    self.hold(min(sides, key=self.size), "a product of unknowns", place)
                return 1
        return min(degree, op.passes)


def is_linear(value: Value, variables: int) -> bool:
    """Whether a value is provably affine in some variables."""
    proof = Linearity(variables, int.bit_count)
    proof.require([(value, 1, "")])
    return not proof.causes


def _allow(limits: dict[Expr, tuple[int, str]], value: Value, degree: int, place: str) -> None:
    if isinstance(value, Expr) and degree < limits.get(value, (3,))[0]:
        limits[value] = degree, place


def degrees(root: Value, gaussian: int) -> dict[Expr, int]:
    """The degree of each step that involves the Gaussian block, in a proven graph."""
    found: dict[Expr, int] = {}
    for node in ancestry([root], lambda node: node.deps & gaussian):
        below = [found.get(arg, 0) for arg in node.args if isinstance(arg, Expr)]
        if node.op.multiplies:
            found[node] = sum(below) * (2 if len(node.args) == 1 else 1)
        else:
            found[node] = max(below, default=1)
    return found
