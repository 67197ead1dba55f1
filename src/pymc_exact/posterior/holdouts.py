"""The density of each observation or group given θ, with and without its own data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_exact import workers
from pymc_exact.detector import algebra as al
from pymc_exact.detector import densities, forms
from pymc_exact.detector import expr as ex
from pymc_exact.detector.expr import Program, Value
from pymc_exact.errors import InvalidModelError, UnsupportedModelError
from pymc_exact.gaussian import arrays
from pymc_exact.gaussian.arrays import Array
from pymc_exact.gaussian.factor import LOG_2PI
from pymc_exact.limits import require_room
from pymc_exact.posterior.fitting import Fit
from pymc_exact.posterior.problem import Nodes
from pymc_exact.posterior.quantities import Group, Quantity
from pymc_exact.quadrature.target import Rule

_UNINFORMED = 1e-8  # 1 - leverage, below which too few digits are left


@dataclass(frozen=True)
class _Terms:
    """Given x, θ and the other units, a unit's log density is Σ base - ½ Σ white²."""

    white: Value
    base: Value


class Holdouts(ABC):
    """Units of observations that are left out one at a time."""

    count: int

    @abstractmethod
    def __call__(self, rule: Rule) -> tuple[Array, Array]:
        """Log densities (units, nodes): left out, and under the full posterior."""

    @abstractmethod
    def only(self, units: Array) -> Holdouts:
        """Some of the units."""


def holdouts(fit: Fit, codes: Array | None) -> Holdouts:
    """Single observations, or the groups that `codes` put them in."""
    observed = fit.problem.reading.snapshot.observed
    if not observed:
        raise InvalidModelError("The model has no observed variable to leave out.")
    terms, start = [], 0
    for rv in observed:
        size = fit.problem.reading.response(rv).size
        terms.append(_terms(fit, rv, None if codes is None else codes[start : start + size]))
        start += size
    return _Points(fit, terms) if codes is None else _Groups(fit, terms, codes)


def _terms(fit: Fit, rv: Variable, codes: Array | None) -> _Terms:
    reading = fit.problem.reading
    density = next(d for d in reading.densities if d.name == rv.name)
    others = [d for d in (*reading.tracer.given, *reading.snapshot.potentials) if d is not rv]
    reused = rv in set(ancestors([v for d in others for v in d.owner.inputs], reading.tracer.given))
    y, noise = reading.response(rv), densities.noise(reading.tracer, rv)
    pointwise = len(density.opaque) == 1 and density.opaque[0].shape == y.shape
    if reused or density.power != 1 or not (noise or pointwise):
        why = "has total_size" if density.power != 1 else f"has the distribution {density.family}"
        why = "is also a predictor" if reused else why
        raise UnsupportedModelError(
            f"'{rv.name}' {why}, so leaving out one of its values is not covered by loo(). "
            "Compare models by log_evidence()."
        )
    if noise is None:
        return _Terms(np.zeros(y.shape), density.opaque[0])
    base = -LOG_2PI / 2 - (np.log(y) if noise.logarithmic else np.zeros(()))
    residual = al.subtract(noise.mean, np.log(y) if noise.logarithmic else y)
    if not noise.correlated:
        base = al.subtract(base, al.log(noise.scale))
        return _Terms(al.divide(residual, noise.scale), ex.broadcast(base, y.shape))

    # With precision P, the rows left out have precision P_gg and residual P_gg⁻¹(P r)_g.
    inverse = al.solve(noise.scale, np.eye(y.shape[-1]), "lower")
    precision = al.matmul(al.swap(inverse), inverse)
    pulled = al.matmul(precision, ex.reshape(residual, (*y.shape, 1)))
    if codes is None:
        root = al.apply("sqrt", np.sqrt, al.diagonal(precision))
        white = al.divide(ex.reshape(pulled, y.shape), root)
    else:
        codes = codes.reshape(y.shape)
        together = codes[..., :, None] == codes[..., None, :]
        lower = al.cholesky(al.where(together, precision, np.zeros(())))
        root, white = al.diagonal(lower), ex.reshape(al.solve(lower, pulled, "lower"), y.shape)
    return _Terms(white, ex.broadcast(al.add(base, al.log(root)), y.shape))


def _picked(terms: list[_Terms], rows: Array) -> list[_Terms]:
    """Some observations, by their sorted positions among all."""
    picked, start = [], 0
    for term in terms:
        at = rows[(rows >= start) & (rows < start + term.white.size)] - start
        picked.append(_Terms(ex.gather([term.white], at), ex.gather([term.base], at)))
        start += term.white.size
    return [term for term in picked if term.white.size]


class _Points(Holdouts):
    def __init__(self, fit: Fit, terms: list[_Terms]) -> None:
        self.fit, self.terms = fit, terms
        self.count = sum(term.white.size for term in terms)

    @cached_property
    def _groups(self) -> list[Group]:
        # One for each variable, so that a dense design is not padded to match another.
        return [
            Group(
                self.fit, self.fit.problem, [Quantity("white", t.white), Quantity("base", t.base)]
            )
            for t in self.terms
        ]

    def __call__(self, rule: Rule) -> tuple[Array, Array]:
        parts = []
        for group in self._groups:
            means, variances = group.conditional(rule)
            white, base = group.places["white"], means[group.places["base"]]
            squares, leverage = means[white] ** 2, variances[white]
            slack = np.where(1 - leverage > _UNINFORMED, 1 - leverage, np.nan)
            without = base + (np.log(slack) - squares / slack) / 2
            parts.append((without, base - (np.log1p(leverage) + squares / (1 + leverage)) / 2))
        without, within = zip(*parts, strict=True)
        return np.concatenate(without), np.concatenate(within)

    def only(self, units: Array) -> Holdouts:
        return self if len(units) == self.count else _Points(self.fit, _picked(self.terms, units))


