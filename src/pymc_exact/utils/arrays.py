"""The array type, distinct integers, and log-sum-exp."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

type Array = NDArray[Any]

EPS = float(np.finfo(float).eps)
LOG_2PI = float(np.log(2 * np.pi))


def distinct(keys: Array) -> tuple[Array, Array]:
    """The sorted distinct values of an integer array, and each key's place in them."""
    if keys.size > 512:
        low = keys.min()
        if (span := keys.max() - low) < 4 * keys.size:
            seen = np.zeros(span + 1, bool)
            shifted = keys - low
            seen[shifted] = True
            return np.flatnonzero(seen) + low, (np.cumsum(seen) - 1)[shifted]
    ordered = np.sort(keys, axis=None)
    first = np.ones(ordered.size, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    values = ordered[first]
    return values, values.searchsorted(keys)


def distinct_pairs(left: Array, right: Array) -> tuple[Array, Array, Array]:
    """As `distinct`, for pairs of non-negative integers: lefts, rights and places."""
    base = int(right.max(initial=0)) + 1
    keys, place = distinct(np.asarray(left, np.int64) * base + right)
    return keys // base, keys % base, place


def pairs_within(positions: Array, ends: Array) -> tuple[Array, Array]:
    """Each position, paired with itself and every later one before its own end."""
    counts = ends - positions
    first = np.repeat(positions, counts)
    return first, first + np.arange(len(first)) - np.repeat(counts.cumsum() - counts, counts)


def log_sum(values: Array, axis: int) -> Array:
    """log Σ exp along an axis, without the overhead of SciPy's general version."""
    if values.shape[axis] == 1:
        return values.squeeze(axis)
    top = values.max(axis, keepdims=True, initial=-1e300)
    return np.log(np.exp(values - top).sum(axis)) + top.squeeze(axis)


def ranks_within(codes: Array, count: int) -> tuple[Array, Array]:
    """Each element's position within its group, and each group's size."""
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes, minlength=count)
    ranks = np.empty(len(codes), int)
    ranks[order] = np.arange(len(codes)) - (sizes.cumsum() - sizes)[codes[order]]
    return ranks, sizes


def distinct_in_rows(lists: Array) -> Array:
    """Each row's distinct values in descending order, padded with -1 to the widest row."""
    ordered = -np.sort(-lists, axis=1)
    ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]] = -1
    ordered = -np.sort(-ordered, axis=1)
    return ordered[:, : max(1, int((ordered >= 0).any(axis=0).sum()))]


class Grouping:
    """The positions that have each label, found in time proportional to their number."""

    def __init__(self, labels: Array, count: int) -> None:
        self.order = np.argsort(labels, kind="stable")
        self.starts = labels[self.order].searchsorted(np.arange(count + 1))

    def members(self, labels: Array) -> tuple[Array, Array]:
        """The positions with these labels, and which of the labels each one has."""
        sizes = self.starts[labels + 1] - self.starts[labels]
        which = np.repeat(np.arange(len(labels)), sizes)
        offsets = np.arange(len(which)) - (sizes.cumsum() - sizes)[which]
        return self.order[self.starts[labels][which] + offsets], which


def summing(groups: Array, count: int, weights: Array | None = None) -> scipy.sparse.csr_array:
    """The matrix that adds up the rows of an array by group."""
    entries = np.ones(len(groups)) if weights is None else weights
    return scipy.sparse.csr_array((entries, (groups, np.arange(len(groups)))), (count, len(groups)))
