"""The report's pictures, drawn with ArviZ and Matplotlib on a few chosen scalars."""

import base64
import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_exact.utils.arrays import Array

EXACT, SAMPLED, PRIOR = "#c2410c", "#2563eb", "#6b7280"
_COLUMNS = 4


def png(draw: Callable[[], Any]) -> str:
    """The figure that a function makes, as base64. Names are never read as mathematics."""
    import matplotlib.pyplot as plt

    style: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "figure.dpi": 90}
    with plt.ioff(), plt.rc_context(style):
        before = set(plt.get_fignums())
        try:
            buffer = io.BytesIO()
            draw().savefig(buffer, format="png", dpi=90, metadata={"Software": None})
        finally:
            for number in set(plt.get_fignums()) - before:
                plt.close(number)
    return base64.b64encode(buffer.getvalue()).decode()


def _short(label: str) -> str:
    return label if len(label) <= 32 else f"{label[:15]}…{label[-16:]}"


def _tree(draws: Mapping[str, Array]) -> xr.DataTree:
    """Under neutral names, since a label may be anything."""
    variables = {f"v{k}": (("chain", "draw"), v) for k, v in enumerate(draws.values())}
    chains, length = next(iter(draws.values())).shape
    coords = {"chain": np.arange(chains), "draw": np.arange(length)}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables, coords)})


def _labeller(draws: Mapping[str, Array]) -> Any:
    from arviz_base.labels import MapLabeller

    return MapLabeller({f"v{k}": _short(label) for k, label in enumerate(draws)})


def _layout(count: int) -> dict[str, Any]:
    size = 2.7 * min(max(count, 2), _COLUMNS), 2.0 * -(-count // _COLUMNS) + 0.3
    return {"figsize": size, "layout": "constrained"}


def densities(
    curves: Mapping[str, tuple[Array, Array, bool]],
    others: Mapping[str, Array],
    name: str,
    colour: str,
    widen: bool = False,
) -> Any:
    """Exact densities or masses, over histograms of other draws."""
    import matplotlib.pyplot as plt

    figure = plt.figure(**_layout(len(curves)))
    rows, columns = -(-len(curves) // _COLUMNS), min(len(curves), _COLUMNS)
    for k, (label, (x, height, discrete)) in enumerate(curves.items()):
        axis = figure.add_subplot(rows, columns, k + 1, yticks=[], title=_short(label))
        axis.spines[["left", "top", "right"]].set_visible(False)
        axis.locator_params("x", nbins=4)
        if label in others:
            values, ends = others[label].ravel(), [x[0], x[-1]]
            ends += list(np.quantile(values, [0.05, 0.95] if widen else [0.005, 0.995]))
            low, high = min(ends), max(ends)
            edges = np.arange(low - 0.5, high + 1) if discrete else np.linspace(low, high, 41)
            shares = np.histogram(values, edges)[0] / values.size / np.diff(edges)
            if widen:  # a wide prior would be invisible at its true height
                shares *= max(1, height.max() / max(shares.max(), 1e-300) / 3)
            axis.stairs(shares, edges, fill=True, color=colour, alpha=0.35, label=name)
        axis.plot(x, height, "o" if discrete else "-", color=EXACT, ms=3, label="exact posterior")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper right",
        ncols=2,
        frameon=False,
    )
    return figure


def forest(sources: Mapping[str, Mapping[str, Array]]) -> Any:
    """Medians, with 50% and 90% intervals, from each source."""
    import matplotlib.pyplot as plt

    labels = list(next(iter(sources.values())))
    figure, axis = plt.subplots(figsize=(10.8, 0.9 + 0.3 * len(labels)), layout="constrained")
    for k, (name, draws) in enumerate(sources.items()):
        ends = np.array([np.quantile(v, [0.05, 0.25, 0.5, 0.75, 0.95]) for v in draws.values()]).T
        y, colour = (
            np.arange(len(labels)) + 0.3 * k - 0.15 * (len(sources) - 1),
            (EXACT, SAMPLED)[k],
        )
        axis.hlines(y, ends[0], ends[4], colour, linewidth=1)
        axis.hlines(y, ends[1], ends[3], colour, linewidth=3, label=name)
        axis.plot(ends[2], y, "o", color=colour, markerfacecolor="white", markersize=4)
    axis.set_yticks(range(len(labels)), map(_short, labels))
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def mixing(draws: Mapping[str, Array]) -> Any:
    """Each chain's ranks, which are uniform if the chains have mixed; or one's trace."""
    import arviz as az

    several = len(next(iter(draws.values()))) > 1
    plots = (az.plot_rank if several else az.plot_trace)(
        _tree(draws),
        labeller=_labeller(draws),
        col_wrap=_COLUMNS,
        backend="matplotlib",
        figure_kwargs=_layout(len(draws)),
    )
    return plots.viz["figure"].item()


def predictive(replicates: Mapping[str, Array], observed: Mapping[str, Array]) -> Any:
    """The distribution of the data among those of data sets drawn from the posterior."""
    import arviz as az

    groups = {
        "posterior_predictive": {f"v{k}": v[None] for k, v in enumerate(replicates.values())},
        "observed_data": {f"v{k}": v for k, v in enumerate(observed.values())},
    }
    plots = az.plot_ppc_dist(
        az.from_dict(groups),
        kind="ecdf",
        num_samples=40,
        backend="matplotlib",
        figure_kwargs={"figsize": (9, 3), "layout": "constrained"},
    )
    figure = plots.viz["figure"].item()
    for axis, name in zip(figure.axes, observed, strict=False):
        axis.set_title(_short(name))
    return figure
