"""`scan`: a long loop that is linear in its state becomes one banded solve.

Any other loop is unrolled, so that the ordinary rules judge each of its steps.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)
from scipy.sparse.csgraph import shortest_path

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, symbolic
from pymc_exact.detector.graph.linearity import Linearity

type Trace = Callable[[Mapping[Variable, Value], Sequence[Variable]], list[Value]]
"""Translates some outputs of an inner graph, given the values of its inputs."""

# The recursion's coefficients come from PyTensor's gradients. These Ops' are their Jacobians.
_DIFFERENTIABLE = (
    *(Elemwise, DimShuffle, pt.math.Sum, pt.math.Dot, Blockwise, CumOp, CheckAndRaise, ViewOp),
    *(Subtensor, AdvancedSubtensor, IncSubtensor, pt.basic.Join, pt.basic.MakeVector),
    *(pt.basic.Alloc, Reshape, Shape, Shape_i, SpecifyShape, pt.basic.ScalarFromTensor),
)
_SHORT = 32  # steps up to which unrolling is the quicker
_WIDEST_STATE = 32  # scalars; the band grows as their square
MAX_UNROLLED = 5_000


@dataclass(frozen=True)
class _State:
    """A recurrent output: the inner input for each tap, and the values before step 0."""

    taps: dict[int, Variable]
    start: Value
    update: Variable

    @property
    def shape(self) -> tuple[int, ...]:
        return self.start.shape[1:]

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


@dataclass(frozen=True)
class _Loop:
    trace: Trace
    steps: int
    sequences: dict[Variable, Value]
    fixed: dict[Variable, Value]
    states: list[_State]
    extras: list[Variable]

    def unrolled(self) -> list[Value]:
        if self.steps > MAX_UNROLLED:
            raise NotImplementedError(
                f"a scan of over {MAX_UNROLLED:,} steps must be linear in its state"
            )
        outputs = [state.update for state in self.states] + self.extras
        history = [
            [gr.index(state.start, k) for k in range(state.start.shape[0])] for state in self.states
        ] + [[] for _ in self.extras]
        for step in range(self.steps):
            inputs = {var: _row(seq, step) for var, seq in self.sequences.items()}
            for state, past in zip(self.states, history, strict=False):
                inputs |= {var: past[tap] for tap, var in state.taps.items()}
            values = self.trace(inputs | self.fixed, outputs)
            for past, value in zip(history, values, strict=True):
                past.append(value)
        return [gr.stack(past) for past in history]

    def at_once(self, outputs: list[Variable], past: dict[Variable, Value]) -> list[Value]:
        """Some inner outputs at every step, given each state input at every step."""
        timed = self.sequences | past
        batched = {v: v.type.clone(shape=(x.shape[0] if x.shape[0] == 1 else None, *v.type.shape))()
                   for v, x in timed.items()}  # fmt: skip
        inputs = {batched[var]: value for var, value in timed.items()} | self.fixed
        values = self.trace(inputs, vectorize_graph(outputs, batched))
        return [gr.padded(v, out.ndim + 1) for v, out in zip(values, outputs, strict=True)]

    def has_true_gradients(self) -> bool:
        """Whether every Op between the states and their updates is known to have."""
        reached = {var for state in self.states for var in state.taps.values()}
        for node in toposort([state.update for state in self.states]):
            if not reached.isdisjoint(node.inputs):
                op = node.op
                adds = type(op) is AdvancedIncSubtensor and not (
                    op.set_instead_of_inc or op.ignore_duplicates
                )
                products = type(op) is not Blockwise or type(op.core_op) is pt.math.Dot
                if not (adds or (type(op) in _DIFFERENTIABLE and products)):
                    return False
                reached.update(node.outputs)
        return True

    def is_linear(self) -> bool:
        """Whether the updates are affine in the states, all else held fixed."""
        every = [*self.sequences.values(), *self.fixed.values()]
        bit = 2 << max([gr.deps(value).bit_length() for value in every], default=0)
        inputs = {var: _row(seq, 0) for var, seq in self.sequences.items()} | self.fixed
        for state in self.states:
            inputs |= dict.fromkeys(state.taps.values(), gr.variable("", state.shape, bit))
        proof = Linearity(bit, lambda bits: 1)
        updates = self.trace(inputs, [state.update for state in self.states])
        proof.require([(update, 1, "") for update in updates])
        return proof.gaussian == bit

    def solved(self) -> list[Value]:
        """With the states side by side, y[t] = Σ A[t, lag] y[t - lag] + drive[t]."""
        paths, past = dict[int, Value](), dict[Variable, Value]()
        for stage in self._stages():
            states = [self.states[k] for k in stage]
            found = replace(self, states=states, sequences=self.sequences | past)._paths()
            for k, state, path in zip(stage, states, found, strict=True):
                paths[k] = path
                for tap, var in state.taps.items():
                    first = state.start.shape[0] + tap
                    past[var] = gr.index(path, np.s_[first : first + self.steps])
        extras = self.at_once(self.extras, past) if self.extras else []
        extras = [gr.broadcast(v, (self.steps, *v.shape[1:])) for v in extras]
        return [paths[k] for k in sorted(paths)] + extras

    def _stages(self) -> list[list[int]]:
        """The states to solve together, in order.

        A state with no shock of its own stays sparse only if it follows those that drive it.
        """
        inputs = [set(ancestors([state.update])) for state in self.states]
        if not any(used.isdisjoint(self.sequences) for used in inputs):
            return [list(range(len(inputs)))] if inputs else []
        reads = [[not used.isdisjoint(s.taps.values()) for s in self.states] for used in inputs]
        needs = np.isfinite(shortest_path(np.array(reads, float)))
        stages = {tuple(np.flatnonzero(together).tolist()) for together in needs & needs.T}
        return sorted(map(list, stages), key=lambda stage: (needs[stage[0]].sum(), stage))

    def _paths(self) -> list[Value]:
        states, steps = self.states, self.steps
        starts = np.cumsum([0] + [state.size for state in states])
        width, lags = starts[-1], max(state.start.shape[0] for state in states)
        inputs = [(k, t, v) for k, s in enumerate(states) for t, v in s.taps.items()]
        zeros = {var: np.zeros((1, *states[k].shape)) for k, _, var in inputs}
        drives = []
        updates = self.at_once([state.update for state in states], zeros)
        for state, update in zip(states, updates, strict=True):
            blank = np.zeros((lags - state.start.shape[0], *state.shape))
            update = gr.broadcast(update, (steps, *state.shape))
            drive = gr.concatenate([blank, state.start, update])
            drives.append(gr.reshape(drive, (lags + steps, state.size)))

        slopes, places = [], []
        units = [(s.update, e.reshape(s.shape)) for s in states for e in np.eye(s.size)]
        for row, (update, unit) in enumerate(units):
            gradients = pytensor.grad(
                None,
                [var for *_, var in inputs],
                known_grads={update: pt.constant(unit, dtype=update.dtype)},
                disconnected_inputs="ignore",
            )
            values = self.at_once(gradients, zeros)
            for (k, tap, _), slope in zip(inputs, values, strict=True):
                slopes.append(gr.reshape(slope, (-1, states[k].size)))
                back = row - tap * width - np.arange(starts[k], starts[k + 1])
                places.append((row, back - 1))

        def banded(*blocks: Value) -> Value:
            band = np.zeros((lags + steps, width, (lags + 1) * width - 1), np.result_type(*blocks))
            for (row, columns), block in zip(places, blocks, strict=True):
                band[lags:, row, columns] = block
            return band.reshape(-1, band.shape[-1])

        drive = gr.reshape(gr.concatenate(drives, 1), (-1, 1))
        path = gr.reshape(gr.recur(gr.rearrange(banded, slopes), drive), (-1, width))
        return [
            gr.reshape(gr.index(path, np.s_[lags - s.start.shape[0] :, a:b]), (-1, *s.shape))
            for s, a, b in zip(states, starts, starts[1:], strict=False)
        ]


def _row(sequence: Value, step: int) -> Value:
    """One step of a sequence, at a cost that does not grow with its length."""
    if not symbolic(sequence):
        return np.asarray(sequence[step])
    size = sequence.size // sequence.shape[0]
    positions = np.arange(step * size, (step + 1) * size).reshape(sequence.shape[1:])
    return gr.gather([sequence], positions)


def translate(trace: Trace, node: Apply, args: list[Value]) -> list[Value]:
    """The outputs of a Scan node."""
    op, info = node.op, node.op.info
    if info.as_while or info.n_mit_mot or info.n_untraced_sit_sot or symbolic(args[0]):
        raise NotImplementedError(
            "a scan must run for a fixed number of steps and draw no random numbers"
        )
    steps, outer = int(args[0]), iter(args[1:])
    body = op.fgraph.unfreeze()
    inputs, outputs = iter(body.inputs), iter(body.outputs)
    sequences = {next(inputs): gr.index(next(outer), np.s_[:steps]) for _ in range(info.n_seqs)}
    states = []
    for taps in info.tap_array:
        start = gr.index(next(outer), np.s_[: -min(taps)])
        states.append(_State({t: next(inputs) for t in taps}, start, next(outputs)))
    fixed = dict(zip(inputs, list(outer)[info.n_nit_sot :], strict=True))
    loop = _Loop(trace, steps, sequences, fixed, states, list(outputs))
    real = all(state.update.dtype.startswith("float") for state in states)
    narrow = sum(state.size for state in states) <= _WIDEST_STATE
    if steps > _SHORT and real and narrow and loop.has_true_gradients() and loop.is_linear():
        return loop.solved()
    return loop.unrolled()
