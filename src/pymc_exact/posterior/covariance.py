"""The covariance of several quantities: that within values of θ, plus that between them."""

import numpy as np

from pymc_exact.blocks.families import LOGNORMAL
from pymc_exact.detector import Evaluator
from pymc_exact.limits import require_room
from pymc_exact.posterior import draws
from pymc_exact.posterior.fit import PartFit
from pymc_exact.posterior.marginals import OfBlock
from pymc_exact.posterior.queries import Query
from pymc_exact.posterior.simulation import DRAWS
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array


def covariance(query: Query) -> Array:
    size = len(query.source)
    what = f"The covariance matrix of {size:,} scalars"
    require_room(
        2.0 * size * max(size, query.fit.plan.size),
        what,
        "Ask for fewer with var_names, or use std().",
    )
    sd = np.concatenate([np.zeros(0), *(query.moment(name, "sd") for name in query.quantities)])
    by_part: dict[PartFit, list[tuple[Array, OfBlock]]] = {}
    for at, marginals, _ in query.sources(np.arange(size)):
        if (
            not isinstance(marginals, OfBlock)
            or marginals.reader.family is LOGNORMAL
            or marginals.fit not in query.fit.parts
            or query.fit.model.samplers(q.value for q in query.quantities.values())
        ):
            matrix = _simulated(query) * np.outer(sd, sd)
            break
        by_part.setdefault(marginals.fit, []).append((at, marginals))
    else:
        matrix = np.zeros((size, size))
        for found, members in by_part.items():
            at = np.concatenate([at for at, _ in members])
            matrix[np.ix_(at, at)] = _of_part(found, members, query.conjugate)
    matrix[~np.isfinite(sd)], matrix[:, ~np.isfinite(sd)] = np.nan, np.nan
    matrix[np.diag_indices(size)] = sd**2
    return matrix


def _simulated(query: Query) -> Array:
    """The correlation matrix, from seeded draws."""
    outputs = {name: quantity.value for name, quantity in query.quantities.items()}
    evaluator = Evaluator(query.fit.plan, outputs, query.fit.model.samplers(outputs.values()))
    found = draws.draw(query.fit, evaluator, (1, DRAWS), 0)
    return np.nan_to_num(
        np.atleast_2d(np.corrcoef(np.hstack([v.reshape(DRAWS, -1) for v in found.values()]).T))
    )


def _of_part(found: PartFit, members: list[tuple[Array, OfBlock]], conjugate: Array) -> Array:
    nodes = max((marginals.moments.rule for _, marginals in members), key=len)
    (theta, allowed), weight = found.at(nodes), nodes.weight
    given = [marginals.reader(theta, allowed) for _, marginals in members]
    means = np.concatenate(
        [m.reader.family.moments(*p)[0] for (_, m), p in zip(members, given, strict=True)]
    )
    gaps = (means - (means @ weight)[:, None]) * np.sqrt(weight)
    matrix, start = gaps @ gaps.T, 0
    for (at, marginals), parameters in zip(members, given, strict=True):
        own, start = slice(start, start + len(at)), start + len(at)
        if marginals.reader.random:
            matrix[own, own] += _within_gaussian(marginals, theta, allowed, weight)
        elif conjugate[0, at[0]] >= 0:
            same, together = conjugate[:, at, None] == conjugate[:, None, at]
            mean, variance = marginals.reader.family.moments(*parameters)
            shares = -(mean * weight / (sum(parameters) + 1)) @ mean.T  # of one Dirichlet
            matrix[own, own] += np.where(same, variance @ weight, np.where(together, shares, 0))
    return matrix


def _within_gaussian(marginals: OfBlock, theta: Array, allowed: Array, weight: Array) -> Array:
    reader = marginals.reader
    assert reader.linear
    total = np.zeros((reader.size, reader.size))
    for at in reader.batches(len(theta)):
        conditional = reader.block.condition(theta[at], allowed[at], reader.system)[1]
        vectors, support = (
            reader.linear.dense_at(reader.table(theta[at])).mT,
            reader.linear.support[0],
        )
        for k, share in enumerate(weight[at]):
            root = conditional.root_of(k, reader.system.size, support, vectors[k])
            total += share * (root.T @ root)
        parallel.report(at.stop, len(weight))
    return total
