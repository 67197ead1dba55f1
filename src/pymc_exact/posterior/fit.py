"""Integrating each part of a plan, and refusing a posterior that is improper or inexact."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_exact import detector
from pymc_exact.blocks.calibration import UnresolvedError, calibrated
from pymc_exact.blocks.part import Part
from pymc_exact.detector import Choices, CompiledModel, Plan
from pymc_exact.errors import AccuracyError, SolveError
from pymc_exact.quadrature import funnels, states
from pymc_exact.quadrature.accuracy import COARSE_TOLERANCE, GRID_AXES, default_tolerance
from pymc_exact.quadrature.integrate import Integrator
from pymc_exact.quadrature.levels import Rule
from pymc_exact.quadrature.modes import find_modes
from pymc_exact.quadrature.newton import Mode, PriorRange, climb
from pymc_exact.quadrature.profiles import improper
from pymc_exact.quadrature.shoulders import shoulders
from pymc_exact.quadrature.types import LogDensity, Nodes
from pymc_exact.utils import parallel
from pymc_exact.utils.arrays import Array

_CLOSED_FORM_LOSS = 1e-5  # sds of rounding error, past which a closed form is refused
_PLATES_SHARE = 1 / 4  # of the tolerance, for the errors of all the copies together
_ROUGHLY = 1e-3  # nats for each copy, which is enough to find where θ lies
_PROBED_AXES = 3  # of θ, on either side of which a plate's rules are measured
_PROBE_SDS = 3.0
_ROUNDING_LEVEL = -15.0  # how far a log scale falls when a model fits its data exactly


@dataclass(frozen=True, eq=False)
class PartFit:
    """One part, with the rule for its hyperparameters. A closed form's rule has one node."""

    part: Part
    integrator: Integrator
    centre: Array
    """θ at the highest mode."""
    rounding: float

    @property
    def tolerance(self) -> float:
        return self.integrator.tolerance

    @property
    def nodes(self) -> Nodes:
        """Those that give the evidence."""
        return self.integrator.settled[0].rule

    @property
    def error(self) -> float:
        """Of the evidence, and of the hyperparameters' moments."""
        return self.integrator.settled[1].error + sum(plate.error for plate in self.part.plates)

    def at(self, nodes: Nodes) -> tuple[Array, Array]:
        """θ at some nodes, and the rounding error allowed at each: more where mass is less."""
        depth = nodes.log_weight.max() - nodes.log_weight
        allowed = rounding_allowed(self.tolerance) * np.exp(np.minimum(depth / 2, 6))
        return self.part.points(nodes.u, nodes.state), allowed


def rounding_allowed(tolerance: float) -> float:
    """The error that is let pass at a node that matters."""
    return min(tolerance, 1e-3) / 100


