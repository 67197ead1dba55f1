"""Independent joint draws: θ from its marginal, and then each block given θ."""

import datetime
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_exact.blocks.plate import Plate
from pymc_exact.blocks.plate_draws import PlateSampler
from pymc_exact.detector import Evaluator
from pymc_exact.errors import quoted
from pymc_exact.gaussian.perturbation import PerturbAndSolve
from pymc_exact.limits import require_room
from pymc_exact.posterior.fit import Fit, PartFit, rounding_allowed
from pymc_exact.posterior.labels import Labels
from pymc_exact.quadrature import sampling
from pymc_exact.quadrature.integrate import Integrator
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array
from pymc_exact.version import __version__

_BATCH = 2**21  # scalars times draws that are held at once for a model of several blocks
_MOST_DRAWS = 1000  # in one such batch, so that all cores have work

type Seed = int | np.random.Generator | np.random.RandomState | list[int] | None

type Placer = Callable[[Integrator, np.random.Generator, int], tuple[Array, Array]]


def attributes(fit: Fit) -> dict[str, Any]:
    """How the draws were obtained."""
    return {
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "inference_library": "pymc-exact",
        "inference_library_version": __version__,
        "method": fit.method,
        "sample_dims": ["chain", "draw"],
    }


class Sampler:
    """Draws the blocks that some values depend on, given draws of each part's θ."""

    def __init__(self, fit: Fit, evaluator: Evaluator, units: Array | None = None) -> None:
        """With `units`, only those and their parts' θ are drawn."""
        self.fit, self.evaluator, self.gaussian = fit, evaluator, bool(evaluator.readers)
        self.parts: list[tuple[PartFit, list[Plate]]] = []
        for k, found in enumerate(fit.parts):
            plates = list(found.part.plates)
            if units is not None:
                kept = [np.flatnonzero(np.isin(plate.units, units)) for plate in plates]
                plates = [plate.only(at) for plate, at in zip(plates, kept, strict=True) if len(at)]
            if units is None or plates or k in units:
                self.parts.append((found, plates))
        self.shortcuts = [
            found.part.block.shortcut(found.centre, self._allowed(found)) if self.gaussian else None
            for found, _ in self.parts
        ]

    @staticmethod
    def _allowed(found: PartFit) -> float:
        return 10 * rounding_allowed(found.tolerance)

    def _batches(self, count: int) -> list[slice]:
        plan = self.fit.plan
        if plan.partition or not self.gaussian:
            conjugate = sum(
                plan.conjugates[k].parameters[0].size for k in self.evaluator.conjugates
            )
            width = plan.coordinates.size + conjugate + self.gaussian * plan.size + 1
            return parallel.pieces(
                count, min(_BATCH // width, max(_MOST_DRAWS, count // 8) if width > 16 else count)
            )
        if isinstance(shortcut := self.shortcuts[0], PerturbAndSolve):
            return parallel.pieces(count, shortcut.lanes)
        found = self.parts[0][0]
        return found.part.block.batches(count, factored=bool(len(found.centre)) and not shortcut)

    def _blocks(
        self,
        thetas: Sequence[Array],
        samplers: Sequence[list[PlateSampler]],
        count: int,
        rng: np.random.Generator,
    ) -> tuple[Array, Array]:
        """The coordinates (draws, coordinates) and x (indices, draws) of the whole model."""
        plan, x = self.fit.plan, np.ones((1, count))
        if not plan.partition:
            ((found, _),), (theta,) = self.parts, thetas
            if self.gaussian:
                x = found.part.block.draw(theta, self._allowed(found), rng, self.shortcuts[0])
            return theta, x
        size = plan.coordinates.size
        scalars = np.zeros((size + plan.size, count))
        for (found, _), plates, theta, shortcut in zip(
            self.parts, samplers, thetas, self.shortcuts, strict=True
        ):
            drawn = [(found.part.block, theta, shortcut)]
            drawn += [(p.plate.block, p(theta, rng), None) for p in plates]
            for block, points, quick in drawn:
                assert block.indices is not None
                scalars[block.coordinates] = points.T
                if self.gaussian:
                    scalars[size + block.indices] = block.draw(
                        points, self._allowed(found), rng, quick
                    )
        return scalars[:size].T, scalars[size:]

    def run(
        self,
        thetas: Sequence[Array],
        count: int,
        rng: np.random.Generator,
        out: Callable[[Hashable, slice, Array], None],
    ) -> None:
        """Pass draws to `out` as they are made. Each batch has a generator of its own."""
        batches = self._batches(count)
        seeds = np.random.SeedSequence(rng.integers(2**63, size=2).tolist()).spawn(len(batches))
        samplers = [
            [PlateSampler(plate, found.tolerance, theta) for plate in plates]
            for (found, plates), theta in zip(self.parts, thetas, strict=True)
        ]
        parallel.run(lambda sampler: sampler.interpolant, [s for own in samplers for s in own])

        def fill(k: int) -> None:
            at, own = batches[k], np.random.Generator(np.random.SFC64(seeds[k]))
            points, x = self._blocks(
                [theta[at] for theta in thetas], samplers, at.stop - at.start, own
            )
            self.evaluator(
                points,
                x,
                own,
                lambda key, part, value: out(
                    key, slice(at.start + part.start, at.start + part.stop), value
                ),
            )

        whole = not self.fit.plan.partition and self.gaussian and len(self.parts[0][0].centre)
        (self.parts[0][0].part.block.run if whole else parallel.run)(fill, range(len(batches)))


def draw(
    fit: Fit,
    evaluator: Evaluator,
    shape: tuple[int, int],
    seed: Seed,
    place: Placer = sampling.draw,
) -> dict[Any, Array]:
    """Draws of some values, each (chains, draws, ...). Only these are ever stored whole."""
    if not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
        raise ValueError(f"chains and draws must be positive integers, not {shape}")
    outputs, rng = evaluator.outputs, np.random.default_rng(seed)
    count, sizes = shape[0] * shape[1], {key: value.size for key, value in outputs.items()}
    largest = [
        key[-1] if isinstance(key, tuple) else key for key in sorted(sizes, key=lambda k: -sizes[k])
    ]
    require_room(
        float(count) * sum(sizes.values()),
        f"{count:,} draws of {quoted(map(str, largest), 4)}",
        "Ask for fewer draws, or for fewer variables with var_names.",
    )
    results: dict[Any, Array] = {}

    def store(key: Hashable, at: slice, value: Array) -> None:
        if key not in results:
            results.setdefault(key, np.empty((count, *value.shape[1:]), value.dtype))
        results[key][at] = value

    thetas = [
        found.part.points(*place(found.integrator, rng, count))
        if len(found.centre)
        else np.zeros((count, 0))
        for found in fit.parts
    ]
    Sampler(fit, evaluator).run(thetas, count, rng, store)
    return {key: results[key].reshape(*shape, *outputs[key].shape) for key in outputs}


def probes(fit: Fit, count: int) -> dict[str, Array]:
    """A few likely values of every variable that is not Gaussian, the same each time."""
    values = {name: fit.model.unknowns[name] for name in fit.plan.typical}
    found = draw(fit, Evaluator(fit.plan, values), (1, count), 0, sampling.likely) if values else {}
    return {name: draws[0] for name, draws in found.items()}


def tree(
    fit: Fit,
    labels: Labels,
    drawn: Mapping[str, Mapping[str, Array]],
    data: Mapping[str, Mapping[str, Array]],
    shape: tuple[int, int],
) -> xr.DataTree:
    """Groups of draws and groups of data, as ArviZ expects them."""
    attrs = attributes(fit) | dict(labels.dimensions.attributes)
    leading = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    groups = {name: labels.dataset(arrays, leading, attrs) for name, arrays in drawn.items()}
    for name, arrays in data.items():
        # Copies, so that editing the result cannot change the model or the posterior.
        if own := {k: np.array(v) for k, v in arrays.items() if isinstance(v, np.ndarray)}:
            groups[name] = labels.dataset(own, attrs=attrs | {"sample_dims": []})
    root = xr.DataTree()
    root.children = {name: xr.DataTree(d) for name, d in groups.items()}  # this does not copy
    return root
