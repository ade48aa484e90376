"""Compiles the disjuncts of a property into goals on a network's scores."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...models.exact import ROUNDOFF
from ...models.features import Region
from ...models.goal import Goal
from ...models.graph.builder import GraphBuilder, SymbolicTensor
from ...models.graph.heads import Head, OutputActivation
from ...models.graph.network import GraphNetwork
from ...models.native.mlp import MAX_MAGNITUDE, MLP, Perceptron
from ...models.network import Network
from ...models.specification import Disjunction, OutputConstraint, VerificationProperty
from ...models.traced import TracedModel
from ...models.transforms import append_input_outputs
from ...runtime.arrays import Bools, Floats
from ...runtime.clock import Deadline
from .goals import MAX_GOAL_WEIGHTS, build_score_goal
from .logits import is_linear_in_logits, rewrite_on_logits

_MIN_BATCHED_REGIONS = 8
_TAUTOLOGY = (OutputConstraint((), Fraction(1), False),)
_OVERFLOW_MESSAGE = f"the network's values can pass the limit of {MAX_MAGNITUDE:g}"


class GoalCompiler:
    """`core` outputs the network's scores, followed by the inputs that constraints mention."""

    def __init__(
        self,
        model: MLP | TracedModel,
        specification: VerificationProperty,
        integer_mask: Bools,
        *,
        accepts_graphs: bool,
    ) -> None:
        self._model = model
        constraints = {
            id(constraint): constraint
            for region in specification.unsafe_regions
            for constraints in region.disjuncts
            for constraint in constraints
        }.values()
        variables = {
            i
            for c in constraints
            for i, _ in (c.arithmetic and c.arithmetic.error_terms) or c.terms
        }
        self._input_indices = sorted(~index for index in variables if index < 0)
        self.head: Head | None = None
        """Set if the scores are logits, onto which the constraints are rewritten."""
        network: Network | GraphNetwork
        if isinstance(model, MLP):
            _check_unscaled(model)
            network = Network.from_layers(model.network.layers, integer_mask)
        else:
            head = model.head
            # Rounded activations tie where their logits do not.
            is_rounded = specification.declarations.has_float_semantics
            keeps_order = not is_rounded or head.activation is OutputActivation.NONE
            is_linear = all(is_linear_in_logits(constraint, head) for constraint in constraints)
            if model.output_graph is None or (keeps_order and is_linear):
                self.head = head
                has_many_regions = len(specification.unsafe_regions) >= _MIN_BATCHED_REGIONS
                if accepts_graphs and (model.prefers_graph or has_many_regions):
                    network = GraphNetwork.from_graph(model.graph, integer_mask)
                else:
                    network = model.network
            else:
                network = GraphNetwork.from_graph(model.output_graph, integer_mask)
        self._score_count = network.n_outputs
        self.core = self._append_inputs(network)

    def create_rounding_core(self) -> Network | GraphNetwork:
        """Return a graph like `core`, on which a proof covers the runtime's rounding."""
        model = self._model
        assert isinstance(model, TracedModel)
        graph = model.graph if self.head else model.output_graph
        assert graph is not None
        network = GraphNetwork.from_graph(graph, model.integer_mask, model.roundoff)
        return self._append_inputs(network)

    def compile_goal(
        self,
        disjuncts: Disjunction,
        region: Region,
        deadline: Deadline,
        score_errors: Floats | float = 0.0,
        relative_error: float = 0.0,
    ) -> Goal | None:
        """Return a goal that every unsafe input satisfies, or `None` if there can be none.

        It is relaxed to allow for `score_errors`, and for `relative_error` in the outputs.
        """
        if self.head:
            disjuncts = rewrite_on_logits(disjuncts, self.head, relative_error)
        if not (disjuncts := _remove_constant_constraints(disjuncts)):
            return None
        constraints = [constraint for constraints in disjuncts for constraint in constraints]
        if len(constraints) * self.core.n_outputs > MAX_GOAL_WEIGHTS:
            raise UnsupportedError(
                f"the property's {len(constraints):,} constraints times {self.core.n_outputs:,} "
                f"outputs exceed the limit of {MAX_GOAL_WEIGHTS:,}"
            )
        errors = np.zeros(self.core.n_outputs)
        errors[: self._score_count] = score_errors
        if isinstance(self.core, Network) and isinstance(self._model, TracedModel):
            magnitudes = np.maximum(-region.low, region.high)
            errors[: self._score_count] += self._model.lowering.bound_errors(magnitudes)
        # The normal form repeats constraints, so each distinct one is converted once.
        distinct = {id(constraint): constraint for constraint in constraints}
        row_indices = dict(zip(distinct, range(len(distinct)), strict=True))
        rows = [row_indices[id(constraint)] for constraint in constraints]
        weights, offsets = self._convert_constraints(list(distinct.values()), region, deadline)
        relaxations = np.abs(weights) @ errors + relative_error * np.abs(offsets)
        offsets = np.where(relaxations > 0, np.nextafter(offsets + relaxations, np.inf), offsets)
        strict = np.array([constraint.strict for constraint in constraints])
        start = np.cumsum([0, *map(len, disjuncts)])
        return build_score_goal(
            self.core, weights[rows], _clip_magnitudes(offsets)[rows], strict, start
        )

    def check_magnitudes(self, region: Region) -> None:
        """Raise if the bounds of a dense network can overflow on `region`."""
        magnitudes = np.maximum(-region.low, region.high)
        for layer in self.core.layers if isinstance(self.core, Network) else ():
            with np.errstate(over="ignore"):
                magnitudes = magnitudes @ layer.abs_weights + np.abs(layer.bias)
            if not magnitudes.max(initial=0) < MAX_MAGNITUDE:
                raise UnsupportedError(_OVERFLOW_MESSAGE)

    def _convert_constraints(
        self, constraints: list[OutputConstraint], region: Region, deadline: Deadline
    ) -> tuple[Floats, Floats]:
        """Return float weights and offsets, with the offsets rounded so that no point is lost."""
        shape = len(constraints), self.core.n_outputs
        weights, weight_errors, offsets = np.zeros(shape), np.zeros(shape), np.zeros(shape[0])
        columns = {~index: self._score_count + i for i, index in enumerate(self._input_indices)}
        for row, constraint in enumerate(constraints):
            deadline.raise_if_expired()
            terms, constant = constraint.terms, constraint.constant
            if arithmetic := constraint.arithmetic:
                constant += Fraction(arithmetic.error_constant)
                for index, error in arithmetic.error_terms:
                    weight_errors[row, columns.get(index, index)] = error
            elif any(factor not in (1, -1) for _, factor in terms):
                terms, constant = _scale_to_floats(constraint)
            for index, factor in terms:
                weights[row, column := columns.get(index, index)] = nearest = float(factor)
                if factor.as_integer_ratio() != nearest.as_integer_ratio():
                    weight_errors[row, column] += ROUNDOFF * abs(nearest)
            offsets[row] = nearest = float(constant)
            if constant.as_integer_ratio() != nearest.as_integer_ratio() and nearest < constant:
                offsets[row] = math.nextafter(nearest, math.inf)
        if weight_errors.any():
            magnitudes = _clip_magnitudes(np.abs(self.core.bound_scores(region)).max(axis=0))
            errors = 2 * weight_errors @ magnitudes
            offsets = np.where(errors > 0, np.nextafter(offsets + errors, np.inf), offsets)
        return weights, offsets

    def _append_inputs(self, network: Network | GraphNetwork) -> Network | GraphNetwork:
        if not self._input_indices:
            return network
        if isinstance(network, Network):
            return append_input_outputs(network, self._input_indices)
        builder = GraphBuilder(network.n_columns)
        scores = builder.add_graph(network.graph, builder.inputs)
        graph = builder.build(SymbolicTensor(np.r_[scores.ids, self._input_indices]))
        return GraphNetwork.from_graph(graph, network.cells.integral, network.roundoff)


