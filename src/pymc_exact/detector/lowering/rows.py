"""From proven densities to rows: log p = Σ count·g[c] + constant - ½ Σ g[weight]·row²."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse

from pymc_exact.detector.distributions.base import Density, Residual
from pymc_exact.detector.factor_graph import FactorGraph, Unknown, blaming
from pymc_exact.detector.graph import Value, quadratic, symbolic
from pymc_exact.detector.lowering.affine import Affine
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.forms import INDEX, SHIFT, Form, shared
from pymc_exact.gaussian import rows as row_tools
from pymc_exact.gaussian.rows import Rows
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import LOG_2PI, Array, distinct

_UNWEIGHTED = np.zeros(1, np.int64)
_SAMPLED_ROWS = 256


class Layout:
    """A model's Gaussian block laid out as a vector, and its densities as rows."""

    def __init__(self, graph: FactorGraph, substitute: bool = True) -> None:
        self.graph, self.gaussian = graph, graph.proof.gaussian
        self.slots: dict[str, Array] = {}
        self.size, self.volume = 1, GaussianFactor()
        """The Jacobian of the change from the variables to x."""
        bases = {name: self._lay_out(graph.unknowns[name]) for name in graph.names(self.gaussian)}
        self.affine = Affine(Coefficients(), bases, self.gaussian)
        self.affine.may_substitute = substitute and all(
            h.support is None for h in graph.hyperparameters
        )

    @property
    def table(self) -> Coefficients:
        return self.affine.table

    def _lay_out(self, unknown: Unknown) -> Form:
        """A zero-sum axis of length n is held as n - 1 running totals."""
        shape = [n - (axis in unknown.zero_sum) for axis, n in enumerate(unknown.value.shape)]
        count = int(np.prod(shape))
        self.slots[unknown.name] = slots = np.arange(self.size, self.size + count).reshape(shape)
        self.size += count
        if not unknown.zero_sum:
            return Form.of_monomials(slots)
        margins = [(int(axis in unknown.zero_sum),) * 2 for axis in range(len(shape))]
        framed = np.pad(slots, margins)
        form = Form.of_monomials(framed).scaled(framed > 0)
        for axis in unknown.zero_sum:
            at = np.arange(form.size).reshape(form.shape)
            form = form.take(np.delete(at, 0, axis)) + -form.take(np.delete(at, -1, axis))
            length = shape[axis] + 1
            log_volume = count / max(length - 1, 1) * np.log(length) / 2
            self.volume = replace(self.volume, constant=self.volume.constant + log_volume)
        return form

    def reader(self, name: str) -> Callable[[Mapping[str, Array], Array], Array]:
        """A function from θ and vectors x to a variable's values, (points, ...)."""
        form, slots = self.affine.bases[name], self.slots[name]
        if self.affine.jacobians or slots.shape != form.shape:
            linear = form.linear()
            table = self.table if linear.coefficient.any() else Coefficients()
            return lambda values, x: linear(table(values, x.shape[1]), x).T.reshape(
                x.shape[1], *form.shape
            )
        start = slots.flat[0] if slots.size else 0
        return lambda _, x: x[start : start + slots.size].T.reshape(x.shape[1], *form.shape)

    def factors(self, densities: Sequence[Density]) -> list[GaussianFactor]:
        """The rows of each density. Call it once: it may change the layout's meaning."""
        parts = []
        for density in densities:
            splits = [quadratic.split(value, self.gaussian) for value in density.general]
            parts.append([density.quadratic, *splits])
        factors = [v for qs in parts for q in qs for _, *pair in q.products for v in pair]
        self.affine.prepare(factors + [s.value for d in densities for s in d.residuals])
        self.affine.may_substitute = False
        for scales, sizes in self.affine.jacobians:
            squares = self.table.derive("product", scales, scales)
            self.volume = GaussianFactor.product(
                [self.volume, self._logs(squares, np.square(sizes), -0.5)]
            )
        found = []
        for density, quadratics in zip(densities, parts, strict=True):
            with blaming(density.name):
                found.append(factor := GaussianFactor.product(self._pieces(density, quadratics)))
            cells = [rows.matrix.data if rows.sparse else rows.matrix for rows in factor.rows]
            if not (np.isfinite(factor.constant) and all(np.isfinite(c).all() for c in cells)):
                raise self.graph.bad_data(density.name)
        return found

    def _pieces(
        self, density: Density, quadratics: list[quadratic.Quadratic]
    ) -> Iterator[GaussianFactor]:
        power = density.power
        for residual in density.residuals:
            yield from self._of_residual(residual, power)
        for value, counts in density.statistics:
            if symbolic(value):
                yield GaussianFactor.of_terms(self.table.source(value).ravel(), power * counts)
            else:
                yield GaussianFactor(constant=power * float(value * counts))
        constants = [] if density.statistics else [(np.ones(()), v) for v in density.opaque]
        for part in quadratics:
            constants += part.constants
            for weight, left, right in part.products:
                yield GaussianFactor(self._of_product(weight, left, right, power))
        for weight, value in constants:
            yield self.total_of(*quadratic.weighted_sum(weight, value), power)

    def total_of(self, weight: float, total: Value, power: float = 1.0) -> GaussianFactor:
        """A multiple of a scalar, as a term of the log density."""
        if symbolic(total):
            return GaussianFactor.of_terms(self.table.source(total), weight * power)
        return GaussianFactor(constant=weight * power * float(total))

    def _logs(self, ids: Array, values: Array, times: float) -> GaussianFactor:
        """times·Σ log(values·g[ids]). The two arrays have the same shape."""
        present, place = distinct(ids)
        counts = times * np.bincount(place.ravel())[present > 0]
        logs = self.table.derive("log", present[present > 0]) if len(counts) else present[:0]
        return GaussianFactor((), logs, counts, times * float(np.log(values, dtype=float).sum()))

    def _of_residual(self, residual: Residual, power: float) -> Iterator[GaussianFactor]:
        form, table, scale = self.affine(residual.value), self.table, residual.scale
        if not form.size:
            return
        normalised = power * residual.free * form.size
        if symbolic(scale):
            ids, values = self.affine.monomial(scale)
            if not (values > 0).all():
                ids, values = table.source(scale), np.ones(())
            each, constants = np.broadcast_arrays(ids, values)
            yield self._logs(each, constants, -normalised / each.size)
            inverse = table.derive("reciprocal", ids)
            weight = table.derive("product", inverse, inverse)
        else:
            values, weight = scale, _UNWEIGHTED
            yield GaussianFactor(constant=-normalised * float(np.log(values, dtype=float).mean()))
        yield GaussianFactor(
            _rows(form, np.sqrt(power) / values, weight), constant=-normalised * LOG_2PI / 2
        )

    def _of_product(self, weight: Value, left: Value, right: Value, power: float) -> list[Rows]:
        """Σ weight·left·right, as a difference of squares unless it is a square."""
        squares, rows = [(1.0, self.affine(left))], []
        if left is not right:
            a, b = self.affine(left), self.affine(right)
            ratio = np.sqrt(_typical_size(b) / _typical_size(a))
            a, b = a.scaled(ratio), b.scaled(1 / ratio)
            squares = [(0.25, a + b), (-0.25, a + -b)]
        ids, values = self.affine.monomial(weight)
        for factor, form in squares:
            form = form.broadcast(np.broadcast_shapes(form.shape, weight.shape))
            precision, signed = -2 * power * factor * values, ids
            if (precision < 0).any():
                signed = np.where(precision < 0, self.table.derive("negative", ids), ids)
            if (precision == 0).any():
                form = form.scaled(precision != 0, lambda v, keep: np.where(keep, v, 0))
            rows += _rows(form, np.sqrt(np.abs(precision)), signed)
        return rows


