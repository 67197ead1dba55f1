"""Whether a prediction keeps its meaning when a dimension of the unknowns changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.random.basic import MvNormalRV

from pymc_exact.detector.reading import Reading
from pymc_exact.detector.rowwise import Marks
from pymc_exact.detector.snapshot import Snapshot
from pymc_exact.errors import InvalidModelError, UnsupportedModelError, quoted


def require_extensions(fitted: Reading, asked: Reading, data: Mapping[str, Any]) -> None:
    """Unknowns without labels are matched by position, so old rows must stay in place."""
    old, new = fitted.snapshot, asked.snapshot
    for name, unknown in fitted.unknowns.items():
        axes = old.dims_of(name), unknown.value.shape, asked.unknowns[name].value.shape
        lengths = {a for dim, a, b in zip(*axes, strict=True) if a != b and dim not in old.coords}
        for key in data if lengths else ():
            before, after = old.value_of(key), new.value_of(key)
            kept = after[tuple(map(slice, before.shape))]
            if lengths & set(before.shape) and not np.array_equal(kept, before):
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
    preamble = "'{}' cannot be predicted under these coords, because"
    remedy = "List the fitted labels first and in order, or declare the new ones before fitting."
    for dims, lenient in ((appended, True), (reordered, False)):
        if dims:
            marks = Marks(new, dims, fresh=None if lenient else data, wording=(preamble, remedy))
            marks.check_parameters(var, lenient)


def require_pointwise(
    var: Variable, used: set[Variable], new: Snapshot, data: Mapping[str, Any]
) -> None:
    """Refuse new inputs to a Gaussian process: the model does not tie them to the old."""
    kernels = [
        step.owner.inputs[0]
        for step in used
        if step.owner and isinstance(getattr(step.owner.op, "core_op", step.owner.op), Cholesky)
    ]
    if isinstance(var.owner.op, MvNormalRV):
        kernels.append(var.owner.inputs[-1])
    inputs = set(ancestors(kernels, new.free))
    if culprits := [key for key in data if new.data[key] in inputs]:
        raise UnsupportedModelError(
            f"The covariance behind '{var.name}' is computed from {quoted(culprits)}, and the "
            "model does not say how new points correlate with the fitted ones. For a "
            "Gaussian process, add gp.conditional(...) to the model and solve it."
        )