class _Groups(Holdouts):
    """Each group's rows as a small dense matrix on the unknowns that they touch."""

    def __init__(self, fit: Fit, terms: list[_Terms], codes: Array) -> None:
        self.fit, self.terms, self.codes = fit, terms, codes
        self.count = int(codes.max(initial=-1)) + 1
        self.group = Group(fit, fit.problem, [])
        affine, size = self.group.affine, self.group.system.size
        matrix, atoms = forms.join([affine(term.white) for term in terms]).sparse()
        self.linear = linear = forms.linear(matrix, atoms)
        self.base = Program(
            [
                al.scatter(
                    ex.concatenate([ex.reshape(t.base, [-1]) for t in terms]), codes, [self.count]
                )
            ]
        )

        entries = matrix.tocoo()
        random = linear.index[entries.col] > 0
        row, atom, value = entries.row[random], entries.col[random], entries.data[random]
        owner, unknown, pair = arrays.distinct_pairs(codes[row], linear.index[atom])
        column, widths = _ranks(owner, self.count)
        line, heights = _ranks(codes, self.count)
        # Groups of about the same size are padded with zeros and treated as one stack.
        rounded = [
            np.ceil(4 * np.log2(np.maximum(n, 1)) / 3).astype(int) for n in (heights, widths)
        ]
        bucket = arrays.distinct_pairs(*rounded)[2]
        self.buckets, wanted, self.cells = [], [], 0
        for which in range(bucket.max(initial=-1) + 1):
            members = np.flatnonzero(bucket == which)
            place = np.cumsum(bucket == which) - 1
            shape = len(members), heights[members].max(), max(widths[members].max(), 1)
            self.cells += shape[0] * shape[2] * (shape[1] + 3 * shape[2])
            require_room(2.0 * self.cells, "Leaving out these groups", "Use smaller groups.")
            indices, rows = np.zeros(shape[::2], int), np.full(shape[:2], -1)
            mine = bucket[owner] == which
            indices[place[owner[mine]], column[mine]] = unknown[mine]
            mine = bucket[codes] == which
            rows[place[codes[mine]], line[mine]] = np.flatnonzero(mine)
            mine = bucket[codes[row]] == which
            where = place[codes[row[mine]]], line[row[mine]], column[pair[mine]]
            cells = np.ravel_multi_index(where, shape), value[mine], linear.coefficient[atom[mine]]
            self.buckets.append((members, shape, indices, rows, cells))
            wanted.append(
                [a.ravel() for a in np.broadcast_arrays(indices[:, :, None], indices[:, None])]
            )
        if size > 150 and wanted:
            self.group.system = self.group.system.holding(*np.concatenate(wanted, axis=1))

    def _roots(self, nodes: Nodes, indices: Array) -> Array:
        """S with S Sᵀ the covariance of each group's unknowns, (nodes, groups, u, u)."""
        size = self.group.system.size
        if size <= 150:
            roots = np.stack([nodes.conditional.root(k, np.eye(size)) for k in range(nodes.count)])
            return arrays.triangle(roots[:, :, indices].transpose(0, 2, 1, 3)).mT
        i, j = np.broadcast_arrays(indices[:, :, None], indices[:, None])
        covariance = nodes.conditional.covariances(i.ravel(), j.ravel()).T.reshape(-1, *i.shape)
        return arrays.cholesky(covariance + (indices == 0)[:, :, None] * np.eye(i.shape[-1]))

    def __call__(self, rule: Rule) -> tuple[Array, Array]:
        out = np.empty((2, self.count, len(rule)))

        def fill(batch: tuple[slice, dict[str, Array], Array]) -> None:
            at, values, allowed = batch
            nodes = self.group.nodes(values, allowed)
            means = self.linear(nodes.table, nodes.conditional.mean())
            base = self.base(values, nodes.count)[0]
            for members, shape, indices, rows, (cells, data, coefficient) in self.buckets:
                design = np.stack(
                    [
                        np.bincount(cells, data * g[coefficient], np.prod(shape))
                        for g in nodes.table.T
                    ]
                )
                white = design.reshape(-1, *shape) @ self._roots(nodes, indices)
                both = np.concatenate([white, (means.T[:, rows] * (rows >= 0))[..., None]], axis=-1)
                both = arrays.triangle(both) if shape[1] > shape[2] + 1 else both
                leverage = both[..., :-1] @ both[..., :-1].mT
                for k, sign in enumerate((-1, 1)):
                    lower = arrays.cholesky(np.eye(leverage.shape[-1]) + sign * leverage)
                    pivots = lower.diagonal(0, -2, -1)
                    pivots = np.where(pivots**2 > _UNINFORMED, pivots, np.nan)
                    squares = np.square(arrays.solve_lower(lower, both[..., -1:])).sum(
                        axis=(-2, -1)
                    )
                    out[k, members, at] = (
                        base[:, members] - sign * np.log(pivots).sum(-1) - squares / 2
                    ).T

        workers.run(fill, list(self.group.over(rule, self.cells)))
        return out[0], out[1]

    def only(self, units: Array) -> Holdouts:
        if len(units) == self.count:
            return self
        rows = np.flatnonzero(np.isin(self.codes, units))
        return _Groups(self.fit, _picked(self.terms, rows), units.searchsorted(self.codes[rows]))


def _ranks(codes: Array, count: int) -> tuple[Array, Array]:
    """Each element's position within its group, and each group's size."""
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes, minlength=count)
    ranks = np.empty(len(codes), int)
    ranks[order] = np.arange(len(codes)) - (sizes.cumsum() - sizes)[codes[order]]
    return ranks, sizes
