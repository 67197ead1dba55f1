"""One-dimensional densities near a known peak, by their logs at a few knots."""

import numpy as np

from pymc_exact.utils.arrays import Array

KNOTS = 1.1 * np.sinh(np.linspace(-4, 4, 25))[:, None]
"""In sds from the peak: close together there, and reaching 30 on either side."""

_DEEPEST = 500.0  # nats


def draw(heights: Array, uniform: Array) -> tuple[Array, Array]:
    """A draw from each density whose log joins heights (knots, densities); and that log there."""
    heights = (heights - heights.max(axis=0)).clip(-_DEEPEST)
    rises, widths, density = np.diff(heights, axis=0), np.diff(KNOTS, axis=0), np.exp(heights)
    rises[np.abs(rises) < 1e-9] = 1e-9
    masses = widths * density[:-1] * np.expm1(rises) / rises
    running, nodes = masses.cumsum(axis=0), np.arange(len(uniform))
    target = uniform * running[-1]
    cell = (running[:-1] < target).sum(axis=0)
    rise, left = rises[cell, nodes], (running[cell, nodes] - target) / masses[cell, nodes]
    climbed = np.log(left + (1 - left) * np.exp(rise))
    drawn = KNOTS[cell, 0] + widths[cell, 0] * climbed / rise
    return drawn, heights[cell, nodes] + climbed - np.log(running[-1])
