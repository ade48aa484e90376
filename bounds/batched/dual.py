"""α,β-CROWN on the reduced program: Lagrangian lower bounds for a batch of subproblems.

`alpha` selects each neuron's relaxation. `beta` is the multiplier of a row's branching constraint:
positive for its lower bound and negative for its upper bound. Any values give a valid bound. The
gradient is one forward pass through the relaxation, so no automatic differentiation is needed.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from ...models.exact import ROUNDOFF
from ...models.graph.nonlinearities import Relaxation
from ...runtime.arrays import Ints
from ...runtime.clock import Deadline
from ...runtime.tensors import Array, Backend, cast_like, create_zeros, get_namespace, to_numpy
from .program import AffineRows, ReducedProgram

_BETA_STEP, _MULTIPLIER_STEP, _STEP_DECAY = 0.25, 0.1, 0.95
_FIRST_MOMENT_DECAY, _SECOND_MOMENT_DECAY = 0.7, 0.95
_MIN_COMPACTION_BATCH = 16


@dataclass(eq=False)
class ColumnBatch:
    """A record of arrays whose last axis is the batch."""

    def __len__(self) -> int:
        return int(getattr(self, fields(self)[0].name).shape[-1])

    def select(self, columns: Array) -> Self:
        if isinstance(columns, slice):
            return type(self)(*(array[..., columns] for array in self.get_arrays()))
        return type(self)(*(take_columns(array, columns) for array in self.get_arrays()))

    def concatenate(self, *others: Self) -> Self:
        groups = zip(*(batch.get_arrays() for batch in (self, *others)), strict=True)
        return type(self)(*(get_namespace(group[0]).concatenate(group, -1) for group in groups))

    def get_arrays(self) -> list[Array]:
        return [getattr(self, field.name) for field in fields(self)]


def take_columns(array: Array, columns: Ints) -> Array:
    """Index the last axis. Unlike NumPy's indexing, `take` keeps the result row-major."""
    return array.take(columns, -1) if isinstance(array, np.ndarray) else array[..., columns]


@dataclass(eq=False)
class NodeBatch(ColumnBatch):
    bound: Array
    """A lower bound on the objective in each node of a search."""


@dataclass(eq=False)
class Subproblems(NodeBatch):
    """Each minimises a convex combination of objective rows, under its own row bounds."""

    lower: Array
    upper: Array
    alpha: Array
    beta: Array
    objective_rows: Array
    """Indices of shape (k, batch). A shorter list is padded by repetition."""
    multipliers: Array

    def select(self, columns: Array) -> Self:
        if self.lower.shape[1] == len(self):
            return super().select(columns)
        per_column = replace(self, lower=self.beta[:0], upper=self.beta[:0]).get_arrays()
        selected = type(self)(*(take_columns(array, columns) for array in per_column))
        return replace(selected, lower=self.lower, upper=self.upper)


@dataclass(eq=False)
class DualSolution:
    bound: Array
    coefficients: Array
    """The coefficient of each variable when it was substituted."""
    planes: list[tuple[Array, Array, Array]]
    """Per stage: `is_lower`, and the slopes and intercept that bound each residual."""


