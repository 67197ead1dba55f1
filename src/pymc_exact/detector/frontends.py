"""The kinds of model that we accept: PyMC's, the one in context, and Bambi's."""

import sys
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_exact.detector.snapshot import Snapshot


def _is_bambi(model: Any) -> bool:
    return "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)


def pymc_model(model: Any) -> Any:
    """The PyMC model behind an argument called `model`."""
    if _is_bambi(model):
        if not model.built:
            model.build()
        return model.backend.model
    if model is not None and not hasattr(model, "free_RVs"):
        raise TypeError(f"model must be a pm.Model or a bambi.Model, not {type(model).__name__}")
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        raise TypeError(
            "There is no model: pass one, or call this inside `with model:`. "
            "Loading needs the model that was saved."
        )
    return pm.modelcontext(model)


def snapshot_of(model: Any) -> Snapshot:
    snapshot = Snapshot(pymc_model(model))
    if _is_bambi(model):
        _report_as_bambi(snapshot, model)
    return snapshot


def as_reported(model: Any, idata: Any) -> Any:
    """Draws of the PyMC model, changed to mean what those of Bambi's `fit` mean."""
    return model.backend._clean_results(idata, True, False) if _is_bambi(model) else idata


def _report_as_bambi(snapshot: Snapshot, model: Any) -> None:
    """Report what `model.fit()` does: no offsets, no per-row means, a true intercept."""
    import bambi
    from bambi.utils import get_aliased_name

    stored, per_row = snapshot.stored, set()
    for component in model.backend.distributional_components.values():
        terms = component.component
        per_row.add(get_aliased_name(terms))
        if terms.intercept_term and terms.common_terms and model.center_predictors:
            name = get_aliased_name(terms.intercept_term)
            slopes = [stored[get_aliased_name(t)].ravel() for t in terms.common_terms.values()]
            centre = np.asarray(component.design_matrix_without_intercept).mean(axis=0)
            stored[name] = (stored[name] - pt.concatenate(slopes) @ centre).copy(name)
    for name, dims in snapshot.dims.items():  # Bambi reports the group's axis last
        axes = sorted(range(len(dims)), key=lambda k, dims=dims: dims[k].endswith("__factor_dim"))  # type: ignore[misc]
        if name in stored and axes != sorted(axes):
            stored[name] = stored[name].transpose(axes).copy(name)
            snapshot.reported_dims[name] = tuple(dims[k] for k in axes)
    snapshot.sampled = [k for k in stored if k not in per_row and not k.endswith("_offset")]
    snapshot.main = snapshot.sampled
    snapshot.attributes = {
        "modeling_interface": "bambi",
        "modeling_interface_version": bambi.__version__,
    }
