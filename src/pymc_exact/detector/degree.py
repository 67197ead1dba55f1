"""The proof: which variables must be held fixed for the rest to enter linearly."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Expr, Value, deps

LINEAR = frozenset(
    ["add", "subtract", "reshape", "transpose", "broadcast", "gather", "sum", "linear"]
)
PRODUCTS = frozenset(["multiply", "matmul"])

# Steps that are linear in some operands once the others are held: those others'
# positions, what to call them, and the highest degree that may pass through.
_PARTLY_LINEAR: dict[str, tuple[int, str, int]] = {
    "divide": (1, "a denominator", 2),
    "where": (0, "the condition of a switch", 2),
    "check": (1, "a parameter check", 2),
    "take": (1, "an index", 1),
    "solve": (0, "the matrix of a solve or recursion", 1),
}

_WORDS = {
    **dict.fromkeys(["lt", "le", "gt", "ge", "eq", "neq"], "a comparison"),
    "pow": "a power",
    "roundhalftoeven": "rounding",
    "roundhalfawayfromzero": "rounding",
    "indexing": "an index",
}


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
        nodes = ex.ancestry(allowed, lambda node: node.deps & self.gaussian)[::-1]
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
        if node.op in LINEAR or node.op == "input":
            return degree
        if node.op == "cumsum":
            return 1
        if node.op in _PARTLY_LINEAR:
            position, operation, most = _PARTLY_LINEAR[node.op]
            self.hold(deps(node.args[position]), operation, place)
            return min(degree, most)
        if node.op in PRODUCTS:
            sides = [deps(arg) & self.gaussian for arg in node.args]
            if not (products and all(sides)):
                return degree
            if degree < 2:
                self.hold(min(sides, key=self.size), "a product of unknowns", place)
            return 1
        if node.op == "square" and degree == 2:
            return 1
        name = node.label.split(" over axes")[0]
        self.hold(node.deps, _WORDS.get(name, name), place)
        return degree


def _allow(limits: dict[Expr, tuple[int, str]], value: Value, degree: int, place: str) -> None:
    if isinstance(value, Expr) and degree < limits.get(value, (3,))[0]:
        limits[value] = degree, place


def degrees(root: Value, gaussian: int) -> dict[Expr, int]:
    """The degree of each step that involves the Gaussian block, in a proven graph."""
    found: dict[Expr, int] = {}
    for node in ex.ancestry([root], lambda node: node.deps & gaussian):
        below = [found.get(arg, 0) for arg in node.args if isinstance(arg, Expr)]
        if node.op == "square":
            below *= 2
        multiplies = node.op in PRODUCTS or node.op == "square"
        found[node] = sum(below) if multiplies else max(below, default=1)
    return found
