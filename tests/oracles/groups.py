"""Groups that are independent given two shared scalars, integrated on plain nested grids."""

import numpy as np
from scipy import special


class Nested:
    """`own(θ)` gives each group's log density on a common grid of its scalar: (groups, grid)."""

    def __init__(self, axes, log_prior, own, grid):
        self.theta = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
        self.grid, tables = grid, np.array([own(*theta) for theta in self.theta])
        self.each = special.logsumexp(tables, axis=2) + np.log(grid[1] - grid[0])
        log = self.each.sum(axis=1) + log_prior(*self.theta.T)
        self.log_evidence = special.logsumexp(log) + sum(np.log(axis[1] - axis[0]) for axis in axes)
        self.weight, self.local = special.softmax(log), special.softmax(tables, axis=2)

    def moments(self, values, variances=0.0):
        """Of something with these means and variances at (θ, groups, grid)."""
        joint = self.weight[:, None, None] * self.local
        mean = (joint * values).sum(axis=(0, 2))
        return mean, np.sqrt((joint * (variances + (values - mean[:, None]) ** 2)).sum(axis=(0, 2)))

    def shared(self, values):
        mean = self.weight @ values
        return mean, np.sqrt(self.weight @ (values - mean) ** 2)

    def cdf(self, points):
        """Of each group's own scalar, at its own point."""
        mass = np.tensordot(self.weight, self.local, 1)
        return np.array(
            [np.interp(x, self.grid, m.cumsum() - m / 2) for x, m in zip(points, mass, strict=True)]
        )
