"""The count-completions (CC) query."""

import os
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from ...encoder.cnf.dimacs import write_dimacs
from ...errors import InputError
from ...models.classifier import Classifier
from ...models.constraints.feasible_set import FeasibleSet
from ...models.features import Region
from ...models.question import Question
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...solvers.contract import Solver
from ...solvers.oracle import Proof
from ..results import Scope, Status
from .bounds import is_exact, select_estimate
from .constrained import ConstrainedPopulation
from .distribution import ProductDistribution
from .populations import BackgroundPopulation, CountRequest, IndependentPopulation, Population
from .probabilities import read_marginals
from .result import Count
from .strategy import DEFAULT_EPSILON, is_exact_solver

DEFAULT_DELTA = 0.05


def count_completions(
    classifier: Classifier,
    deadline: Deadline,
    region: Region | None = None,
    *,
    target: Any = None,
    epsilon: float | None = None,
    delta: float | None = None,
    seed: int = 0,
    probabilities: Any = None,
    background: Floats | None = None,
    constraints: FeasibleSet | None = None,
    solver: str | Solver = "auto",
) -> Count:
    """Count the points of a region, or of the whole domain, whose class has the label `target`."""
    space, target_class = classifier.space, _resolve_target_class(classifier, target)
    if epsilon is not None and not (is_non_boolean_number(epsilon) and 0 <= epsilon <= 1):
        raise InputError(f"epsilon must be from 0, for an exact count, to 1, not {epsilon!r}")
    failure_probability, seed = validate_delta(delta), validate_seed(seed)
    region = region or space.domain
    population = create_population(classifier, region, probabilities, background, constraints)
    relative_error = DEFAULT_EPSILON if epsilon is None else float(epsilon)
    request = CountRequest(
        classifier,
        target_class,
        deadline,
        lambda bounds, _: select_estimate(relative_error, bounds) is not None,
        None if epsilon is None else relative_error,
        failure_probability,
        seed,
        solver,
    )
    if (
        is_exact_solver(solver)
        and epsilon is None
        and isinstance(population, IndependentPopulation)
        and not population.create_problem(request).partition.unresolved_mask.any()
    ):
        request, relative_error = replace(request, epsilon=0.0), 0.0
    outcome = population.count_class(request)
    if not outcome.total:
        raise InputError("no completion of the partial row meets the constraints")
    estimate = select_estimate(relative_error, outcome.bounds)
    bounds, inexact = estimate or outcome.bounds, Status.APPROXIMATE if estimate else Status.TIMEOUT
    return Count(
        status=Status.EXACT if is_exact(bounds) else inexact,
        label=classifier.classes[target_class],
        value=bounds.value,
        lower=bounds.lower,
        upper=bounds.upper,
        total=outcome.total,
        epsilon=0.0 if is_exact(bounds) else relative_error,
        delta=0.0 if bounds.certain else failure_probability,
        distribution=population.description,
        is_weighted=outcome.is_weighted,
        solver="+".join(outcome.solvers) or (solver if isinstance(solver, str) else solver.name),
        seconds=deadline.elapsed,
        proof=Proof.EXACT if bounds.certain else Proof.STATISTICAL,
        space=space,
        scope=Scope(classifier.target),
    )


def create_population(
    classifier: Classifier,
    region: Region,
    probabilities: Any,
    background: Floats | None,
    constraints: FeasibleSet | None,
) -> Population:
    if background is not None:
        if probabilities is not None:
            raise InputError("pass either background= or probabilities=, not both")
        population = BackgroundPopulation(background, constraints)
        return population.fix_features(~region.free_mask, region.low)
    space = classifier.space
    marginals = read_marginals(space, probabilities)
    if constraints is None:
        return IndependentPopulation(
            ProductDistribution.from_classifier(classifier, region, marginals)
        )
    derived_mask = np.isin(np.arange(len(space)), constraints.derived_features)
    if names := space.get_names(
        np.intersect1d([*marginals], constraints.derived_features).astype(int)
    ):
        raise InputError(
            f"the derived column {names[0]!r} follows its sources, so it takes no probabilities"
        )
    region = region.fix_features(derived_mask, region.low)
    distribution = ProductDistribution.from_classifier(classifier, region, marginals)
    return ConstrainedPopulation(distribution, constraints)


def export_count(
    classifier: Classifier,
    region: Region,
    path: str | os.PathLike[str],
    target: Any = None,
    constraints: FeasibleSet | None = None,
) -> str:
    """Write a DIMACS file with one model per point that would be counted."""
    goal = classifier.get_target_goal(_resolve_target_class(classifier, target))
    anchor = ProductDistribution.from_classifier(classifier, region).reference_point
    question = Question(region, goal, anchor, constraints=constraints)
    names = classifier.space.names
    return write_dimacs(classifier.core, question, path, names=names, every_value=True)


def is_non_boolean_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def validate_delta(delta: Any) -> float:
    if delta is not None and not (is_non_boolean_number(delta) and 0 < delta < 1):
        raise InputError(f"delta must be a probability above 0 and below 1, not {delta!r}")
    return DEFAULT_DELTA if delta is None else float(delta)


def validate_seed(seed: Any) -> int:
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise InputError(f"seed must be a non-negative integer, not {seed!r}")
    return int(seed)


def _resolve_target_class(classifier: Classifier, label: Any) -> int:
    """Return the index of `label`. The default is class 1, or else the second of two classes."""
    if label is not None or 1 in classifier.classes or classifier.is_regressor:
        return classifier.get_class_index(1 if label is None else label)
    if len(classifier.classes) != 2:
        raise InputError(
            f"target is required with more than two classes; choose from {list(classifier.classes)}"
        )
    return 1
