"""Expressions in the model's free variables, with shapes known and constants folded.

PyTensor's many Ops are translated into a few *primitives*. A value is either a NumPy array
(a constant) or an `Expr`. Every step can be evaluated for a batch of points at once, on a
leading axis that constants lack.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pymc_exact.utils.arrays import Array

type Value = Any  # an Expr, or a constant array
type Shape = tuple[int, ...]
type Pick = Callable[[Value, Array], Value]
"""Gives an operand's elements at some flat positions."""

JUMPS, KINKS, SMOOTH = 0, 1, 2

_serial = itertools.count()


class Primitive:
    """One kind of step, and everything that is known about it.

    The defaults assume nothing: the step is nonlinear, may jump, and each element of its
    result depends on every element of every operand.
    """

    name = ""
    """What to call it when telling the modeller why a variable is not Gaussian."""

    passes = 0
    """The highest degree of a polynomial that can pass through it, given the `held` operand."""
    held: int | None = None
    multiplies = False
    """Whether the degrees of its operands add up."""

    smoothness = JUMPS
    """How regular it is: in the `held` operand if there is one, and otherwise in all."""
    oscillates = False
    compares = False
    """Whether its result is true or false."""
    orders = False
    """Whether it tells which of its two operands is the greater."""
    positive = False
    """Whether its result is never negative."""
    keeps_positive = False
    keeps_nonzero = False
    """Whether it is zero only on a set of no volume, if the same holds of its operands."""
    explodes = False
    """Whether it may grow faster than any power."""
    cancels = False
    """Whether log densities use it in differences of huge, nearly equal values."""

    def value(self, node: Expr, *operands: Array) -> Array:
        """The result for a batch of points."""
        raise NotImplementedError

    def work(self, node: Expr) -> float:
        """Roughly the nanoseconds that one point takes."""
        return node.size

    def form(self, node: Expr, affine: Any) -> Any:
        """The affine form of the result, by the methods of `lowering.affine.Affine`."""
        raise NotImplementedError(f"{self.name} is not affine")

    def worth_following(self, node: Expr) -> bool:
        """Whether a function of θ alone gets a shorter table through its affine form."""
        return False

    def adjoint(self, node: Expr, weight: Value, held: list[bool]) -> Iterator[tuple[Value, Value]]:
        """For Σ weight·result: each operand in which it is linear, and the weight on that."""
        raise NotImplementedError(f"{self.name} is not linear")

    def factors(self, node: Expr, weight: Value) -> tuple[Value, Value, Value]:
        """For a product: Σ weight·result as an elementwise Σ weight·left·right."""
        raise NotImplementedError(f"{self.name} is not a product")

    def reads(self, node: Expr, operand: int, at: Array) -> Array:
        """The flat positions in an operand that some elements depend on, padded with -1.

        The shape is (len(at), any), or (1, any) if they are the same for all.
        """
        return np.arange(node.args[operand].size)[None]

    def select(self, node: Expr, at: Array, pick: Pick) -> tuple[Value, Array]:
        """A value made from only what `reads` lists, and where those elements lie in it."""
        operands = [
            pick(a, np.arange(a.size).reshape(a.shape)) if symbolic(a) else a for a in node.args
        ]
        return self.rebuilt(node, operands), at

    def rebuilt(self, node: Expr, operands: Sequence[Value]) -> Value:
        """The same step on other operands of the same shapes."""
        if not symbolic(*operands):
            given = [
                np.asarray(a)[None] if symbolic(was) else a
                for a, was in zip(operands, node.args, strict=True)
            ]
            return np.asarray(self.value(node, *given)[0])
        return Expr(self, operands, node.shape, node.info)


class _Input(Primitive):
    name, passes, smoothness, keeps_nonzero = "an input", 2, SMOOTH, True

    def form(self, node: Expr, affine: Any) -> Any:
        return affine.bases[node.info]


INPUT = _Input()
COORDINATES = _Input()
"""The input that holds every unconstrained coordinate, of which a step reads only a few."""


