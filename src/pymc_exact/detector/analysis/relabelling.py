"""Whether a model keeps its meaning when a dimension of the unknowns changes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RandomVariable

from pymc_exact.detector import named_dims
from pymc_exact.detector.analysis.axes import AxisSeparability
from pymc_exact.detector.distributions import series
from pymc_exact.detector.factor_graph import FactorGraph, blaming
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.detector.trace import Tracer
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted
from pymc_exact.utils.arrays import Array

IN_ORDER = "List the fitted labels first and in order, or declare the new ones before fitting."


def require_extensions(fitted: FactorGraph, asked: FactorGraph, data: Mapping[str, Any]) -> None:
    """Unknowns without labels are matched by position, so old rows must stay in place."""
    old, new = fitted.snapshot, asked.snapshot
    for name, unknown in fitted.unknowns.items():
        axes = old.dims_of(name), unknown.value.shape, asked.unknowns[name].value.shape
        lengths = {a for dim, a, b in zip(*axes, strict=True) if a != b and dim not in old.coords}
        for key in data if lengths else ():
            before, after = old.value_of(key), new.value_of(key)
            if lengths & set(before.shape) and not starts_with(after, before):
                raise InvalidModelError(
                    f"'{name}' has an element for each row of '{key}', and the new rows do not "
                    f"start with the fitted ones. Give '{name}' a dimension, and pass coords= "
                    "to say which elements are new."
                )


def require_meaning(var: Variable, old: Snapshot, new: Snapshot, data: Mapping[str, Any]) -> None:
    """Refuse a variable that would mean something else for the labels already fitted.

    Labels added at the end may feed running sums and lags, but no mean or total. Labels
    that are dropped or reordered may only be looked up, by indices that are given anew.
    """
    appended, reordered = old.relabelled(new)
    wording = "'{}' cannot be predicted under these coords, because", IN_ORDER
    if appended or reordered:
        AxisSeparability(new, appended | reordered, {}, data, wording, appended).check_parameters(
            var
        )


def require_same_past(
    var: Variable, fitted: FactorGraph, typical: Mapping[str, Array], asked: FactorGraph
) -> None:
    """Refuse if elements added at the end change what a variable makes of the fitted ones.

    The graph is evaluated with and without them, up to where replaced data enter it.
    """
    old, new = fitted.snapshot, asked.snapshot
    moved = old.relabelled(new)[1]
    shapes = {k: (u.value.shape, asked.unknowns[k].value.shape) for k, u in fitted.unknowns.items()}
    grown = [k for k, (a, b) in shapes.items() if a != b and moved.isdisjoint(old.dims_of(k))]
    if not grown:
        return
    replaced = set(old.observed) | {old.lengths[dim] for dim in moved}
    replaced |= {
        v for k, v in old.data.items() if not starts_with(new.value_of(k), old.value_of(k))
    }
    before, after, rng = Tracer(old.shared), Tracer(new.shared), np.random.default_rng(0)
    for name, (few, many) in shapes.items():
        rv, given = fitted.unknowns[name].rv, typical.get(name)
        if moved.intersection(old.dims_of(name)):
            replaced.add(rv)
        else:
            if given is not None:  # a hyperparameter, whose new elements must be possible ones too
                more = [(0, b - a) for a, b in zip(few, many, strict=True)]
                given = np.pad(given[0], more, "wrap") if more else np.asarray(given[0])
            after.known[rv] = rng.standard_normal(many) if given is None else given
            before.known[rv] = np.asarray(after.known[rv][tuple(map(slice, few))])
    roots, edge = parameters_of(var, old), list[Variable]()
    for node in toposort(roots, old.free + old.observed):
        if replaced.intersection(node.inputs):
            edge += node.inputs
            replaced.update(node.outputs)
    for step in dict.fromkeys([*edge, *roots]):
        if step not in replaced and getattr(step.type, "dtype", "").startswith("float"):
            with blaming(var.name, "cannot be predicted under these coords"):
                same = not step.owner or starts_with(after(step), before(step), 1e-9)
            if not same:
                raise UnsupportedModelError(
                    f"'{var.name}' cannot be predicted or updated under these coords, because "
                    f"adding elements to {quoted(grown)} changes it for the fitted ones. Avoid "
                    "means, lengths and last elements, or declare the new ones before fitting."
                )


def parameters_of(var: Variable, snapshot: Snapshot) -> list[Variable]:
    """What an observed variable is drawn with, or any other variable itself."""
    if var not in snapshot.observed:
        return [var]
    node = named_dims.plain(var)[0].owner
    return list(node.op.dist_params(node) if isinstance(node.op, RandomVariable) else node.inputs)


def lagged(snapshot: Snapshot, rv: Variable) -> list[str]:
    """The containers that both a response and its parameters are computed from."""
    if series.time_axis(rv) is not None:
        return []
    both = set(ancestors([snapshot.values[rv]]))
    both &= set(ancestors(parameters_of(rv, snapshot), snapshot.free))
    return [name for name, var in snapshot.data.items() if var in both and var.ndim]


def starts_with(whole: Array, part: Array, slack: float = 0.0) -> bool:
    if whole is part:
        return True
    start = whole[tuple(map(slice, part.shape))]
    scale = slack and slack * np.abs(part[np.isfinite(part)]).max(initial=0)
    return start.shape == part.shape and np.allclose(start, part, 0, scale, equal_nan=True)


def require_next_steps(whole: Snapshot, dim: str, fitted: int) -> None:
    """Along a walk, new labels that are listed without the fitted ones must plainly follow on."""
    if len(whole.coords[dim]) == fitted or evenly_spaced(whole.coords[dim]):
        return
    wording = (
        f"The new labels of '{dim}' may skip steps of '{{}}', and",
        ("List the fitted labels first, and then every step up to the last one wanted."),
    )
    for rv in whole.free:
        plain, axes = named_dims.plain(rv)
        tied = [
            d
            for d, k in zip(whole.dims_of(rv.name), axes, strict=True)
            if k >= rv.ndim - plain.owner.op.ndim_supp
        ]
        if dim in tied or isinstance(plain.owner.op, RandomVariable):
            AxisSeparability(whole, [dim], wording=wording).check_parameters(rv, with_values=True)


def evenly_spaced(coord: Sequence[Any]) -> bool:
    """Whether some labels are numbers or dates at regular steps."""
    labels = pd.Index(coord, tupleize_cols=False)
    if labels.inferred_type == "string":
        labels = pd.to_datetime(labels, format="ISO8601", errors="coerce")
    if labels.hasnans:
        return False
    if isinstance(labels, pd.PeriodIndex):
        labels = labels.to_timestamp()
    if len(labels) > 2 and labels.inferred_type in ("date", "datetime", "datetime64"):
        return pd.infer_freq(pd.DatetimeIndex(labels)) is not None
    steps = np.diff(labels) if labels.dtype.kind in "iuf" else np.zeros(0)
    return len(steps) > 1 and np.allclose(steps, steps[0], atol=0)


def kernel_inputs(snapshot: Snapshot, data: Mapping[str, Any]) -> list[str]:
    """The containers among some that a covariance is computed from, as in a Gaussian process."""
    used = list(ancestors([*snapshot.observed, *snapshot.deterministics]))
    kernels = [
        step.owner.inputs[0]
        for step in used
        if step.owner
        and isinstance(step.owner.op, Blockwise)
        and isinstance(step.owner.op.core_op, Cholesky)
    ]
    kernels += [v.owner.inputs[-1] for v in used if v.owner and type(v.owner.op) is MvNormalRV]
    # A matrix for each row is a covariance within rows, and not between them.
    kernels = [v for v in kernels if all(n == 1 for n in v.type.shape[:-2])]
    inputs = set(ancestors(kernels, snapshot.free))
    return [key for key in data if snapshot.data.get(key) in inputs]
