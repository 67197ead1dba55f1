"""How long Sobol sequences should be, and when to give up on a tolerance.

Times are worked out from counts of operations and not from a clock, so that a model is solved
or refused alike on every machine.
"""

import numpy as np

from pymc_exact.quadrature.qmc import REFITS
from pymc_exact.quadrature.types import REPLICATES, LogDensity

_SHORTEST = 2**7  # points in each sequence
_MOST_NODES = 2**22
_MOST_NUMBERS = 2**27  # in all the nodes of a rule
_SECONDS = 120.0  # that a rule may be projected to take; it is given up at four times that
_PATIENCE = 4.0  # seconds, after which the projection is believed


def lengths(density: LogDensity) -> list[int]:
    """All that a sequence may have."""
    longest = _length(density, 4 * _SECONDS, 1)
    return [_SHORTEST << k for k in range((longest // _SHORTEST).bit_length())]


def _length(density: LogDensity, seconds: float, share: float) -> int:
    """Of sequences that take about so long, within a share of the most nodes."""
    width = density.dimension + (density.inner.axes[1] if density.inner else 0)
    most = int(share * min(_MOST_NODES, _MOST_NUMBERS / width) / density.repeats)
    return density.sampled(seconds, min(most, int(share * 2**16)), most) // REPLICATES


class Budget:
    """Follows one integral's error as its sequences grow."""

    def __init__(self, density: LogDensity) -> None:
        self._longest = _length(density, _SECONDS, 1 / 2)
        self._patience = _length(density, _PATIENCE, 1 / 16)
        self._projections = list[float]()
        # Scales that compete lie on thin curved ridges. A short rule may not meet their mass at
        # all, and then its sequences agree with each other on too small a variance.
        self.least = 0.0 if density.inner else min(2 * REFITS[1], self._patience / 2)
        """The shortest length that is worth trying next."""

    def within_reach(self, length: float, excess: float) -> bool:
        """Whether to go on, after an error of `excess` tolerances at some length."""
        # The error falls at least as 1/√length, and at best as 1/length.
        self._projections.append(length * excess**2)
        self.least = min(length * excess / 2, 4 * length, self._longest / 2)
        believed = length >= max(self._patience, 2 * REFITS[0]) or not np.isfinite(excess)
        return not believed or min(self._projections[-3:]) < self._longest + 3 * length

    @property
    def projected(self) -> float:
        """The length that will probably be needed."""
        return min(self._projections[-2:])
