"""Named quantities, as scalars whose distribution is known once a block's coordinates are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import pymc_exact.detector.graph as gr
from pymc_exact.blocks.families import LOGNORMAL, NORMAL, Family
from pymc_exact.blocks.readout import Readout
from pymc_exact.detector.graph import Shape, Value, smoothness
from pymc_exact.detector.graph import elementwise as el
from pymc_exact.detector.graph.linearity import is_linear
from pymc_exact.detector.graph.logarithms import argument_of
from pymc_exact.detector.lowering import forms
from pymc_exact.detector.lowering.plan import Plan
from pymc_exact.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class Quantity:
    """A value to summarise, and its distribution given all the unknowns if that is known."""

    name: str
    value: Value
    """What to draw, if it comes to that."""
    family: Family | None
    parameters: tuple[Value, ...]
    """Each broadcasts to the value's shape. None stands for zero."""

    @classmethod
    def of(cls, name: str, value: Value) -> Quantity:
        """A function of the unknowns."""
        return cls(name, value, NORMAL, (value, None))

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def size(self) -> int:
        return self.value.size


@dataclass(frozen=True)
class Located:
    """Some quantities laid end to end, and the unit that each scalar belongs to, or -1."""

    names: list[str]
    readout: Readout
    unit: Array
    grows: bool
    """Whether they may grow faster with θ than the hyperparameters themselves do."""
    conjugate: Array | None
    """For conjugate scalars: which element each is, and which simplex it belongs to."""


def _as_conjugate(plan: Plan, quantity: Quantity) -> tuple[Quantity, Array] | None:
    """A quantity that only picks elements of conjugate variables, under their own family."""
    sources, at = gr.unmoved(quantity.parameters[0])
    found = [
        plan.conjugates.get(s.info) if gr.symbolic(s) and s.op is gr.INPUT else None
        for s in sources
    ]
    posteriors = [one for one in found if one]
    plain = quantity.family is NORMAL and quantity.parameters[1] is None
    if not plain or len(posteriors) < len(found) or len({p.pair.marginal for p in posteriors}) > 1:
        return None
    parameters = [
        gr.gather(each, at) for each in zip(*(p.marginal for p in posteriors), strict=True)
    ]
    ids = []
    for source, posterior in zip(sources, posteriors, strict=True):
        element = (source.deps.bit_length() << 40) + np.arange(source.size)
        ids.append(
            [
                element,
                element
                - np.arange(source.size) % (source.shape[-1] if posterior.pair.simplex else 1),
            ]
        )
    return replace(
        quantity, family=posteriors[0].pair.marginal, parameters=tuple(parameters)
    ), np.hstack(ids)[:, at.ravel()]


def _with_known_family(plan: Plan, quantity: Quantity) -> tuple[Quantity, Array | None] | None:
    graph = plan.joint.graph
    gaussian, known = graph.proof.gaussian, sum(h.value.deps for h in plan.variables)
    inputs = gr.ancestry(quantity.parameters, lambda node: True) if quantity.family else ()
    if quantity.family is None or any(not node.args and not node.deps for node in inputs):
        return None  # it is built on a response that is to be drawn
    first, *rest = quantity.parameters
    if any(gr.deps(p) & ~known for p in rest):
        return None
    if gr.deps(first) & ~known & ~gaussian:
        return _as_conjugate(plan, quantity)
    if not gr.deps(first) & gaussian or (not quantity.family.scipy and is_linear(first, gaussian)):
        return quantity, None
    plain = quantity.family is NORMAL and rest[0] is None
    exponent = argument_of(el.exp, first) if plain else None
    if exponent is not None and is_linear(exponent, gaussian):
        return replace(quantity, family=LOGNORMAL, parameters=(exponent, None)), None
    return None


