"""Random models whose scales may have rival explanations of the data, solved by brute force.

A family takes a generator, and returns a model and each hyperparameter's true mean and sd. In
every one the data fall into independent directions whose variances are known functions of the
hyperparameters, so that a very wide and fine grid is affordable.
"""

import itertools

import numpy as np
import pymc as pm
from scipy import special

LOW, HIGH = -13.0, 9.0  # the logs of the scales that the grids cover


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


class Prior:
    """A random prior for a scale, which may be far too narrow or in the wrong place."""

    def __init__(self, rng, name, low=0.05, high=30):
        self.name, self.scale, self.width = name, log_uniform(rng, low, high), rng.uniform(0.25, 1)
        self.kind = rng.choice(["HalfNormal", "HalfNormal", "Exponential", "LogNormal", "Gamma"])

    def declare(self):
        if self.kind == "LogNormal":
            return pm.LogNormal(self.name, np.log(self.scale), self.width)
        if self.kind == "Gamma":
            return pm.Gamma(self.name, 3, 3 / self.scale)
        if self.kind == "Exponential":
            return pm.Exponential(self.name, 1 / self.scale)
        return pm.HalfNormal(self.name, self.scale)

    def __call__(self, log):
        """The log density of the log of the scale."""
        z = log - np.log(self.scale)
        if self.kind == "LogNormal":
            return -((z / self.width) ** 2) / 2
        if self.kind == "Gamma":
            return 3 * (z - np.exp(z))
        return z - (np.exp(z) if self.kind == "Exponential" else np.exp(2 * z) / 2)


def normals(count, squares, variance):
    return -(count * np.log(variance) + squares / variance) / 2


def moments(weight, log):
    mean = weight @ np.exp(log)
    return mean, np.sqrt(weight @ (np.exp(log) - mean) ** 2)