def _check_unscaled(model: MLP) -> None:
    """An `MLP` scales huge outputs down, which keeps their class but not their values."""
    parameters: tuple[Any, Any]
    if isinstance(model, Perceptron):
        parameters = model.weights, model.bias
    else:
        parameters = model.weights[-1], model.biases[-1]
    for stored, original in zip(model.network.layers[-1].exact_parameters, parameters, strict=True):
        if not np.array_equal(np.ravel(stored), np.ravel(original)):
            raise UnsupportedError(_OVERFLOW_MESSAGE)


def _remove_constant_constraints(disjuncts: Disjunction) -> Disjunction:
    """Drop the disjuncts with a false constant and the true constants, but keep one row each."""
    if all(constraints and all(c.terms for c in constraints) for constraints in disjuncts):
        return disjuncts
    return [
        tuple(c for c in constraints if c.terms or c.arithmetic) or _TAUTOLOGY
        for constraints in disjuncts
        if all(c.terms or c.arithmetic or c.is_satisfied_by([], []) for c in constraints)
    ]


def _scale_to_floats(
    constraint: OutputConstraint,
) -> tuple[tuple[tuple[int, Fraction], ...], Fraction]:
    """Clear the denominators of the factors, so that short decimals become exact floats."""
    factors = [factor for _, factor in constraint.terms]
    scale = Fraction(math.lcm(*(factor.denominator for factor in factors)))
    scale /= 1 << int(max(map(abs, factors)) * scale).bit_length() - 1
    limit = Fraction(MAX_MAGNITUDE) ** 2
    terms = tuple((index, factor * scale) for index, factor in constraint.terms)
    return terms, max(-limit, min(constraint.constant * scale, limit))


def _clip_magnitudes(values: Floats) -> Floats:
    """Limit `values` to a magnitude far past any output, which keeps a constraint's meaning."""
    return np.clip(np.nan_to_num(values, nan=np.inf), -(MAX_MAGNITUDE**2), MAX_MAGNITUDE**2)
