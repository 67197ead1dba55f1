"""The tables of docs/performance.md.

python benchmarks/speed.py                    all of them, in about an hour
python benchmarks/speed.py nutpie -k hier     one table, and only some of its rows
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import arviz as az
import awkward
import dask.dataframe as dd
import large
import numpy as np
import pandas as pd
import psutil
import pymc as pm
import workloads
from common import isolated, peak_memory, seconds, table, timed, times, typical

import pymc_exact as pe

NUTPIE = {
    "nuts_sampler": "nutpie",
    "chains": 4,
    "cores": 2,
    "progressbar": False,
    "compute_convergence_checks": False,
}


def chosen(cases, options):
    return [case for case in cases if options.k in case.__name__]


def nutpie(options):
    def row(workload):
        model = workload(options.seed)
        pm.sample(2, tune=2, model=model, **NUTPIE)  # fills the compile cache
        theirs, tree = timed(lambda: pm.sample(1000, model=model, random_seed=0, **NUTPIE))
        if theirs < 5:
            theirs = typical(lambda: pm.sample(1000, model=model, **NUTPIE), 6, 3)
        ess = az.ess(tree, var_names=[rv.name for rv in model.free_RVs]).dataset
        ess = min(float(value.min()) for value in ess.values())
        ours = typical(lambda: pe.sample(model=model, progressbar=False), 6)
        ratio = theirs / ours
        per_draw = times(ratio * 4000 / ess)
        return (
            workload.__name__,
            seconds(ours),
            seconds(theirs),
            f"{ess:,.0f}",
            times(ratio),
            per_draw,
        )

    header = (
        "Workload",
        "`pe.sample`",
        "nutpie",
        "Its smallest ESS",
        "Wall clock",
        "Per effective draw",
    )
    table("4,000 draws", header, map(row, chosen(workloads.ALL, options)))


def first_call(name, exact):
    import nutpie  # noqa: F401  (importing is not timed, on either side)

    model = getattr(workloads, name)()
    if exact:
        return timed(lambda: pe.sample(model=model))[0]
    return timed(lambda: pm.sample(1000, model=model, **NUTPIE))[0]


def first(options):
    def row(name):
        isolated("speed", "first_call", name, False)  # fills the compile cache
        ours, theirs = (isolated("speed", "first_call", name, e) for e in (True, False))
        return name, seconds(ours), seconds(theirs), times(theirs / ours)

    names = "trajectory", "small_regression", "small_hierarchy"
    table(
        "The first call in a process",
        ("Workload", "`pe.sample`", "nutpie", "Ratio"),
        map(row, names),
    )


def _once(call):
    """The time of one call, or that it is refused."""
    try:
        return seconds(timed(call)[0])
    except pe.SolveError:
        return "refused"


def interfaces(options):
    def row(workload):
        model = workload(options.seed)
        pe.sample(10, model=model, progressbar=False)  # loads the compiled loops
        solving, posterior = timed(lambda: pe.solve(model, progressbar=False))
        square = model.free_RVs[0].ravel()[0] ** 2
        with tempfile.TemporaryDirectory() as folder:
            posterior.save(path := Path(folder) / "saved.nc")
            calls = [
                posterior.summary,
                lambda: posterior.derive(square=square).mean("square"),
                posterior.loo,
                lambda: pe.load(path, model),
            ]
            return workload.__name__, seconds(solving), *map(_once, calls)

    header = "Workload", "`solve`", "`summary`", "`derive`", "`loo`", "`load`"
    table("Each interface", header, map(row, chosen(workloads.ALL, options)))


def skewed(options):
    def row(workload):
        model = workload(options.seed)
        calls = [lambda: pe.sample(model=model), lambda: pe.solve(model)]
        return workload.__name__, *map(_once, calls)

    table(
        "Funnels, steps and many states",
        ("Model", "`pe.sample`", "`solve`"),
        map(row, chosen(awkward.ALL, options)),
    )


def forecasts(options):
    def row(steps):
        rng, t = np.random.default_rng(options.seed), np.arange(steps + 12)
        season = np.column_stack([np.sin(t / 2), np.cos(t / 2)])
        y = rng.normal(rng.normal(rng.normal(0, 0.02, steps).cumsum(), 0.2).cumsum(), 0.5)
        with pm.Model(coords={"time": t[:steps]}) as model:
            slope = (pm.HalfNormal("turn", 0.05) * pm.Normal("w", dims="time")).cumsum()
            level = (slope + pm.HalfNormal("jump", 0.5) * pm.Normal("z", dims="time")).cumsum()
            waves = pm.Data("season", season[:steps], dims=("time", None))
            mean = pm.Normal("start", 0, 5) + level + waves @ pm.Normal("c", shape=2)
            pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y, dims="time")
        posterior = pe.solve(model)
        calls = [
            lambda: pe.solve(model),
            lambda: posterior.predict(
                {"season": season[steps:]}, coords={"time": t[steps:]}
            ).summary(),
            lambda: posterior.lfo(steps - 100),
        ]
        return f"{steps:,}", *(seconds(typical(call, 1)) for call in calls)

    header = "Steps", "`solve`", "12-step forecast", "`lfo`, 100 origins"
    table("A level, a slope and a season", header, map(row, (150, 1000)))
    model = workloads.many_arms(options.seed)
    rate, posterior = model["rate"], pe.solve(model)
    asked = {"best": pm.math.eq(rate, rate.max()), "loss": rate.max() - rate}
    took = typical(lambda: posterior.derive(**asked).mean(list(asked)))
    table("50 arms", ("The chance of being best, and the expected loss",), [(seconds(took),)])


def commands(options):
    script = Path(sys.executable).parent / "pymc-exact"
    file = Path(__file__).parent.parent / "models" / "trajectory.py"
    report = Path(tempfile.gettempdir()) / "pymc-exact-report.html"
    lines = [["--help"], ["solve", file], ["solve", file, "--report", report], ["validate", file]]
    rows = (
        (
            f"`pymc-exact {' '.join([c[0], *c[2:3]])}`",
            seconds(typical(lambda c=c: subprocess.run([script, *c], capture_output=True), 1)),
        )
        for c in lines
    )
    table("The command line, on models/trajectory.py", ("Command", "Time"), rows)


def _with_containers(kind, rows, known=False):
    rng, groups = np.random.default_rng(0), rows // 50
    data = {"x": rng.normal(size=(rows, 50 if kind == "regression" else 1))}
    with pm.Model() as model:
        mu = pm.Normal("a") + pm.Data("x", data["x"]) @ pm.Normal("b", shape=data["x"].shape[1])
        y = rng.normal(data["x"].sum(axis=1))
        if kind == "hierarchy":
            data["group"] = rng.integers(groups, size=rows)
            effect = (0.4 if known else pm.HalfNormal("tau")) * pm.Normal("z", shape=groups)
            mu += effect[pm.Data("group", data["group"])]
            y += rng.normal(0, 0.4, groups)[data["group"]]
        pm.Normal("y", mu, 1 if known else pm.HalfNormal("s", 2), observed=pm.Data("response", y))
    return model, data, y


def queries(options):
    def row(kind, rows):
        model, data, y = _with_containers(kind, rows)
        posterior, known = pe.solve(model), pe.solve(_with_containers(kind, rows, True)[0])
        batch = {name: values[:100] for name, values in (data | {"response": y}).items()}
        updated = posterior.update(batch)
        calls = [
            lambda: pe.sample(model=model),
            posterior.loo,
            lambda: posterior.loo(data.get("group", np.arange(rows) % 10)),
            lambda: posterior.predict(data).summary(),
            lambda: known.estimator()({"y": y}),
            lambda: updated.update(batch),
        ]
        return f"{kind}, {rows:,} rows", *(seconds(typical(call, 1)) for call in calls)

    header = (
        "Model",
        "`pe.sample`",
        "`loo()`",
        "`loo(groups)`",
        "`predict`",
        "`estimator`",
        "`update`",
    )
    rows = (row(kind, n) for kind in ("regression", "hierarchy") for n in (500, 100_000))
    table("The next steps", header, rows)


def lme4(options):
    rng, rows = np.random.default_rng(options.seed), 73_000
    popularity = rng.lognormal(0, 1, 1100)
    frame = pd.DataFrame(
        {
            "s": rng.integers(3000, size=rows),
            "d": rng.choice(1100, rows, p=popularity / popularity.sum()),
        }
    )
    frame["y"] = rng.normal(
        3 + rng.normal(0, 0.3, 3000)[frame.s] + rng.normal(0, 0.5, 1100)[frame.d], 1.2
    )
    with pm.Model() as model:
        s = pm.Normal("s", 0, pm.HalfNormal("sd_s"), shape=3000)[frame.s.to_numpy()]
        d = pm.Normal("d", 0, pm.HalfNormal("sd_d"), shape=1100)[frame.d.to_numpy()]
        pm.Normal("y", pm.Normal("mu", 0, 5) + s + d, pm.HalfNormal("sd", 2), observed=frame.y)
    ours = typical(lambda: pe.solve(model, progressbar=False).summary())
    script = (
        "suppressMessages(library(lme4)); d <- read.csv('stdin'); "
        "cat(system.time(lmer(y ~ (1 | s) + (1 | d), d))[['elapsed']])"
    )
    theirs = float(
        subprocess.check_output(["Rscript", "-e", script], input=frame.to_csv(), text=True)
    )
    row = seconds(ours), seconds(theirs), times(theirs / ours)
    table(
        "73,000 rows, 3,000 × 1,100 crossed levels",
        ("`solve().summary()`", "`lmer`", "Ratio"),
        [row],
    )


def measure_large(name, size):
    pe.solve(workloads.crossed(0, 0.2), progressbar=False)  # loads the compiled loops
    model, process = getattr(large, name)(size), psutil.Process()
    held = [process.memory_info().rss]

    def watch():
        while True:
            held.append(process.memory_info().rss)
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    return timed(lambda: pe.solve(model, progressbar=False).summary())[0], (
        max(held) - held[0]
    ) / 1e9


def scale(options):
    def row(case):
        small, full = (isolated("speed", "measure_large", case.__name__, s) for s in (0.1, 1))
        return (
            case.__name__,
            *(f"{seconds(t)}, {1e3 * m:,.0f} MB" for t, m in (small, full)),
            times(full[0] / small[0]),
        )

    header = "Model", "A tenth of the size", "Full size", "Growth in time"
    table(
        "`solve().summary()`, and memory beyond the data",
        header,
        map(row, chosen(large.ALL, options)),
    )


def measure_stream(folder):
    frame, names = dd.read_parquet(folder), [f"x{k}" for k in range(10)]
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 5, shape=10)
        mu = pm.Normal("a", 0, 5) + sum(
            beta[k] * pm.Data(n, np.zeros(2)) for k, n in enumerate(names)
        )
        pm.Normal("y", mu, pm.HalfNormal("s", 2), observed=pm.Data("response", np.zeros(2)))
    reading = typical(lambda: frame.map_partitions(lambda part: len(part)).compute(), 1)
    return (
        reading,
        timed(lambda: pe.solve(model, batches=frame, progressbar=False))[0],
        peak_memory(),
    )


def stream(options):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for part in range(100):
            x = rng.standard_normal((10, 1_000_000))
            columns = {f"x{k}": x[k] for k in range(10)} | {"response": rng.normal(x.sum(axis=0))}
            pd.DataFrame(columns).to_parquet(f"{folder}/{part:03}.parquet")
        reading, solving, memory = isolated("speed", "measure_stream", folder)
    header = "Reading alone", "`solve(batches=)`", "Peak memory of the process"
    table(
        "100 million rows × 10 from Parquet",
        header,
        [(seconds(reading), seconds(solving), f"{memory:.2f} GB")],
    )


if __name__ == "__main__":
    tables = {
        f.__name__: f
        for f in (
            nutpie,
            first,
            lme4,
            interfaces,
            skewed,
            queries,
            forecasts,
            commands,
            scale,
            stream,
        )
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="*", help=", ".join(tables))
    parser.add_argument("-k", default="", help="only rows whose name contains this")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.tables or tables:
        tables[name](arguments)
