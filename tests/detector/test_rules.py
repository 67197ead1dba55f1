"""Every rule against PyTensor itself, on generated operands, dtypes, indices and graphs."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.sparse as sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pytensor.graph.traversal import applys_between
from pytensor.tensor import extra_ops, fft
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.shape import Shape_i, SpecifyShape
from pytensor.tensor.signal import convolve1d, convolve2d

import pymc_exact as pe
import pymc_exact.detector.graph as gr
from pymc_exact.detector.graph import elements
from pymc_exact.detector.rules import registry
from pymc_exact.detector.trace import Tracer

DTYPES = ["float64", "float32", "int64", "int8", "uint8", "bool", "complex128"]
SIDE = 4


def values(rng, dtype, shape=(SIDE, SIDE)):
    kind = np.dtype(dtype).kind
    if kind in "iu":  # large enough to wrap in 8 bits
        return rng.integers(1 if kind == "u" else -120, 120, shape).astype(dtype)
    real = np.round(rng.normal(size=shape), 2) + 0.005
    return real > 0 if kind == "b" else (real + 1j * real.T if kind == "c" else real).astype(dtype)


def index(rng, length=SIDE):
    return rng.integers(-SIDE, SIDE, length)  # with repeats and negatives


def key(rng):
    mask, kinds = rng.random(SIDE) < 0.6, [slice(None, None, -2), slice(1, 3), 2]
    options = [(index(rng),), (index(rng), index(rng)), (slice(None), index(rng)), (mask,)]
    options += [(index(rng)[:, None], index(rng)), *((k,) for k in kinds), (kinds[1], -1)]
    return options[rng.integers(len(options))]


def written(x, y, rng):
    at = x[key(rng)]
    how = rng.integers(3)
    new = pt.broadcast_to(
        y.ravel()[pt.arange(at.size) % y.size].reshape(at.shape, ndim=at.ndim), at.shape
    )
    return at.set(new) if how == 0 else pt.inc_subtensor(at, new, ignore_duplicates=how == 1)


def steady(x):
    """Well conditioned and positive definite."""
    return pt.eye(SIDE) * 5 + (x + x.T) / (1 + abs(x).max()) / 2


def as_sparse(x):
    return sparse.csr_from_dense(x)


def scan(step, sequence, start):
    return pytensor.scan(step, [pt.tile(sequence, (10, 1))], [start], return_updates=False)


MATRIX = scipy.sparse.csr_matrix(np.tri(SIDE) * np.arange(SIDE))
SCALAR_OPS = [op for op in vars(ps).values() if isinstance(op, ps.ScalarOp) and 0 < abs(op.nin) < 4]

# Each takes two square matrices and a generator.
OPERATIONS = {
    "index": lambda x, y, rng: x[key(rng)],
    "write": written,
    "unknown index": lambda x, y, rng: x[y[0].astype("int64") % SIDE],
    "unknown mask": lambda x, y, rng: x[y > 0].set(y[0, 0]),
    "add under an unknown mask": lambda x, y, rng: x[y[0] > 0].inc(y[1]),
    "add at an unknown index": lambda x, y, rng: x[y[0].astype("int64") % 2].inc(y),
    "join": lambda x, y, rng: pt.concatenate([x, y], rng.integers(2)) * 2,
    "vector": lambda x, y, rng: pt.stack([x[0, 0], y[1, 1], x[2, 0]])[[0, 2]].cumsum(),
    "sum": lambda x, y, rng: x.sum([None, 0, 1][rng.integers(3)]) + y.sum(dtype=y.dtype),
    "extremes": lambda x, y, rng: x.max(0) - y.min(1) + x.any() + y.all(0),
    "minimum": lambda x, y, rng: pt.math.Min(axis=[0])(x),
    "products": lambda x, y, rng: x.prod(0) + y.cumprod(1),
    "cumsum": lambda x, y, rng: x.cumsum(rng.integers(2)),
    "dot": lambda x, y, rng: x @ y + pt.dot(x[0], y),
    "stacked dot": lambda x, y, rng: pt.stack([x, y]) @ (np.tri(SIDE) @ x),
    "shapes": lambda x, y, rng: (
        SpecifyShape()(x, SIDE, SIDE).T.reshape((2, -1))[:, None] * y.shape[0]
    ),
    "alloc": lambda x, y, rng: pt.alloc(x[0], 2, SIDE) + pt.empty((2, SIDE))[:].set(y[:2]),
    "split": lambda x, y, rng: pt.split(x, [1, 3], n_splits=2)[1],
    "diagonals": lambda x, y, rng: (
        pt.diagonal(x, 1).sum()
        + pt.fill_diagonal(x, y[0, 0])
        + pt.fill_diagonal_offset(y, x[0, 0], 1)
    ),
    "repeat": lambda x, y, rng: pt.repeat(x, [2, 0, 1, 3], axis=0),
    "permute": lambda x, y, rng: pt.permute_row_elements(x, rng.permutation(SIDE)),
    "join dims": lambda x, y, rng: pt.split_dims(pt.join_dims(x, 0, 2), (2, 8), 0),
    "contiguous": lambda x, y, rng: extra_ops.cpu_contiguous(x.T),
    "scalars": lambda x, y, rng: (
        pt.tensor_from_scalar(pt.scalar_from_tensor(x[0, 1]))
        + pt.shape_padleft(y).shape[1]
        + Shape_i(0)(x)
    ),
    "choose": lambda x, y, rng: pt.choose(index(rng) % 2, pt.stack([x[0], y[1]])),
    "ifelse": lambda x, y, rng: pytensor.ifelse(y[0, 0] > 0, x, x[::-1]),
    "softmax": lambda x, y, rng: (
        pt.log(pt.special.softmax(x / 50, axis=1)) + pt.logsumexp(y / 50, axis=0)
    ),
    "solve": lambda x, y, rng: pt.linalg.solve(
        steady(x), y, assume_a=rng.choice(["gen", "sym", "pos"])
    ),
    "triangular": lambda x, y, rng: pt.linalg.solve_triangular(
        steady(x), y[0], lower=rng.random() < 0.5, unit_diagonal=rng.random() < 0.5
    ),
    "cholesky": lambda x, y, rng: pt.linalg.cho_solve(
        (pt.linalg.cholesky(steady(x), lower=False), False), y
    ),
    "inverse": lambda x, y, rng: pt.linalg.inv(steady(x)) * pt.linalg.det(steady(y)),
    "tensorsolve": lambda x, y, rng: pt.linalg.tensorsolve(steady(x), y[0] * 1.0),
    "lstsq": lambda x, y, rng: pt.linalg.lstsq(np.tri(SIDE)[:, :3], y * 1.0, 1e-12)[0],
    "sylvester": lambda x, y, rng: pt.linalg.solve_sylvester(np.tri(SIDE), np.eye(SIDE), y * 1.0),
    "block diagonal": lambda x, y, rng: pt.linalg.block_diag(x, y),
    "convolve": lambda x, y, rng: (
        convolve1d(x, y[0, :2], mode=rng.choice(["full", "valid"])).sum() + convolve2d(x, y[:2, :2])
    ),
    "fft": lambda x, y, rng: fft.irfft(fft.rfft(x * 1.0) * 2),
    "scan": lambda x, y, rng: scan(
        lambda e, s: s[index(rng)] / 2 + e, x * 1.0, y[0].astype("float64")
    ),
    "scan that sets": lambda x, y, rng: scan(
        lambda e, s: s[index(rng)].set(s / 3) + e, x * 1.0, y[0].astype("float64")
    ),
    "sparse products": lambda x, y, rng: (
        sparse.structured_dot(MATRIX, x)
        + sparse.dot(y, MATRIX)
        + sparse.true_dot(as_sparse(x), y).toarray()
    ),
    "sparse arithmetic": lambda x, y, rng: (
        sparse.sp_sum(
            as_sparse(x) * as_sparse(y) + as_sparse(x) * y + sparse.mul_s_v(as_sparse(x), y[0]), 0
        )
        + (as_sparse(x) + y)
    ),
    "sparse moves": lambda x, y, rng: (
        sparse.vstack(
            [
                sparse.hstack([as_sparse(x).T, sparse.remove0(as_sparse(y))], "csr")[1:, :4],
                as_sparse(x)[[0, 0]],
            ],
            "csr",
        ).toarray()
        + sparse.diag(sparse.csc_from_dense(x))
        + as_sparse(x)[[0, 1], [1, 1]].sum()
        + as_sparse(y)[1, 2]
    ),
    "sparse scaling": lambda x, y, rng: (
        sparse.row_scale(sparse.col_scale(sparse.csc_from_dense(x), y[0]), y[1]).toarray()
        + sparse.basic.RowScaleCSC()(sparse.csc_from_dense(x), y[2]).toarray()
    ),
    "sparse repeats": lambda x, y, rng: sparse.CSR(
        x[0], *(np.int32(a) for a in (index(rng) % 2, [0, 3, 4], [2, 2]))
    ).toarray(),
}


def compare(build, dtypes, rng, constant=None):
    """Whether PyTensor can run the graph. If so, we give its values."""
    inputs = [pt.tensor(dtype=dtype, shape=(SIDE, SIDE)) for dtype in dtypes]
    given = [values(rng, dtype) for dtype in dtypes]
    try:
        output = build(*inputs)
        function = pytensor.function(
            inputs, output, mode=pytensor.Mode("py", None), on_unused_input="ignore"
        )
        expected = function(*given)
    except Exception:
        return False
    given = [a.astype(float) if a.dtype.kind == "f" else a for a in given]
    tracer = Tracer({})
    for k, var in enumerate(inputs):
        tracer.known[var] = given[k] if k == constant else gr.variable(str(k), (SIDE, SIDE), 2 << k)
    try:
        program = gr.Program([tracer(output)])
    except NotImplementedError:  # a refusal
        return output.dtype != "float64" or set(dtypes) != {"float64"}
    found = program({str(k): np.stack([a, a]) for k, a in enumerate(given)}, 2)[0][1]
    steps = [
        var.dtype
        for node in applys_between(inputs, [output])
        for var in node.outputs
        if hasattr(var, "dtype")
    ]
    single = bool({"float32", "float16", "complex64"} & {*steps, *dtypes})
    assert (found.dtype.kind == "f") == (expected.dtype.kind == "f"), (dtypes, found.dtype)
    finite = np.isfinite(expected) & (np.abs(expected) < 1e30)
    scale = np.abs(expected[finite] * 1.0).max(initial=1e-3) * (5e-3 if single else 1e-9)
    assert_allclose(found[finite] * 1.0, expected[finite] * 1.0, atol=scale, err_msg=str(dtypes))
    assert np.isnan(found[np.isnan(expected)] * 1.0).all() or single
    return True


def cases(rng, arity):
    yield from (([dtype] * arity, None) for dtype in DTYPES)
    yield from ((list(rng.choice(DTYPES, arity)), k % 3) for k in range(9 * (arity > 1)))
    yield from ((["float64"] * arity, k % 3) for k in range(6 * (arity > 1)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    rng = np.random.default_rng(list(name.encode()))
    ran = [
        compare(lambda x, y: OPERATIONS[name](x, y, rng), *case[:1], rng, case[1])
        for case in cases(rng, 2)
    ]
    assert sum(ran) >= 6


@pytest.mark.filterwarnings("ignore")
def test_every_scalar_operation():
    rng, ran = np.random.default_rng(0), 0
    for op in SCALAR_OPS:
        arity = op.nin if op.nin > 0 else 2
        for dtypes, constant in cases(rng, arity):
            if isinstance(op, ps.PolyGamma) and "uint8" in dtypes:
                continue  # SciPy's own arithmetic wraps
            try:
                ran += compare(pt.elemwise.Elemwise(op), dtypes, rng, constant)
            except AssertionError as error:
                raise AssertionError(f"{op}: {error}") from None
    assert ran > 5 * len(SCALAR_OPS)


def test_no_rule_is_left_out():
    rng, x = np.random.default_rng(0), pt.matrix(shape=(SIDE, SIDE))
    outputs = [build(x, x * 2, rng) for build in OPERATIONS.values() for _ in range(6)]
    ops = [node.op for node in applys_between([x], outputs)]
    ops = [op.core_op if isinstance(op, Blockwise) else op for op in ops]
    ops += [
        node.op
        for op in ops
        if hasattr(op, "inner_outputs")
        for node in applys_between([], op.inner_outputs)
    ]
    met = {type(getattr(op, "core_op", op)) for op in ops}
    assert not [str(kind) for kind in registry.RULES.keys() - met if "pytensor" in kind.__module__]


def random_graph(rng):
    """A few operations in a row, as an expression in one flat input."""
    flat = pt.vector(shape=(2 * SIDE**2,))
    pool = [flat.reshape((2, SIDE, SIDE))[k] for k in range(2)]
    names = [k for k in OPERATIONS if "unknown" not in k and "sparse" not in k and "scan" not in k]
    for name in rng.choice(names, 3):
        result = OPERATIONS[name](*(pool[k] for k in rng.choice(len(pool), 2)), rng).ravel()
        pool.append(
            pt.specify_shape(
                pt.tanh(result[np.arange(SIDE**2) % result.size]).reshape((SIDE, SIDE)),
                (SIDE, SIDE),
            )
        )
    tracer = Tracer({})
    tracer.known[flat] = gr.variable("", flat.type.shape, 2, gr.COORDINATES)
    return flat, pool[-1], tracer(pool[-1]), tracer.known[flat]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(40))
def test_generated_graphs_and_their_elements(seed):
    rng = np.random.default_rng(seed)
    flat, output, value, vector = random_graph(rng)
    point = rng.normal(size=flat.type.shape)
    moved = point + np.eye(len(point)) * 0.37
    found = gr.Program([value])({"": np.vstack([point, moved])}, 1 + len(point))[0].reshape(
        1 + len(point), -1
    )
    assert_allclose(
        found[0],
        pytensor.function([flat], output, mode=pytensor.Mode("py", None))(point).ravel(),
        atol=1e-9,
    )

    # An element moves only with the inputs that it is proven to depend on.
    (lists,) = elements.dependence([value], 100)
    for element, own in enumerate(np.broadcast_to(lists, (value.size, lists.shape[1]))):
        assert set(np.flatnonzero(np.abs(found[1:, element] - found[0, element]) > 1e-12)) <= set(
            own
        )
    at = np.unique(rng.integers(value.size, size=3))
    some = elements.selected([(value, at)], lambda positions: gr.gather([vector], positions))
    assert_allclose(gr.Program(some)({"": point[None]}, 1)[0][0], found[0, at], atol=1e-12)


@pytest.mark.parametrize("through", [pt.flip, lambda x: pt.linalg.solve(np.tri(3), x)])
def test_a_misread_operation_is_refused(through, monkeypatch):
    with pm.Model() as model:
        pm.Normal("y", through(pm.Normal("x", shape=3)), 1, observed=[1.0, 2.0, 3.0])
    pe.solve(model)
    for kind in (pt.subtensor.Subtensor, pt.linalg.solvers.general.Solve):
        monkeypatch.setitem(
            registry.RULES, kind, lambda node, *operands: next(filter(gr.symbolic, operands))
        )
    with pytest.raises(pe.UnsupportedModelError, match="'y' is not read as PyTensor"):
        pe.solve(model)