@dataclass(frozen=True, eq=False)
class Fit:
    """A model, with every part integrated."""

    model: CompiledModel
    plan: Plan
    parts: tuple[PartFit, ...]
    asked: float | None

    @classmethod
    def of(
        cls, model: CompiledModel, tolerance: float | None = None, plan: Plan | None = None
    ) -> Fit:
        if tolerance is not None and not 0 < tolerance < 1:
            raise ValueError(f"tolerance must be between 0 and 1, not {tolerance}")
        if not plan and model.plan.coordinates.size and not model.plan.partition and model.core:
            core = cls.of(model.core, tolerance)
            return core._reused(model) or cls.of(model, tolerance, model.plan)
        plan, parts = plan or model.plan, list[PartFit]()
        try:
            for part in plan.parts:
                parts.append(_search(plan, part, tolerance))
                if (
                    len(plan.parts) == 1
                    and not (part.plates or part.sites)
                    and (better := _centred(model, plan, parts[0], tolerance))
                ):
                    return better
                parts[-1] = _verify(plan, parts[-1], part)
                parallel.report(len(parts), len(plan.parts) if plan.parts[1:] else None)
        except UnresolvedError as error:
            # The general rules can take over copies that a plate cannot, if there is room.
            detector.require_finite_data(plan)
            other = model.replanned(
                replace(plan.choices, alone=[*plan.choices.alone, *error.coordinates])
            )
            if other.oversized:
                raise AccuracyError(str(error)) from None
            return cls.of(model, tolerance, other)
        except SolveError:
            # They can take over coefficients with other priors too.
            if not plan.choices.sites or (other := model.replanned(Choices())).oversized:
                raise
            return cls.of(model, tolerance, other)
        return cls(model, plan, tuple(parts), tolerance)

    @property
    def method(self) -> str:
        return "quadrature" if self.plan.variables else "closed-form"

    @property
    def rounding(self) -> float:
        return max(part.rounding for part in self.parts)

    @cached_property
    def log_evidence(self) -> float:
        """The errors of the parts add up, so each is refined to its share if it must be."""
        allowed, count = (
            self.asked or default_tolerance(self.plan.coordinates.size),
            len(self.parts),
        )
        if count == 1 or sum(part.error for part in self.parts) <= allowed:
            return sum(part.nodes.log_total for part in self.parts)
        return sum(
            part.integrator.log_total(allowed / count, allowed / np.sqrt(count))
            for part in self.parts
        )

    def extended(self, model: CompiledModel) -> Fit:
        """The fit of a model that has further unknowns but no further data."""
        if model is self.model:
            return self
        return self._reused(model) or Fit.of(model, self.asked)

    def _reused(self, model: CompiledModel) -> Fit | None:
        """This rule for θ under a model with further Gaussian unknowns, if θ is laid out alike."""
        choices, old = self.plan.choices, self.parts[0]
        plan = model.replanned(replace(choices, alone=())) if choices.centred else model.plan
        ours, theirs = self.plan.coordinates, plan.coordinates
        alike = ours.places == theirs.places and choices.sites.keys() == plan.choices.sites.keys()
        alike = alike and ours.pieces == theirs.pieces
        if plan.partition or self.plan.partition or not (alike and self._keeps_order(model)):
            return None
        part = replace(plan.parts[0], sites=old.part.sites, kept=old.part.kept)
        if old.part.block.system.always_qr or _needs_qr(part, old.centre, old.tolerance):
            part = replace(part, block=part.block.by_qr())
        rounding = max(old.rounding, _require_digits(plan, part, old.centre, old.tolerance))
        return Fit(model, plan, (replace(old, part=part, rounding=rounding),), self.asked)

    def with_every_state(self) -> Fit:
        """For leaving data out, after which a discrete state that had no mass may have much."""
        if all(found.part.kept is None for found in self.parts):
            return self
        return Fit.of(self.model, self.asked, self.model.replanned(Choices(every_state=True)))

    def _keeps_order(self, model: CompiledModel) -> bool:
        """Whether no hyperparameter has a dimension whose labels have moved."""
        old, new = self.model.snapshot, model.snapshot
        moved = old.relabelled(new)[1]
        return all(moved.isdisjoint(old.dims_of(name)) for name in self.plan.coordinates.places)

    @cached_property
    def uncollapsed(self) -> Fit | None:
        """The fit with a few conjugate scalars integrated numerically, if a grid can take them."""
        scalars = sum(c.parameters[0].size for c in self.plan.conjugates.values())
        if scalars and scalars + self.plan.coordinates.size <= GRID_AXES:
            with suppress(SolveError):
                return Fit.of(self.model, self.asked, self.model.replanned(Choices(collapse=False)))
        return None


def _best_point(part: Part, density: LogDensity, u: Array) -> Array:
    """θ at a point, in its likeliest discrete state."""
    state = density.by_state(u[None]).argmax(axis=1) if density.states > 1 else np.zeros(1, int)
    return part.points(u[None], state)[0]


