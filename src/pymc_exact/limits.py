"""The documented limits, and the refusal of an array that is past them."""

from pymc_exact.errors import UnsupportedModelError

MAX_HYPERPARAMETERS = 32
"""Continuous scalars that are integrated together, in one independent part of a model."""
MAX_COEFFICIENTS = 300
"""Scalars that enter linearly under a prior that is not Normal, besides those."""
MAX_LOCAL = 3
"""Scalars that are not Gaussian, in one copy of a plate."""
MAX_DISCRETE_STATES = 2**16
MAX_LOCAL_STATES = 64
MAX_ARRAY_BYTES = 4 * 2**30


def require_room(numbers: float, what: str, remedy: str) -> None:
    """Refuse, before it is allocated, an array of this many 8-byte numbers."""
    if 8 * numbers > MAX_ARRAY_BYTES:
        raise UnsupportedModelError(
            f"{what} would need {8 * numbers / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_ARRAY_BYTES / 2**30:g} GiB. {remedy}"
        )
