"""Models that must be refused, each with a message that names the cause."""

import numpy as np
import pymc as pm
import pytensor.graph
import pytensor.tensor as pt
import pytest
from checks import assert_closed_form
from oracles.dense import noise

import pymc_exact as pe

X, Y, WIDE = noise(5), noise(5, seed=1), noise(40)
NAN = np.where(np.arange(5) == 2, np.nan, X)
Invalid, Unsupported = pe.InvalidModelError, pe.UnsupportedModelError


class Identity(pytensor.graph.Op):
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0].copy()


def read(mean, sigma=1.0, y=Y, **options):
    return pm.Normal("y", mean, sigma, observed=y, **options)


def wide(**options):
    return pm.Normal("w", shape=40, **options)


def tied(link, **options):
    """Forty unknowns, each of which enters every reading."""
    return read(noise(40, 40) @ link(wide(**options)), y=WIDE)


def log_uniform_scale(rows):
    tau = pm.HalfFlat("tau")
    pm.Potential("reciprocal", -pt.log(tau))
    read(pm.Normal("u", 0, tau, shape=rows), y=3 * noise(rows))


def minibatch():
    x, y = pm.Minibatch(WIDE, WIDE, batch_size=5)
    read(pm.Normal("b") * x, y=y, total_size=40)


CASES = {
    "nothing unknown": (lambda: read(0), Invalid, "no unknowns"),
    "NaN predictor": (lambda: read(pm.Normal("b") * NAN), Invalid, "'y'.*NaN"),
    "NaN container": (
        lambda: read(pm.Normal("b") * pm.Data("x", X / (X > 0))),
        Invalid,
        "pm.Data 'x'",
    ),
    "NaN with a scale": (
        lambda: read(pm.Normal("b"), pt.exp(pm.Normal("s") * NAN)),
        Invalid,
        "'y'.*NaN",
    ),
    "NaN response": (
        lambda: pm.Normal("z", pm.Normal("b"), observed=pt.as_tensor(NAN)),
        Invalid,
        "declare them missing",
    ),
    "negative scale": (lambda: read(pm.Normal("b"), X), Invalid, "'y'.*positive"),
    "zero scale": (lambda: pm.Normal("b", 0, [1, 0]), Invalid, "'b'.*positive"),
    "bad hyperprior": (lambda: read(0, pm.HalfNormal("s", pm.Data("d", -1.0))), Invalid, "'s'"),
    "indefinite": (
        lambda: pm.MvNormal("v", cov=np.array([[1, 2], [2, 1.0]])),
        Invalid,
        "'v'.*positive definite",
    ),
    "upper factor": (
        lambda: pm.MvNormal("v", chol=pm.HalfNormal("s") * np.ones((2, 2))),
        Invalid,
        "triangular",
    ),
    "upper factor in a container": (
        lambda: pm.MvNormal("v", chol=pm.Data("d", np.ones((2, 2)) + np.eye(2)), lower=False),
        Invalid,
        "triangular",
    ),
    "column response": (
        lambda: read(pm.Normal("b") * X, y=Y[:, None]),
        Invalid,
        r"'y'.*\(5, 1\).*\(5,\)",
    ),
    "column container": (
        lambda: read(pm.Normal("b") * X, y=pm.Data("d", Y[:, None])),
        Invalid,
        r"\(5, 1\).*\(5,\)",
    ),
    "index out of range": (
        lambda: read(pm.Normal("b", shape=3)[pm.Data("i", np.arange(5))]),
        Invalid,
        "'y'.*bounds",
    ),
    "stray draw": (
        lambda: read(pm.Normal("b") + pm.Normal.dist()),
        Invalid,
        "'y'.*not part of the model",
    ),
    "flat and unseen": (
        lambda: read(pm.Normal("a") + pm.Flat("b", shape=6)[:5]),
        Invalid,
        "improper.*'b'",
    ),
    "flat and collinear": (
        lambda: read(pm.Flat("a") + pm.Flat("b"), pm.HalfNormal("s")),
        Invalid,
        "improper",
    ),
    "convex": (lambda: pm.Potential("bowl", pm.Normal("b") ** 2), Invalid, "improper.*'bowl'"),
    "exact fit": (
        lambda: read(pm.Normal("b") * X, pm.HalfNormal("s"), y=2 * X),
        Invalid,
        "improper.*'s'",
    ),
    "constant response": (
        lambda: read(pm.Normal("b"), pm.HalfNormal("s"), y=0 * X),
        Invalid,
        "improper.*'s'",
    ),
    "flat scale": (lambda: read(pm.Flat("b"), pm.HalfFlat("s"), y=Y[:2]), Invalid, "improper.*'s'"),
    "unused flat scale": (
        lambda: (pm.HalfFlat("s"), read(pm.Normal("b"))),
        Invalid,
        "improper.*'s'",
    ),
    "mass at zero": (lambda: log_uniform_scale(8), Invalid, "improper.*'tau'"),
    "distant mass at zero": (lambda: log_uniform_scale(300), Invalid, "improper.*'tau'"),
    "nonlinear": (
        lambda: tied(pt.exp),
        Unsupported,
        "'w'.*exp in the mean of 'y'.*pm.sample",
    ),
    "unknown Op": (lambda: read(Identity()(wide()), y=WIDE), Unsupported, "'w'.*Identity"),
    "transform": (
        lambda: tied(lambda w: w, transform=pm.distributions.transforms.log),
        Unsupported,
        "'w'.*log transform",
    ),
    "Poisson": (
        lambda: pm.Poisson("y", pt.exp(wide().cumsum()), observed=np.arange(40)),
        Unsupported,
        "Poisson likelihood of 'y'",
    ),
    "minibatch": (minibatch, Unsupported, "'y'.*Minibatch"),
    "endless support": (lambda: read(pm.Poisson("k", 3)), Unsupported, "'k'.*finite"),
    "too many states": (
        lambda: read(noise(5, 30) @ pm.Bernoulli("k", 0.5, shape=30)),
        Unsupported,
        "'k'.*too many",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_refusal(name):
    declare, kind, message = CASES[name]
    with pm.Model():
        declare()
        with pytest.raises(kind, match=message):
            pe.solve()


def test_detect_reports_and_does_not_raise():
    with pm.Model():
        read(noise(40, 40) @ pt.exp(wide()) + pm.Normal("a"), y=WIDE)
        structure = pe.detect()
    assert structure.method is None
    assert structure.gaussian == ("a",)
    assert [obstacle.variable for obstacle in structure.obstacles] == ["w"]
    assert "it enters exp in the mean of 'y'" in repr(structure)


def test_an_accepted_broadcast_is_solved_as_declared_with_a_warning():
    with pm.Model() as model:
        read(pm.Normal("b") * X, y=Y[:, None], shape=(5, 5))
    with pytest.warns(pe.BroadcastWarning, match="counted 5 times"):
        assert_closed_form(model)


def test_an_improper_prior_has_no_evidence():
    with pm.Model():
        read(pm.Flat("level"))
        with pytest.raises(pe.SolveError, match="'level' is improper"):
            pe.solve().log_evidence()


def test_arrays_past_the_limit_are_refused_before_they_are_made():
    with pm.Model():
        pm.Normal("x", shape=200_000)
        posterior = pe.solve()
    with pytest.raises(Unsupported, match=r"GiB.*var_names"):
        posterior.sample()
    with pytest.raises(Unsupported, match=r"GiB.*var_names"):
        posterior.cov()
