"""What the detector found: the public `Structure`."""

from dataclasses import dataclass

import pandas as pd

from pymc_exact.errors import SolveError, UnsupportedModelError
from pymc_exact.utils.display import Tabular


@dataclass(frozen=True)
class Obstacle:
    """One reason why a model cannot be solved."""

    variable: str
    cause: str
    remedy: str
    error: type[SolveError] = UnsupportedModelError

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


@dataclass(frozen=True)
class Role:
    """What one variable is, and why."""

    variable: str
    distribution: str
    shape: tuple[int, ...] | None
    role: str
    why: str


@dataclass(frozen=True, repr=False)
class Structure(Tabular):
    """The result of `detect`. It prints as a table with a row for each variable."""

    method: str | None
    """"closed-form", "quadrature", or None if there are obstacles."""
    gaussian: tuple[str, ...]
    hyperparameters: tuple[str, ...]
    """Every variable that is integrated numerically."""
    conjugate: tuple[str, ...]
    local: tuple[str, ...]
    """The hyperparameters that are integrated copy by copy."""
    obstacles: tuple[Obstacle, ...]
    roles: tuple[Role, ...]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each variable and Potential."""
        columns = ["variable", "distribution", "shape", "role", "why"]
        rows = [{**vars(r), "shape": "?" if r.shape is None else str(r.shape)} for r in self.roles]
        return pd.DataFrame(rows, columns=columns).set_index("variable")

    def require(self) -> None:
        """Raise the refusal, if there is one."""
        if self.obstacles:
            shown = list(dict.fromkeys(map(str, self.obstacles)))
            more = [f"And {len(shown) - 5} more; see pe.detect."] if shown[5:] else []
            raise self.obstacles[0].error("\n".join(shown[:5] + more))

    def _describe(self) -> tuple[str, pd.DataFrame, list[str]]:
        title = {
            "closed-form": "The posterior has a closed form.",
            "quadrature": "The posterior is solved by quadrature over the hyperparameters.",
            None: "This model cannot be solved exactly.",
        }[self.method]
        return title, self.table, [str(obstacle) for obstacle in self.obstacles]
