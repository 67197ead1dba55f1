"""Finding the coefficients with other priors that enter linearly, and rows in which they are x.

A joint density holds them as hyperparameters, so that its table, and what is saved of it, does
not depend on how they are integrated. The proof and the new rows are both read off that table.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import scipy.sparse

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.gaussian import GaussianBlock
from pymc_exact.blocks.sites import SiteBlock
from pymc_exact.detector.distributions.hyperpriors import Hyperparameter, is_restricted
from pymc_exact.detector.distributions.sites import SitePrior, site_prior
from pymc_exact.detector.graph.linearity import is_linear
from pymc_exact.detector.lowering import forms
from pymc_exact.detector.lowering.affine import Affine
from pymc_exact.detector.lowering.coefficients import Coefficients
from pymc_exact.detector.lowering.forms import Form
from pymc_exact.detector.lowering.joint import Joint
from pymc_exact.detector.lowering.tables import Tabulator
from pymc_exact.gaussian.rows import Rows, stack
from pymc_exact.gaussian.terms import GaussianFactor
from pymc_exact.utils.arrays import Array, distinct

_NONLINEAR = 2


def _degrees(table: Coefficients, bits: int) -> Array:
    """The degree of each coefficient in some variables: 0, 1, or more for anything else."""
    degree = np.zeros(table.size, int)
    for run in table.runs:
        if run.kind == "source":
            (value,) = run.operands
            own = bool(gr.deps(value) & bits) and (1 if is_linear(value, bits) else _NONLINEAR)
        else:
            left, right = (degree[operand] for operand in run.operands)
            linear = run.kind in ("product", "masked", "negative")
            own = (1 if linear else _NONLINEAR) * left
            own += (1 if run.kind == "product" else _NONLINEAR) * right
        degree[run.start : run.stop] = np.minimum(own, _NONLINEAR)
    return degree


def _enter_linearly(joint: Joint, bits: int) -> bool:
    """Whether some variables only add linear terms to rows."""
    degree, total = _degrees(joint.table, bits), joint.total
    return not degree[total.coefficients].any() and all(
        not degree[rows.weight].any() and (degree[rows.coefficient] <= (rows.index == 0)).all()
        for rows in total.rows
    )


def find(joint: Joint, variables: Collection[Hyperparameter]) -> dict[str, SitePrior]:
    """The most scalars that we can prove to enter linearly together, and their priors."""
    graph, candidates = joint.graph, []
    for h in variables:
        elsewhere = any(
            gr.deps(term) & h.value.deps
            for name, terms in joint.priors.items()
            if name != h.name
            for term in terms
        )
        prior = None if elsewhere or h.name not in joint.priors else site_prior(graph.tracer, h.rv)
        if prior and not is_restricted(graph.tracer, h.rv, graph.snapshot.transforms.get(h.rv)):
            candidates.append((h, prior))
    bits, found = 0, {}
    # Of two that multiply each other, a positive one is more likely to be the scale.
    for h, prior in sorted(candidates, key=lambda c: (-c[0].value.size, c[0].positive)):
        if _enter_linearly(joint, bits | h.value.deps):
            bits, found[h.name] = bits | h.value.deps, prior
    return {h.name: found[h.name] for h in variables if h.name in found}


def _expanded(affine: Affine, degree: Array, ids: Array) -> Form:
    """Some coefficients of the first degree, as affine forms."""
    runs, parts = affine.table.runs, []
    which = np.searchsorted([run.start for run in runs], ids, side="right") - 1
    for k in np.unique(which):
        run = runs[k]
        offsets = ids[which == k] - run.start
        if run.kind == "source":
            parts.append(affine(run.operands[0]).take(offsets))
            continue
        left, right = (operand[offsets] for operand in run.operands)
        left, right = np.where(degree[left] > 0, [left, right], [right, left])
        form = _expanded(affine, degree, left)
        negative = run.kind == "negative"
        parts.append(-form if negative else affine.with_coefficient(form, right, run.kind))
    return forms.join(parts).take(np.argsort(np.argsort(which, kind="stable")))


def _with_sites(affine: Affine, degree: Array, rows: Rows) -> Rows:
    moved = degree[rows.coefficient] > 0
    if not moved.any():
        return rows
    new = _expanded(affine, degree, rows.coefficient[moved]).linear()
    blocks = [rows.matrix[:, ~moved], rows.matrix[:, moved] @ new.matrix]
    matrix = scipy.sparse.hstack(list(map(scipy.sparse.csr_array, blocks)), format="csr")
    if not rows.sparse and 4 * matrix.nnz > np.prod(matrix.shape):
        matrix = matrix.toarray()
    coefficient = np.append(rows.coefficient[~moved], new.coefficient)
    return stack([Rows(matrix, coefficient, np.append(rows.index[~moved], new.index), rows.weight)])


def _shifted(rows: Rows, centre: Array) -> Rows:
    """The rows in x less a centre, so that a response far from zero costs no digits."""
    values = np.where(rows.index > 0, centre[rows.index], 0)
    moved = np.flatnonzero(values)
    if not len(moved):
        return rows
    ids, place = distinct(rows.coefficient[moved])
    spread = scipy.sparse.csr_array((values[moved], (moved, place)), (len(values), len(ids)))
    blocks = rows.matrix, rows.matrix @ spread
    matrix = scipy.sparse.hstack(blocks, format="csr") if rows.sparse else np.hstack(blocks)
    coefficient, index = np.append(rows.coefficient, ids), np.append(rows.index, 0 * ids)
    return stack([Rows(matrix, coefficient, index, rows.weight)])


def site_block(
    joint: Joint,
    priors: Mapping[str, SitePrior],
    functions: Tabulator,
    factor: GaussianFactor,
    prior: GaussianBlock,
    coordinates: int,
    centre: Array,
) -> SiteBlock:
    """`factor` has all but the priors, on the table of `functions`. `centre` is a likely x."""
    values = [joint.graph.unknowns[name].value for name in priors]
    table, bits = functions.coefficients.copy(), sum(value.deps for value in values)
    affine, degree = Affine(table, {}, bits), _degrees(table, bits)
    size, kinds, simplexes = joint.layout.size, [], [np.full(1, -1)]
    for value, own in zip(values, priors.values(), strict=True):
        at = np.arange(value.size)
        standard = Form.of_monomials((size + at).reshape(value.shape))
        affine.bases[value.info] = affine.times(standard, own.scale) + affine(own.location)
        first = max(group.max() for group in simplexes) + 1
        simplexes.append(first + at // value.shape[-1] if own.simplex else np.full(value.size, -1))
        kinds.append(np.full(value.size, own.kind))
        size += value.size
    shift = np.pad(centre, (0, size - len(centre)))
    rows = [_shifted(_with_sites(affine, degree, rows), shift) for rows in factor.rows]
    factor = replace(factor, rows=rows)
    columns = zip(*(own.parameters for own in priors.values()), strict=True)
    numbers = np.concatenate([table.source(v).ravel() for column in columns for v in column])
    functions, last = functions.of(table), np.arange(joint.layout.size, size)
    return SiteBlock(
        GaussianBlock.of(functions, factor, size, last=last),
        prior,
        functions.table(numbers, None),
        np.concatenate(kinds),
        np.concatenate(simplexes[1:]),
        coordinates - len(last),
        np.arange(len(last)),
    )
