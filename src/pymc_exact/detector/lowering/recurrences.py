"""Keeping running sums and linear recursions sparse, by a change of unknowns.

In y[i] = Σ_k band[i, k]·y[i - k - 1] + drive[i], every y depends on all the unknowns
before it. But if each drive[i] has an unknown z that no other has, then y[i] can take
z's place in the Gaussian block, and z is a short combination of y's.
"""

from typing import Any, Protocol

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import Value
from pymc_exact.detector.graph.smoothness import never_zero
from pymc_exact.detector.lowering import forms
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.forms import INDEX, SHIFT, Form
from pymc_exact.utils.arrays import Array


class Affine(Protocol):
    """What a substitution needs of `affine.Affine`, whose forms it rewrites."""

    table: Coefficients
    known: dict[Any, Form]
    bases: dict[str, Form]
    jacobians: list[tuple[Array, Array]]

    def times(self, form: Form, factor: Value) -> Form: ...

    def with_coefficient(self, form: Form, ids: Array) -> Form: ...


_FIXED_START = 64  # leading rows that may lack an unknown of their own
_MOST_SCALES = 32  # each is proven apart to be nonzero
_UNEVEN = 1e7  # a z with so much less weight than another cannot be recovered from the y's


def substitute(affine: Affine, band: Value, drive: Form) -> Form | None:
    """The form of y, having rewritten all known forms; None if z cannot be found."""
    size, reach = band.shape
    if all(monomials.size < size - _FIXED_START for monomials, _ in drive.blocks):
        return None
    monomials, values = drive.packed()
    index = np.where(values != 0, monomials & INDEX, 0)
    private = (np.bincount(index.reshape(-1))[index] == 1) & (index > 0)
    lacking = np.flatnonzero(~private.any(axis=1))
    first = int(lacking[-1]) + 1 if len(lacking) else 0
    if first > min(_FIXED_START, size // 2):
        return None
    own = np.arange(first, size), private[first:].argmax(axis=1)
    slots, scales, sizes = index[own], monomials[own] >> SHIFT, values[own]
    if np.abs(sizes).max() > _UNEVEN * np.abs(sizes).min():
        return None
    distinct_scales = np.unique(scales[scales > 0])
    if len(distinct_scales) > _MOST_SCALES or not all(
        _never_zero(affine, scale) for scale in distinct_scales
    ):
        return None

    def carried(path: Form, rows: Array) -> Form:
        back = np.maximum(rows[:, None] - 1 - np.arange(reach), 0)
        return affine.times(path.take(back), gr.index(band, rows)).sum(1)

    start = [Form.constant(np.zeros(0))]
    for row in np.arange(first)[:, None]:
        value = drive.take(row)
        if row[0]:
            value = (value + carried(forms.join(start), row)).merged()
        start.append(value)
    path = forms.join([*start, Form.of_monomials(slots)])

    values[own], monomials[own] = 0, 0
    rest = Form((size - first,), ((monomials[first:], values[first:]),))
    shock = Form.of_monomials(slots) + -carried(path, own[0]) + -rest
    inverse = affine.table.derive("reciprocal", scales)
    recipe = affine.with_coefficient(shock, inverse).scaled(1 / sizes).merged()
    affine.jacobians.append((scales, sizes))

    row_of = np.full(slots.max() + 2, -1)
    row_of[slots] = np.arange(len(slots))
    for known in (affine.known, affine.bases):
        known.update({k: _rewritten(affine, f, row_of, recipe) for k, f in known.items()})  # type: ignore[misc]
    return path


def _never_zero(affine: Affine, coefficient: int) -> bool:
    """Whether a coefficient vanishes with probability zero: no step or switch makes it."""
    kind, left, right = affine.table.recipe(coefficient)
    if kind != "source":
        operands = [c for c in (left, right) if c]
        return kind != "masked" and all(_never_zero(affine, c) for c in operands)
    return never_zero(left)


def _rewritten(affine: Affine, form: Form, row_of: Array, recipe: Form) -> Form:
    blocks: list[forms.Block] = []
    for monomials, values in form.blocks:
        rows = row_of.take(monomials & INDEX, mode="clip")
        replaced = rows >= 0
        if not replaced.any():
            blocks.append((monomials, values))
            continue
        if not replaced.all():
            blocks.append((np.where(replaced, 0, monomials), np.where(replaced, 0, values)))
            values = np.where(replaced, values, 0)
        terms = affine.with_coefficient(recipe.take(rows), monomials >> SHIFT).scaled(values)
        for codes, weights in terms.blocks:
            codes = np.where(replaced[..., None], codes, 0)
            blocks.append(
                (
                    codes.reshape(*codes.shape[:-2], -1),
                    weights.reshape(*weights.shape[:-2], -1),
                )
            )
    return Form(form.shape, tuple(blocks))
