"""Counting on the model's CNF, by AllSAT enumeration or by a model counter."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count

from ...encoder.cnf.dimacs import compact_variables
from ...encoder.cnf.encoding import INITIAL_BITS, ModelCnf
from ...encoder.cnf.formula import Cnf
from ...encoder.cnf.gates import FALSE
from ...errors import SolverError, TimeLimitError, UnsupportedError
from ...runtime.clock import Deadline
from ...solvers.contract import ModelCount, ModelCounter, Solver, Stop
from ...solvers.guard import call_guarded
from ...solvers.sat_session import CircuitSession
from .distribution import compute_product
from .problem import CountingProblem, make_certain_bounds

_INITIAL_WEIGHT_BITS = 12
"""Usually enough for the inner and outer counts to differ by a small fraction of epsilon."""


def count_by_enumeration(
    problem: CountingProblem, solver: Solver, deadline: Deadline, *, rejected: bool = False
) -> Iterator[ModelCount]:
    """Enumerate the accepted points, or the `rejected` ones, with blocking clauses."""
    total, question, partition = problem.distribution.total, problem.question, problem.partition
    encoding = ModelCnf(problem.classifier.core, question, deadline, 2 * INITIAL_BITS)
    circuit, inputs = encoding.circuit, encoding.inputs
    if partition.unresolved_mask.any():
        raise UnsupportedError("a feature has too many values to enumerate; use solver='auto'")
    goal_literal = encoding.encode_goal(problem.goal, underapproximate=rejected)
    circuit.assert_literal(-goal_literal if rejected else goal_literal)
    relevant_features = [
        feature for feature, count in enumerate(partition.interval_counts.tolist()) if count > 1
    ]
    sizes = [problem.distribution.feature_weights[feature] for feature in relevant_features]
    factor, enumerated_weight, seen = total // compute_product(sizes), 0, set()
    session = CircuitSession(solver, circuit)
    try:
        while (outcome := session.solve([], deadline)).point is not None:
            point = inputs.decode(outcome.point, question.region, question.anchor)
            matching = inputs.encode_equalities(point)
            block = tuple(-matching[feature] for feature in relevant_features)
            is_counted = problem.evaluate_points(point[None])[0] != rejected
            if block in seen or not (
                is_counted or encoding.is_rounded or problem.goal.rounding_tolerance
            ):
                raise SolverError(f"solver {solver.name!r} returned a wrong assignment")
            seen.add(block)
            circuit.add_clause(block)
            if is_counted:
                interval_indices = (partition.start[:-1] + inputs.get_codes(point))[
                    relevant_features
                ].tolist()
                enumerated_weight += factor * compute_product(
                    partition.cumulative_weights[a + 1] - partition.cumulative_weights[a]
                    for a in interval_indices
                )
            yield (
                make_certain_bounds(0, total - enumerated_weight)
                if rejected
                else make_certain_bounds(enumerated_weight, total)
            )
    finally:
        session.close()
    if outcome.stop is Stop.INFEASIBLE:
        enumerated_weight = total - enumerated_weight if rejected else enumerated_weight
        yield make_certain_bounds(enumerated_weight, enumerated_weight)


def count_by_model_counter(
    problem: CountingProblem,
    counter: ModelCounter,
    epsilon: float,
    delta: float,
    seed: int,
    deadline: Deadline,
) -> Iterator[ModelCount]:
    """Count an outer and an inner approximation, doubling the weight bits until they agree."""
    distribution = problem.distribution.fix_features(
        ~problem.relevant_mask, problem.distribution.reference_point
    )
    if distribution.marginals:
        raise UnsupportedError(
            f"solver {counter.name!r} counts finite features with equally likely values, not "
            f"with {distribution.description}; choose from auto, direct, search, sample"
        )
    factor = problem.distribution.total // distribution.total
    problem = replace(problem, distribution=distribution, deadline=deadline)

    def count_models(
        cnf: Cnf | None, projection_size: int, epsilon: float, delta: float
    ) -> ModelCount:
        if cnf is None:
            return make_certain_bounds(0, 0)
        call = partial(
            counter.count_models,
            cnf,
            list(range(1, projection_size + 1)),
            seconds=deadline.remaining_seconds,
        )
        call = partial(call, epsilon=epsilon, delta=delta, seed=seed)
        if (result := call_guarded(counter, call, deadline.remaining_seconds)) is None:
            raise TimeLimitError(f"solver {counter.name!r} reached the time limit")
        if (
            not isinstance(result, ModelCount)
            or not 0 <= result.lower <= result.value <= result.upper
        ):
            raise SolverError(
                f"solver {counter.name!r} returned {result!r:.60}, not a valid ModelCount"
            )
        if result.lower > 1 << projection_size:
            raise SolverError(f"solver {counter.name!r} counted more models than there are rows")
        value, lower, upper = (int(n) * factor for n in (result.value, result.lower, result.upper))
        return ModelCount(value, lower, upper, result.certain)

    for attempt in count(1):
        bits = _INITIAL_WEIGHT_BITS << (attempt - 1)
        cnf, projection_size, rounded, approximations_agree = _encode_count(
            problem, bits, certainly=False
        )
        attempt_delta = (
            delta if approximations_agree and attempt == 1 else 0.9 * delta / 10 ** (attempt - 1)
        )
        if approximations_agree:
            yield count_models(
                cnf, projection_size, 0.95 * epsilon, attempt_delta
            )  # allows for rounding to integers
            return
        outer = count_models(cnf, projection_size, 0.85 * epsilon, attempt_delta / 2)
        yield replace(outer, lower=0)
        inner = count_models(
            _encode_count(problem, bits, certainly=True)[0],
            projection_size,
            0.85 * epsilon,
            attempt_delta / 2,
        )
        value = math.isqrt(inner.value * outer.value)
        yield ModelCount(value, inner.lower, outer.upper, inner.certain and outer.certain)
        if not rounded:
            return


def _encode_count(
    problem: CountingProblem, bits: int, *, certainly: bool
) -> tuple[Cnf | None, int, bool, bool]:
    """Encode the inner approximation if `certainly`, otherwise the outer one.

    Return the CNF (`None` if trivially false), its number of input variables, whether weights
    were rounded, and whether both approximations coincide.
    """
    core = problem.classifier.core
    encoding = ModelCnf(core, problem.question, problem.deadline, bits, every_value=True)
    inner, outer = (
        encoding.encode_goal(problem.goal, underapproximate=side) for side in (True, False)
    )
    encoding.circuit.assert_literal(goal_literal := inner if certainly else outer)
    projection_size = encoding.inputs.n_variables
    cnf = (
        None
        if goal_literal == FALSE
        else compact_variables(encoding.circuit.cnf, projection_size, problem.deadline)
    )
    return cnf, projection_size, encoding.is_rounded, inner == outer
