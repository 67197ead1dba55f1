"""Each way of factoring rows, against dense algebra."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from pymc_exact.errors import UnsupportedModelError
from pymc_exact.gaussian import dual
from pymc_exact.gaussian.rows import Rows
from pymc_exact.gaussian.sparse.ordering import Pattern
from pymc_exact.gaussian.system import System

KINDS = {
    "dense": (12, 40, 1.0, System),
    "sparse": (200, 300, 0.012, System),
    "by QR": (200, 300, 0.012, lambda *given: System(*given).by_qr()),
    "blocks apart": (60, 80, 0.03, lambda *given: System(*given, apart=True)),
    "dual": (700, 15, 1.0, dual.system),
}


@pytest.mark.parametrize("kind", KINDS)
def test_mean_variances_and_mass(kind):
    size, count, filled, build = KINDS[kind]
    rng, plain = np.random.default_rng(0), np.zeros(size + 1, int)
    design = rng.normal(size=(count, size + 1)) * (rng.random((count, size + 1)) < filled)
    design[:, 0] = rng.normal(size=count)
    data = Rows(scipy.sparse.csr_array(design), plain, np.arange(size + 1), np.array([1]))
    prior = Rows(
        scipy.sparse.eye_array(size, format="csr"), plain[1:], np.arange(1, size + 1), np.array([2])
    )
    table, every = np.vstack([np.ones(3), rng.lognormal(size=(2, 3))]), np.arange(1, size + 1)
    found = build([data.compressed(), prior], size + 1).condition(table, 1e-9)
    for node, (_, weight, shrinkage) in enumerate(table.T):
        a, b = design[:, 1:], -design[:, 0]
        precision = weight * a.T @ a + shrinkage * np.eye(size)
        mean = np.linalg.solve(precision, weight * a.T @ b)
        squares = weight * np.sum((a @ mean - b) ** 2) + shrinkage * mean @ mean
        assert_allclose(found.mean()[1:, node], mean, atol=1e-9)
        assert_allclose(
            found.covariances(every, every)[:, node], np.linalg.inv(precision).diagonal()
        )
        assert_allclose(
            found.log_mass[node], -(squares + np.linalg.slogdet(precision / (2 * np.pi))[1]) / 2
        )


def test_a_design_that_would_fill_in_is_refused_before_it_is_ordered():
    ends = np.random.default_rng(0).integers(1, 50_000, (2, 400_000))
    with pytest.raises(UnsupportedModelError, match="linked unknowns"):
        Pattern.covering(100_000, ends[0], ends[1] + 50_000)


def test_the_loops_run_with_nowhere_to_cache_them():
    script = "from pymc_exact.gaussian.sparse import cholesky as c; import numpy as np; "
    script += "print(c.normals(np.random.default_rng(0), (2, 3), 1e9).shape)"
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | nowhere, capture_output=True, text=True
    )
    assert done.stdout.strip() == "(2, 3)", done.stderr
