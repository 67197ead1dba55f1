"""Expressions in the model's free variables, with shapes known and constants folded.

PyTensor's many Ops are translated into the few kinds of step made here and in
`algebra`. A value is either a NumPy array (a constant) or an `Expr`. Every step can be
evaluated for a batch of points at once, on a leading axis that constants lack.
"""

import hashlib
import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pymc_exact.errors import UnsupportedModelError
from pymc_exact.gaussian.arrays import Array

type Value = Any  # an Expr, or a constant array
type Shape = tuple[int, ...]

_serial = itertools.count()


class Expr:
    """One step. `deps` has a bit for each free variable whose value it depends on."""

    __array_ufunc__ = None
    __slots__ = "_digest", "args", "deps", "fn", "info", "op", "serial", "shape", "size"

    def __init__(
        self,
        op: str,
        args: Sequence[Value],
        shape: Iterable[int],
        fn: Callable[..., Array] | None,
        info: Any = None,
    ) -> None:
        self.op, self.args, self.fn, self.info = op, tuple(args), fn, info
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

    @property
    def label(self) -> str:
        """The name of a nonlinear step's function."""
        return self.info if isinstance(self.info, str) else ""

    def digest(self) -> bytes:
        """Equal for expressions, from any trace, that compute the same thing."""
        for node in ancestry([self], lambda node: not node._digest):
            state = hashlib.blake2b(f"{node.op}{node.shape}".encode(), digest_size=16)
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
    return any(isinstance(value, Expr) for value in values)


def variable(name: str, shape: Shape, bit: int) -> Expr:
    """An input, to be supplied by name."""
    node = Expr("input", (), shape, None, name)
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


class Program:
    """Evaluates some values for a batch of inputs."""

    def __init__(self, outputs: Sequence[Value]) -> None:
        self.outputs = list(outputs)
        self.nodes = nodes = ancestry(outputs)
        last = {arg: node for node in nodes for arg in node.args if symbolic(arg)}
        for output in filter(symbolic, outputs):
            last.pop(output, None)
        self._finished: dict[Expr, list[Expr]] = {}
        for arg, node in last.items():
            self._finished.setdefault(node, []).append(arg)
        sizes = [node.size for node in nodes if node.op != "broadcast"]
        self.width = max(sizes, default=1)
        cubes = [n.size * n.shape[-1] for n in nodes if n.label == "Cholesky"]
        loops = [20_000 for node in nodes if node.op == "opaque"]
        self.work = sum(sizes) + sum(cubes) / 30 + sum(loops)

    def __call__(self, inputs: Mapping[str, Array], count: int) -> list[Array]:
        known: dict[Expr, Array] = {}
        for node in self.nodes:
            if node.fn is None:
                known[node] = inputs[node.info]
                continue
            known[node] = node.fn(
                *[known[arg] if isinstance(arg, Expr) else arg for arg in node.args]
            )
            for arg in self._finished.get(node, ()):
                del known[arg]
        return [
            known[out] if symbolic(out) else np.broadcast_to(out, (count, *out.shape))
            for out in self.outputs
        ]


