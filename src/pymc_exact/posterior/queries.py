"""Named quantities, with each scalar sent to whatever can summarise it best."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from pymc_exact import detector
from pymc_exact.blocks.plate_readout import PlateReader
from pymc_exact.blocks.readout import Reader
from pymc_exact.detector import Located, Quantity, Sampler
from pymc_exact.errors import quoted
from pymc_exact.posterior.fit import Fit, PartFit
from pymc_exact.posterior.marginals import Marginals, Mixtures, OfBlock, OfPlate
from pymc_exact.posterior.simulation import Simulated
from pymc_exact.utils.arrays import Array, Grouping


def readers(fit: Fit, located: Located) -> Iterator[tuple[Array, PartFit, Reader | PlateReader]]:
    """The scalars that lie in each block, and a reader for them there."""
    readout, partition = located.readout, fit.plan.partition
    if not partition:
        yield np.arange(readout.size), fit.parts[0], Reader(readout, fit.parts[0].part.block)
        return
    plates = [(found, plate) for found in fit.parts for plate in found.part.plates]
    home, place = np.arange(len(partition.part) + 1), np.zeros(len(partition.part) + 1, int)
    for k, (_, plate) in enumerate(plates):
        home[plate.units], place[plate.units] = partition.parts + k, np.arange(len(plate))
    home[-1] = count = partition.parts + len(plates)  # for the scalars that span several blocks
    scalars = Grouping(home[located.unit], count)
    for k in np.flatnonzero(np.diff(scalars.starts)).tolist():
        rows = scalars.members(np.array([k]))[0]
        if k < partition.parts:
            yield rows, fit.parts[k], Reader(readout.take(rows), fit.parts[k].part.block)
        else:
            found, plate = plates[k - partition.parts]
            yield rows, found, PlateReader(readout.take(rows), plate, place[located.unit[rows]])


class Query:
    """Quantities that are evaluated together, laid end to end."""

    def __init__(
        self,
        fit: Fit,
        quantities: Sequence[Quantity],
        samplers: Callable[[str], Mapping[str, Sampler]] = lambda name: {},
    ) -> None:
        self.fit, self.quantities = fit, {quantity.name: quantity for quantity in quantities}
        ends = np.cumsum([0] + [quantity.size for quantity in quantities])
        self.places = {
            q.name: np.arange(a, b) for q, a, b in zip(quantities, ends, ends[1:], strict=False)
        }
        self.marginals: list[Marginals] = []
        self.source, self.row = np.full((2, ends[-1]), -1)
        """For each scalar: which of the marginals has it, and where."""
        self.conjugate = np.full((2, ends[-1]), -1)
        self._route(fit, quantities)
        for quantity in quantities:
            if self._unplaced(quantity.name).any() and fit.uncollapsed:
                self._route(fit.uncollapsed, [quantity])
            if (
                self._unplaced(quantity.name).all()
                and (fixed := detector.fixed_rows(quantity)).any()
            ):
                known = detector.some_of(quantity, np.flatnonzero(fixed)).value
                self._route(fit, [Quantity.of(quantity.name, known)], fixed)
            if (rows := np.flatnonzero(self._unplaced(quantity.name))).size:
                simulated = Simulated(
                    fit, detector.some_of(quantity, rows), samplers(quantity.name)
                )
                self._add(self.places[quantity.name][rows], simulated)

    def _unplaced(self, name: str) -> Array:
        return self.source[self.places[name]] < 0

    def _add(self, scalars: Array, marginals: Marginals) -> None:
        self.source[scalars], self.row[scalars] = len(self.marginals), np.arange(len(scalars))
        self.marginals.append(marginals)

    def _route(
        self, fit: Fit, quantities: Sequence[Quantity], only: Array | slice = slice(None)
    ) -> None:
        for located in detector.locate(fit.plan, [q for q in quantities if q.size]):
            scalars, names = (
                np.concatenate([self.places[k][only] for k in located.names]),
                quoted(located.names),
            )
            if located.conjugate is not None:
                self.conjugate[:, scalars] = located.conjugate
            for rows, found, reader in readers(fit, located):
                if isinstance(reader, Reader):
                    self._add(scalars[rows], OfBlock(found, names, reader, located.grows))
                else:
                    self._add(scalars[rows], OfPlate(found, names, reader))

    @property
    def error(self) -> float:
        return max([marginals.error for marginals in self.marginals], default=0.0)

    def sources(self, scalars: Array) -> Iterator[tuple[Array, Marginals, Array]]:
        """Which of some scalars each of the marginals has, and its own rows for them."""
        source = self.source[scalars]
        order = np.argsort(source, kind="stable")
        for at in np.split(order, np.flatnonzero(np.diff(source[order])) + 1) if len(order) else ():
            yield at, self.marginals[source[at[0]]], self.row[scalars[at]]

    def moment(self, name: str, which: str) -> Array:
        """The "mean" or "sd" of each element."""
        out = np.empty(self.quantities[name].size)
        for at, marginals, rows in self.sources(self.places[name]):
            out[at] = marginals.moment(which)[rows]
        return out

    def mixtures(self, name: str, smooth: bool = False, only: int | None = None) -> Mixtures:
        """The marginals of a quantity's elements, or of `only` one."""
        for at, marginals, rows in self.sources(
            self.places[name] if only is None else self.places[name][[only]]
        ):
            for some, mixture in marginals.mixtures(rows, smooth):
                yield at[some], mixture
