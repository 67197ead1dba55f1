"""The compiled exponentials, against NumPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymc_exact.utils import exponentials

EDGES = [0, 709.78, 709.79, -708.4, -745.1, -745.2, 1e300, -1e300, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(exponentials.exp, np.exp), (exponentials.softplus, lambda x: np.logaddexp(0, x))],
)
def test_to_the_last_few_bits_over_the_whole_range(ours, theirs):
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=200_000) * np.geomspace(1e-18, 2e3, 200_000), EDGES)
    with np.errstate(all="ignore"):
        assert_allclose(ours(x), theirs(x), rtol=1e-15, atol=1e-323)
    strided = np.arange(-12, 12).reshape(4, 6).T[::2]
    assert_allclose(ours(strided), theirs(strided), rtol=1e-15)