def locate(plan: Plan, quantities: Sequence[Quantity], together: bool = False) -> list[Located]:
    """The quantities that have a known family: in batches of one kind, or all `together`."""
    gaussian, batches = (
        plan.joint.graph.proof.gaussian,
        dict[object, list[tuple[Quantity, Array | None]]](),
    )
    for quantity in quantities:
        if found := _with_known_family(plan, quantity):
            family, parameters = found[0].family, found[0].parameters
            discrete = not any(gr.deps(p) & plan.functions.continuous for p in parameters)
            kind = (
                discrete and not gr.deps(parameters[0]) & gaussian,
                family,
                bool(gr.deps(parameters[0]) & gaussian),
                found[1] is None,
                *(p is None for p in parameters),
            )
            batches.setdefault(None if together else kind, []).append(found)
    return [_located(plan, *zip(*batch, strict=True)) for batch in batches.values()]


def _located(
    plan: Plan, quantities: Sequence[Quantity], conjugate: Sequence[Array | None]
) -> Located:
    affine, family = plan.joint.layout.affine.fork(), quantities[0].family
    assert family
    table, linear, numbers = affine.table, None, list[Array | None]()
    for column in zip(*(quantity.parameters for quantity in quantities), strict=True):
        values = list(zip(column, quantities, strict=True))
        values = [(np.zeros(()) if v is None else v, q) for v, q in values]
        if all(v is None for v in column):
            numbers.append(None)
        elif any(gr.deps(v) & affine.gaussian for v in column):
            linear = forms.join([affine(gr.broadcast(v, q.shape)) for v, q in values]).linear()
            linear = plan.columns.with_joined(table, linear, plan.joined)
            numbers.append(None)
        else:
            ids = [np.broadcast_to(table.source(v), q.shape).ravel() for v, q in values]
            numbers.append(np.concatenate(ids))
    size, functions = sum(q.size for q in quantities), plan.functions.of(table)
    unit = np.full(size, 0)
    if plan.partition:
        incidence = plan.columns.incidence(functions, linear, [n for n in numbers if n is not None])
        unit = np.full(size, -1) if incidence is None else plan.partition.unit_of(incidence)
    grows = any(
        gr.symbolic(p) and p.args and p.deps & ~affine.gaussian
        for q in quantities
        for p in q.parameters
    )
    members = None if conjugate[0] is None else np.hstack(conjugate)  # type: ignore[arg-type]
    if (
        plan.partition
        and smoothness.smoothness(
            [p for q in quantities for p in q.parameters], functions.continuous, functions.positive
        )
        == gr.JUMPS
        and family is NORMAL
    ):
        # A plate's rules cannot follow a jump.
        unit = np.where(unit < plan.partition.parts, unit, -1)
    readout = Readout(functions, family, size, tuple(numbers), linear)
    return Located([q.name for q in quantities], readout, unit, grows and members is None, members)


def is_heavy_ratio(plan: Plan, value: Value) -> bool:
    """Whether it is divided by a Gaussian unknown, whose density at zero leaves it no mean."""
    gaussian = plan.joint.graph.proof.gaussian
    for node in gr.ancestry([value], lambda node: node.op.passes or node.op is el.reciprocal):
        divides = node.op is el.divide or node.op is el.reciprocal
        divisor = node.args[-1] if divides else None
        if (
            gr.deps(divisor) & gaussian
            and is_linear(divisor, gaussian)
            and smoothness.never_zero(node)
        ):
            return node.op is el.reciprocal or node.args[0] is not divisor
    return False


def some_of(quantity: Quantity, at: Array) -> Quantity:
    """Some of a quantity's elements, by their sorted flat positions."""
    if len(at) == quantity.size:
        return quantity
    value, *parameters = (
        None if p is None else gr.gather([gr.broadcast(p, quantity.shape)], at)
        for p in (quantity.value, *quantity.parameters)
    )
    return Quantity(quantity.name, value, quantity.family, tuple(parameters))


def fixed_rows(quantity: Quantity) -> Array:
    """Whether each element is a known number, as the past of a forecast series is."""
    sources, at = gr.unmoved(quantity.value)
    return np.repeat([not gr.symbolic(s) for s in sources], [s.size for s in sources])[at.ravel()]
