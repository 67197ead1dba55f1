"""Coordinates that follow a curved ridge.

When the data determine only a sum of variances, the posterior of their logs is a thin L.
Measured along the direction of overall scale, from the top, it is nearly Gaussian.
"""

import numpy as np
import scipy.linalg
import scipy.ndimage

from pymc_exact.quadrature.grids import mesh
from pymc_exact.quadrature.profiles import Basin
from pymc_exact.quadrature.types import Nodes, log_sum
from pymc_exact.utils.arrays import Array

_RATE = 0.2


class Ridge:
    """u = centre + plane @ s(z') + across · (top(z') + width(z')·s(z_last)).

    The top and width are splines. Any would do, since the Jacobian is exact for all.
    """

    def __init__(self, basin: Basin, rough: Nodes) -> None:
        """`rough` is a first attempt, which shows where the mass lies."""
        self.basin, self.centre = basin, basin.mode.centre
        logarithmic, size = basin.density.logarithmic, basin.density.dimension
        weight = np.sqrt(rough.weight)  # flattened, to give the ridge's arms a say
        covariance = np.cov(rough.u.T, aweights=weight)
        units = np.where(logarithmic, 1, np.sqrt(covariance.diagonal()))
        covariance /= np.outer(units, units)
        thin = np.linalg.eigh(covariance)[1][:, 0]
        least = logarithmic * np.abs(thin).max() / 2
        across = np.copysign(np.maximum(np.abs(thin), least), thin)
        plane = scipy.linalg.null_space(across[None])
        variances, axes = np.linalg.eigh(plane.T @ covariance @ plane)
        plane = plane @ axes * np.minimum(np.sqrt(variances / 2), 0.8)
        self.plane, self.across = units[:, None] * plane, units * across
        basis = np.column_stack([self.plane, self.across])
        self.log_volume = np.linalg.slogdet(basis)[1]

        spread = np.linalg.solve(basis, (rough.u[~rough.boundary] - self.centre).T)[:-1]
        self.reach = np.arcsinh(_RATE * 2.2 * np.abs(spread).max(axis=1)) / _RATE
        self.knots = 97 if size == 2 else 33
        z = mesh([np.linspace(-r, r, self.knots) for r in self.reach])
        tables = self._find_top(self._base(z.reshape(-1, size - 1)))
        self.splines = [
            scipy.ndimage.spline_filter(table.reshape(z.shape[:-1]), mode="nearest")
            for table in tables
        ]

    def _base(self, z: Array) -> Array:
        return self.centre + np.sinh(_RATE * z) / _RATE @ self.plane.T

    def _find_top(self, base: Array) -> tuple[Array, Array]:
        """Newton's method across the ridge from each point: its top and log width."""
        typical = 1 / self.basin.mode.distance((self.centre + self.across)[None])[0]
        top, width = np.zeros(len(base)), np.full(len(base), typical)
        at, offsets = np.arange(len(base)), np.array([-0.03, 0, 0.03])
        for _ in range(60):
            u = base[at, None] + (top[at, None] + offsets)[..., None] * self.across
            heights = log_sum(self.basin.by_state(u.reshape(-1, base.shape[1])), 1)
            low, middle, high = np.nan_to_num(heights, neginf=-1e100).reshape(-1, 3).T
            curvature = np.maximum((2 * middle - low - high) / 0.03**2, 0.25)
            step = ((high - low) / 0.06 / curvature).clip(-1.5, 1.5)
            steep = np.abs(step) > 0.3  # on an exponential flank, Newton steps fall short
            top[at] += step * np.where(steep & (curvature * step**2 > 1e4), 2, 1) * 0.95
            width[at] = curvature**-0.5
            if not (at := at[np.abs(step) > np.maximum(0.05 * width[at], 1e-6)]).size:
                break
        return top, np.log(width.clip(typical / 8, 8 * typical))

    def _lookup(self, z: Array) -> list[Array]:
        cells = np.moveaxis((z[..., :-1] / self.reach + 1) * (self.knots - 1) / 2, -1, 0)
        return [
            scipy.ndimage.map_coordinates(spline, cells, mode="nearest", prefilter=False)
            for spline in self.splines
        ]

    def __call__(self, z: Array) -> Array:
        top, log_width = self._lookup(z)
        offset = top + np.exp(log_width) * np.sinh(_RATE * z[..., -1]) / _RATE
        return self._base(z[..., :-1]) + offset[..., None] * self.across

    def log_jacobian(self, z: Array) -> Array:
        return np.log(np.cosh(_RATE * z)).sum(axis=-1) + self._lookup(z)[1] + self.log_volume
