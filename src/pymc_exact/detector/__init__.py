"""The reader of PyMC models: a model in; its structure, a plan and its quantities out.

The rest of the library uses only the names below, and none of them hands it a graph to walk.
"""

from pymc_exact.detector.analysis.diagnosis import (
    lost_digits,
    nowhere_finite,
    require_digits,
    require_finite_data,
)
from pymc_exact.detector.compiled import CompiledModel, take_snapshot
from pymc_exact.detector.distributions.responses import Sampler
from pymc_exact.detector.frontends import as_reported, pymc_model
from pymc_exact.detector.lowering.plan import Choices, Plan
from pymc_exact.detector.lowering.readouts import (
    Located,
    Quantity,
    fixed_rows,
    is_heavy_ratio,
    locate,
    some_of,
)
from pymc_exact.detector.queries.batches import Compressed, Compressor, merge, updated
from pymc_exact.detector.queries.continuation import predicted
from pymc_exact.detector.queries.evaluation import Evaluator
from pymc_exact.detector.queries.fingerprints import MismatchError, Record, record, restored
from pymc_exact.detector.queries.holdouts import Observations, summed
from pymc_exact.detector.queries.linear_rule import linear_rule
from pymc_exact.detector.queries.origins import Origins
from pymc_exact.detector.snapshot import Dimensions, Snapshot
from pymc_exact.detector.structure import Structure

__all__ = [
    "Choices",
    "CompiledModel",
    "Compressed",
    "Compressor",
    "Dimensions",
    "Evaluator",
    "Located",
    "MismatchError",
    "Observations",
    "Origins",
    "Plan",
    "Quantity",
    "Record",
    "Sampler",
    "Snapshot",
    "Structure",
    "as_reported",
    "fixed_rows",
    "is_heavy_ratio",
    "linear_rule",
    "locate",
    "lost_digits",
    "merge",
    "nowhere_finite",
    "predicted",
    "pymc_model",
    "record",
    "require_digits",
    "require_finite_data",
    "restored",
    "some_of",
    "summed",
    "take_snapshot",
    "updated",
]
