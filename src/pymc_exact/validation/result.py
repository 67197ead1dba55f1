"""The public `Validation`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_exact.errors import quoted
from pymc_exact.posterior.posterior import Posterior
from pymc_exact.utils.display import Tabular
from pymc_exact.utils.files import PathLike
from pymc_exact.validation import report
from pymc_exact.validation.comparison import Comparison
from pymc_exact.validation.density import DensityCheck

_STUCK_APART = 1.3  # an R-hat that slow mixing alone seldom gives


@dataclass(frozen=True, repr=False, eq=False)
class Validation(Tabular):
    """The result of `validate`."""

    model: Any
    posterior: Posterior
    density: DensityCheck
    comparison: Comparison | None
    idata: Any
    """The draws that were compared, or None if there was no sampling."""
    sampler: str | None
    seconds: dict[str, float]
    """The time taken by the "exact" solution and by the "sampler", where they were run."""
    random_seed: int

    @property
    def worst(self) -> list[str]:
        """The scalars and joint directions that differ beyond chance, worst first."""
        if self.comparison is None:
            return []
        scores = self.comparison.scores
        return list(scores.index[scores > self.comparison.threshold])

    @property
    def verdict(self) -> str:
        """ "agree", "disagree", or "inconclusive" if the sampler's own diagnostics fail."""
        if not self.density.passed:
            return "disagree"
        if self.comparison and self.comparison.failures:
            return "inconclusive"
        return "disagree" if self.worst else "agree"

    @property
    def table(self) -> pd.DataFrame:
        """Exact and sampled moments, z-scores and diagnostics for each scalar."""
        if self.comparison is None:
            return self.posterior.summary()[["mean", "sd"]].add_prefix("exact_")
        return self.comparison.table

    @property
    def explanation(self) -> str:
        """What the verdict rests on, which side is in doubt, and what to try."""
        comparison = self.comparison
        differing = f"The worst are {quoted(self.worst[:5])}. " if self.worst else ""
        if not self.density.passed:
            return (
                f"The exact posterior does not match this model's log density. {differing}The "
                "exact side is in doubt: check that it was solved for this model and these "
                "data, and if so, please report the model as a bug."
            )
        if comparison is None:
            return "The exact posterior matches PyMC's log density. No sampler was run."
        if comparison.failures:
            apart = comparison.table["r_hat"].max() > _STUCK_APART
            modes = (
                " Chains from distant starts stayed apart, "
                "so look for a mode that either side has missed."
                if apart
                else ""
            )
            return (
                f"The draws cannot settle it: {'; '.join(comparison.failures)}. The sampler "
                "is in doubt, since the exact posterior passed the density check. Try more "
                f"draws, a higher target_accept, or a non-centred model.{modes}"
            )
        if self.worst:
            rest = (
                ""
                if self.posterior.method == "closed-form"
                else (" To test the integration as well, solve with a smaller tolerance.")
            )
            return (
                f"The draws differ by up to {comparison.scores.max():.1f} standard errors, and "
                f"chance explains {comparison.threshold:.1f}. {differing}The sampler is in doubt, "
                "since the exact posterior passed the density check. Try another sampler, or "
                f"more chains from dispersed starts.{rest}"
            )
        return (
            f"All {comparison.tests:,} comparisons are within chance: the largest is "
            f"{np.nan_to_num(comparison.scores.max()):.1f} standard errors, and the limit is "
            f"{comparison.threshold:.1f}."
        )

    def to_dict(self) -> dict[str, Any]:
        """The outcome, in types that JSON can hold."""
        return {
            "verdict": self.verdict,
            "explanation": self.explanation,
            "method": self.posterior.method,
            "sampler": self.sampler,
            "worst": self.worst[:20],
            "density": {"passed": self.density.passed, **as_json(vars(self.density))},
            "seconds": self.seconds,
            "random_seed": self.random_seed,
            "table": records(self.table),
        }

    def to_html(self, path: PathLike) -> None:
        """Write a report, as one self-contained page."""
        report.write(path, [self.section(self.model.name or "Model")])

    def section(self, title: str) -> report.Section:
        """This validation's part of a report."""
        facts = {"Density check": str(self.density), "Sampler": self.sampler or "none"}
        return report.Section(
            title,
            self.model,
            self.posterior,
            self.seconds,
            self.random_seed,
            self.verdict,
            self.explanation,
            facts,
            self.comparison,
        )

    def _describe(self) -> tuple[str, pd.DataFrame, list[str]]:
        against = f" against {self.sampler}" if self.sampler else ""
        times = ", ".join(f"{name} {value:.3g} s" for name, value in self.seconds.items())
        title = f"Verdict: {self.verdict} ({self.posterior.method}{against})"
        table = self.table.round({"z_mean": 1, "z_sd": 1, "z_tail": 1, "ess_bulk": 0, "r_hat": 3})
        return (
            title,
            table,
            [self.explanation, str(self.density), *[f"Time: {times}."][: len(times)]],
        )


def as_json(value: Any) -> Any:
    """With None for each number that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A table as one JSON object for each row."""
    return as_json(table.rename_axis("variable").reset_index().to_dict("records"))
