import random
from itertools import combinations, product

import numpy as np
import pytest
from helpers import brute_force as brute
from helpers.enumeration_solver import EnumerationSolver
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline, clock
from sufficit.solvers.candidates.hitting_set import HittingSetSearch, reduce_family
from sufficit.solvers.candidates.knapsack import KnapsackSearch
from sufficit.solvers.contract import Outcome, Stop
from sufficit.solvers.oracles.polynomial import diagram as paths


def find_next_candidate(search):
    while (stop := search.step()) is Stop.LIMIT:
        pass
    return stop is Stop.SOLVED


@pytest.mark.parametrize("seed", range(40))
def test_hitting_sets_discovered_one_at_a_time(seed):
    rng = random.Random(seed)
    n, spread = rng.randint(2, 11), rng.choice([1, 17])
    family = [set(rng.sample(range(n), rng.randint(1, min(n, 4)))) for _ in range(3 * n)]
    search, best = HittingSetSearch(n * spread), n
    while find_next_candidate(search):
        selected = {int(i) // spread for i in np.flatnonzero(search.candidate)}
        if missed := [members for members in family if not members & selected]:
            search.add_set(np.isin(np.arange(n * spread), [i * spread for i in missed[0]]))
        else:
            best = len(selected)
            search.set_max_size(best - 1)
    assert best == len(find_minimum_hitting_set(family, n))


def test_hitting_sets_wider_than_one_word():
    search, best = HittingSetSearch(300), 300
    while find_next_candidate(search):
        missed = np.flatnonzero(~search.candidate.reshape(100, 3).any(axis=1))
        if len(missed):
            search.add_set(np.arange(300) // 3 == missed[0])
        else:
            search.set_max_size((best := search.candidate.sum()) - 1)
    assert best == 100


def build_random_network(seed, depth):
    rng = np.random.default_rng(seed)
    widths = [9, *rng.integers(3, 9, depth), rng.choice([1, 4])]
    draw = rng.normal if seed % 2 else lambda size: rng.integers(-2, 3, size) * 1.0
    weights = [draw(size=shape).tolist() for shape in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    return brute.ModelSpec("MLP", (weights, [draw(size=width).tolist() for width in widths[1:]]), 9)


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("seed", range(16))
def test_knapsack_search_prunes_no_reason(seed, depth):
    spec = build_random_network(seed, depth)
    x, classifier = brute.generate_row(seed, 9), sf.Explainer(spec.build(sf)).classifier
    reasons = brute.enumerate_minimal_reasons(spec.truth_table, x)
    fewest = min(map(len, reasons))
    point = np.array(x, float)
    question = Question(
        classifier.space.domain, classifier.get_flip_goal(spec.truth_table[x]), point
    )
    search, proposed = KnapsackSearch(classifier.core, question), set()
    search.restart(fewest)
    while find_next_candidate(search):
        proposed.add(frozenset(np.flatnonzero(search.candidate).tolist()))
        search.add_counterexample(1 - point)
    assert {reason for reason in reasons if len(reason) == fewest} <= proposed


@pytest.mark.parametrize("seed", range(16))
def test_knapsack_search_resumes_with_a_smaller_size_limit(seed):
    spec = build_random_network(seed, 1 + seed % 3)
    x, classifier = brute.generate_row(seed, 9), sf.Explainer(spec.build(sf)).classifier
    reasons, point = brute.enumerate_minimal_reasons(spec.truth_table, x), np.array(x, float)
    question = Question(
        classifier.space.domain, classifier.get_flip_goal(spec.truth_table[x]), point
    )
    search, best = KnapsackSearch(classifier.core, question), 9
    search.restart(8)
    while find_next_candidate(search):
        selected = set(np.flatnonzero(search.candidate).tolist())
        if any(reason <= selected for reason in reasons):
            search.set_max_size((best := len(selected)) - 1)
        else:
            search.add_counterexample(1 - point)
    assert best == min(map(len, reasons))


def find_minimum_hitting_set(family, n):
    subsets = (set(c) for k in range(n + 1) for c in combinations(range(n), k))
    return next(selected for selected in subsets if all(members & selected for members in family))


def test_reducing_a_family_keeps_its_optimum():
    for seed in range(300):
        rng, n = random.Random(seed), 1 + seed % 9
        family = [set(rng.choices(range(n), k=rng.randint(1, 4))) for _ in range(seed % 13)]
        result = find_minimum_hitting_set(reduce_family(family, Deadline()), n)
        assert all(members & result for members in family)
        assert len(result) == len(find_minimum_hitting_set(family, n))
    assert reduce_family([{0, 1}, {1, 2}, {0, 1, 3}], Deadline()) == [{1}]


@pytest.mark.parametrize("most_work", [0, 10**6])
@pytest.mark.parametrize("seed", range(10))
def test_trees_with_and_without_their_changes_listed(monkeypatch, seed, most_work):
    """A tree on ordered values tests a feature again and again, and has three classes."""
    monkeypatch.setattr(paths, "_MAX_ENUMERATION_WORK", most_work)
    rng, rows = np.random.default_rng(seed), list(product(range(3), repeat=5))
    sample = rng.permutation(rows)[:40]
    tree = DecisionTreeClassifier(random_state=0).fit(sample, rng.integers(0, 3, 40))
    table = dict(zip(rows, tree.predict(rows).tolist(), strict=True))
    explainer = sf.Explainer(tree, np.array(rows))
    for x in map(tuple, sample[:4].tolist()):
        reasons, result = brute.enumerate_minimal_reasons(table, x), explainer.minimum_reason(x)
        assert result.status == "optimal" and frozenset(result.features) in reasons
        assert result.size == min(map(len, reasons))
        assert explainer.has_reason(x, result.size) and not explainer.has_reason(x, result.size - 1)


def test_slow_shrinking_leaves_time_for_the_lower_bound(monkeypatch):
    elapsed = [0.0]
    monkeypatch.setattr(clock, "now", lambda: elapsed[0])

    class SlowProofSolver(EnumerationSolver):
        """Finds counterexamples at once, and uses up its deadline instead of giving a proof."""

        def find(self, question, deadline):
            if (outcome := super().find(question, deadline)).point is not None:
                return outcome
            elapsed[0] += deadline.remaining_seconds
            return Outcome(Stop.LIMIT)

    explainer = sf.Explainer(sf.Perceptron([1] * 7, -3.5), solver=SlowProofSolver())
    reason = explainer.minimum_reason([1] * 7, time_limit=64)
    assert (reason.status, reason.lower_bound) == ("timeout", 4)