def _search(plan: Plan, part: Part, asked: float | None, probes: Array | None = None) -> PartFit:
    """A part with the modes of its θ found, and its rounding error known to be small."""
    # A copy's own scalars are integrated within θ, so the two together count as many axes.
    nested = bool(part.plates and part.dimension)
    tolerance = asked or (COARSE_TOLERANCE if nested else default_tolerance(part.dimension))
    allowed, declared = rounding_allowed(tolerance), part
    part, density, prior, modes = _find_modes(plan, part, tolerance, probes)
    u = modes[0].centre if modes else density.start
    centre = _best_point(part, density, u)
    if not modes and (prior or (len(centre) and not np.isfinite(density.by_state(u[None])).any())):
        raise detector.nowhere_finite(plan, part, centre)
    if _needs_qr(part, centre, tolerance):
        return _search(plan, replace(declared, block=part.block.by_qr()), asked, probes)
    fall = (u - density.start) * density.logarithmic
    if fall.min(initial=0) < _ROUNDING_LEVEL and _losses(part, centre, tolerance)[0] > tolerance:
        raise improper(density, np.minimum(fall, 0))
    rounding = _require_digits(plan, part, centre, tolerance)
    if part.sites:
        whole = replace(part, sites=None).density(allowed).knowing(modes[0].value)
        density = replace(density, inner=part.sites.sampler(whole, modes))
    return PartFit(part, Integrator(density, modes, prior, tolerance), centre, rounding)


def _losses(part: Part, theta: Array, tolerance: float) -> Array:
    return part.block.condition(theta[None], rounding_allowed(tolerance))[1].losses()[:, 0]


def _needs_qr(part: Part, theta: Array, tolerance: float) -> bool:
    """Whether Cholesky loses digits that its own quick estimate does not show."""
    system = part.block.system
    if not len(theta) or system.always_qr:
        return False
    lossy = not _losses(part, theta, tolerance).max() <= rounding_allowed(tolerance)
    return lossy and bool(system.repairable(part.block.table(theta[None])).all())


def _find_modes(
    plan: Plan, part: Part, tolerance: float, probes: Array | None
) -> tuple[Part, LogDensity, PriorRange | None, list[Mode]]:
    """The part as the search has prepared it; the density of θ, its prior's range, its modes."""
    allowed, first = rounding_allowed(tolerance), None
    if part.plates:
        part, first = _with_rules(part, tolerance, probes)
    if part.sites:
        part, first = _with_stand_ins(part, allowed)
    density = part.density(allowed)
    if not density.dimension:
        return part, density, None, []
    prior, prunes = PriorRange(density), density.states > states.MANY and not part.plates
    try:
        if (
            prunes
            and not plan.choices.every_state
            and (found := states.with_mass(density, prior, tolerance))
        ):
            part = replace(part, kept=found.states) if len(found.states) < density.states else part
            density = found.informing(part.density(allowed))
            return part, density, PriorRange(density), found.modes
        search = find_modes(density, prior, first)
        more = shoulders(density, prior, search, part.declared, tolerance) if search.modes else []
        return part, density, prior, search.modes + more
    except AccuracyError:
        detector.require_digits(plan, part, _best_point(part, density, density.start), 0.0)
        raise


def _require_digits(plan: Plan, part: Part, centre: Array, tolerance: float) -> float:
    """The rounding error at the mode of θ, unless it is too large in some block."""
    allowed, most = rounding_allowed(tolerance), tolerance / 4 if len(centre) else _CLOSED_FORM_LOSS
    rounding = detector.require_digits(plan, part, centre, allowed, most)
    if not (len(centre) or part.plates or np.isfinite(part.log_marginal(centre[None], np.inf)[0])):
        raise detector.nowhere_finite(plan, part, centre)
    for plate in part.plates:
        sound = plate.nodes_at(centre[None], plate.coarse_level).loss[0] <= allowed
        if not sound.all():
            raise UnresolvedError(plate, np.flatnonzero(~sound), "loses too many digits")
    return rounding


def _each_copy(part: Part, tolerance: float) -> float:
    """The error allowed in each copy's log evidence."""
    return tolerance * _PLATES_SHARE / sum(map(len, part.plates))


def _with_stand_ins(part: Part, allowed: float) -> tuple[Part, Mode | None]:
    """The part with EP solved at a mode of θ, from where it settles quickly; and that mode."""
    assert part.sites
    density = part.density(allowed)
    found = climb(density, density.start[None], np.diag(PriorRange(density).width / 2))
    return (
        (replace(part, sites=part.sites.around(found[0].centre, list(part.axes.names))), found[0])
        if found
        else (part, None)
    )


