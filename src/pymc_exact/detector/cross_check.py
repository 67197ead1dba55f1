"""Comparing our reading of a graph with PyTensor's own evaluation of it, at one point.

A proof about a misread graph is worthless, and a release of PyMC may change what an Op means.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable

from pymc_exact.detector import named_dims
from pymc_exact.detector.graph import Program, symbolic
from pymc_exact.detector.rules.registry import dtype_of, perform
from pymc_exact.detector.trace import Tracer, is_random
from pymc_exact.errors import UnsupportedModelError
from pymc_exact.utils.arrays import Array

_RELATIVE = 1e-6  # of the largest element: far above rounding, and far below a misreading
_RELATIVE_IN_SINGLE = 1e-3  # where PyTensor works in float32 and we do not
_SCAN_STEPS = 24  # steps of a long loop that are run, each from our own previous state


class _MisreadError(Exception):
    """Our reading differs from PyTensor's."""


class CrossCheck:
    """Runs each Op's own Python code, which needs no compiling and shares none with our rules."""

    def __init__(self, tracer: Tracer, point: Mapping[str, Array]) -> None:
        """`point` has a value for each free variable, on a leading axis of length one."""
        self.tracer, self.point, self.single = tracer, point, False
        self.known: dict[Variable, Any] = {
            var: self._ours(var) for var in tracer.given if var in tracer.known
        }

    def require(self, name: str, variables: Sequence[Variable]) -> None:
        """Refuse unless we give these variables the values that PyTensor does."""
        for var in variables:
            if not self._agrees(var, var):
                # PyTensor's plain graph may have lost digits that its own rewrites would keep.
                stable = rewrite_graph(var.copy(), include=["stabilize"], clone=True)
                if not self._agrees(var, stable):
                    raise UnsupportedModelError(
                        f"A parameter of '{name}' is not read as PyTensor evaluates it, so the "
                        "answer could be wrong. Use pm.sample, and please report this model "
                        "with the versions of PyMC and PyTensor."
                    )

    def _agrees(self, var: Variable, graph: Variable) -> bool:
        try:
            self._compare(self._ours(var), self._run(graph, self.known))
        except _MisreadError:
            return False
        return True

    def _ours(self, var: Variable) -> Any:
        value = self.tracer(var)
        return np.asarray(Program([value])(self.point, 1)[0][0]) if symbolic(value) else value

    def _compare(self, ours: Any, theirs: Any) -> None:
        if ours is theirs or ours is None:
            return
        if scipy.sparse.issparse(theirs):
            if abs(theirs - ours).max() > _RELATIVE * abs(theirs).max():
                raise _MisreadError
            return
        if ours.shape != np.shape(theirs):
            raise _MisreadError
        theirs = np.asarray(theirs, complex if np.iscomplexobj(theirs) else float)
        gaps, relative = np.abs(ours - theirs), _RELATIVE_IN_SINGLE if self.single else _RELATIVE
        if not gaps.max(initial=0) <= relative * np.abs(theirs.flat[:1]).max(initial=0):
            finite = np.isfinite(theirs)  # elsewhere PyTensor has overflowed
            if not (
                gaps[finite] <= relative * (np.abs(theirs[finite]).max(initial=0) + _RELATIVE)
            ).all():
                raise _MisreadError

    def _run(self, root: Variable, known: dict[Variable, Any]) -> Any:
        stack = [root]
        while stack:
            var, node = stack[-1], stack[-1].owner
            if var in known:
                stack.pop()
            elif var in self.tracer.aliases:
                known[var] = self._run(self.tracer.aliases[var], known)
            elif node is None:
                own = var.data if isinstance(var, Constant) else None
                known[var] = self.tracer.shared.get(var, own)
                self.single |= dtype_of(var) in (np.float32, np.float16)
            elif is_random(node):  # only its shape can be in use
                known[var] = np.zeros(self.tracer.shape_of(var), dtype_of(var))
            elif type(node.op) is IfElse:
                other = 0 if self._run(node.inputs[0], known) else node.op.n_outs
                known[var] = self._run(node.inputs[1 + var.index + other], known)
            elif missing := [arg for arg in node.inputs if arg not in known]:
                stack.extend(missing)
            else:
                self.single |= dtype_of(var) in (np.float32, np.float16)
                for out, value in zip(node.outputs, self._apply(node, known), strict=True):
                    known.setdefault(out, value)
        return known[root]

    def _apply(self, node: Apply, known: dict[Variable, Any]) -> list[Any]:
        op, args = node.op, [known[arg] for arg in node.inputs]
        if named_dims.is_named(op) and not named_dims.is_cast(op):
            inputs, outputs = named_dims.lowered(node)
            inner = {new: self._run(old, known) for new, old in inputs.items()}
            return [self._run(output, inner) for output in outputs]
        if isinstance(op, OpFromGraph):
            inner = dict(zip(op.inner_inputs, args, strict=True))
            return [self._run(output, inner) for output in op.inner_outputs]
        if isinstance(op, CheckAndRaise):  # the point may be one that the model rejects
            return [args[0] if all(map(np.all, args[1:])) else np.full(np.shape(args[0]), np.nan)]
        if type(op) is Scan:
            return self._scan(node, args)
        try:
            return perform(node, *args)
        except np.linalg.LinAlgError:
            return [np.full(self.tracer(out).shape, np.nan) for out in node.outputs]

    def _scan(self, node: Apply, args: list[Any]) -> list[Any]:
        """Our own paths, once a spread of their steps has been checked against the body."""
        paths = [self._ours(out) for out in node.outputs]
        info, body, steps = node.op.info, node.op.fgraph.unfreeze(), int(args[0])
        lags = [-min(taps) for taps in info.tap_array]
        starts = args[1 + info.n_seqs :]
        fixed = starts[len(lags) + info.n_nit_sot :]
        for path, start, lag in zip(paths, starts, lags, strict=False):
            self._compare(path[:lag], start[:lag])
        for step in np.unique(np.geomspace(1, max(steps, 1), _SCAN_STEPS).astype(int))[:steps] - 1:
            given = [sequence[step, ...] for sequence in args[1 : 1 + info.n_seqs]]
            for path, lag, taps in zip(paths, lags, info.tap_array, strict=False):
                given += [path[lag + step + tap, ...] for tap in taps]
            inner = dict(zip(body.inputs, [*given, *fixed], strict=True))
            for path, lag, output in zip(
                paths, lags + [0] * len(paths), body.outputs, strict=False
            ):
                self._compare(path[lag + step, ...], self._run(output, inner))
        return paths


def parameters(rv: Variable, given: Sequence[Variable]) -> list[Variable]:
    """The numbers that a distribution is made from, and those of its components."""
    node = named_dims.plain(rv)[0].owner
    inputs = node.op.dist_params(node) if isinstance(node.op, RandomVariable) else node.inputs
    found = []
    for var in inputs:
        if var.owner and is_random(var.owner) and var not in given:
            found += parameters(var, given) if dtype_of(var).kind != "O" else []
        elif var.owner and dtype_of(var).kind == "f":
            found.append(var)
    return found
