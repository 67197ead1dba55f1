"""Dense algebra and fine grids."""

import functools
import itertools

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from scipy import linalg, special, stats


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def spd(size, seed=0):
    root = noise(size, size, seed=seed)
    return root @ root.T / size + 0.5 * np.eye(size)


def flat(dataset):
    return np.concatenate([v.to_numpy().ravel() for v in dataset.values()])


def quadratic_posterior(model):
    """Mean, covariance and log evidence from PyMC's logp, assumed to be quadratic."""
    logp = model.compile_logp(mode="FAST_COMPILE")
    shapes = model.eval_rv_shapes()
    names = [rv.name for rv in model.free_RVs]
    ends = np.cumsum([int(np.prod(shapes[name])) for name in names])

    def at(x):
        parts = zip(names, np.split(x, ends[:-1]), strict=True)
        return float(logp({name: part.reshape(shapes[name]) for name, part in parts}))

    eye = np.eye(ends[-1])
    origin, up = at(0 * eye[0]), np.array([at(e) for e in eye])
    precision = np.empty(eye.shape)
    for i, j in itertools.combinations_with_replacement(range(len(eye)), 2):
        precision[i, j] = precision[j, i] = up[i] + up[j] - origin - at(eye[i] + eye[j])
    mean = np.linalg.solve(precision, up - origin + precision.diagonal() / 2)
    evidence = at(mean) - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    return mean, np.linalg.inv(precision), evidence


def _zero_sum_axes(model, rv):
    transform = model.rvs_to_transforms[rv]
    named = [rv.type.dims.index(dim) for dim in getattr(transform, "dims", ())]
    return named or getattr(transform, "zerosum_axes", ())


class GivenHyperparameters:
    """The Gaussian block given the other unknowns, from PyMC's log density and its gradient."""

    def __init__(self, model, gaussian):
        free = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
        values = free | {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        terms = [
            *conditional_logp(values).values(),
            *replace_rvs_by_values(model.potentials, rvs_to_values=values),
        ]
        logp = sum(pt.as_tensor(term, allow_xtensor_conversion=True).sum() for term in terms)
        self.inputs, self.gaussian = list(free.values()), list(gaussian)
        self.logp = self._compiled([logp])
        self.sums = {k: _zero_sum_axes(model, model[k]) for k in gaussian}
        self._gradient = lambda: self._compiled(
            pytensor.grad(logp, [free[model[k]] for k in gaussian])
        )

    def _compiled(self, outputs):
        function = pytensor.function(
            self.inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore"
        )
        return lambda point: function(*(np.asarray(point[v.name], v.dtype) for v in self.inputs))

    def _basis(self, name, shape):
        """Orthonormal directions in which a variable can move."""
        summed = [axis % len(shape) for axis in self.sums[name]]
        axes = [
            linalg.null_space(np.ones((1, n))) if k in summed else np.eye(n)
            for k, n in enumerate(shape)
        ]
        return functools.reduce(np.kron, axes, np.eye(1))

    def __call__(self, point):
        """Means and variances, flattened, and the log density with the block integrated out."""
        shapes = [point[k].shape for k in self.gaussian]
        basis = linalg.block_diag(*map(self._basis, self.gaussian, shapes, strict=True))
        origin = np.concatenate([point[k].ravel() for k in self.gaussian])

        def moved(step):
            parts = np.split(
                origin + basis @ step, np.cumsum([np.prod(s, dtype=int) for s in shapes])[:-1]
            )
            return point | {
                k: v.reshape(s) for k, v, s in zip(self.gaussian, parts, shapes, strict=True)
            }

        def at(step):
            return self.logp(moved(step))[0]

        eye = np.eye(basis.shape[1])
        if len(eye) <= 16:  # few enough to need no gradient, which some Ops lack
            centre, up = at(0 * eye[0]), np.array([at(e) for e in eye])
            precision = np.empty(eye.shape)
            for i, j in itertools.combinations_with_replacement(range(len(eye)), 2):
                precision[i, j] = precision[j, i] = up[i] + up[j] - centre - at(eye[i] + eye[j])
            slope = up - centre + precision.diagonal() / 2
        else:
            gradient = self._gradient()
            slopes = (
                np.array(
                    [np.concatenate(gradient(moved(e)), axis=None) for e in [0 * eye[0], *eye]]
                )
                @ basis
            )
            slope, precision = slopes[0], slopes[0] - slopes[1:]
        covariance = np.linalg.inv(precision)
        step = covariance @ slope
        log_density = at(step) - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
        return origin + basis @ step, ((basis @ covariance) * basis).sum(axis=1), log_density


def condition(design, prior, covariance, y):
    """x ~ N(0, prior) and y ~ N(design x, covariance): mean, variance, log p(y)."""
    marginal = design @ prior @ design.T + covariance
    gain = np.linalg.solve(marginal, design @ prior).T
    log_density = (
        -(y @ np.linalg.solve(marginal, y) + np.linalg.slogdet(2 * np.pi * marginal)[1]) / 2
    )
    return gain @ y, np.diag(prior - gain @ design @ prior), log_density


class BruteForce:
    """A fine grid over θ. `model(*θ)` gives the log prior and `condition`'s arguments."""

    def __init__(self, model, *axes):
        """Each axis is its points and the volume that each stands for."""
        self.theta = np.array(list(itertools.product(*(points for points, _ in axes))))
        volumes = np.prod(list(itertools.product(*(volume for _, volume in axes))), axis=1)
        means, variances, heights = [], [], []
        for theta in self.theta:
            log_prior, *system = model(*theta)
            mean, variance, log_density = condition(*system)
            means.append(mean), variances.append(variance), heights.append(log_prior + log_density)
        heights = np.array(heights) + np.log(volumes)
        self.log_evidence = special.logsumexp(heights)
        self.weight = np.exp(heights - self.log_evidence)
        self.means = np.hstack([self.theta, means])
        self.variances = np.hstack([0 * self.theta, variances]).clip(0)
        self.mean = self.weight @ self.means
        self.sd = np.sqrt(self.weight @ (self.variances + (self.means - self.mean) ** 2))

    def cdf(self, column, x):
        return self.weight @ stats.norm.cdf(
            x, self.means[:, column], np.sqrt(self.variances[:, column])
        )

    def check(self, posterior, names, tolerance=1e-3):
        """`names` are the hyperparameters and then the Gaussian unknowns."""
        gaps = np.concatenate(
            [flat(posterior.mean(names)) - self.mean, flat(posterior.std(names)) - self.sd]
        )
        error = np.abs(gaps / np.tile(self.sd, 2)).max()
        assert error < tolerance
        assert abs(posterior.log_evidence() - self.log_evidence) < tolerance
        return error


def log_axis(low, high, count):
    points = np.geomspace(low, high, count)
    return points, points * np.log(points[1] / points[0])


def interval_axis(low, high, count):
    points, weights = np.polynomial.legendre.leggauss(count)
    return low + (high - low) * (points + 1) / 2, weights * (high - low) / 2


def half_normal(x, scale):
    return np.log(2 / np.pi) / 2 - np.log(scale) - (x / scale) ** 2 / 2
