"""Rules for the Ops that PyTensor batches with Blockwise: solves and convolutions.

Each takes operands whose leading axes are the batch.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.linear_control import TRSYL
from pytensor.tensor.linalg.solvers.lstsq import Lstsq, TensorSolve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det
from pytensor.tensor.signal.conv import Convolve1d, Convolve2d

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value, linalg, symbolic
from pymc_exact.detector.rules.registry import black_box, linear_in, moves, on_reals, rule
from pymc_exact.utils.arrays import Array

BATCHED = (
    pt.math.Dot,
    Cholesky,
    MatrixInverse,
    Det,
    Solve,
    SolveTriangular,
    CholeskySolve,
    Convolve1d,
    Convolve2d,
)


def _core(node: Apply) -> Any:
    return node.op.core_op if isinstance(node.op, Blockwise) else node.op


def _solve_upper(upper: Value, right: Value) -> Value:
    backwards = np.s_[..., ::-1, :]
    lower = gr.index(upper, np.s_[..., ::-1, ::-1])
    return gr.index(gr.solve_lower(lower, gr.index(right, backwards)), backwards)


def _mirrored(lower: bool, a: Array) -> Array:
    a = a if lower else a.mT
    return np.tril(a) + np.tril(a, -1).mT


@rule(Cholesky)
@on_reals
def _cholesky(node: Apply, x: Value) -> Value:
    return gr.cholesky(x) if _core(node).lower else gr.swap(gr.cholesky(gr.swap(x)))


@rule(MatrixInverse)
@on_reals
def _inverse(node: Apply, x: Value) -> Value:
    return gr.inverse(x)


@rule(Det)
@on_reals
def _determinant(node: Apply, x: Value) -> Value:
    return linalg.determinant(x)


@rule(Solve, SolveTriangular, CholeskySolve)
@on_reals
def _solve(node: Apply, a: Value, b: Value) -> Value:
    op = _core(node)
    right = gr.reshape(b, (*b.shape, 1)) if op.b_ndim == 1 else b
    size = a.shape[-1]
    if type(op) is CholeskySolve:
        lower = a if op.lower else gr.swap(a)
        out = _solve_upper(gr.swap(lower), gr.solve_lower(lower, right))
    elif type(op) is SolveTriangular:
        if op.unit_diagonal:
            a = gr.where(np.eye(size, dtype=bool), np.ones(()), a)
        out = gr.solve_lower(a, right) if op.lower else _solve_upper(a, right)
    else:
        # A stated structure decides which entries LAPACK reads.
        if op.assume_a in ("sym", "her", "pos"):
            a = gr.rearrange(lambda m: _mirrored(op.lower, m), [a])
        elif op.assume_a != "gen":
            reach = {"diagonal": 0, "tridiagonal": 1}.get(op.assume_a, size)
            a = gr.rearrange(lambda m: np.tril(np.triu(m, -reach), reach), [a])
        out = gr.solve(a, right)
    return gr.reshape(out, out.shape[:-1]) if op.b_ndim == 1 else out


@rule(TensorSolve)
@on_reals
def _tensor_solve(node: Apply, a: Value, b: Value) -> Any:
    if node.op.axes is not None:
        return black_box(node, a, b)
    out = gr.solve(gr.reshape(a, (b.size, b.size)), gr.reshape(b, (b.size, 1)))
    return gr.reshape(out, a.shape[b.ndim :])


@rule(Lstsq)
def _least_squares(node: Apply, a: Value, b: Value, cutoff: Value) -> list[Value]:
    outputs = black_box(node, a, b, cutoff)
    if not symbolic(a, cutoff):
        solver = np.linalg.lstsq(a, np.eye(len(a)), float(cutoff))[0]
        solution = gr.matmul(solver, gr.reshape(b, (len(a), -1)))
        outputs[0] = gr.reshape(solution, outputs[0].shape)
    return outputs


def _convolve(node: Apply, signal: Value, kernel: Value, full: Value) -> Value:
    """Each output is a window of the longer operand times the shorter one."""
    if symbolic(full):
        raise NotImplementedError("the shape of a convolution depends on an unknown")
    count = 1 if type(_core(node)) is Convolve1d else 2
    if np.prod(signal.shape[-count:]) < np.prod(kernel.shape[-count:]):
        signal, kernel = kernel, signal
    extent, axes = kernel.shape[-count:], tuple(range(-count, 0))

    def windows(a: Array) -> Array:
        if full.all():
            a = np.pad(a, [(0, 0)] * (a.ndim - count) + [(n - 1,) * 2 for n in extent])
        view = np.lib.stride_tricks.sliding_window_view(a, extent, axes)
        return np.flip(view, axes)

    taps = gr.reshape(kernel, (*kernel.shape[:-count], *[1] * count, *extent))
    return gr.total(gr.multiply(gr.rearrange(windows, [signal]), taps), axes)


rule(Convolve1d, Convolve2d)(on_reals(_convolve, 2))
rule(TRSYL)(linear_in(2))
rule(BlockDiagonal)(moves(None))