def integrate(priors, log_likelihood, spacing=0.2):
    """A coarse grid over everything, refined wherever there is mass until it resolves the peak."""

    def log_density(points):
        parts = np.array_split(points, len(points) // 20_000 + 1)
        likelihood = np.concatenate([log_likelihood(*np.exp(2 * part.T)) for part in parts])
        return likelihood + sum(prior(log) for prior, log in zip(priors, points.T, strict=True))

    def mesh(axis):
        return np.stack(np.meshgrid(*[axis] * len(priors)), axis=-1).reshape(-1, len(priors))

    points = mesh(np.arange(LOW, HIGH, spacing))
    values, finer, depth = log_density(points), 5 if len(priors) < 3 else 3, 45
    while True:
        cells, spacing = points[values > values.max() - depth], spacing / finer
        offsets = mesh((np.arange(finer) - finer // 2) * spacing)
        points = (cells[:, None] + offsets).reshape(-1, len(priors))
        values, finer, depth = log_density(points), 3, 22
        steps = spacing * np.eye(len(priors))
        top = points[values.argmax()]
        bends = 2 * values.max() - log_density(top + steps) - log_density(top - steps)
        if bends.max() < 1.3**2:  # the step is under 1.3 sd, which leaves an error of 1e-4
            break
    weight = special.softmax(values)
    return {p.name: moments(weight, log) for p, log in zip(priors, points.T, strict=True)}


def with_directions(priors, counts, squares, loadings):
    """Direction j has the variance Σ loadings[j, k]·scale[k]²."""
    counts, squares, loadings = (np.asarray(a, float) for a in (counts, squares, loadings))

    def log_likelihood(*variances):
        return normals(counts, squares, np.stack(variances, axis=1) @ loadings.T).sum(axis=1)

    return integrate(priors, log_likelihood)


def unbalanced_groups(rng):
    """Groups of any sizes, far from zero, written centred or not."""
    sizes = rng.integers(1, 9, rng.integers(3, 12)) + 1
    group = np.repeat(np.arange(len(sizes)), sizes)
    y = rng.normal(log_uniform(rng, 0.5, 80), 2, len(sizes))[group]
    y = rng.normal(y, log_uniform(rng, 0.05, 3))
    tau, sigma = Prior(rng, "tau", 0.2, 5), Prior(rng, "sigma", 0.3, 60)
    with pm.Model() as model:
        if rng.random() < 0.5:
            level = pm.Normal("level", 0, tau.declare(), shape=len(sizes))
        else:
            level = tau.declare() * pm.Normal("z", shape=len(sizes))
        pm.Normal("y", level[group], sigma.declare(), observed=y)
    means = np.bincount(group, y) / sizes
    counts = [len(y) - len(sizes), *np.ones(len(sizes))]
    squares = [((y - means[group]) ** 2).sum(), *sizes * means**2]
    return model, with_directions([tau, sigma], counts, squares, [[0, 1], *([n, 1] for n in sizes)])


def nested(rng):
    """Pupils in classes in schools: three scales."""
    schools, classes, pupils = rng.integers([3, 2, 2], [7, 4, 5]).tolist()
    y = rng.normal(log_uniform(rng, 0.3, 40), log_uniform(rng, 0.1, 5), (schools, 1, 1))
    y = y + rng.normal(0, log_uniform(rng, 0.1, 8), (schools, classes, 1))
    y = y + rng.normal(0, log_uniform(rng, 0.1, 2), (schools, classes, pupils))
    priors = [
        Prior(rng, "school", 0.2, 8),
        Prior(rng, "class", 0.2, 20),
        Prior(rng, "sigma", 0.3, 40),
    ]
    with pm.Model() as model:
        mean = pm.Normal("a", 0, priors[0].declare(), shape=(schools, 1, 1))
        mean = mean + pm.Normal("b", 0, priors[1].declare(), shape=(schools, classes, 1))
        pm.Normal("y", mean, priors[2].declare(), observed=y)
    inner, outer = y.mean(2, keepdims=True), y.mean((1, 2), keepdims=True)
    squares = [
        ((y - inner) ** 2).sum(),
        pupils * ((inner - outer) ** 2).sum(),
        pupils * classes * (outer**2).sum(),
    ]
    counts = [y.size - inner.size, inner.size - schools, schools]
    loadings = [[0, 0, 1], [0, pupils, 1], [pupils * classes, pupils, 1]]
    return model, with_directions(priors, counts, squares, loadings)


def crossed(rng):
    """Rows and columns, either of which may explain an offset: three scales."""
    rows, columns = rng.integers(3, 9, 2).tolist()
    y = log_uniform(rng, 1, 50) + rng.normal(0, log_uniform(rng, 0.1, 4), (rows, 1))
    y = rng.normal(y + rng.normal(0, log_uniform(rng, 0.1, 4), columns), log_uniform(rng, 0.05, 2))
    priors = [
        Prior(rng, "row", 0.2, 10),
        Prior(rng, "column", 0.2, 10),
        Prior(rng, "sigma", 0.3, 40),
    ]
    with pm.Model() as model:
        mean = priors[0].declare() * pm.Normal("a", shape=(rows, 1))
        mean = mean + pm.Normal("b", 0, priors[1].declare(), shape=columns)
        pm.Normal("y", mean, priors[2].declare(), observed=y)
    down, across = y.mean(1, keepdims=True) - y.mean(), y.mean(0) - y.mean()
    squares = [
        ((y - y.mean() - down - across) ** 2).sum(),
        columns * (down**2).sum(),
        rows * across @ across,
        y.size * y.mean() ** 2,
    ]
    counts = [(rows - 1) * (columns - 1), rows - 1, columns - 1, 1]
    loadings = [[0, 0, 1], [columns, 0, 1], [0, rows, 1], [columns, rows, 1]]
    return model, with_directions(priors, counts, squares, loadings)


def under_noise(priors, covariance, y):
    """y has the covariance scale²·covariance + sigma²·I."""
    values, vectors = np.linalg.eigh(covariance)
    return with_directions(
        priors, np.ones(len(y)), (y @ vectors) ** 2, [[v, 1] for v in values.clip(0)]
    )


def series(rng):
    """A walk from zero whose steps, or whose start, may be too large for its prior."""
    steps = int(rng.integers(12, 60))
    y = rng.normal(0, log_uniform(rng, 0.1, 10), steps).cumsum() + rng.normal(
        0, log_uniform(rng, 0.1, 30)
    )
    y = rng.normal(y, log_uniform(rng, 0.05, 3))
    priors = [Prior(rng, "step", 0.03, 2), Prior(rng, "sigma", 0.1, 40)]
    with pm.Model() as model:
        level = (priors[0].declare() * pm.Normal("z", shape=steps)).cumsum()
        pm.Normal("y", level, priors[1].declare(), observed=y)
    return model, under_noise(priors, np.minimum.outer(*[np.arange(1.0, steps + 1)] * 2), y)


def field(rng):
    """A CAR field on a lattice, with a trend that its prior does not expect."""
    side = int(rng.integers(3, 7))
    line = np.eye(side, k=1) + np.eye(side, k=-1)
    adjacency = np.kron(line, np.eye(side)) + np.kron(np.eye(side), line)
    y = log_uniform(rng, 0.3, 40) * (1 + np.arange(side**2) // side / side)
    y = rng.normal(y, log_uniform(rng, 0.05, 3))
    priors, alpha = (
        [Prior(rng, "spread", 0.05, 3), Prior(rng, "sigma", 0.3, 60)],
        rng.uniform(0.5, 0.99),
    )
    with pm.Model() as model:
        surface = pm.CAR("surface", np.zeros(side**2), adjacency, alpha, priors[0].declare() ** -2)
        pm.Normal("y", surface, priors[1].declare(), observed=y)
    return model, under_noise(
        priors, np.linalg.inv(np.diag(adjacency.sum(0)) - alpha * adjacency), y
    )


def process(rng):
    """A Gaussian process that may follow a fast wave or call it noise."""
    x = np.sort(rng.uniform(0, 10, rng.integers(25, 50)))
    y = rng.uniform(0.5, 2) * np.sin(rng.uniform(0.3, 0.9) * x) + rng.uniform(0.15, 0.7) * np.sin(
        rng.uniform(3, 7) * x
    )
    y = rng.normal(y, log_uniform(rng, 0.04, 0.3))
    length, sigma, height = (
        Prior(rng, "length", 0.5, 4),
        Prior(rng, "sigma", 0.2, 2),
        Prior(rng, "height", 0.5, 3),
    )
    length.kind, free = rng.choice(["LogNormal", "Gamma"]), rng.random() < 0.5
    kernel, gaps = rng.choice(["ExpQuad", "Matern32"]), np.abs(x[:, None] - x)
    with pm.Model() as model:
        covariance = getattr(pm.gp.cov, kernel)(1, length.declare()) * (
            height.declare() ** 2 if free else 1
        )
        pm.gp.Marginal(cov_func=covariance).marginal_likelihood(
            "y", x[:, None], y, sigma=sigma.declare()
        )
    axes = (
        np.arange(-7, 7, 0.04),
        np.arange(LOW, 4, 0.06),
        np.arange(LOW, 4, 0.1) if free else np.zeros(1),
    )
    log = np.empty([len(axis) for axis in axes])
    for k, r in enumerate(gaps / np.exp(axes[0])[:, None, None]):
        root = np.sqrt(3 * (r**2 + 1e-12))
        values, vectors = np.linalg.eigh(
            np.exp(-(r**2) / 2) if kernel == "ExpQuad" else (1 + root) * np.exp(-root)
        )
        variance = (
            np.exp(2 * axes[2])[:, None] * values.clip(0)
            + np.exp(2 * axes[1])[:, None, None]
            + 1e-6
        )
        log[k] = normals(1, (y @ vectors) ** 2, variance).sum(axis=-1)
    priors = [length, sigma, height]
    weight = special.softmax(
        log + sum(prior(axis) for prior, axis in zip(priors, np.ix_(*axes), strict=True))
    )
    others = list(itertools.combinations(range(3), 2))[::-1]
    return model, {
        p.name: moments(weight.sum(rest), axis)
        for p, axis, rest in zip(priors[: 2 + free], axes, others, strict=False)
    }


def many_scales(rng, sets=None):
    """Three to five sets of orthogonal predictors with a scale each, and the noise."""
    widths = rng.integers(1, 4, sets or rng.integers(3, 6))
    rows = int(widths.sum() + rng.integers(4, 30))
    x, owner = (
        np.sqrt(rows) * np.linalg.qr(rng.normal(size=(rows, widths.sum())))[0],
        np.repeat(np.arange(len(widths)), widths),
    )
    y = rng.normal(
        x @ rng.normal(0, np.exp(rng.uniform(-2, 3, len(widths)))[owner]), log_uniform(rng, 0.03, 2)
    )
    priors, sigma = (
        [Prior(rng, f"tau{k}", 0.1, 3) for k in range(len(widths))],
        Prior(rng, "sigma", 0.5, 40),
    )
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, pm.math.stack([prior.declare() for prior in priors])[owner])
        pm.Normal("y", x @ beta, sigma.declare(), observed=y)
    log, along = np.arange(LOW, HIGH, 0.03), np.bincount(owner, (y @ x) ** 2 / rows)
    noise = np.exp(2 * log)
    tables = [
        normals(n, s, noise[:, None] + rows * noise) + p(log)
        for n, s, p in zip(widths, along, priors, strict=True)
    ]
    total = normals(rows - widths.sum(), y @ y - along.sum(), noise) + sigma(log)
    weight = special.softmax(total + sum(special.logsumexp(table, axis=1) for table in tables))
    truth = {
        p.name: moments(weight @ special.softmax(t, axis=1), log)
        for p, t in zip(priors, tables, strict=True)
    }
    return model, truth | {"sigma": moments(weight, log)}


def three_scales(rng):
    """As `many_scales`, with few enough for a grid."""
    return many_scales(rng, 2)


FAMILIES = [unbalanced_groups, nested, crossed, series, field, process, three_scales, many_scales]
