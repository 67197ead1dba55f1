"""From proven densities to rows: log p = Σ count·g[c] + constant - ½ Σ g[weight]·row²."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_exact import workers
from pymc_exact.detector import quadratic
from pymc_exact.detector.affine import Affine
from pymc_exact.detector.densities import Density, Score
from pymc_exact.detector.expr import Value, symbolic
from pymc_exact.detector.forms import INDEX, SHIFT, Form, shared
from pymc_exact.detector.reading import Reading, Unknown, blaming
from pymc_exact.detector.table import Table
from pymc_exact.gaussian import rows as row_tools
from pymc_exact.gaussian.arrays import Array, distinct
from pymc_exact.gaussian.factor import LOG_2PI
from pymc_exact.gaussian.rows import Rows

_UNWEIGHTED = np.zeros(1, np.int64)


@dataclass
class Share:
    """Some factors of the joint density, in the terms of one table and one layout."""

    rows: list[Rows] = field(default_factory=list)
    coefficients: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: Array = field(default_factory=lambda: np.zeros(0))
    constant: float = 0.0

    def add_terms(self, coefficients: Array, counts: Array) -> None:
        """Add Σ counts·g[coefficients] to the log density."""
        ids, place = distinct(np.concatenate([self.coefficients, coefficients.ravel()]))
        total = np.bincount(place, np.concatenate([self.counts, counts.ravel()]), len(ids))
        self.coefficients, self.counts = ids[total != 0], total[total != 0]

    @classmethod
    def joined(cls, shares: Iterable[Share]) -> Share:
        whole = cls()
        for share in shares:
            whole.rows += share.rows
            whole.constant += share.constant
            if len(share.counts):
                whole.add_terms(share.coefficients, share.counts)
        return whole

    def moved(self, coefficients: Array, indices: Array | None) -> Share:
        """The same share, given the new place of each coefficient and each index."""
        rows = [
            Rows(
                r.matrix,
                coefficients[r.coefficient],
                r.index if indices is None else indices[r.index],
                coefficients[r.weight],
            )
            for r in self.rows
        ]
        return Share(rows, coefficients[self.coefficients], self.counts, self.constant)

    def compressed(self) -> Share:
        """With a number of rows that does not depend on how many went in."""
        rows = [rows for rows in self.rows if len(rows) and len(rows.index)]
        return replace(self, rows=[row_tools.stack(rows).compressed()] if rows else [])

    def log_factor(self, table: Array) -> Array:
        """The part of the log density that is free of x, at each node."""
        return self.constant + self.counts @ table[self.coefficients]


class Equations:
    """A model's Gaussian block laid out as a vector, and its densities as rows."""

    def __init__(self, reading: Reading, substitute: bool = True) -> None:
        self.reading, self.gaussian = reading, reading.proof.gaussian
        self.slots: dict[str, Array] = {}
        self.size, self.volume = 1, Share()
        bases = {
            name: self._lay_out(reading.unknowns[name]) for name in reading.names(self.gaussian)
        }
        self.affine = Affine(Table(), bases, self.gaussian)
        self.affine.may_substitute = substitute and all(
            h.support is None for h in reading.hyperparameters
        )

    @property
    def table(self) -> Table:
        return self.affine.table

    def _lay_out(self, unknown: Unknown) -> Form:
        """A zero-sum axis of length n is held as n - 1 running totals."""
        shape = [n - (axis in unknown.zero_sum) for axis, n in enumerate(unknown.value.shape)]
        count = int(np.prod(shape))
        self.slots[unknown.name] = slots = np.arange(self.size, self.size + count).reshape(shape)
        self.size += count
        if not unknown.zero_sum:
            return Form.of_atoms(slots)
        margins = [(int(axis in unknown.zero_sum),) * 2 for axis in range(len(shape))]
        framed = np.pad(slots, margins)
        form = Form.of_atoms(framed).scaled(framed > 0)
        for axis in unknown.zero_sum:
            at = np.arange(form.size).reshape(form.shape)
            form = form.take(np.delete(at, 0, axis)) + -form.take(np.delete(at, -1, axis))
            length = shape[axis] + 1
            self.volume.constant += count / max(length - 1, 1) * np.log(length) / 2
        return form

    def reader(self, name: str) -> Callable[[Array, Array], Array]:
        """A function from a table and vectors x to a variable's values, (points, ...)."""
        form, slots = self.affine.bases[name], self.slots[name]
        if self.affine.jacobians or slots.shape != form.shape:
            linear = form.linear()
            return lambda table, x: linear(table, x).T.reshape(x.shape[1], *form.shape)
        start = slots.flat[0] if slots.size else 0
        return lambda _, x: x[start : start + slots.size].T.reshape(x.shape[1], *form.shape)

    def shares(self, densities: Sequence[Density]) -> list[Share]:
        """The rows of each density. Call it once: it may change the layout's meaning."""
        parts = []
        for density in densities:
            splits = [quadratic.split(value, self.gaussian) for value in density.general]
            parts.append([density.quadratic, *splits])
        factors = [v for qs in parts for q in qs for _, *pair in q.products for v in pair]
        self.affine.prepare(factors + [s.residual for d in densities for s in d.scores])
        self.affine.may_substitute = False
        for scales, sizes in self.affine.jacobians:
            squares = self.table.derive("product", scales, scales)
            self._add_logs(self.volume, squares, np.square(sizes), -0.5)
        found = []
        for density, quadratics in zip(densities, parts, strict=True):
            with blaming(density.name):
                found.append(self._share(density, quadratics))
            share = found[-1]
            cells = [rows.matrix.data if rows.sparse else rows.matrix for rows in share.rows]
            if not (np.isfinite(share.constant) and all(np.isfinite(c).all() for c in cells)):
                raise self.reading.bad_data(density.name)
        return found

    def _share(self, density: Density, quadratics: list[quadratic.Quadratic]) -> Share:
        share, power = Share(), density.power
        for score in density.scores:
            self._add_score(share, score, power)
        constants = [(np.ones(()), value) for value in density.opaque]
        for part in quadratics:
            constants += part.constants
            for weight, left, right in part.products:
                self._add_product(share, weight, left, right, power)
        for weight, value in constants:
            factor, total = quadratic.weighted_sum(weight, value)
            if symbolic(total):
                share.add_terms(self.table.source(total), np.array(factor * power))
            else:
                share.constant += factor * power * float(total)
        return share

    def _add_logs(self, share: Share, ids: Array, values: Array, times: float) -> None:
        """Add times·Σ log(values·g[ids]). The two arrays have the same shape."""
        share.constant += times * float(np.log(values).sum())
        if ids.any():
            present, place = distinct(ids)
            counts = np.bincount(place.ravel())[present > 0]
            share.add_terms(self.table.derive("log", present[present > 0]), times * counts)

    def _add_score(self, share: Share, score: Score, power: float) -> None:
        form, table = self.affine(score.residual), self.table
        if not form.size:
            return
        normalised = power * score.free * form.size
        share.constant -= normalised * LOG_2PI / 2
        if symbolic(score.scale):
            ids, values = self.affine.monomial(score.scale)
            if not (values > 0).all():
                ids, values = table.source(score.scale), np.ones(())
            each, constants = np.broadcast_arrays(ids, values)
            self._add_logs(share, each, constants, -normalised / each.size)
            inverse = table.derive("reciprocal", ids)
            weight = table.derive("product", inverse, inverse)
        else:
            values, weight = score.scale, _UNWEIGHTED
            share.constant -= normalised * float(np.log(values, dtype=float).sum()) / values.size
        share.rows += _rows(form, np.sqrt(power) / values, weight)

    def _add_product(
        self, share: Share, weight: Value, left: Value, right: Value, power: float
    ) -> None:
        """Add Σ weight·left·right, as a difference of squares unless it is a square."""
        squares = [(1.0, self.affine(left))]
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
            share.rows += _rows(form, np.sqrt(np.abs(precision)), signed)


def _typical_size(form: Form) -> Array:
    size = sum(np.abs(values).sum(axis=-1) for _, values in form.blocks)
    return np.where(size > 0, size, 1.0)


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
    if tall and form.is_dense():
        # A block at a time, so that the design is never copied whole.
        pieces = list(form.slices(step))
        atoms = next(form.slices(1)).dense()[1]
        blocks = workers.run(lambda piece: row_tools.compress_block(piece.dense()[0]), pieces)
        matrix = row_tools.compress([np.concatenate(blocks)])
        return [Rows(matrix * factor, atoms >> SHIFT, atoms & INDEX, weight)]
    linear = form.linear()
    rows = Rows(linear.matrix * factor, linear.coefficient, linear.index, weight)
    return [rows if rows.sparse else rows.compressed()]
