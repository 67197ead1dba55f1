"""How each PyTensor Op is translated into primitives.

A rule takes the node and its operands' values, and returns the output value or a list of
them. An Op without a rule is evaluated as a black box, and is linear in nothing. So is an
Op at a dtype, or with flags, that its rule does not cover.
"""

from pymc_exact.detector.rules import elementwise, linalg, sparse, tensor  # noqa: F401
from pymc_exact.detector.rules.registry import linear_in, moves, rule

__all__ = ["linear_in", "moves", "rule"]
