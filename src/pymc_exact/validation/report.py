"""One self-contained HTML page about one or more models."""

import importlib.metadata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import pymc as pm

from pymc_exact.detector import Evaluator
from pymc_exact.posterior.draws import draw
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.posterior import Posterior, fit_of
from pymc_exact.utils import display
from pymc_exact.utils.arrays import Array
from pymc_exact.utils.files import PathLike, atomically
from pymc_exact.validation import figures
from pymc_exact.validation.comparison import Comparison, flatten

_PLOTTED = 12
_LISTED = 60
_PYTHON_MODE = {"mode": "FAST_COMPILE"}  # a few draws are not worth compiling for


@dataclass(frozen=True)
class Section:
    """One model's part of the page. Without a posterior it is just a refusal."""

    title: str
    model: Any
    posterior: Posterior | None
    seconds: dict[str, float]
    seed: int
    verdict: str
    explanation: str
    facts: dict[str, str] = field(default_factory=dict)
    comparison: Comparison | None = None


class _View:
    """What the template shows of a solved model."""

    def __init__(self, section: Section, posterior: Posterior) -> None:
        self.section, self.posterior, self.comparison = section, posterior, section.comparison
        self.table = self.comparison.table if self.comparison else posterior.summary()
        sizes = {str(name): mean.size for name, mean in posterior.mean().items()}
        self.owners = np.repeat(list(sizes), list(sizes.values()))
        self.offsets = np.concatenate([np.arange(size) for size in sizes.values()])
        # The smallest variables are the top-level ones. They alternate with the worst.
        self.order = np.argsort([sizes[owner] for owner in self.owners], kind="stable")
        if self.comparison:
            scores = self.table[["z_mean", "z_sd", "z_tail"]].abs().max(axis=1).fillna(0)
            worst = np.argsort(-scores.to_numpy())
            self.order = pd.unique(np.stack([self.order, worst], axis=1).ravel())
        varying = self.table.iloc[:, 3 if self.comparison else 1].to_numpy() > 1e-12
        self.plotted = np.sort(self.order[varying[self.order]][:_PLOTTED])

    @property
    def structure(self) -> str:
        return display.as_html(self.posterior.structure.table.rename_axis(None), _LISTED)

    @property
    def listing(self) -> str:
        digits = {"z_mean": 1, "z_sd": 1, "z_tail": 1, "ess_bulk": 0, "r_hat": 3}
        return display.as_html(self.table.iloc[np.sort(self.order[:_LISTED])].round(digits))

    @property
    def omitted(self) -> int:
        return max(len(self.table) - _LISTED, 0)

    @property
    def facts(self) -> dict[str, str]:
        section, posterior = self.section, self.posterior
        facts = {"Method": f"{posterior.method}, estimated error {posterior.error:.0e} sd"}
        facts |= section.facts
        if self.comparison:
            facts["Divergences"] = f"{self.comparison.divergences:,}"
            facts["Largest R-hat"] = f"{self.table['r_hat'].max():.3f}"
            facts["Smallest bulk ESS"] = f"{self.table['ess_bulk'].min():,.0f}"
        facts |= {f"Time, {name}": f"{value:.3g} s" for name, value in section.seconds.items()}
        return facts | {"Seed": str(section.seed)}

    def _pick(self, dataset: Any) -> dict[str, Array]:
        flat = {k: flatten(dataset, [k], ("chain", "draw")) for k in set(self.owners[self.plotted])}
        return {self.table.index[k]: flat[self.owners[k]][self.offsets[k]] for k in self.plotted}

    @cached_property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(map(str, self.owners[self.plotted])))

    def _curves(self, exact: Any) -> dict[str, tuple[Array, Array, bool]]:
        curves = {}
        for k, (label, draws) in zip(self.plotted, self._pick(exact).items(), strict=False):
            discrete = exact[self.owners[k]].dtype.kind != "f"
            low, high = np.quantile(draws, [0.001, 0.997])
            x = np.unique(draws) if discrete else np.linspace(low, high, 90)
            curves[label] = x, self.posterior.pdf(label, x), discrete
        return curves

    def figures(self) -> Iterator[tuple[str, str | None, str]]:
        """A heading, a picture if there can be one, and a caption."""
        if not len(self.plotted):
            return
        options: dict[str, Any] = {"chains": 1, "random_seed": self.section.seed}
        exact = self.posterior.sample(2000, var_names=self._names, **options)["posterior"].dataset
        curves, sources, sampled = self._curves(exact), {"exact": self._pick(exact)}, {}
        if self.comparison:
            draws = self.comparison.draws
            sampled = sources["sampled"] = {self.table.index[k]: draws[k] for k in self.plotted}
        picture = figures.png(
            lambda: figures.densities(curves, sampled, "sampled", figures.SAMPLED)
        )
        yield "Marginal densities", picture, ""
        yield (
            "Intervals",
            figures.png(lambda: figures.forest(sources)),
            "Medians, with 50% and 90% intervals.",
        )
        if sampled:
            caption = "Chains that have mixed stay close to the flat line."
            yield "Mixing", figures.png(lambda: figures.mixing(sampled)), caption
        yield "Prior and posterior", *self._prior(curves)
        yield "Posterior predictive check", *self._predictive()

    def _prior(self, curves: dict[str, tuple[Array, Array, bool]]) -> tuple[str | None, str]:
        model = self.section.model
        if model.potentials:
            return None, "Not drawn: PyMC cannot draw from a prior that has Potentials."
        stored = [fit_of(self.posterior).model.snapshot.stored[name] for name in self._names]
        try:
            drawn = pm.draw(stored, 400, random_seed=self.section.seed, **_PYTHON_MODE)
        except (NotImplementedError, ValueError) as error:
            return (
                None,
                f"Not drawn: {str(error).splitlines()[0]}",
            )
        flat = {k: v.reshape(400, -1) for k, v in zip(self._names, drawn, strict=True)}
        prior = {
            self.table.index[k]: flat[self.owners[k]][:, self.offsets[k]] for k in self.plotted
        }
        prior = {label: draws for label, draws in prior.items() if np.isfinite(draws).all()}
        picture = figures.png(
            lambda: figures.densities(curves, prior, "prior", figures.PRIOR, True)
        )
        return picture, "A very wide prior is drawn taller than it is, to be visible."

    def _predictive(self) -> tuple[str | None, str]:
        model = self.section.model
        names = [rv.name for rv in model.observed_RVs[:3]]
        fit = fit_of(self.posterior)
        drawn = draw(fit, Evaluator(fit.plan, fit.model.unknowns), (1, 40), self.section.seed)
        declared = replace(fit.model.snapshot.dimensions, dims=fit.model.snapshot.dims)
        free = Labels(declared).dataset(drawn, {"chain": [0], "draw": np.arange(40)})
        observed = {
            k: v for k, v in fit.model.data()["observed_data"].items() if k in names and v.size
        }
        if not observed:
            return None, "Not drawn: there are no observed values."
        tree = pm.sample_posterior_predictive(
            free, model, var_names=list(observed), random_seed=self.section.seed,
            progressbar=False, compile_kwargs=_PYTHON_MODE,
        )["posterior_predictive"]  # fmt: skip
        some = {
            k: np.linspace(0, v.size - 1, min(v.size, 2000)).astype(int)
            for k, v in observed.items()
        }
        replicates = {
            k: tree[k].to_numpy().reshape(40, -1)[:, at].astype(float) for k, at in some.items()
        }
        data = {k: observed[k].ravel()[at].astype(float) for k, at in some.items()}
        caption = "The data's cumulative distribution (dark) among 40 replicates."
        return figures.png(lambda: figures.predictive(replicates, data)), caption


def write(path: PathLike, sections: Sequence[Section]) -> None:
    """Write the page, whole or not at all."""
    loader = jinja2.PackageLoader("pymc_exact.validation", "")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    packages = ("pymc-exact", "pymc", "pytensor", "arviz", "numpy", "scipy")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    with warnings.catch_warnings(action="ignore"):
        views = [(s, s.posterior and _View(s, s.posterior)) for s in sections]
        page = template.render(sections=views, versions=versions)
    with atomically(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