class DualSolver:
    """Lower bounds on `objective`. Only `certify_bounds`, in float64, proves anything."""

    def __init__(
        self, program: ReducedProgram, objective: AffineRows, mass: Array, backend: Backend
    ) -> None:
        """`mass` is as `NeuronStage.row_mass`, for the rows of `objective`."""
        self.backend, self._mass = backend, mass
        self._double = program, objective
        self.program = program.convert(backend.single_precision)
        self.objective = objective.convert(backend.single_precision)
        xp, empty = backend.namespace, backend.single_precision.create_zeros(0, 1)
        self.root_lower = xp.concatenate([empty, *(s.lower for s in self.program.stages)])
        self.root_upper = xp.concatenate([empty, *(s.upper for s in self.program.stages)])

    def create_roots(self, objective_rows: Ints) -> Subproblems:
        """Return subproblems that share one column of row bounds."""
        xp, single = self.backend.namespace, self.backend.single_precision
        zeros = single.create_zeros(self.program.row_count, objective_rows.shape[1])
        relaxations = self.relax(self.root_lower, self.root_upper)
        alpha = xp.concatenate([self.root_lower[:0], *(r.parallel_alpha for r in relaxations)])
        return Subproblems(
            single.convert(np.full(objective_rows.shape[1], -np.inf)),
            self.root_lower,
            self.root_upper,
            alpha + zeros[: len(alpha)],
            zeros,
            single.convert(objective_rows),
            single.convert(np.full(objective_rows.shape, 1 / len(objective_rows))),
        )

    def relax(self, lower: Array, upper: Array) -> list[Relaxation]:
        return [
            s.function.relax(s.split_arguments(lower[s.rows]), s.split_arguments(upper[s.rows]))
            for s in self.program.stages
        ]

    def certify_bounds(self, batch: Subproblems) -> Array:
        """Recompute the bounds in float64, less an allowance for every rounding in them."""
        names = "lower", "upper", "alpha", "beta", "multipliers"
        batch = replace(batch, **{n: self.backend.convert(getattr(batch, n)) for n in names})
        return self.solve(batch, self.relax(batch.lower, batch.upper), certified=True).bound

    def solve(
        self, batch: Subproblems, relaxations: list[Relaxation], *, certified: bool = False
    ) -> DualSolution:
        """Back-substitute the objective through the stages, last to first."""
        program, objective = self._double if certified else (self.program, self.objective)
        xp, rows, multipliers = self.backend.namespace, batch.objective_rows, batch.multipliers
        coefficients = create_zeros((program.variable_count, len(batch)), batch.alpha)
        for row, multiplier in zip(rows, multipliers, strict=True):
            coefficients += objective.weights[row].T * multiplier
        bound = (multipliers * (objective.bias - objective.error)[rows, 0]).sum(0)
        mass = (multipliers * self._mass[rows, 0]).sum(0) if certified else 0.0
        if has_splits := bool(batch.beta.any()):
            beta = batch.beta
            bound += (beta.clip(0, None) * batch.lower + beta.clip(None, 0) * batch.upper).sum(0)
        planes = []
        for stage, relaxation in zip(program.stages[::-1], relaxations[::-1], strict=True):
            factors = coefficients[stage.variables]
            is_lower = factors >= 0
            slopes, intercept = relaxation.select_bound(is_lower, batch.alpha[stage.neurons])
            if certified:
                steepness = (abs(slopes) + abs(stage.slopes)) * abs(factors)
                sensitivity = steepness.reshape(-1, len(batch)) + abs(batch.beta[stage.rows])
                mass = mass + stage.row_mass[:, 0] @ sensitivity
                mass = mass + (abs(factors) * (abs(intercept) + abs(stage.offset))).sum(0)
            slopes, intercept = slopes - stage.slopes, intercept - stage.offset
            planes.append((is_lower, slopes, intercept))
            row_factors = (factors * slopes).reshape(-1, len(batch))
            if has_splits:
                row_factors -= batch.beta[stage.rows]
            bound += (factors * intercept).sum(0) + stage.bias[:, 0] @ row_factors
            bound -= stage.error[:, 0] @ abs(row_factors) + stage.neuron_error[:, 0] @ abs(factors)
            coefficients[: stage.start] += stage.weights.T @ row_factors
        input_count = len(program.free_inputs)
        bound -= program.input_radius[:, 0] @ xp.abs(coefficients[:input_count])
        if certified:
            bound -= mass * (2 * (program.variable_count + program.row_count + 64) * ROUNDOFF)
        return DualSolution(bound, coefficients, planes[::-1])

    def recover_primal(self, solution: DualSolution) -> tuple[Array, Array]:
        """Return the variables and rows at which the relaxed objective is least."""
        program, xp = self.program, self.backend.namespace
        variables, input_count = xp.empty_like(solution.coefficients), len(program.free_inputs)
        variables[:input_count] = xp.sign(solution.coefficients[:input_count])
        variables[:input_count] *= -program.input_radius
        rows = create_zeros((program.row_count, variables.shape[1]), variables)
        for stage, (_, slopes, intercept) in zip(program.stages, solution.planes, strict=True):
            rows[stage.rows] = stage.weights @ variables[: stage.start] + stage.bias
            linear_part = (slopes * stage.split_arguments(rows[stage.rows])).sum(0)
            variables[stage.variables] = linear_part + intercept
        return variables, rows

    def optimize(
        self,
        batch: Subproblems,
        step_count: int,
        alpha_step: float,
        deadline: Deadline,
        target: float = np.inf,
    ) -> None:
        """Raise the bounds in place by projected Adam. One that exceeds `target` is left alone."""
        xp, columns = self.backend.namespace, np.arange(len(batch))
        work, adam = batch.select(columns), None
        work.bound = work.bound - np.inf
        best = work.select(columns)
        relaxations = self.relax(work.lower, work.upper)
        for step in range(step_count + 1):
            solution = self.solve(work, relaxations)
            is_better = solution.bound > best.bound
            work.bound = solution.bound
            for name in ("bound", "alpha", "beta", "multipliers"):
                setattr(best, name, xp.where(is_better, getattr(work, name), getattr(best, name)))
            is_open = to_numpy(~(best.bound > target))
            if step == step_count or not is_open.any() or deadline.expired:
                break
            adam = adam or self._start_adam(work, solution, alpha_step)
            self._run_dual_ascent(work, adam, relaxations, solution, step)
            if len(work) >= _MIN_COMPACTION_BATCH and is_open.mean() < 0.75:
                _store_parameters(batch, columns, best)
                kept = np.flatnonzero(is_open)
                work, best, adam = work.select(kept), best.select(kept), adam.select(kept)
                columns, relaxations = columns[kept], self.relax(work.lower, work.upper)
        _store_parameters(batch, columns, best)

    def _start_adam(
        self, batch: Subproblems, solution: DualSolution, alpha_step: float
    ) -> _AdamState:
        """Scale the step of each `beta` by the coefficients that it competes with."""
        xp, sizes = self.backend.namespace, [batch.alpha * 0 + alpha_step]
        if bool(((batch.lower > self.root_lower) | (batch.upper < self.root_upper)).any()):
            for stage, (_, slopes, _) in zip(self.program.stages, solution.planes, strict=True):
                factors = abs(solution.coefficients[stage.variables])
                scale = (factors + factors.mean(0)) * _BETA_STEP
                if not stage.function.is_piecewise_linear:
                    scale = scale * (abs(slopes) + abs(stage.slopes))
                sizes.append(xp.broadcast_to(scale, slopes.shape).reshape(-1, len(batch)))
        step_sizes = xp.concatenate([*sizes, batch.multipliers * 0 + _MULTIPLIER_STEP])
        return _AdamState(step_sizes, xp.zeros_like(step_sizes), xp.zeros_like(step_sizes))

    def _run_dual_ascent(
        self,
        batch: Subproblems,
        adam: _AdamState,
        relaxations: list[Relaxation],
        solution: DualSolution,
        step: int,
    ) -> None:
        xp, neuron_count, term_count = (
            self.backend.namespace,
            len(batch.alpha),
            len(batch.multipliers),
        )
        variables, rows = self.recover_primal(solution)
        gradient = xp.zeros_like(adam.step_sizes)
        for stage, relaxation, (is_lower, _, _) in zip(
            self.program.stages, relaxations, solution.planes, strict=True
        ):
            arguments = stage.split_arguments(rows[stage.rows])
            slope = relaxation.differentiate_bound(is_lower, batch.alpha[stage.neurons], arguments)
            gradient[stage.neurons] = solution.coefficients[stage.variables] * slope
        if has_splits := len(gradient) > neuron_count + term_count:
            above, below = batch.lower - rows, batch.upper - rows
            pushes_up = (batch.beta > 0) | ((batch.beta == 0) & (above > 0))
            pushes_down = (batch.beta < 0) | ((batch.beta == 0) & (below < 0))
            pushes_up &= batch.lower > self.root_lower
            pushes_down &= batch.upper < self.root_upper
            gradient[neuron_count:-term_count] = above * pushes_up + below * pushes_down
        if term_count > 1:
            all_values = self.objective.weights @ variables + self.objective.bias
            values = all_values[batch.objective_rows, np.arange(len(batch))]
            gradient[-term_count:] = values - (values * batch.multipliers).sum(0)
        change = adam.compute_change(gradient, step)
        batch.alpha = (batch.alpha + change[:neuron_count]).clip(0, 1)
        if has_splits:
            beta = batch.beta + change[neuron_count:-term_count]
            batch.beta = beta.clip(0, None) * pushes_up + beta.clip(None, 0) * pushes_down
        if term_count > 1:
            multipliers = (batch.multipliers + change[-term_count:]).clip(1e-9, None)
            batch.multipliers = multipliers / multipliers.sum(0)


