"""The predictive distribution at new data."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import pandas as pd
import xarray as xr

from pymc_exact.detector import Evaluator, Quantity, Sampler, predicted
from pymc_exact.errors import SolveError
from pymc_exact.posterior import draws as drawing
from pymc_exact.posterior.draws import Seed
from pymc_exact.posterior.fit import Fit
from pymc_exact.posterior.summaries import Names, Summaries, chosen


class Predictive(Summaries):
    """New observations, and Deterministics, with all the unknowns integrated out.

    Made by `Posterior.predict`. By default its summaries cover the observed variables that the
    new data affect.
    """

    def __init__(self, fit: Fit, data: Mapping[str, Any], coords: Mapping[str, Any] | None) -> None:
        self._prediction = predicted(fit.model, data, coords, cache(lambda: drawing.probes(fit, 3)))
        super().__init__(fit.extended(self._prediction.model), self._prediction.dimensions)

    def _names(self, var_names: Names) -> list[str]:
        return chosen(var_names, self._prediction.main, self._available)

    @property
    def _available(self) -> list[str]:
        return list(self._prediction.variables)

    def _quantity(self, name: str) -> Quantity:
        return self._prediction.quantity(name)

    def _samplers(self, name: str) -> Mapping[str, Sampler]:
        return self._prediction.samplers([self._quantity(name).value])

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 4,
        random_seed: Seed = None,
        var_names: Names = None,
    ) -> xr.DataTree:
        """Independent joint draws.

        Parameters
        ----------
        draws, chains : int
            The number of draws in each chain, and of chains.
        random_seed : int or Generator, optional
        var_names : str or list of str, optional
            By default, every variable that the new data affect.

        Returns
        -------
        DataTree
            With the groups `predictions` and `predictions_constant_data`.

        Examples
        --------
        >>> posterior.predict({"x": [2.0]}).sample(10)["predictions"]["y"].shape
        (4, 10, 1)
        """
        prediction, shape = self._prediction, (chains, draws)
        with self._job("Drawing"):
            names = chosen(var_names, prediction.sampled, self._available)
            outputs = {name: prediction.quantity(name).value for name in names}
            evaluator = Evaluator(self._fit.plan, outputs, prediction.samplers(outputs.values()))
            found = drawing.draw(self._fit, evaluator, shape, random_seed)
        data = {"predictions_constant_data": prediction.data}
        return drawing.tree(self._fit, self._labels, {"predictions": found}, data, shape)

    def _describe(self) -> tuple[str, pd.DataFrame, list[str]]:
        try:
            return "Predictive distribution", self.summary(), []
        except SolveError as error:
            return "Predictive distribution", pd.DataFrame(), [str(error)]