def _with_rules(part: Part, tolerance: float, probes: Array | None) -> tuple[Part, Mode | None]:
    """The part with a rule for each copy, measured around a mode of θ; and that mode."""

    def at(theta: Array, allowed: float) -> Part:
        return replace(
            part,
            plates=tuple(p for plate in part.plates for p in calibrated(plate, theta, allowed)),
        )

    each = _each_copy(part, tolerance)
    if not len(part.axes.start):
        return at(np.zeros((1, 0)), each), None
    start = part.axes.start[None, : part.dimension]
    every = part.points(np.repeat(start, len(part.states), axis=0), np.arange(len(part.states)))
    likely = every[np.argsort(-part.prior.log_density(every), kind="stable")[: 2 * _PROBED_AXES]]
    if not part.dimension:
        return at(likely if probes is None else probes, each), None
    rough = at(likely[:1], _ROUGHLY)
    density = rough.density(rounding_allowed(tolerance))
    found = climb(density, start, np.diag(PriorRange(density).width / 2))
    if not (found and found[0].settled):
        return rough, None
    mode, centre = found[0], _best_point(rough, density, found[0].centre)
    # The widest logarithmic axes change the shape of a copy's posterior the most.
    sds = np.linalg.norm(mode.root, axis=1)
    axes = np.argsort(-sds * density.logarithmic, kind="stable")[:_PROBED_AXES]
    steps = _PROBE_SDS * (mode.root @ mode.root.T / sds).T[axes]
    around = mode.centre + np.concatenate([0 * steps[:1], steps, -steps])
    around = around[density(around) > mode.value - 3 * _PROBE_SDS**2]
    theta = np.hstack([around, np.tile(centre[part.dimension :], (len(around), 1))])
    return at(theta if probes is None else np.vstack([theta, probes]), each), mode


def _centred(
    model: CompiledModel, plan: Plan, found: PartFit, tolerance: float | None
) -> Fit | None:
    """The fit in declared coordinates, where the data pin down some non-centred variables."""
    density, coordinates = found.integrator.density, plan.coordinates
    if density.dimension <= GRID_AXES or plan.choices.centred:
        return None
    pinned = [
        name
        for name in coordinates.non_centred
        if all(
            funnels.is_closed(density, b.mode, coordinates.places[name])
            for b in found.integrator.basins
        )
    ]
    with suppress(SolveError):
        return (
            Fit.of(model, tolerance, model.replanned(replace(plan.choices, centred=pinned)))
            if pinned
            else None
        )
    return None


def _verify(plan: Plan, found: PartFit, declared: Part) -> PartFit:
    """The fit, once its rule has converged and nothing is hidden beyond it."""
    if not len(found.centre):
        return found
    if found.part.plates and (probes := _probes_that_fail(found, declared)) is not None:
        found = _search(plan, declared, found.tolerance, probes)
        if _probes_that_fail(found, declared) is not None:
            raise UnresolvedError(
                declared.plates[0],
                np.arange(len(declared.plates[0])),
                "changes too much with the hyperparameters",
            )
    _ = found.integrator.rough  # so that a refusal comes now
    return found


def _probes_that_fail(found: PartFit, declared: Part) -> Array | None:
    """Outlying values of θ, if the plates' rules prove wrong at any when measured there."""
    integrator, nodes = found.integrator, found.integrator.rough
    if not integrator.is_random and integrator.settled[0].level.family is Rule.HERMITE:
        return None  # the posterior is then no wider than was probed
    theta = found.at(nodes)[0]
    order = np.argsort(-nodes.weight)
    heavy = order[: nodes.weight[order].cumsum().searchsorted(1 - found.tolerance / 10) + 1]
    extremes = np.unique([theta[heavy].argmin(axis=0), theta[heavy].argmax(axis=0)])
    if integrator.basins:
        extremes = extremes[
            np.argsort(-integrator.basins[0].mode.distance(nodes.u[heavy[extremes]]))
        ]
    probes = np.vstack([found.centre, theta[heavy[extremes[: 2 * _PROBED_AXES]]]])
    each = _each_copy(declared, found.tolerance)
    plates = tuple(p for plate in declared.plates for p in calibrated(plate, probes, each))
    allowed = rounding_allowed(found.tolerance) * 100
    used, measured = (
        p.log_marginal(probes, allowed)[0] for p in (found.part, replace(found.part, plates=plates))
    )
    return None if np.allclose(used, measured, rtol=1e-12, atol=5 * found.tolerance) else probes