@dataclass(eq=False)
class _AdamState(ColumnBatch):
    step_sizes: Array
    first_moment: Array
    second_moment: Array

    def compute_change(self, gradient: Array, step: int) -> Array:
        xp = get_namespace(gradient)
        self.first_moment *= _FIRST_MOMENT_DECAY
        self.first_moment += gradient
        self.second_moment *= _SECOND_MOMENT_DECAY
        self.second_moment += gradient * gradient
        first_weight = (1 - _FIRST_MOMENT_DECAY ** (step + 1)) / (1 - _FIRST_MOMENT_DECAY)
        second_weight = (1 - _SECOND_MOMENT_DECAY ** (step + 1)) / (1 - _SECOND_MOMENT_DECAY)
        scale = _STEP_DECAY**step * second_weight**0.5 / first_weight
        return self.first_moment / xp.sqrt(self.second_moment + 1e-30) * self.step_sizes * scale


def _store_parameters(batch: Subproblems, columns: Ints, best: Subproblems) -> None:
    for name in ("bound", "alpha", "beta", "multipliers"):
        if len(columns) == len(batch):
            setattr(batch, name, getattr(best, name))
        else:
            getattr(batch, name)[..., columns] = getattr(best, name)


def round_outward(lower: Array, upper: Array, backend: Backend) -> tuple[Array, Array]:
    """Return float64 bounds that contain these and are float32 numbers, so both types agree."""
    single = backend.single_precision
    lower, upper = lower - abs(lower) * 2.0**-23 - 1e-37, upper + abs(upper) * 2.0**-23 + 1e-37
    return cast_like(single.convert(lower), lower), cast_like(single.convert(upper), upper)
