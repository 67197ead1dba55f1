"""Affine forms: arrays whose elements are constant combinations of monomials.

A monomial g[c]·x[i] (see `gaussian.rows`) is coded as the integer c·2³² + i. A form is a
sum of blocks `(monomials, values)`. Both have the form's axes and a last one that lists the
terms, and either may have length one along any of the form's axes. So `X @ beta` is X
itself beside one short row of monomials, and `a[group]` is one monomial for each row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from pymc_exact.detector.graph import Shape
from pymc_exact.gaussian.rows import Linear
from pymc_exact.limits import require_room
from pymc_exact.utils.arrays import Array, distinct

SHIFT = 32
INDEX = (1 << SHIFT) - 1

type Block = tuple[Array, Array]


def _room(numbers: float) -> None:
    remedy = "Write the model so that each value involves few unknowns."
    require_room(numbers, "The coefficients of an intermediate value", remedy)


def shared(array: Array) -> bool:
    """Whether all elements of the form have the same row of this array."""
    return array.size == array.shape[-1] > 0


@dataclass(frozen=True)
class Form:
    shape: Shape
    blocks: tuple[Block, ...]

    @classmethod
    def constant(cls, value: Array) -> Form:
        monomials = np.zeros((1,) * (value.ndim + 1), np.int64)
        return cls(value.shape, ((monomials, np.asarray(value, float)[..., None]),))

    @classmethod
    def of_monomials(cls, monomials: Array) -> Form:
        return cls(monomials.shape, ((monomials[..., None], np.ones((1,) * (monomials.ndim + 1))),))

    @classmethod
    def of_matrix(cls, matrix: scipy.sparse.csr_array, monomials: Array) -> Form:
        counts = np.diff(matrix.indptr)
        filled = np.arange(max(1, counts.max(initial=0)))
        _room(2.0 * len(counts) * len(filled))
        filled = filled < counts[:, None]
        codes, values = np.zeros(filled.shape, np.int64), np.zeros(filled.shape)
        codes[filled], values[filled] = monomials[matrix.indices], matrix.data
        return cls((len(counts),), ((codes, values),))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The number of terms in each element."""
        return sum(monomials.shape[-1] for monomials, _ in self.blocks)

    def _each(self, shape: Sequence[int], change: Callable[[Array], Array]) -> Form:
        return Form(tuple(shape), tuple((change(a), change(v)) for a, v in self.blocks))

    def _full(self, array: Array) -> Array:
        if array.shape[:-1] == self.shape:
            return array
        return np.broadcast_to(array, (*self.shape, array.shape[-1]))

    def broadcast(self, shape: Shape) -> Form:
        extra = (None,) * (len(shape) - len(self.shape))
        return self._each(shape, lambda a: a[extra]) if extra else Form(shape, self.blocks)

    def transpose(self, axes: Sequence[int]) -> Form:
        shape = [self.shape[axis] for axis in axes]
        return self._each(shape, lambda a: a.transpose(*axes, -1))

    def swapped(self) -> Form:
        """The matrix transpose."""
        *stack, rows, columns = range(len(self.shape))
        return self.transpose([*stack, columns, rows])

    def mapped(self, matrix: scipy.sparse.csr_array) -> Form:
        """A constant sparse matrix times the flattened form."""
        own, monomials = self.sparse()
        return Form.of_matrix(matrix @ own, monomials)

    def reshape(self, shape: Shape) -> Form:
        if shape == self.shape:
            return self
        long = [axis for axis, n in enumerate(self.shape) if n != 1]
        same = [self.shape[axis] for axis in long] == [n for n in shape if n != 1]

        def change(array: Array) -> Array:
            if shared(array):
                return array.reshape(*[1] * len(shape), -1)
            if same:
                kept = iter(array.shape[axis] for axis in long)
                lengths = [1 if n == 1 else next(kept) for n in shape]
                return array.reshape(*lengths, array.shape[-1])
            _room(self.size * array.shape[-1])
            return self._full(array).reshape(*shape, array.shape[-1])

        return self._each(shape, change)

    def flat(self) -> Form:
        return self.reshape((self.size,))

    def take(self, positions: Array) -> Form:
        """Elements by flat position."""

        def change(array: Array) -> Array:
            if shared(array):
                return array.reshape(*[1] * positions.ndim, -1)
            _room(positions.size * array.shape[-1])
            return array.take(positions, axis=0)

        return self.flat()._each(positions.shape, change)

    def __add__(self, other: Form) -> Form:
        shape = self.shape
        if shape != other.shape:
            shape = np.broadcast_shapes(shape, other.shape)
        blocks = self.broadcast(shape).blocks + other.broadcast(shape).blocks
        result = Form(shape, blocks)
        if len(blocks) > 16 and len(blocks) > blocks[0][0].shape[-1]:
            return result.merged()
        return result

    def __neg__(self) -> Form:
        return Form(self.shape, tuple((a, -v) for a, v in self.blocks))

    def scaled(self, factor: Array, how: Callable[..., Array] = np.multiply) -> Form:
        """Combine each term's value with a constant, by multiplying or otherwise."""
        shape = np.broadcast_shapes(self.shape, factor.shape)
        factor = factor.reshape(*[1] * (len(shape) - factor.ndim), *factor.shape, 1)
        blocks = self.broadcast(shape).blocks

        def combined(values: Array) -> Array:
            plain = how is np.multiply and values.size == 1 and values.item() == 1
            return np.asarray(factor, float) if plain else how(values, factor)  # spare a copy

        return Form(shape, tuple((monomials, combined(values)) for monomials, values in blocks))

    def packed(self) -> Block:
        """Atoms and values, each (size, width)."""
        flat = self.flat()
        _room(2.0 * flat.size * flat.width)
        monomials, values = zip(*flat.blocks, strict=True)
        return _side_by_side(monomials, flat.size), _side_by_side(values, flat.size)

    def merged(self) -> Form:
        """The same form, with repeated monomials combined."""
        flat = self.flat()
        blocks = []
        if common := [block for block in flat.blocks if shared(block[0])]:
            values, monomials = _dense(common, max(len(v) for _, v in common))
            blocks.append((monomials[None], values))
        if varying := [block for block in flat.blocks if not shared(block[0])]:
            matrix, monomials = Form(flat.shape, tuple(varying)).sparse()
            blocks.extend(Form.of_matrix(matrix, monomials).blocks)
        return Form(flat.shape, tuple(blocks)).reshape(self.shape)

    def sum(self, axis: int) -> Form:
        length, shape = self.shape[axis], self.shape[:axis] + self.shape[axis + 1 :]
        if not length:
            return Form.constant(np.zeros(shape))
        blocks = []
        for monomials, values in self.blocks:
            stretched = (*values.shape[:axis], length, *values.shape[axis + 1 :])
            values = np.broadcast_to(values, stretched)
            if monomials.shape[axis] == 1:
                blocks.append((monomials.squeeze(axis), values.sum(axis)))
            else:
                blocks.append((_into_terms(monomials, axis), _into_terms(values, axis)))
        result = Form(shape, tuple(blocks))
        return result.merged() if self.width > 1 and result.width > 16 else result

    def premultiplied(self, matrix: Array) -> Form:
        """`matrix @ self`, for stacks with the same number of axes."""
        stack = np.broadcast_shapes(matrix.shape[:-2], self.shape[:-2])
        shape = (*stack, matrix.shape[-2], self.shape[-1])
        inner, blocks = self.shape[-2], []
        if not inner:
            return Form.constant(np.zeros(shape))
        for monomials, values in self.blocks:
            width = monomials.shape[-1]
            one_column = all(a.size == a.shape[-3] * width for a in (monomials, values))
            if one_column and monomials.shape[-3] > 1 and width > 1:
                # Combine its repeated monomials first.
                column = monomials.reshape(-1, width), values.reshape(-1, width)
                dense, codes = Form((inner,), (column,)).dense()
                ones = [1] * (len(shape) - 2)
                monomials, values = (
                    codes.reshape(*ones, 1, 1, -1),
                    dense.reshape(*ones, inner, 1, -1),
                )
            if monomials.shape[-3] == 1:
                full = (*values.shape[:-3], inner, *values.shape[-2:])
                _room(math.prod(shape[:-1]) * full[-2] * full[-1])
                flat = np.broadcast_to(values, full).reshape(*full[:-2], -1)
                product = matrix @ flat
                blocks.append((monomials, product.reshape(*product.shape[:-1], *full[-2:])))
                continue
            spread = matrix[..., None, :, None]
            if not (values.size == 1 and values.item() == 1):
                _room(matrix.size * values.shape[-2] * width)
                spread = spread * np.swapaxes(values, -3, -2)[..., None, :, :, :]
            codes = _into_terms(monomials, monomials.ndim - 3)[..., None, :, :]
            blocks.append((codes, spread.reshape(*spread.shape[:-2], inner * width)))
        result = Form(shape, tuple(blocks))
        return result.merged() if result.width > max(16, 2 * inner) else result

    def sparse(self) -> tuple[scipy.sparse.csr_array, Array]:
        """A matrix with a row for each element and a column for each monomial; the monomials."""
        flat = self.flat()
        listed = [distinct(monomials) for monomials, _ in flat.blocks]
        monomials = distinct(np.concatenate([codes for codes, _ in listed]))[0]
        blocks = [
            (monomials.searchsorted(codes).astype(np.int32)[place], values)
            for (codes, place), (_, values) in zip(listed, flat.blocks, strict=True)
        ]
        columns, values = Form(flat.shape, tuple(blocks)).packed()
        starts = np.arange(flat.size + 1) * flat.width
        parts = values.reshape(-1), columns.reshape(-1), starts
        matrix = scipy.sparse.csr_array(parts, (flat.size, len(monomials)))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix, monomials

    def dense(self) -> tuple[Array, Array]:
        """As `sparse`, with a dense matrix."""
        flat = self.flat()
        if all(shared(monomials) for monomials, _ in flat.blocks):
            return _dense(flat.blocks, flat.size)
        codes, values = flat.packed()
        monomials, place = distinct(codes)
        _room(flat.size * len(monomials))
        cells = (place + len(monomials) * np.arange(flat.size)[:, None]).reshape(-1)
        matrix = np.bincount(cells, values.reshape(-1), flat.size * len(monomials))
        return matrix.reshape(flat.size, len(monomials)), monomials

    def is_dense(self) -> bool:
        """Whether a dense matrix is the better home for this form."""
        if self.size * self.size * self.width <= 400:
            return True
        if not all(shared(monomials) for monomials, _ in self.blocks):
            return False
        if self.width <= 64:
            return True
        filled = sum(  # judged from a spread of rows
            np.count_nonzero(some := v[:: len(v) // 100 + 1]) / max(len(some), 1)
            for _, v in self.flat().blocks
        )
        return bool(filled > 0.15 * self.width)

    def linear(self) -> Linear:
        return linear(*(self.dense() if self.is_dense() else self.sparse()))

    def slices(self, step: int) -> Iterator[Form]:
        """The flattened form, a few elements at a time."""
        flat = self.flat()
        for at in range(0, flat.size, step):
            count = min(step, flat.size - at)
            yield flat._each((count,), lambda a, at=at: a if len(a) == 1 else a[at : at + step])  # type: ignore[misc]


def linear(matrix: Any, monomials: Array) -> Linear:
    """A matrix with a column for each of some monomials."""
    return Linear(matrix, monomials >> SHIFT, monomials & INDEX)


def join(forms: Sequence[Form]) -> Form:
    """The forms flattened and laid end to end."""
    if len(forms) == 1:
        return forms[0].flat()
    size, width = sum(f.size for f in forms), max(f.width for f in forms)
    _room(2.0 * size * width)
    monomials, values = np.zeros((size, width), np.int64), np.zeros((size, width))
    start = 0
    for form in forms:
        place = np.s_[start : start + form.size, : form.width]
        monomials[place], values[place] = form.packed()
        start += form.size
    return Form((size,), ((monomials, values),))


def _into_terms(array: Array, axis: int) -> Array:
    moved = np.moveaxis(array, axis, -2)
    return moved.reshape(*moved.shape[:-2], moved.shape[-2] * moved.shape[-1])


def _side_by_side(arrays: Sequence[Array], rows: int) -> Array:
    out = np.empty((rows, sum(a.shape[1] for a in arrays)), arrays[0].dtype)
    start = 0
    for array in arrays:
        out[:, start : start + array.shape[1]] = array
        start += array.shape[1]
    return out


def _dense(blocks: Sequence[Block], rows: int) -> tuple[Array, Array]:
    """Flat blocks with shared monomials as one matrix, with repeated monomials combined."""
    codes = np.concatenate([monomials[0] for monomials, _ in blocks])
    _room(rows * len(codes))
    monomials, place = distinct(codes)
    single_columns = len(codes) < 2 * len(blocks)
    if len(monomials) == len(codes) and not single_columns:
        return _side_by_side([values for _, values in blocks], rows), codes
    # Column by column if the blocks are mostly single columns, and row by row if not.
    matrix = np.zeros((rows, len(monomials)), order="F" if single_columns else "C")
    start = 0
    for _, values in blocks:
        columns = place[start : (start := start + values.shape[1])]
        if (np.diff(columns) == 1).all():
            matrix[:, columns[0] : columns[-1] + 1] += values
        else:
            np.add.at(matrix.T, columns, values.T)
    return matrix, monomials
