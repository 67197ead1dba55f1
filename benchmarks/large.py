"""Large models and awkward spellings. Each takes a size, of which 1 is the full one."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy.sparse
import workloads


def ten_million_rows(size):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((int(1e7 * size), 20))
    with pm.Model() as model:
        mu = pm.Normal("a", 0, 10) + x @ pm.Normal("beta", 0, 5, shape=20)
        pm.Normal("y", mu, pm.HalfNormal("s", 5), observed=rng.normal(x @ rng.normal(size=20)))
    return model


def hundred_thousand_groups(size):
    return workloads._hierarchy(0, int(2e6 * size), int(1e5 * size))


def million_step_walk(size):
    return workloads.local_level(0, 200 * size)


def _grid(side):
    line = scipy.sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
    row, column = np.divmod(np.arange(side**2), side)
    y = np.random.default_rng(0).normal(np.sin(row / 3) + np.cos(column / 5), 0.5)
    return scipy.sparse.csr_matrix(scipy.sparse.kronsum(line, line)), y


def car_200_by_200(size):
    neighbours, y = _grid(int(200 * size**0.5))
    with pm.Model() as model:
        alpha, tau = pm.Beta("alpha", 5, 2), pm.Gamma("tau", 2, 1)
        field = pm.CAR("field", np.zeros(len(y)), neighbours, alpha, tau)
        pm.Normal("y", field, pm.HalfNormal("s"), observed=y)
    return model


def icar_70_by_70(size):
    neighbours, y = _grid(int(70 * size**0.5))
    with pm.Model() as model:
        field = pm.HalfNormal("sd") * pm.ICAR("field", neighbours.toarray())
        pm.Normal("y", pm.Normal("a") + field, pm.HalfNormal("s"), observed=y)
    return model


def _walk(size, path):
    rng, steps = np.random.default_rng(0), int(50_000 * size)
    with pm.Model() as model:
        level = path(pm.HalfNormal("sd") * pm.Normal("z", shape=steps))
        y = rng.normal(rng.normal(0, 0.1, steps).cumsum())
        pm.Normal("y", level, pm.HalfNormal("s", 2), observed=y)
    return model


def walk_50000_native(size):
    return workloads.local_level(0, 10 * size)


def walk_50000_cumsum(size):
    return _walk(size, pt.cumsum)


def walk_50000_scan(size):
    def path(steps):
        return pytensor.scan(lambda e, x: x + e, [steps], [pt.zeros(())], return_updates=False)

    return _walk(size, path)


def _levels(size, effect):
    rng, count = np.random.default_rng(0), int(20_000 * size)
    group = rng.integers(count, size=5 * count)
    with pm.Model() as model:
        mu = pm.Normal("a") + pm.HalfNormal("sd") * effect(count)[group]
        pm.Normal("y", mu, pm.HalfNormal("s"), observed=rng.normal(rng.normal(size=count)[group]))
    return model


def zero_sum_20000(size):
    return _levels(size, lambda count: pm.ZeroSumNormal("z", shape=count))


def centred_20000(size):
    def effect(count):
        z = pm.Normal("z", shape=count)
        return z - z.mean()

    return _levels(size, effect)


def wide_200_by_50000(size):
    rng, count = np.random.default_rng(0), int(50_000 * size)
    x = rng.normal(size=(200, count)) / np.sqrt(count)
    with pm.Model() as model:
        mu = pm.Normal("a") + x @ pm.Normal("b", 0, pm.HalfNormal("sd"), shape=count)
        pm.Normal("y", mu, pm.HalfNormal("s"), observed=rng.normal(x @ rng.normal(size=count), 0.5))
    return model


def loop_of_2000_scalars(size):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        mu, sd = pm.Normal("mu"), pm.HalfNormal("sd")
        levels = pt.stack([pm.Normal(f"x{k}", mu, sd) for k in range(int(2000 * size))])
        pm.Normal("y", levels, 1, observed=rng.normal(0, 1.5, int(2000 * size)))
    return model


def chain_of_5000_additions(size):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        beta, mu = pm.Normal("beta", shape=10), 0
        for k in range(int(5000 * size)):
            mu = mu + beta[k % 10] * rng.normal(size=100)
        pm.Normal("y", mu, pm.HalfNormal("s"), observed=rng.normal(size=100))
    return model


def million_arms(size):
    return workloads.many_arms(0, 20_000 * size)


def regressions_20000(size):
    return workloads.many_regressions(0, 20 * size)


def pooled_scales_10000(size):
    return workloads.group_scales(0, 20 * size)


ALL = [
    ten_million_rows,
    hundred_thousand_groups,
    million_step_walk,
    car_200_by_200,
    icar_70_by_70,
    walk_50000_native,
    walk_50000_cumsum,
    walk_50000_scan,
    zero_sum_20000,
    centred_20000,
    wide_200_by_50000,
    loop_of_2000_scalars,
    chain_of_5000_additions,
    million_arms,
    regressions_20000,
    pooled_scales_10000,
]
