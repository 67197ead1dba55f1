"""Finding the posterior of θ, and refusing a posterior that is improper or inexact."""

from contextlib import suppress

import numpy as np

from pymc_exact.detector import expr as ex
from pymc_exact.errors import AccuracyError, InvalidModelError, SolveError, quoted
from pymc_exact.gaussian.arrays import Array
from pymc_exact.posterior.problem import Nodes, Problem
from pymc_exact.quadrature import funnels
from pymc_exact.quadrature.integrator import GRID_AXES, Integrator, default_tolerance
from pymc_exact.quadrature.modes import find_modes
from pymc_exact.quadrature.peaks import improper
from pymc_exact.quadrature.search import PriorRange
from pymc_exact.quadrature.target import Rule, Target

CLOSED_FORM_LOSS = 1e-5


class Fit:
    """A problem, with the integrator for its hyperparameters if it has any."""

    def __init__(self, problem: Problem, tolerance: float | None = None) -> None:
        if tolerance is not None and not 0 < tolerance < 1:
            raise ValueError(f"tolerance must be between 0 and 1, not {tolerance}")
        self.problem, self.asked = problem, tolerance
        self.integrator: Integrator | None = None
        if problem.closed_form:
            self.nodes = problem.at({}, 1)
            self.rounding = self._require_digits(self.nodes, CLOSED_FORM_LOSS)
            return
        self.tolerance = tolerance or default_tolerance(len(problem.space.start))
        problem.allowed = min(self.tolerance, 1e-3) / 100
        self.integrator = self._integrator()
        if names := self._pinned(self.integrator):
            problem.centre(names)
            with suppress(SolveError):
                self.integrator = self._integrator()
                self._require_tails(self.integrator)
                return
            problem.centre(())
            self.integrator = self._integrator()
        self._require_tails(self.integrator)

    def _pinned(self, integrator: Integrator) -> list[str]:
        """The non-centred variables that would be quicker to integrate centred."""
        target, peaks = integrator.target, integrator.peaks
        if target.dimension <= GRID_AXES:
            return []
        places = self.problem.space.non_centred.items()
        return [
            name
            for name, at in places
            if all(funnels.is_closed(target, peak.mode, at) for peak in peaks)
        ]

    @property
    def rule(self) -> Rule:
        """The nodes that give the evidence. The closed form has just one."""
        if self.integrator:
            return self.integrator.settled[0].rule
        weight = self.problem.log_likelihood(self.nodes)
        return Rule(np.zeros((1, 0)), np.zeros(1, int), weight, np.zeros(1, bool))

    def _nodes_at(self, target: Target, u: Array, allowed: float) -> Nodes:
        state = target.by_state(u[None]).argmax(axis=1) if target.states > 1 else np.zeros(1, int)
        return self.problem.at(self.problem.space(u[None], state)[0], 1, allowed)

    def _integrator(self) -> Integrator:
        problem = self.problem
        target = problem.target()
        prior = PriorRange(target) if target.dimension else None
        try:
            modes = find_modes(target, prior) if prior else []
        except AccuracyError:
            self._require_digits(self._nodes_at(target, target.start, 0.0), 1e-2)
            raise
        centre = modes[0].centre if modes else target.start
        self.nodes = nodes = self._nodes_at(target, centre, problem.allowed)
        if not modes and (prior or not np.isfinite(target.by_state(centre[None])).any()):
            raise self._nowhere_finite(nodes)
        losses = nodes.conditional.losses()
        quick = problem.system.always_qr or not problem.system.repairable(nodes.table).all()
        if not losses.max() <= problem.allowed and not quick:
            problem.system.always_qr = True  # the quick estimate cannot be relied on
            return self._integrator()
        if modes and losses[0, 0] > self.tolerance:
            distance = (centre - target.start) * target.logarithmic
            if distance.min() < -15:  # a scale has fallen to the data's rounding level
                raise improper(target, np.minimum(distance, 0))
        self.rounding = self._require_digits(nodes, self.tolerance / 4)
        return Integrator(target, modes, prior, self.tolerance)

    def _require_tails(self, integrator: Integrator) -> None:
        """Refuse if mass runs on to where double precision cannot follow it."""
        rule, target = integrator.settled[0].rule, integrator.target
        for axis in np.flatnonzero(target.logarithmic).tolist():
            for sign in (1, -1):
                outward = sign * (rule.u[:, axis] - target.start[axis])
                if rule.weight @ (outward > 12) < self.tolerance / 10:
                    continue
                order = np.argsort(-outward)
                node = order[[rule.weight[order].cumsum().searchsorted(self.tolerance / 10)]]
                u = rule.u[node] + 2 * sign * np.eye(target.dimension)[axis]
                if not np.isfinite(target.log_density(u, rule.state[node])):
                    raise AccuracyError(
                        f"Some of the posterior mass of '{target.names[axis]}' lies closer to "
                        "a bound, or further out, than double precision can resolve. Use a "
                        "prior that puts less weight there."
                    )

    def _nowhere_finite(self, nodes: Nodes) -> SolveError:
        reading = self.problem.reading
        for density in reading.densities:
            for node in ex.ancestry(value for value, *_ in density.demands()):
                arrays = [arg for arg in node.args if isinstance(arg, np.ndarray)]
                tests = [np.isnan(a) if a.size == 1 else ~np.isfinite(a) for a in arrays]
                if any(test.any() for test in tests):
                    return reading.bad_data(density.name)
        shares = self.problem.shares
        bad = [k for k, share in shares.items() if not np.isfinite(share.log_factor(nodes.table))]
        if not bad and np.isfinite(nodes.table).all():
            self._require_digits(nodes, 1e-2)
        return InvalidModelError(
            f"The density of {quoted(bad or nodes.values)} is zero or undefined at every "
            f"value of {quoted(nodes.values)} that was tried. Check that scales are positive, "
            "covariances positive definite, and observed values possible."
        )

    def _require_digits(self, nodes: Nodes, most: float) -> float:
        """The rounding error, if it is small enough."""
        problem, conditional = self.problem, nodes.conditional
        losses = conditional.losses()[:, 0]
        if losses.max() <= most:
            return float(losses.max())
        reading, slots = problem.reading, problem.equations.slots
        weak = conditional.weakest()
        names = [name for name, at in slots.items() if weak[at].any()] or list(slots)
        convex = [
            name
            for name, share in problem.shares.items()
            if any((nodes.table[rows.weight] < 0).any() for rows in share.rows)
        ]
        if convex and not np.isfinite(losses).all():
            raise InvalidModelError(
                f"The posterior is improper: with {quoted(convex)}, the density does not fall "
                f"off in every direction of {quoted(names)}. Check its sign and size."
            )
        flat = [name for name in reading.unnormalised() if name in slots]
        if flat and not losses[1:].max() < 1e-2:
            names = [name for name in names if name in flat] or flat
            raise InvalidModelError(
                f"The posterior is improper: the data do not determine {quoted(names)}, and "
                "the prior is flat. Give it a proper prior, or remove redundant predictors "
                "and levels without data."
            )
        if losses[1:].max(initial=0) <= most:
            observed = quoted(rv.name for rv in reading.snapshot.observed)
            see = f" (see {quoted(nodes.values)})" if nodes.values else ""
            raise AccuracyError(
                f"The noise in {observed} is too small beside its values for double "
                "precision. Subtract a baseline from the response, and check that the "
                f"model does not fit it exactly{see}."
            )
        raise AccuracyError(
            f"Too many digits are lost in solving for {quoted(names)}: some combination is "
            "far less well determined than its parts. Centre the predictors, remove "
            "redundant ones, or narrow the priors."
        )
