"""Whether a hierarchy among the hyperparameters is better integrated as it was declared.

Non-centred axes remove the funnel in which a scale and its children shrink together. But
where the data pin the children down, these axes make a thin curved ridge of their own.
"""

import numpy as np

from pymc_exact.quadrature.newton import Mode
from pymc_exact.quadrature.types import LogDensity

_NEGLIGIBLE = 12.0  # nats
_WIDENINGS = np.array([0.25, 0.5, 1, 2, 4])


def is_closed(density: LogDensity, mode: Mode, children: slice) -> bool:
    """Whether the data pin down some non-centred axes, and leave no mass in their funnel."""
    whitened = np.linalg.inv(mode.root)[:, children]
    shrinkage = np.linalg.slogdet(whitened.T @ whitened)[1] / 2
    if shrinkage < 0.5 * whitened.shape[1]:
        return False
    neck = mode.centre.copy()
    neck[children] = 0
    # Other scales, such as the noise, may widen to take up what the children explained.
    steps = np.eye(density.dimension)[density.logarithmic][:, None] * _WIDENINGS[:, None]
    height = density(neck[None])[0]
    height += (density(neck + steps).max(axis=1, initial=height) - height).sum()
    return bool(height < mode.value - shrinkage - _NEGLIGIBLE)