class Expr:
    """One step. `deps` has a bit for each free variable whose value it depends on."""

    __array_ufunc__ = None
    __slots__ = "_digest", "args", "deps", "info", "op", "serial", "shape", "size"

    def __init__(
        self, op: Primitive, args: Sequence[Value], shape: Iterable[int], info: Any = None
    ) -> None:
        self.op, self.args, self.info = op, tuple(args), info
        self.shape = tuple(map(int, shape))
        self.size = math.prod(self.shape)
        self.serial = next(_serial)
        self._digest = b""
        self.deps: int = 0
        for arg in args:
            self.deps |= deps(arg)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def digest(self) -> bytes:
        """Equal for expressions, from any trace, that compute the same thing."""
        for node in ancestry([self], lambda node: not node._digest):
            state = hashlib.blake2b(f"{node.op.name}{node.shape}".encode(), digest_size=16)
            for part in (node.info, *node.args):
                state.update(part._digest if isinstance(part, Expr) else _bytes(part))
            node._digest = state.digest()
        return self._digest


def _bytes(part: Any) -> bytes:
    if hasattr(part, "indptr"):
        return b"".join(map(_bytes, (part.data, part.indices, part.indptr)))
    if isinstance(part, np.ndarray):
        return f"{part.shape}{part.dtype}".encode() + part.tobytes()
    return repr(part).encode()


def deps(value: Value) -> int:
    """The bits of the free variables that a value depends on."""
    return value.deps if isinstance(value, Expr) else 0


def symbolic(*values: Value) -> bool:
    """Whether any of the values is not a constant."""
    for value in values:  # noqa: SIM110  (a generator would triple the cost of this hot test)
        if isinstance(value, Expr):
            return True
    return False


def variable(name: str, shape: Shape, bit: int, op: Primitive = INPUT) -> Expr:
    """An input, to be supplied by name."""
    node = Expr(op, (), shape, name)
    node.deps = bit
    return node


def ancestry(
    roots: Iterable[Value], enter: Callable[[Expr], Any] = lambda node: True
) -> list[Expr]:
    """The steps that lead to the roots, operands first, not passing any not entered."""
    seen: set[Expr] = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if isinstance(node, Expr) and node not in seen and enter(node):
            seen.add(node)
            stack.extend(node.args)
    return sorted(seen, key=lambda node: node.serial)


def rewritten(
    roots: Sequence[Value],
    replace: Callable[[Expr, list[Value]], Value | None],
    done: dict[Expr, Value] | None = None,
) -> list[Value]:
    """The roots, with each step for which `replace(step, its new operands)` gives another.

    `done` remembers the steps between calls, so that their results share them too.
    """
    new = {} if done is None else done
    for node in ancestry(roots, lambda node: node not in new):
        operands = [new[arg] if isinstance(arg, Expr) else arg for arg in node.args]
        if (found := replace(node, operands)) is None:
            same = all(a is b for a, b in zip(operands, node.args, strict=True))
            found = node if same else node.op.rebuilt(node, operands)
        new.setdefault(node, found)
    return [new[root] if isinstance(root, Expr) else root for root in roots]


def substituted(
    roots: Sequence[Value], inputs: Mapping[str, Value], done: dict[Expr, Value] | None = None
) -> list[Value]:
    """The roots, with some inputs replaced by expressions of the same shapes."""
    return rewritten(roots, lambda n, _: inputs.get(n.info) if n.op is INPUT else None, done)


class Program:
    """Evaluates some values for a batch of inputs."""

    def __init__(self, outputs: Sequence[Value]) -> None:
        self.outputs = list(outputs)
        self.nodes = nodes = ancestry(outputs)
        last_use = {arg: node for node in nodes for arg in node.args if isinstance(arg, Expr)}
        for output in filter(symbolic, outputs):
            last_use.pop(output, None)
        self._finished: dict[Expr, list[Expr]] = {}
        for arg, node in last_use.items():
            self._finished.setdefault(node, []).append(arg)
        self.inputs = [node for node in nodes if not node.args]
        costs = [(node.op.work(node), node.size) for node in nodes if node.args]
        self.work = sum(work for work, _ in costs)
        self.width = max([size for work, size in costs if work], default=1)
        """The most numbers that one step holds for one point."""

    def __call__(self, inputs: Mapping[str, Array], count: int) -> list[Array]:
        known: dict[Expr, Array] = {}
        for node in self.nodes:
            if not node.args:
                known[node] = inputs[node.info]
                continue
            known[node] = node.op.value(
                node, *[known[arg] if isinstance(arg, Expr) else arg for arg in node.args]
            )
            for arg in self._finished.get(node, ()):
                del known[arg]
        return [
            known[out] if isinstance(out, Expr) else np.broadcast_to(out, (count, *out.shape))
            for out in self.outputs
        ]
