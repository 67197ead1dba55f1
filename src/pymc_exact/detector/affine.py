"""From proven expressions to affine forms."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from pymc_exact.detector import algebra as al
from pymc_exact.detector import expr as ex
from pymc_exact.detector import forms, recurrences
from pymc_exact.detector.degree import LINEAR
from pymc_exact.detector.expr import Expr, Value, deps, symbolic
from pymc_exact.detector.forms import INDEX, SHIFT, Form
from pymc_exact.detector.table import Table
from pymc_exact.gaussian.arrays import Array
from pymc_exact.limits import require_room

_FEW_TERMS = 8  # a function of θ with more terms than this multiplies as one coefficient
_SMALL_MATRIX = 12
_LONG_SUM = 200  # sums past this length are kept sparse
_LONG_RUN = 40  # and so are running sums and recursions past this


class Affine:
    """Gives the form of any expression that is affine in the Gaussian block.

    Functions of θ alone get forms too. They are followed down through linear steps, so
    that data rows end up in the constant matrix and the table stays short.
    """

    def __init__(self, table: Table, bases: Mapping[str, Form], gaussian: int) -> None:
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
        for node in ex.ancestry(values, self._follows):
            self.known[node] = self._form(node)

    def _follows(self, node: Expr) -> bool:
        if node in self.known:
            return False
        if node.deps & self.gaussian:
            return True
        if node.op == "gather":
            return sum(arg.size for arg in node.args) <= max(256, 2 * node.size)
        if node.op == "reshape":
            return True
        if not node.shape:
            return False
        if node.op in ("sum", "matmul"):
            return node.args[0].shape[-1 if node.op == "matmul" else node.info[0]] <= 32
        if node.op == "where":
            return not symbolic(node.args[0])
        return node.op in LINEAR or node.op in ("multiply", "divide")

    def _source(self, node: Expr) -> Form:
        return Form.of_atoms(np.asarray(self.table.source(node) << SHIFT))

    def _operand(self, value: Value) -> Form:
        if not symbolic(value):
            return Form.constant(value)
        return self.known.get(value) or self._source(value)

    def _form(self, node: Expr) -> Form:
        if node.op == "input":
            return self.bases[node.info]
        a, b, *_ = *node.args, None
        get = self._operand
        match node.op:
            case "add":
                return get(a) + get(b)
            case "subtract":
                return get(a) + -get(b)
            case "multiply":
                a, b = (b, a) if self._is_factor(a, b) else (a, b)
                return self.times(get(a), b)
            case "divide":
                return self.over(get(a), b)
            case "where":
                return self._masked(get(b), a) + self._masked(get(node.args[2]), _not(a))
            case "check":
                return self.times(get(a), al.checked(np.ones(()), b, np.nan))
            case "reshape":
                return get(a).reshape(node.shape)
            case "transpose":
                return get(a).transpose(node.info)
            case "broadcast":
                return get(a).broadcast(node.shape)
            case "gather":
                return forms.join([get(arg) for arg in node.args]).take(node.info)
            case "take":
                column = ex.reshape(b, (-1, 1))
                chosen = al.apply("eq", np.equal, column, np.arange(a.size))
                return self.times(get(a), chosen).sum(1).reshape(node.shape)
            case "linear":
                matrix, atoms = get(a).sparse()
                return Form.of_matrix(node.info @ matrix, atoms).reshape(node.shape)
            case "sum":
                return self._sum(node, get(a))
            case "cumsum":
                return self._cumsum(get(a))
            case "matmul" if self._is_factor(a, b):
                return self._matmul(a, get(b))
            case "matmul":
                return _swap(self._matmul(al.swap(b), _swap(get(a))))
            case "solve":
                return self._solve(node, a, get(b))
        raise AssertionError(f"{node.op} is not affine")

    def _is_factor(self, a: Value, b: Value) -> bool:
        """Whether `a`, rather than `b`, should be the multiplier in their product."""
        return not symbolic(a) or (symbolic(b) and not deps(a) & self.gaussian)

    def monomial(self, value: Value) -> tuple[Array, Array]:
        """Coefficients and constants whose products are a function of θ."""
        form = self(value)
        if form.width > 1:
            form = self._source(value)
        ((atoms, values),) = form.blocks
        return atoms[..., 0] >> SHIFT, values[..., 0]

    def with_coefficient(self, form: Form, ids: Array, kind: str = "product") -> Form:
        """The form with every atom multiplied by some coefficients."""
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
        for atoms, values in terms.blocks:
            for k in range(atoms.shape[-1]):
                part = self.with_coefficient(form, atoms[..., k] >> SHIFT)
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

    def _masked(self, form: Form, keep: Value) -> Form:
        """Zero outside a mask, even where the form is NaN."""
        if symbolic(keep):
            return self.with_coefficient(form, self.table.source(keep), "masked")
        masked = form.scaled(keep, lambda values, mask: np.where(mask, values, 0))
        blocks = [
            (np.where(keep[..., None], a, a & INDEX) if (a > INDEX).any() else a, v)
            for a, v in masked.blocks
        ]
        return Form(masked.shape, tuple(blocks))

    def _sum(self, node: Expr, form: Form) -> Form:
        length = math.prod(form.shape[axis] for axis in node.info)
        if length > _LONG_SUM and node.deps & self.gaussian:
            kept = [axis for axis in range(len(form.shape)) if axis not in node.info]
            lines = form.transpose([*kept, *node.info]).reshape((node.size, length))
            if running := self._running_sum(lines):
                ends = np.arange(1, node.size + 1) * length - 1
                return running.take(ends.reshape(node.shape))
        for axis in reversed(node.info):
            form = form.sum(axis)
        return form

    def _running_sum(self, form: Form) -> Form | None:
        if not self.may_substitute or form.shape[-1] <= _LONG_RUN:
            return None
        band = (np.arange(form.size) % form.shape[-1] > 0)[:, None].astype(float)
        running = recurrences.substitute(self, band, form.flat())
        return running and running.reshape(form.shape)

    def _cumsum(self, form: Form) -> Form:
        if running := self._running_sum(form):
            return running
        length, shape = form.shape[-1], form.shape
        if form.size == length:
            matrix, atoms = form.dense()
            return Form((length,), ((atoms[None], matrix.cumsum(0)),)).reshape(shape)
        remedy = "Give each step an unknown of its own, or use pm.GaussianRandomWalk."
        require_room(float(form.size) * length, "A running sum", remedy)
        ones = np.tri(length).reshape(*[1] * (len(shape) - 1), length, length)
        return form.reshape((*shape, 1)).premultiplied(ones).reshape(shape)

    def _matmul(self, matrix: Value, form: Form) -> Form:
        if not symbolic(matrix):
            return form.premultiplied(np.asarray(matrix, float))
        inner = form.shape[-2]
        if inner > _SMALL_MATRIX and form.width > 1 and self._is_thin(form):
            return self._contracted(lambda right: al.matmul(matrix, right), form)
        spread = form.reshape((*form.shape[:-2], 1, *form.shape[-2:]))
        product = self.times(spread, ex.reshape(matrix, (*matrix.shape, 1)))
        return product.sum(len(product.shape) - 2)

    def _solve(self, node: Expr, matrix: Value, form: Form) -> Form:
        kind, size = node.info, form.shape[-2]
        long = kind == "band" and self.may_substitute and size > _LONG_RUN
        if long and (path := recurrences.substitute(self, matrix, form.flat())):
            return path.reshape(form.shape)
        if kind == "band" or (size > _SMALL_MATRIX and self._is_thin(form)):
            return self._contracted(lambda right: al.solve(matrix, right, kind), form)
        return self._matmul(al.solve(matrix, np.eye(size), kind), form)

    def _is_thin(self, form: Form) -> bool:
        """Whether a form has fewer atoms than a matrix times it would have terms."""
        atoms = np.unique(np.concatenate([a.reshape(-1) for a, _ in form.blocks]))
        return len(atoms) <= form.shape[-2] * form.width

    def _contracted(self, operator: ex.Value, form: Form) -> Form:
        """Apply a matrix operator to each atom's column of constants."""
        dense, atoms = form.dense()
        columns = form.shape[-1]
        image = operator(dense.reshape(*form.shape[:-1], columns * len(atoms)))
        shape = (*image.shape[:-1], columns)
        image = ex.reshape(image, (*shape, len(atoms)))
        codes = atoms.reshape(*[1] * len(shape), -1)
        if not symbolic(image):
            return Form(shape, ((codes, image),))
        require_room(8.0 * image.size, "A solve with an unknown matrix", "Use fewer rows.")
        terms = self.with_coefficient(Form.of_atoms(codes), self.table.source(image))
        return Form(shape, ((terms.blocks[0][0][..., 0], np.ones(codes.shape)),))


def _not(condition: Value) -> Value:
    return al.apply("not", np.logical_not, condition)


def _swap(form: Form) -> Form:
    *stack, rows, columns = range(len(form.shape))
    return form.transpose([*stack, columns, rows])


def _scaled(form: Form, factor: Array) -> Form:
    return form if factor.size == 1 and factor.item() == 1 else form.scaled(factor)
