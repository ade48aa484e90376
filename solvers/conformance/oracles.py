"""Checks of solvers that work on the model itself: random questions, answered by enumeration."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from ...errors import UnsupportedError
from ...models.cells import Cells
from ...models.classifier import Classifier, Core
from ...models.features import FeatureSpace, Region, get_changed_mask
from ...models.forest import Forest
from ...models.network import Layer, Network
from ...models.question import Question
from ...runtime.arrays import Floats, Ints
from ...runtime.clock import Deadline
from ..contract import Outcome, Stop
from ..distance import compute_distance
from ..oracle import ModelSolver, Oracle
from ..oracles.guarded import GuardedOracle
from .expect import LONG_TIMEOUT, expect

_FEATURE_COUNT = 4


def check_agrees_with_enumeration(solver: ModelSolver) -> None:
    """A solver may refuse a model or a question, but not all of them."""
    supported_count = 0
    for seed in range(60):
        core, question = random_question(seed)
        try:
            check_oracle(GuardedOracle(solver, core), question, f"random_question({seed})")
            supported_count += 1
        except UnsupportedError:
            pass
    expect(supported_count, "refused every model")


def check_oracle(oracle: Oracle, question: Question, label: str) -> None:
    """Compare each method with enumeration, on a question whose features are all integral."""
    region, anchor, deadline = question.region, question.anchor, Deadline(LONG_TIMEOUT)
    axes = [
        [*(np.arange(low, high + 1) if low <= high else []), *[np.nan] * int(missing)]
        for low, high, missing in zip(region.low, region.high, region.missing, strict=True)
    ]
    points = map(np.array, product(*axes))
    solutions = [
        point for point in points if question.is_feasible(point) and question.goal.accepts(point)
    ]

    def expect_best(method: str, outcome: Outcome, values: list[float]) -> None:
        expected = Stop.SOLVED if solutions else Stop.INFEASIBLE
        context = f"{method} on {label}"
        expect(outcome.stop is expected, f"{context} gave {outcome.stop.name}, not {expected.name}")
        if (point := outcome.point) is not None:
            returned_values = [
                v
                for a, v in zip(solutions, values, strict=True)
                if not get_changed_mask(a, point).any()
            ]
            expect(
                returned_values and returned_values[0] <= min(values) + 1e-9,
                f"{context} gave a wrong point",
            )

    expect_best("find", oracle.find(question, deadline), [0] * len(solutions))
    guess = oracle.guess(question)
    expect(guess is None or question.goal.accepts(guess), f"guess on {label} gave a wrong point")
    if (outcome := oracle.cheapest(question, deadline)) is not None:
        expect_best(
            "cheapest", outcome, [question.compute_cost(solution) for solution in solutions]
        )
    weights = np.resize([0.5, -1.25, 0.3, 2.0], len(anchor))
    if (
        solutions
        and (outcome := oracle.closest(question, weights, solutions[-1], deadline)) is not None
    ):
        expect_best("closest", outcome, [compute_distance(a, anchor, weights) for a in solutions])
    if question.budget is None and not question.goal.accepts(anchor):
        changes = np.array([get_changed_mask(solution, anchor) for solution in solutions], bool)
        subsets = np.array(list(product((False, True), repeat=len(anchor))))
        reasons = subsets[(subsets @ changes.reshape(-1, len(anchor)).T).all(axis=1)]
        for fewest in (False, True):
            if (reason := oracle.blockers(question, deadline, fewest=fewest)) is not None:
                fixed_mask = reason.fixed_mask
                minimal = np.array_equal(reasons[(reasons <= fixed_mask).all(axis=1)], [fixed_mask])
                smallest = not fewest or fixed_mask.sum() == reasons.sum(axis=1).min()
                expect(minimal and smallest, f"blockers on {label} gave a wrong set")


def random_question(seed: int) -> tuple[Core, Question]:
    """Return a small network or forest, with many ties, over integers that may be missing."""
    rng, n = np.random.default_rng(seed), _FEATURE_COUNT
    boolean = seed % 4 < 2
    upper_bound = np.ones(n) if boolean else rng.integers(1, 5, n).astype(np.float64)
    domain = Region(np.zeros(n), upper_bound, rng.random(n) < (0 if boolean else 0.3))
    n_outputs = int(rng.choice([1, 1, 3]))
    core: Core
    if seed % 2:
        core = _generate_forest(
            rng, _generate_cells(rng, domain, 1.0 if boolean else 0.7), n_outputs
        )
    else:
        core = _generate_network(
            rng, None if boolean else _generate_cells(rng, domain, 0.4), n_outputs
        )
    space, classes = FeatureSpace(range(n), domain, np.ones(n, bool)), range(max(2, n_outputs))
    classifier = Classifier(space, core, tuple(classes), partial(_predict_exactly, core))
    anchor = np.where(
        domain.missing & (rng.random(n) < 0.3),
        np.nan,
        rng.integers(0, upper_bound.astype(np.int64) + 1),
    )
    current = classifier.classify_point(anchor)
    other = (current + 1) % len(classes)
    goal = (
        classifier.get_flip_goal(current)
        if rng.random() < 0.6
        else classifier.get_target_goal(other)
    )
    question = Question(domain.fix_features(rng.random(n) < 0.15, anchor), goal, anchor)
    if rng.random() < 0.3:
        question = replace(question, costs=rng.integers(1, 4, n))
    return core, replace(question, budget=int(rng.integers(1, 4)) if rng.random() < 0.5 else None)


def _predict_exactly(core: Core, points: Floats) -> Ints:
    rows = map(core.compute_exact_scores, points)
    return np.array([int(s[0] >= 0) if len(s) == 1 else s.index(max(s)) for s in rows], np.int64)


def _generate_cells(rng: np.random.Generator, domain: Region, cut_rate: float) -> Cells:
    intervals: list[tuple[float, float]] = []
    start = [0]
    for upper_bound, missing in zip(domain.high.tolist(), domain.missing, strict=True):
        cuts = [cut for cut in range(1, int(upper_bound) + 1) if rng.random() < cut_rate]
        intervals += zip([0, *cuts], [*(cut - 1 for cut in cuts), upper_bound], strict=True)
        intervals += [(np.nan, np.nan)] * int(missing)
        start.append(len(intervals))
    low, high = np.array(intervals, np.float64).T.copy()
    return Cells(np.array(start), low, high, np.ones(len(start) - 1, bool))


def _generate_network(rng: np.random.Generator, cells: Cells | None, n_outputs: int) -> Network:
    n_columns = _FEATURE_COUNT if cells is None else 2 * len(cells)
    widths = [n_columns, *rng.integers(2, 5, rng.integers(0, 3)), n_outputs]
    step = np.float64(rng.choice([1, 0.1]))
    layers = tuple(
        Layer.from_arrays(
            rng.integers(-3, 4, widths[depth : depth + 2]) * step,
            rng.integers(-2, 3, widths[depth + 1]) * step,
            depth < len(widths) - 2,
        )
        for depth in range(len(widths) - 1)
    )
    if cells is None:
        return Network.from_layers(layers, np.ones(_FEATURE_COUNT, bool))
    flags = np.arange(len(cells))
    has_value_column = (rng.random(len(cells)) < 0.7) & ~np.isnan(cells.low)
    return Network(cells, flags, np.where(has_value_column, flags + len(cells), -1), layers)


def _generate_forest(rng: np.random.Generator, cells: Cells, n_outputs: int) -> Forest:
    features: list[int] = []
    edges: list[list[int]] = []
    children: list[list[int]] = []
    leaves: list[Floats] = []
    step = np.float64(rng.choice([1, 0.1]))

    def grow_subtree(depth: int) -> int:
        feature = int(rng.integers(_FEATURE_COUNT))
        inner = np.arange(cells.start[feature] + 1, cells.start[feature + 1])
        if depth == 4 or not len(inner) or rng.random() < 0.1:
            leaves.append(rng.integers(-2, 3, n_outputs) * step)
            return ~(len(leaves) - 1)
        features.append(feature)
        edges.append(sorted(set(rng.choice(inner, rng.integers(1, 3)).tolist())))
        children.append(pair := [])
        node = len(children) - 1
        pair += [grow_subtree(depth + 1), grow_subtree(depth + 1)]
        return node

    roots = np.array([grow_subtree(0) for _ in range(rng.integers(1, 5))])
    return Forest(
        cells=cells,
        roots=roots,
        feature=np.array(features, np.int64),
        edge_start=np.cumsum([0, *map(len, edges)]),
        edges=np.array([edge for some in edges for edge in some], np.int64),
        children=np.array(children, np.int64).reshape(-1, 2),
        leaf_values=np.array(leaves, np.float64),
        base=np.zeros(n_outputs),
    )
