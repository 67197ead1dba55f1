"""The wide sparse columns of a factor, as the separators of a lattice make them.

A *supernode* is a run of columns with the same rows below it. Each is copied into a dense
block of eight lanes, where products are formed in 4 × 4 tiles that stay in registers.
So the scattered entries are visited once for a supernode, and not once for each column.

In a block, entry (row r, column c) is at `r * WIDTH + c`, and padding is zero.
"""

import numpy as np

from pymc_exact.gaussian.sparse.simd import (
    LANES,
    TILE,
    divide,
    root,
    subtract,
    subtract_tile,
)
from pymc_exact.utils.arrays import Array
from pymc_exact.utils.jit import compiled

WIDTH = 24


@compiled
def _block(rows: int, columns: int) -> Array:
    """Zeros, with room for a tile to overhang, that start on a cache line."""
    flat = np.zeros(((rows + TILE) * columns + 1) * LANES)
    start = -(flat.ctypes.data // 8) % LANES
    return flat[start : start + len(flat) - LANES].reshape(-1, LANES)


@compiled
def _copy(ptr: Array, start: int, stop: int, values: Array, block: Array, back: bool) -> None:
    """Between a supernode's entries and a block."""
    for c in range(stop - start):
        first = ptr[start + c]
        for r in range(ptr[start + c + 1] - first):
            entry, cell = np.uintp(first + r), np.uintp((r + c) * WIDTH + c)
            for k in range(values.shape[1]):
                if back:
                    values[entry, k] = block[cell, k]
                else:
                    block[cell, k] = values[entry, k]


@compiled
def _find(ptr: Array, row: Array, tail: int, rows: Array, q: int, places: Array) -> None:
    """Where each entry (rows[p], rows[q]) is stored, for p from q on."""
    lead, column = len(ptr) - 1, rows[q]
    at = ptr[column] if column < lead else ptr[lead] + (column - lead) * tail - lead
    for p in range(q, len(rows)):
        wanted = rows[np.uintp(p)]
        while column < lead and row[np.uintp(at)] != wanted:
            at += 1
        places[np.uintp(p)] = at if column < lead else at + wanted


@compiled
def eliminate(ptr: Array, row: Array, tail: int, supernodes: Array, values: Array) -> None:
    """As `kernels.eliminate`, for the columns that follow its own."""
    for supernode in range(len(supernodes) - 1):
        start, stop = supernodes[supernode], supernodes[supernode + 1]
        width, rows = stop - start, row[ptr[start] : ptr[start + 1]]
        count, block = len(rows), _block(len(rows), WIDTH)
        _copy(ptr, start, stop, values, block, False)
        for c in range(width):
            if c % TILE == 0:
                for r in range(c, count, TILE):
                    subtract_tile(
                        (block, r * WIDTH + c, WIDTH, 1),
                        (block, r * WIDTH, WIDTH, 1),
                        (block, c * WIDTH, WIDTH, 1),
                        c,
                    )
            for r in range(c, count):
                for k in range(c - c % TILE, c):
                    subtract(block, r * WIDTH + c, block, r * WIDTH + k, block, c * WIDTH + k)
                if r == c:
                    root(block, c * WIDTH + c)
                else:
                    divide(block, r * WIDTH + c, block, c * WIDTH + c)
        _copy(ptr, start, stop, values, block, True)

        strip, places = _block(count, TILE), np.empty(count, np.int64)
        for first in range(width, count, TILE):
            strip[first * TILE :] = 0
            for r in range(first, count, TILE):
                subtract_tile(
                    (strip, r * TILE, TILE, 1),
                    (block, r * WIDTH, WIDTH, 1),
                    (block, first * WIDTH, WIDTH, 1),
                    width,
                )
            for q in range(first, min(first + TILE, count)):
                _find(ptr, row, tail, rows, q, places)
                for p in range(q, count):
                    entry, cell = np.uintp(places[p]), np.uintp(p * TILE + q - first)
                    for k in range(values.shape[1]):
                        values[entry, k] += strip[cell, k]


@compiled
def invert(
    ptr: Array, row: Array, tail: int, supernodes: Array, values: Array, inverse: Array
) -> None:
    """As `kernels.invert`, for the columns that follow its own."""
    for supernode in range(len(supernodes) - 2, -1, -1):
        start, stop = supernodes[supernode], supernodes[supernode + 1]
        width, rows = stop - start, row[ptr[start] : ptr[start + 1]]
        count = len(rows)
        block, out, strip = _block(count, WIDTH), _block(count, WIDTH), _block(count, TILE)
        _copy(ptr, start, stop, values, block, False)
        _copy(ptr, start, stop, inverse, out, False)
        places = np.empty(count, np.int64)
        for first in range(width, count, TILE):
            strip[first * TILE : (first + TILE) * TILE] = 0
            for q in range(first, min(first + TILE, count)):
                _find(ptr, row, tail, rows, q, places)
                for p in range(q, count):
                    stored, cell = np.uintp(places[p]), np.uintp(p * TILE + q - first)
                    for k in range(values.shape[1]):
                        strip[cell, k] = inverse[stored, k]
                    if p < first + TILE:
                        strip[q * TILE + p - first] = strip[cell]
            for c in range(0, width, TILE):
                below = (block, first * WIDTH + c, 1, WIDTH)
                across = (strip, first * TILE, 1, TILE)
                subtract_tile((out, first * WIDTH + c, WIDTH, 1), across, below, count - first)
                for r in range(first + TILE, count, TILE):
                    down = (strip, r * TILE, TILE, 1)
                    subtract_tile((out, r * WIDTH + c, WIDTH, 1), down, below, TILE)

        for j in range(width - 1, -1, -1):
            pivot = j * WIDTH + j
            for r in range(j + 1, count):
                entry = r * WIDTH + j
                divide(out, entry, block, pivot)
                subtract(out, pivot, block, entry, out, entry)
                for c in range(j):
                    subtract(out, r * WIDTH + c, out, entry, block, j * WIDTH + c)
                    subtract(out, j * WIDTH + c, out, entry, block, r * WIDTH + c)
            divide(out, pivot, block, pivot)
            for c in range(j):
                subtract(out, j * WIDTH + c, out, pivot, block, j * WIDTH + c)
        _copy(ptr, start, stop, inverse, out, True)