def _typical_size(form: Form) -> Array:
    size = sum(np.abs(values).sum(axis=-1) for _, values in form.blocks)
    return np.where(size > 0, size, 1.0)


def _has_blocks(matrix: Array) -> bool:
    """Whether a matrix is mostly zeros, as one of indicators for many groups is."""
    return 8 * int(np.count_nonzero(matrix[:_SAMPLED_ROWS])) < matrix[:_SAMPLED_ROWS].size


def _rows(form: Form, scale: Array, weight: Array) -> list[Rows]:
    """A form's elements, times constants, as rows. Dense ones are compressed."""
    if not form.size:
        return []
    scale, weight = (
        a.reshape(1) if a.size == 1 else np.broadcast_to(a, form.shape).reshape(-1)
        for a in (np.asarray(scale), weight)
    )
    if len(weight) > 1 and (weight == weight[0]).all():
        weight = weight[:1]
    form = form.flat() if len(scale) == 1 else form.flat().scaled(scale)
    factor = scale[0] if len(scale) == 1 else 1.0
    step = row_tools.block_length(form.width)
    tall = form.size > step and len(weight) == 1 and all(shared(a) for a, _ in form.blocks)
    if tall and form.is_dense() and not _has_blocks(next(form.slices(_SAMPLED_ROWS)).dense()[0]):
        # A block at a time, so that the design is never copied whole.
        pieces = list(form.slices(step))
        monomials = next(form.slices(1)).dense()[1]
        blocks = parallel.run(lambda piece: row_tools.compress_block(piece.dense()[0]), pieces)
        matrix = row_tools.compress([np.concatenate(blocks)])
        return [Rows(matrix * factor, monomials >> SHIFT, monomials & INDEX, weight)]
    linear = form.linear()
    rows = Rows(linear.matrix * factor, linear.coefficient, linear.index, weight)
    if not rows.sparse and _has_blocks(rows.matrix):  # compressing would tie them together
        rows = replace(rows, matrix=scipy.sparse.csr_array(rows.matrix))
    return [rows if rows.sparse else rows.compressed()]
