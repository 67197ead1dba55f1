"""Independent joint draws: θ from its marginal, and then x given θ."""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_exact import workers
from pymc_exact.detector.expr import Program, Value
from pymc_exact.errors import AccuracyError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.iterative import Iterative
from pymc_exact.gaussian.pencil import Pencil
from pymc_exact.limits import require_room
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.labels import Labels
from pymc_exact.posterior.problem import Problem
from pymc_exact.quadrature import placement
from pymc_exact.version import __version__

type Seed = int | np.random.Generator | np.random.RandomState | list[int] | None


def generator(seed: Seed) -> np.random.Generator:
    """A generator from any kind of seed that PyMC takes."""
    return np.random.default_rng(seed)


def attributes(fit: Fit) -> dict[str, Any]:
    """How the draws were obtained."""
    return {
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "inference_library": "pymc-exact",
        "inference_library_version": __version__,
        "method": "quadrature" if fit.integrator else "closed-form",
        "sample_dims": ["chain", "draw"],
    }


def draw(
    fit: Fit,
    problem: Problem,
    outputs: Mapping[Any, Value],
    shape: tuple[int, int],
    rng: np.random.Generator,
    given: Mapping[str, Callable[[dict[str, Array], int, np.random.Generator], Array]] = {},
) -> dict[Any, Array]:
    """Draws of some values, each (chains, draws, ...). Only these are ever stored whole.

    `given` makes further inputs of the outputs, in order, from the values so far.
    """
    if not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
        raise ValueError(f"chains and draws must be positive integers, not {shape}")
    count, sizes = shape[0] * shape[1], {key: v.size for key, v in outputs.items()}
    largest = [
        key[-1] if isinstance(key, tuple) else key for key in sorted(sizes, key=lambda k: -sizes[k])
    ]
    require_room(
        float(count) * sum(sizes.values()),
        f"{count:,} draws of {quoted(largest, 4)}",
        "Ask for fewer draws, or for fewer variables with var_names.",
    )
    program, equations = Program(list(outputs.values())), problem.equations
    needed = sum({node.deps for node in program.nodes if node.op == "input"})
    names = list(equations.slots) if given else problem.reading.names(needed & equations.gaussian)
    readers = {name: equations.reader(name) for name in names}
    theta: dict[str, Array] = {}
    if fit.integrator:
        theta = fit.problem.space(*placement.draw(fit.integrator, rng, count))[0]
    results: dict[Any, Array] = {}
    shortcut = None
    if names and theta:
        shortcut = problem.system.shortcut(problem.table(fit.nodes.values, 1), 10 * problem.allowed)
    batches = workers.pieces(count, 2**20)
    if isinstance(shortcut, Iterative):
        batches = workers.pieces(count, shortcut.lanes)
    elif names:
        batches = problem.batches(count, factored=shortcut is None)
    seeds = np.random.SeedSequence(rng.integers(2**63, size=2).tolist()).spawn(len(batches))

    def fill(k: int) -> None:
        at, own = batches[k], np.random.Generator(np.random.SFC64(seeds[k]))
        values, size = {name: v[at] for name, v in theta.items()}, at.stop - at.start
        if names:
            table, x = _gaussian(problem, shortcut, values, size, own)
            values |= {name: read(table, x) for name, read in readers.items()}
        for part in workers.pieces(size, 2**20 // program.width):
            some = {name: value[part] for name, value in values.items()}
            length = part.stop - part.start
            for name, make in given.items():
                some[name] = make(some, length, own)
            for key, value in zip(outputs, program(some, length), strict=True):
                if key not in results:
                    results.setdefault(key, np.empty((count, *value.shape[1:]), value.dtype))
                results[key][at][part] = value

    problem.run(fill, range(len(batches)))
    return {key: results[key].reshape(*shape, *outputs[key].shape) for key in outputs}


def _gaussian(
    problem: Problem,
    shortcut: Pencil | Iterative | None,
    theta: dict[str, Array],
    count: int,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """The table at some draws of θ, and a draw of x for each."""
    if shortcut is not None:
        table = problem.table(theta, count)
        if (x := shortcut.draw(table, rng)) is not None:
            return table, x
        parts = [
            _gaussian(problem, None, {k: v[at] for k, v in theta.items()}, at.stop - at.start, rng)
            for at in problem.batches(count)
        ]
        return table, np.hstack([x for _, x in parts])
    nodes = problem.at(theta, count if theta else 1, 10 * problem.allowed)
    if not np.isfinite(nodes.conditional.loss).all():
        raise AccuracyError(
            f"The density vanishes abruptly for some values of {quoted(theta)}. "
            "Give it a prior whose support is the range of valid values."
        )
    return nodes.table, nodes.conditional.draw(rng, count)


def tree(
    fit: Fit,
    labels: Labels,
    drawn: Mapping[str, Mapping[str, Array]],
    data: Mapping[str, Mapping[str, Array]],
    shape: tuple[int, int],
) -> xr.DataTree:
    """Groups of draws and groups of data, as ArviZ expects them."""
    attrs = attributes(fit) | labels.snapshot.attributes
    leading = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    groups = {name: labels.dataset(arrays, leading, attrs) for name, arrays in drawn.items()}
    for name, arrays in data.items():
        # Copies, so that editing the result cannot change the model or the posterior.
        if own := {k: np.array(v) for k, v in arrays.items() if isinstance(v, np.ndarray)}:
            groups[name] = labels.dataset(own, attrs=attrs | {"sample_dims": []})
    root = xr.DataTree()
    root.children = {name: xr.DataTree(d) for name, d in groups.items()}  # this does not copy
    return root
