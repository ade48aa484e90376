"""Asks one solver every change and reason query, and compares with brute force."""

import random

import sufficit as sf
from helpers import brute_force as brute


def assert_agrees(explainer, table, x, *, enumerate_all=True):
    """`table` maps every row of the explainer's domain to its class; features are positions."""
    changes, reasons = (
        brute.enumerate_minimal_changes(table, x),
        brute.enumerate_minimal_reasons(table, x),
    )
    assert explainer.predict(x) == table[x]

    change = explainer.minimum_change(x)
    if changes:
        min_size = min(map(len, changes))
        assert (change.status, change.size, change.lower_bound) == ("optimal", min_size, min_size)
        assert frozenset(change.features) in changes
        assert table[tuple(change.instance)] != table[x]
        assert table[tuple(explainer.has_change(x, min_size).witness)] != table[x]
        assert explainer.has_change(x, min_size - 1).status == "fails"
    else:
        assert (change.status, change.instance) == ("impossible", None)
        assert explainer.has_change(x, len(x)).status == "fails"

    rng = random.Random(str(x))
    fixed_features = {i for i in range(len(x)) if rng.random() < 0.5}
    check = explainer.check_reason(x, fixed_features)
    assert bool(check) == any(reason <= fixed_features for reason in reasons)
    if not check:
        assert table[tuple(check.counterexample)] != table[x]
        assert all(check.counterexample[i] == x[i] for i in fixed_features)

    minimal, minimum = explainer.minimal_reason(x), explainer.minimum_reason(x)
    min_size = min(map(len, reasons))
    assert minimal.status == "minimal" and frozenset(minimal.features) in reasons
    assert (minimum.status, minimum.size, minimum.lower_bound) == ("optimal", min_size, min_size)
    assert frozenset(minimum.features) in reasons
    witness = set(explainer.has_reason(x, min_size).witness)
    assert witness in reasons and len(witness) == min_size
    assert min_size == 0 or explainer.has_reason(x, min_size - 1).status == "fails"

    if enumerate_all:
        enumerated = [frozenset(change.features) for change in explainer.changes(x)]
        assert set(enumerated) == changes and len(enumerated) == len(changes)
        assert enumerated == sorted(enumerated, key=len)
        enumerated = [frozenset(reason.features) for reason in explainer.reasons(x)]
        assert set(enumerated) == reasons and len(enumerated) == len(reasons)


def assert_constrained_changes_agree(explainer, table, x):
    """The same for a random target, frozen features and costs."""
    rng = random.Random(str(x))
    target = rng.choice(sorted(set(table.values())))
    frozen = {i for i in range(len(x)) if rng.random() < 0.2}
    costs = {i: rng.choice([1, 2, 3, 0.5, 100001, 100000]) for i in range(len(x))}
    allowed = [c for c in brute.enumerate_minimal_changes(table, x, target) if not c & frozen]
    change = explainer.minimum_change(x, target=target, frozen=frozen, costs=costs)
    assert change.status == ("optimal" if allowed else "impossible")
    if allowed:
        assert change.cost == min(sum(costs[i] for i in c) for c in allowed)
        assert table[tuple(change.instance)] == target
        assert frozenset(change.features) in allowed


def assert_solver_agrees(solver, kind, seed, max_features=8, pool=None, *, check_options=True):
    spec = brute.generate_spec(seed, kind, max_features, pool)
    explainer = sf.Explainer(spec.build(sf), solver=solver)
    x = brute.generate_row(seed, spec.n)
    assert_agrees(explainer, spec.truth_table, x, enumerate_all=spec.n <= 8)
    if check_options:
        assert_constrained_changes_agree(explainer, spec.truth_table, x)
