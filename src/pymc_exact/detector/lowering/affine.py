"""From proven expressions to affine forms."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import scipy.sparse

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Expr, Value, deps, symbolic
from pymc_exact.detector.lowering import forms, recurrences
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.forms import INDEX, SHIFT, Form
from pymc_exact.limits import require_room
from pymc_exact.utils.arrays import Array, distinct

_FEW_TERMS = 8  # a function of θ with more terms than this multiplies as one coefficient
_SMALL_MATRIX = 12  # rows up to which each entry of an unknown matrix is a coefficient
_LONG_SUM = 200  # sums past this length are kept sparse
_LONG_RUN = 40  # and so are running sums and recursions past this


class Affine:
    """Gives the form of any expression that is affine in the Gaussian block.

    Functions of θ alone get forms too. They are followed down through linear steps, so
    that data rows end up in the constant matrix and the table stays short.
    """

    def __init__(self, table: Coefficients, bases: Mapping[str, Form], gaussian: int) -> None:
        self.table, self.bases, self.gaussian = table, dict(bases), gaussian
        self.known: dict[Expr, Form] = {}
        self.may_substitute = False
        self.jacobians: list[tuple[Array, Array]] = []

    def fork(self) -> Affine:
        """A copy for a query, which leaves this one and its table unchanged."""
        other = Affine(self.table.copy(), self.bases, self.gaussian)
        other.known = dict(self.known)
        return other

    def __call__(self, value: Value) -> Form:
        if not symbolic(value):
            return Form.constant(value)
        if value not in self.known:
            self.prepare([value])
        return self.known.get(value) or self._source(value)

    def prepare(self, values: Iterable[Value]) -> None:
        """Work out some forms. A substitution may rewrite any form got before this."""
        for node in gr.ancestry(values, self._follows):
            self.known[node] = node.op.form(node, self)

    def _follows(self, node: Expr) -> bool:
        if node in self.known:
            return False
        return bool(node.deps & self.gaussian) or node.op.worth_following(node)

    def _source(self, node: Expr) -> Form:
        return Form.of_monomials(np.asarray(self.table.source(node) << SHIFT))

    def operand(self, value: Value) -> Form:
        """The form of an operand of the step that is being worked out."""
        if not symbolic(value):
            return Form.constant(value)
        return self.known.get(value) or self._source(value)

    def joined(self, values: Iterable[Value]) -> Form:
        """Some operands, flattened and laid end to end."""
        return forms.join([self.operand(value) for value in values])

    def chosen(self, table: Value, positions: Value) -> Form:
        """The elements of a flat operand at unknown positions."""
        choice = gr.equal(gr.reshape(positions, (-1, 1)), np.arange(table.size))
        return self.times(self.operand(table), choice).sum(1)

    def is_factor(self, a: Value, b: Value) -> bool:
        """Whether `a`, rather than `b`, should be the multiplier in their product."""
        return not symbolic(a) or (symbolic(b) and not deps(a) & self.gaussian)

    def monomial(self, value: Value) -> tuple[Array, Array]:
        """Coefficients and constants whose products are a function of θ."""
        form = self(value)
        if form.width > 1:
            form = self._source(value)
        ((monomials, values),) = form.blocks
        return monomials[..., 0] >> SHIFT, values[..., 0]

    def with_coefficient(self, form: Form, ids: Array, kind: str = "product") -> Form:
        """The form with every monomial multiplied by some coefficients."""
        form = form.broadcast(np.broadcast_shapes(form.shape, ids.shape))
        blocks = [
            (self.table.derive(kind, a >> SHIFT, ids[..., None]) << SHIFT | a & INDEX, v)
            for a, v in form.blocks
        ]
        return Form(form.shape, tuple(blocks))

    def times(self, form: Form, factor: Value) -> Form:
        """A form times a function of θ."""
        if not symbolic(factor):
            return form.scaled(factor)
        terms = self(factor)
        if terms.width > _FEW_TERMS:
            terms = self._source(factor)
        form = form.broadcast(np.broadcast_shapes(form.shape, factor.shape))
        blocks: list[forms.Block] = []
        for monomials, values in terms.blocks:
            for k in range(monomials.shape[-1]):
                part = self.with_coefficient(form, monomials[..., k] >> SHIFT)
                blocks.extend(_scaled(part, values[..., k]).blocks)
        return Form(form.shape, tuple(blocks))

    def over(self, form: Form, divisor: Value) -> Form:
        """A form divided by a function of θ."""
        if not symbolic(divisor):
            return form.scaled(divisor, np.true_divide)
        ids, values = self.monomial(divisor)
        form = form.broadcast(np.broadcast_shapes(form.shape, divisor.shape))
        form = self.with_coefficient(form, self.table.derive("reciprocal", ids))
        return _scaled(form, 1 / values)

    def masked(self, value: Value, keep: Value) -> Form:
        """An operand made zero outside a mask, even where it is NaN."""
        form = self.operand(value)
        if symbolic(keep):
            return self.with_coefficient(form, self.table.source(keep), "masked")
        masked = form.scaled(keep, lambda values, mask: np.where(mask, values, 0))
        blocks = [
            (np.where(keep[..., None], a, a & INDEX) if (a > INDEX).any() else a, v)
            for a, v in masked.blocks
        ]
        return Form(masked.shape, tuple(blocks))

    def summed(self, value: Expr, axes: tuple[int, ...]) -> Form:
        form = self.operand(value)
        length = math.prod(form.shape[axis] for axis in axes)
        if length > _LONG_SUM and value.deps & self.gaussian:
            kept = [axis for axis in range(len(form.shape)) if axis not in axes]
            lines = form.transpose([*kept, *axes]).reshape((form.size // length, length))
            if running := self._running_sum(lines):
                ends = np.arange(1, lines.shape[0] + 1) * length - 1
                return running.take(ends.reshape([form.shape[axis] for axis in kept]))
        for axis in reversed(axes):
            form = form.sum(axis)
        return form

    def _running_sum(self, form: Form) -> Form | None:
        if not self.may_substitute or form.shape[-1] <= _LONG_RUN:
            return None
        band = (np.arange(form.size) % form.shape[-1] > 0)[:, None].astype(float)
        running = recurrences.substitute(self, band, form.flat())
        return running and running.reshape(form.shape)

    def accumulated(self, value: Value) -> Form:
        form = self.operand(value)
        if running := self._running_sum(form):
            return running
        length, shape = form.shape[-1], form.shape
        if form.size == length:
            matrix, monomials = form.dense()
            return Form((length,), ((monomials[None], matrix.cumsum(0)),)).reshape(shape)
        remedy = "Give each step an unknown of its own, or use pm.GaussianRandomWalk."
        require_room(float(form.size) * length, "A running sum", remedy)
        ones = np.tri(length).reshape(*[1] * (len(shape) - 1), length, length)
        return form.reshape((*shape, 1)).premultiplied(ones).reshape(shape)

    def premultiplied(self, matrix: Value, form: Form) -> Form:
        if not symbolic(matrix):
            return form.premultiplied(np.asarray(matrix, float))
        inner = form.shape[-2]
        if inner > _SMALL_MATRIX and form.width > 1 and self._is_thin(form):
            return self._contracted(lambda right: gr.matmul(matrix, right), form)
        spread = form.reshape((*form.shape[:-2], 1, *form.shape[-2:]))
        product = self.times(spread, gr.reshape(matrix, (*matrix.shape, 1)))
        return product.sum(len(product.shape) - 2)

    def solved(self, solve: Any, matrix: Value, right: Value) -> Form:
        """`solve(matrix, right)`, for one of the solves of `graph.linalg`."""
        form = self.operand(right)
        size, recursion = form.shape[-2], solve is gr.recur
        long = recursion and self.may_substitute and size > _LONG_RUN
        if long and (path := recurrences.substitute(self, matrix, form.flat())):
            return path.reshape(form.shape)
        if recursion or (size > _SMALL_MATRIX and self._is_thin(form)):
            return self._contracted(lambda columns: solve(matrix, columns), form)
        return self.premultiplied(solve(matrix, np.eye(size)), form)

    def _is_thin(self, form: Form) -> bool:
        """Whether a form has fewer monomials than a matrix times it would have terms."""
        monomials = np.unique(np.concatenate([a.reshape(-1) for a, _ in form.blocks]))
        return len(monomials) <= form.shape[-2] * form.width

    def _columns(self, form: Form) -> tuple[Value, Array]:
        """A matrix with a column for each monomial; or for each unknown, if those are far fewer."""
        matrix, monomials = form.sparse()
        indices, column = distinct(monomials & INDEX)
        if len(monomials) <= _FEW_TERMS * len(indices):
            return form.dense()
        ids, place = distinct(monomials >> SHIFT)
        entries = matrix.tocoo()
        cells = (
            entries.row.astype(np.int64) * len(indices) + column[entries.col],
            place[entries.col],
        )
        spread = scipy.sparse.coo_array((entries.data, cells), (form.size * len(indices), len(ids)))
        return gr.linear(spread, self.table.expression(ids), (form.size, len(indices))), indices

    def _contracted(self, operator: Any, form: Form) -> Form:
        """Apply a matrix operator to each of a form's columns."""
        dense, monomials = self._columns(form)
        columns = form.shape[-1]
        image = operator(gr.reshape(dense, (*form.shape[:-1], columns * len(monomials))))
        shape = (*image.shape[:-1], columns)
        image = gr.reshape(image, (*shape, len(monomials)))
        codes = monomials.reshape(*[1] * len(shape), -1)
        if not symbolic(image):
            return Form(shape, ((codes, image),))
        require_room(8.0 * image.size, "A solve with an unknown matrix", "Use fewer rows.")
        terms = self.with_coefficient(Form.of_monomials(codes), self.table.source(image))
        return Form(shape, ((terms.blocks[0][0][..., 0], np.ones(codes.shape)),))


def _scaled(form: Form, factor: Array) -> Form:
    return form if factor.size == 1 and factor.item() == 1 else form.scaled(factor)