def reshape(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(map(int, shape))
    if -1 in shape:
        rest = -math.prod(shape)
        shape = tuple(x.size // max(rest, 1) if n == -1 else n for n in shape)
    if shape == x.shape:
        return x
    if not symbolic(x):
        return x.reshape(shape)
    if math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {x.shape} into {shape}")
    if x.op == "reshape":
        return reshape(x.args[0], shape)
    return Expr("reshape", [x], shape, lambda a: a.reshape(len(a), *shape))


def padded(x: Value, ndim: int) -> Value:
    """With leading axes of length one added."""
    return x if x.ndim >= ndim else reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    axes = tuple(axis % x.ndim for axis in axes)
    shape = [x.shape[axis] for axis in axes]
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if not symbolic(x):
        return x.transpose(axes)
    batched = (0, *(axis + 1 for axis in axes))
    return Expr("transpose", [x], shape, lambda a: a.transpose(batched), axes)


def moveaxis(x: Value, source: int, target: int) -> Value:
    axes = list(range(x.ndim))
    axes.insert(target % x.ndim, axes.pop(source))
    return transpose(x, axes)


def broadcast(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(map(int, shape))
    x = padded(x, len(shape))
    if x.shape == shape:
        return x
    if not symbolic(x):
        return np.broadcast_to(x, shape)
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    return Expr("broadcast", [x], shape, lambda a: np.broadcast_to(a, (len(a), *shape)))


def _flat(values: Sequence[Value], arrays: Sequence[Array]) -> Array:
    """A batch of each value, flattened and joined."""
    count = next(len(a) for v, a in zip(values, arrays, strict=True) if symbolic(v))
    rows = [
        a.reshape(count, v.size) if symbolic(v) else np.broadcast_to(a.reshape(-1), (count, v.size))
        for v, a in zip(values, arrays, strict=True)
    ]
    return rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)


def gather(sources: Sequence[Value], positions: Value) -> Value:
    """Pick elements by their positions in the flattened, joined sources."""
    if not symbolic(*sources, positions):
        return np.asarray(np.concatenate([s.reshape(-1) for s in sources])[positions])
    if symbolic(positions):
        total = sum(source.size for source in sources)
        table = gather(sources, np.arange(total))

        def take(a: Array, at: Array) -> Array:
            a = np.broadcast_to(a, (len(at), total))
            flat = at.reshape(len(at), -1).astype(int)
            return np.take_along_axis(a, flat, axis=1).reshape(at.shape)

        return Expr("take", [table, positions], positions.shape, take)

    sources, positions = _direct(sources, positions)
    if not symbolic(*sources):
        return gather(sources, positions)
    if len(sources) == 1 and sources[0].size == positions.size == 1:
        return reshape(sources[0], positions.shape)

    def pick(*arrays: Array) -> Array:
        return _flat(sources, arrays).take(positions, axis=1)

    return Expr("gather", sources, positions.shape, pick, positions)


def _direct(sources: Sequence[Value], positions: Array) -> tuple[list[Value], Array]:
    """Look through an earlier gather, and drop the sources that nothing is taken from.

    So an element of `stack([a, b])` depends on only one of them.
    """
    sources = [s.args[0] if symbolic(s) and s.op == "reshape" else s for s in sources]
    if len(sources) == 1 and sources[0].op == "gather":
        sources, positions = list(sources[0].args), sources[0].info.reshape(-1)[positions]
    if len(sources) > 1 and positions.size:
        sizes = np.array([source.size for source in sources])
        owner = sizes.cumsum().searchsorted(positions, side="right")
        used = np.bincount(owner.reshape(-1), minlength=len(sizes)) > 0
        positions = positions - np.cumsum(sizes * ~used)[owner]
        sources = list(itertools.compress(sources, used))
    return sources, np.asarray(positions)


def rearrange(
    move: Callable[..., Array], sources: Sequence[Value], indices: Sequence[Value] = ()
) -> Value:
    """Any function that only moves data: run it on positions, and gather.

    `move` takes the sources and then the indices. It may fill places with zeros.
    """
    if not symbolic(*sources, *indices):
        return np.asarray(move(*sources, *indices))
    ends = np.cumsum([1] + [source.size for source in sources])
    labels = [
        np.arange(start, start + source.size).reshape(source.shape)
        for start, source in zip(ends, sources, strict=False)
    ]
    if symbolic(*indices):
        (at,) = opaque("indexing", lambda *a: [move(*a)], [*labels, *indices], int)
        return gather([np.zeros(1), *sources], at)
    at = np.asarray(move(*labels, *indices)).astype(np.intp, copy=False)
    if at.all():
        sources, at = list(sources), np.asarray(at - 1)
    else:
        sources = [np.zeros(1, int), *sources]
    return gather(sources, at)


def index(x: Value, key: Any) -> Value:
    """`x[key]` for a constant key."""
    return rearrange(lambda a: a[key], [x])


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    return rearrange(lambda *a: np.concatenate(a, axis), values)


def stack(values: Sequence[Value]) -> Value:
    return rearrange(lambda *a: np.stack(a), values)


def opaque(
    label: str,
    function: Callable[..., Sequence[Any]],
    args: Sequence[Value],
    dtype: Any = float,
) -> list[Value]:
    """The outputs of a function that we know nothing about, evaluated point by point.

    It is called once on made-up inputs of `dtype`, only to learn its output shapes.
    """
    if not symbolic(*args):
        return list(function(*args))
    dtypes = dtype if isinstance(dtype, list) else [dtype] * len(args)
    examples = [
        _example(arg.shape, kind) if symbolic(arg) else arg
        for arg, kind in zip(args, dtypes, strict=True)
    ]
    flags = [symbolic(arg) for arg in args]

    def output(which: int, shape: Shape) -> Expr:
        def evaluate(*arrays: Array) -> Array:
            count = len(arrays[flags.index(True)])
            results = []
            for k in range(count):
                point = [
                    np.asarray(a[k], kind) if flag else a
                    for a, flag, kind in zip(arrays, flags, dtypes, strict=True)
                ]
                try:
                    results.append(np.array(function(*point)[which]))
                except np.linalg.LinAlgError:
                    results.append(np.full(shape, np.nan))
                if results[-1].shape != shape:
                    raise UnsupportedModelError(
                        f"The shape of the result of {label} depends on an unknown. "
                        "Keep shapes fixed, for instance with pm.math.switch."
                    )
            return np.stack(results)

        node = Expr("opaque", args, shape, evaluate, label)
        node._digest = uuid.uuid4().bytes  # nothing shows that two black boxes are the same
        return node

    return [output(k, np.shape(out)) for k, out in enumerate(function(*examples))]


def _example(shape: Shape, dtype: Any) -> Array:
    if np.dtype(dtype).kind != "f":
        return np.zeros(shape, dtype)
    square = len(shape) > 1 and shape[-1] == shape[-2]
    return np.asarray(np.full(shape, 0.25) + (0.5 * np.eye(shape[-1]) if square else 0))
