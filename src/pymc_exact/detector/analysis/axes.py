"""The proof that batches of rows add up: each row's terms use that row alone.

Some axes are marked: the rows of a batch, and any dimension that gains labels. The marks
are followed through the graph. A marked axis may be moved, broadcast against, or (if it
is not the rows) indexed. Anything else mixes its entries, and is refused.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, elemwise, extra_ops, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_exact.detector import named_dims
from pymc_exact.detector.analysis.lookups import Lookups
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.errors import InvalidModelError, SolveError, UnsupportedModelError, quoted

ROWS = "the rows"

type Axes = tuple[str | None, ...]


@dataclass(frozen=True)
class Lengths:
    """A shape, or one length, some of whose entries count a marked axis."""

    marks: Axes


type Mark = Axes | Lengths

_VIEWS = (
    TypeCastingOp,
    CheckAndRaise,
    SpecifyShape,
    basic.TensorFromScalar,
    basic.ScalarFromTensor,
)


def _entries(mark: Mark) -> Axes:
    return mark.marks if isinstance(mark, Lengths) else mark


def _ndim(var: Variable) -> int:
    return var.type.ndim if hasattr(var.type, "ndim") else 0


def _labels_of(dim: str | None) -> str:
    return f"the labels of '{dim}'"


class AxisSeparability:
    """Follows marked axes through the parameters of observed variables."""

    def __init__(
        self,
        snapshot: Snapshot,
        dims: Collection[str],
        rows: Mapping[str, int] = {},
        fresh: Collection[str] | None = None,
        wording: tuple[str, str] = ("", ""),
        lenient: Collection[str] = (),
    ) -> None:
        """Mark some dims of the unknowns, and the row axis of some containers.

        If labels have moved, `fresh` names the containers that may index them. `wording`
        is how a refusal starts, with {} for the variable, and ends. Along the `lenient`
        dims, only a sum or mean counts as mixing.
        """
        self.snapshot, self.fresh, self.wording = snapshot, fresh, wording
        self.name, self.lenient = "", set(map(_labels_of, lenient))
        self.lookups = Lookups(snapshot)
        self.marks: dict[Variable, Mark] = {}
        for var in (*snapshot.free, *snapshot.data.values()):
            own = snapshot.dims_of(var.name, var.ndim)
            axes = [_labels_of(dim) if dim in dims else None for dim in own]
            if var.name in rows:
                axes[rows[var.name]] = ROWS
            if any(axes):
                self.marks[var] = tuple(axes)
            for dim, mark in zip(own, axes, strict=True):
                if dim and mark:
                    self.marks[snapshot.lengths[dim]] = Lengths((mark,))

    def check(self, rv: Variable) -> None:
        """Refuse unless the rows of an observed variable are independent."""
        self.name, response = rv.name, self.snapshot.values[rv]
        if not isinstance(named_dims.plain(rv)[0].owner.op, RandomVariable):
            raise self._mixes("its distribution ties the rows together")
        self._follow([response])
        if ROWS not in self._axes(response):
            self._parameters(rv, None)
            if containers := self._containers(response):
                raise InvalidModelError(f"'{rv.name}' also needs the column {quoted(containers)}.")
            raise UnsupportedModelError(
                f"The observed values of '{rv.name}' are not in a pm.Data, so a batch cannot "
                "supply them. Write observed=pm.Data(...)."
            )
        self._parameters(rv, response)

    def check_parameters(self, var: Variable, with_values: bool = False) -> None:
        """Refuse if a variable's value or parameters mix a marked axis.

        `with_values` also requires that the parameters line up with the variable's values.
        """
        self.name = var.name
        if var not in self.snapshot.values:
            return self._require_lookups([var])
        value = var if var in self.snapshot.free else self.snapshot.values[var]
        return self._parameters(var, value if with_values else None)

    def _parameters(self, rv: Variable, value: Variable | None) -> None:
        """Follow the parameters, and require that they pair up, and with the value if given."""
        plain, axes = named_dims.plain(rv)
        op, values = plain.owner.op, [] if value is None else [value]
        regular = isinstance(op, RandomVariable)
        if not regular and (tied := set(filter(None, self._axes(rv))) - self.lenient):
            raise self._mixes(f"its distribution ties together {min(tied)}")
        parameters = op.dist_params(plain.owner) if regular else plain.owner.inputs
        self._require_lookups([*values, *parameters])
        operands = (
            list(map(self._operand, parameters, op.ndims_params, strict=True)) if regular else []
        )
        for var in values:
            order, own = [axes.index(k) for k in range(var.ndim)], self._axes(var)
            lengths = [var.type.shape[k] for k in order]
            operands.insert(0, (var, tuple(own[k] for k in order), op.ndim_supp, lengths))
        if {mark for _, marks, *_ in operands for mark in marks if mark} - self.lenient:
            self._batch(operands, "its covariance")

    def _require_lookups(self, outputs: Sequence[Variable]) -> None:
        self.lookups = Lookups(self.snapshot)
        self._follow(outputs)
        if self.fresh is not None and (fault := self.lookups.fault(outputs, self.fresh)):
            raise self._mixes(fault)

    def by_row(self) -> list[Variable]:
        """The variables met so far that have an entry for each row."""
        return [v for v, m in self.marks.items() if isinstance(m, tuple) and ROWS in m]

    def _containers(self, var: Variable) -> list[str]:
        used = set(ancestors([var], self.snapshot.free))
        return [
            k for k, v in self.snapshot.data.items() if v in used and v.ndim and v not in self.marks
        ]

    def _mixes(self, why: str) -> UnsupportedModelError:
        start, remedy = self.wording
        return UnsupportedModelError(f"{start.replace('{}', self.name)} {why}. {remedy}")

    def _axes(self, var: Variable) -> Axes:
        mark = self.marks.get(var, (None,) * _ndim(var))
        if isinstance(mark, Lengths):
            raise self._mixes(f"a mean or a count mixes {next(filter(None, mark.marks))}")
        return mark

    def _follow(self, outputs: Sequence[Variable]) -> None:
        snapshot = self.snapshot
        for node in toposort(outputs, snapshot.free + snapshot.observed):
            for var in node.inputs:
                if var in snapshot.observed:
                    self._follow([snapshot.values[var]])
                    if snapshot.values[var] in self.marks:
                        self.marks[var] = self.marks[snapshot.values[var]]
            if any(var in self.marks for var in node.inputs):
                for out, mark in zip(node.outputs, self._passed_on(node), strict=False):
                    if any(_entries(mark)):
                        self.marks[out] = mark

    def _passed_on(self, node: Apply) -> Sequence[Mark]:
        try:
            return self._rule(node)
        except SolveError:
            marks = [self.marks[var] for var in node.inputs if var in self.marks]
            names = {name for m in marks for name in _entries(m) if name}
            totals = isinstance(node.op, elemwise.CAReduce) or type(node.op).__name__ == "XReduce"
            if totals or not names <= self.lenient:
                raise
        # A lag, a join or a running sum keeps its operand's axes.
        arrays = [mark for mark in marks if isinstance(mark, tuple)]
        sizes = [_ndim(out) for out in node.outputs]
        return [next((mark for mark in arrays if len(mark) == n), ()) for n in sizes]

    def _batch(self, operands: Sequence[tuple[Variable, Axes, int, Any]], label: str) -> Axes:
        """The marks of broadcast leading axes. Each operand has some core axes, unmarked."""
        leading = []
        for var, axes, core, lengths in operands:
            depth = len(axes) - core
            if mixed := [mark for mark in axes[depth:] if mark]:
                raise self._mixes(f"{label} mixes {mixed[0]}")
            leading.append((var, axes[:depth], lengths[:depth]))
        result = []
        for axis in range(-max(len(axes) for _, axes, _ in leading), 0):
            present = [(v, a[axis], n[axis]) for v, a, n in leading if len(a) >= -axis]
            marks = {mark for _, mark, _ in present if mark}
            if len(marks) > 1:
                raise self._mixes(f"it pairs up {' with '.join(sorted(marks))}")
            for var, mark, length in present if marks else ():
                if mark is None and length != 1:
                    raise self._left_behind(var, next(iter(marks)))
            result.append(next(iter(marks), None))
        return tuple(result)

    def _left_behind(self, var: Variable, mark: str) -> Exception:
        containers = self._containers(var)
        if containers and mark == ROWS:
            return InvalidModelError(f"'{self.name}' also needs the column {quoted(containers)}.")
        kind = "is not a pm.Data" if mark == ROWS else "lacks that dimension"
        return self._mixes(f"something that {kind} has an entry for each of {mark}")

    def _operand(self, var: Variable, core: int = 0) -> tuple[Variable, Axes, int, Any]:
        return var, self._axes(var), core, var.type.shape

    def _rule(self, node: Apply) -> Sequence[Mark]:
        op, (x, *rest) = node.op, node.inputs
        core, mark = op.core_op if isinstance(op, Blockwise) else op, self.marks.get(x)
        if isinstance(op, _VIEWS):
            return [mark or ()]
        if isinstance(op, OpFromGraph) or named_dims.is_named(op):
            if named_dims.is_named(op):
                inputs, outputs = named_dims.lowered(node)
            else:
                inputs = dict(zip(op.inner_inputs, node.inputs, strict=True))
                outputs = op.inner_outputs
            given = {a: self.marks[b] for a, b in inputs.items() if b in self.marks}
            inner = copy.copy(self)
            inner.marks, inner.lookups = given, Lookups(self.snapshot)
            inner._follow(outputs)
            self.lookups.adopt(inner.lookups, node, inputs, outputs)
            return [inner.marks.get(out, ()) for out in outputs]
        if isinstance(op, Shape):
            return [Lengths(self._axes(x))]
        if isinstance(op, Shape_i):
            return [Lengths((self._axes(x)[op.i],))]
        if isinstance(op, basic.MakeVector | basic.Alloc) and self._counts(node.inputs):
            counts = self._counts(node.inputs)
            if isinstance(op, basic.MakeVector):
                return [Lengths(counts)]
            spread = x, counts[1:], 0, [None if m else 1 for m in counts[1:]]
            return [self._batch([spread, self._operand(x)], "")]
        constant = all(isinstance(index, Constant) for index in rest)
        if isinstance(mark, Lengths) and isinstance(op, subtensor.Subtensor) and constant:
            (key,) = subtensor.unflatten_index_variables([i.data for i in rest], op.idx_list)
            return [Lengths(mark.marks[key] if isinstance(key, slice) else (mark.marks[key],))]
        if isinstance(op, elemwise.Elemwise):
            return [self._batch([self._operand(v) for v in node.inputs], "")] * len(node.outputs)
        if isinstance(op, elemwise.DimShuffle):
            marks = self._axes(x)
            return [tuple(None if k == "x" else marks[k] for k in op.new_order)]
        if isinstance(op, subtensor.Subtensor | subtensor.AdvancedSubtensor):
            return [self._indexed(node)]
        if isinstance(core, Dot):
            a, b = self._axes(x), self._axes(rest[0])
            if mixed := a[-1] or b[-2]:
                raise self._mixes(f"a dot product sums over {mixed}")
            stacks = [(v, m[:-2], 0, v.type.shape[:-2]) for v, m in ((x, a), (rest[0], b))]
            if a[-2] and a[-2] == b[-1]:
                raise self._mixes(f"an outer product pairs up {a[-2]}")
            return [(*self._batch(stacks, ""), a[-2], b[-1])]
        if isinstance(op, Blockwise):
            sizes = map(len, op.inputs_sig)
            batch = self._batch(
                list(map(self._operand, node.inputs, sizes, strict=True)), str(core)
            )
            return [batch + (None,) * len(sig) for sig in op.outputs_sig]
        if isinstance(op, elemwise.CAReduce | extra_ops.CumOp | basic.Join):
            return [self._along(node)]
        if isinstance(op, Reshape):
            long = [m for m, n in zip(self._axes(x), x.type.shape, strict=True) if n != 1]
            lengths = node.outputs[0].type.shape
            if len(long) == sum(n != 1 for n in lengths) == 1:
                return [tuple(None if n == 1 else long[0] for n in lengths)]
        marked = next(self._axes(v) for v in node.inputs if v in self.marks)
        raise self._mixes(f"{op} may mix {next(filter(None, marked))}")

    def _counts(self, lengths: Sequence[Variable]) -> Axes:
        marks = [self.marks.get(var) for var in lengths]
        counts = tuple(m.marks[0] if isinstance(m, Lengths) else None for m in marks)
        return counts if any(counts) else ()

    def _along(self, node: Apply) -> Axes:
        """A sum, running sum or join, which must leave the marked axes alone."""
        op, ndim = node.op, node.inputs[0].ndim
        axes = (
            range(ndim) if op.axis is None else [op.axis] if isinstance(op.axis, int) else op.axis
        )
        kept = [k for k in range(ndim) if k not in axes and k - ndim not in axes]
        words = {"Sum": "a sum or mean", "CumOp": "a running sum", "Join": "a concatenation"}
        operands = []
        for var in node.inputs:
            order = kept + [k for k in range(ndim) if k not in kept]
            marks, lengths = self._axes(var), var.type.shape
            operands.append(
                (var, tuple(marks[k] for k in order), ndim - len(kept), [lengths[k] for k in order])
            )
        result = self._batch(operands, words.get(type(op).__name__, str(op)))
        if isinstance(op, elemwise.CAReduce):
            return result
        return tuple(result[kept.index(k)] if k in kept else None for k in range(ndim))

    def _indexed(self, node: Apply) -> Axes:
        x, *indices = node.inputs
        marks, key = self._axes(x), subtensor.unflatten_index_variables(indices, node.op.idx_list)
        key = [*key, *[slice(None)] * (len(marks) - len(key))]
        kept, lookups, places = [], [], []
        for axis, (entry, mark) in enumerate(zip(key, marks, strict=False)):
            if isinstance(entry, slice):
                if mark and entry != slice(None):
                    raise self._mixes(f"a slice or lag shifts {mark}")
                for bound in (entry.start, entry.stop, entry.step):
                    if bound is not None:
                        self._axes(bound)
                kept.append(mark)
            elif mark == ROWS or entry.dtype == "bool" or (mark and not entry.ndim):
                raise self._mixes(f"an index picks among {mark or ROWS}")
            else:
                if mark and mark not in self.lenient:
                    self.lookups.found[node, entry] = mark
                lookups.append(
                    self._operand(entry)
                    if hasattr(entry.type, "shape")
                    else (entry, self._axes(entry), 0, ())
                )
                places.append(axis)
        if not lookups:
            return tuple(kept)
        at = places[0] if places[-1] - places[0] == len(places) - 1 else 0
        return (*kept[:at], *self._batch(lookups, ""), *kept[at:])
