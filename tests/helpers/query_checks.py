"""Every query checked against brute force on a `ReferenceModel`.

Each check first asserts whatever the result claims, also at a timeout, and only then raises
`TimeLimitError` if the result is undecided. So the same checks serve forced timeouts.
"""

import random
from collections import Counter
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import count
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest import mock

import numpy as np
import pytest

import sufficit as sf
from helpers import brute_force as brute
from sufficit.runtime import clock

COUNTING_SOLVERS = ("auto", "direct", "search", "sat")


def find_changed_features(first, second):
    """Two missing values compare equal."""
    pairs = enumerate(zip(first, second, strict=True))
    return {index for index, (a, b) in pairs if a != b and (a == a or b == b)}


def require_decided(result):
    if result.status == "timeout":
        raise sf.TimeLimitError(str(result))


def decode_subset(mask, feature_count):
    return frozenset(index for index in range(feature_count) if mask >> index & 1)


class QueryCases:
    """Seeded arguments for one row, and the expected answers. Each `check_` method is one case."""

    def __init__(self, reference, seed):
        self.reference, self.explainer = reference, reference.explainer
        self.predict_row = reference.predict_row
        rng, n = random.Random(seed), len(reference.values)
        self.x = rng.choice(reference.rows)
        self.label = self.predict_row(self.x)
        self.steps = reference.codes - reference.codes[reference.rows.index(self.x)]
        self.changed_mask = self.steps != 0
        self.other_class_mask = reference.classes != self.label
        # Reasons cover missing values, but a change does not blank one.
        is_missing = np.array([[value != value for value in row] for row in reference.rows])
        self.allowed_mask = ~(is_missing & self.changed_mask).any(1)
        self.counterexamples = self._list_minimal_sets(self.other_class_mask)
        self.changes = self._list_minimal_sets(self.other_class_mask & self.allowed_mask)
        subsets, is_hitting = np.arange(1 << n), np.ones(1 << n, bool)
        for change in self.counterexamples:
            is_hitting &= subsets & sum(1 << i for i in change) > 0
        is_redundant = [(subsets >> i & 1 > 0) & is_hitting[subsets ^ 1 << i] for i in range(n)]
        minimal_masks = subsets[is_hitting & ~np.any(is_redundant, 0)].tolist()
        self.reasons = {decode_subset(mask, n) for mask in minimal_masks}
        self.min_change_size = min(map(len, self.changes), default=inf)
        self.min_reason_size = min(map(len, self.reasons))
        ordered = [i for i in range(n) if i not in reference.unordered]
        self.fixed_features = [i for i in range(n) if rng.random() < 0.6]
        self.k = rng.randint(0, n // 2 + 1)
        self.target, self.feature = rng.choice(reference.classes.tolist()), rng.choice(ordered)
        self.frozen = [i for i in range(n) if rng.random() < 0.15]
        self.increase_only = [i for i in ordered if rng.random() < 0.15]
        self.decrease_only = [i for i in ordered if rng.random() < 0.15]
        self.costs = [rng.choice([1, 1, 2, 3, 0.5, 100001, 100000]) for _ in range(n)]
        self.radius, self.increasing = rng.choice([0, 0.5, 1, 1, 2]), rng.random() < 0.5
        self.value_weights = {
            i: [1, *(rng.choice([0, 1, 2, 5]) for _ in values[1:])]
            for i, values in enumerate(reference.values)
            if len(values) <= 4 and rng.random() < 0.6
        }
        self.options = {}

    def _list_minimal_sets(self, row_mask):
        masks = self.changed_mask[row_mask] @ (1 << np.arange(len(self.x)))
        return brute.filter_minimal_sets(decode_subset(m, len(self.x)) for m in set(masks.tolist()))

    def list_cases(self, solver):
        yield from (self.check_minimum_change, self.check_has_change, self.check_restricted_change)
        yield from (self.check_reason, self.check_has_reason)
        yield from (self.check_minimal_reason, self.check_minimum_reason)
        yield from (self.check_monotone, self.check_independent)
        if len(self.changes) + len(self.reasons) <= 8:
            yield from (self.check_all_changes, self.check_all_reasons)
        if self.reference.variant:
            yield self.check_equivalent
        if self.reference.compute_scores:
            yield self.check_output_range
        if self.reference.finite:
            yield from (self.check_robust, self.check_safe_radius)
            if solver in COUNTING_SOLVERS:
                yield from (self.check_count, self.check_weighted_count, self.check_probable_reason)

    def check_expired_deadline(self, solver, read_count):
        """The deadline of each query expires after `read_count` reads of the clock."""
        with (
            mock.patch.object(clock, "perf_counter", count(perf_counter(), 0.001).__next__),
            mock.patch.dict(self.options, time_limit=read_count / 1000),
        ):
            for check in self.list_cases(solver):
                with suppress(sf.TimeLimitError):
                    check(solver)

    def check_certificates(self, solver):
        explainer, k = self.explainer, self.k
        restrictions = {"target": self.target, "costs": self.costs, "frozen": self.frozen}
        queries = [
            explainer.minimum_change,
            partial(explainer.minimum_change, increase_only=self.increase_only, **restrictions),
            partial(explainer.has_change, k=k),
            partial(explainer.check_reason, features=self.fixed_features),
            explainer.minimal_reason,
            explainer.minimum_reason,
            partial(explainer.check_robust, radius=self.radius),
        ]
        with TemporaryDirectory() as directory:
            for index, query in enumerate(queries):
                path = Path(directory, f"{index}.json.gz")
                require_decided(query(self.x, solver=solver, certificate=path))
                result = sf.check_certificate(path, explainer.session.model)
                assert result, result

    def check_minimum_change(self, solver):
        result = self.explainer.minimum_change(self.x, solver=solver, **self.options)
        self._assert_change(result, self.other_class_mask, np.ones(len(self.x)))
        assert frozenset(result.features) in self.changes or not self.changes, result

    def check_restricted_change(self, solver):
        result = self.explainer.minimum_change(
            self.x,
            target=self.target,
            costs=self.costs,
            frozen=self.frozen,
            increase_only=self.increase_only,
            decrease_only=self.decrease_only,
            solver=solver,
            **self.options,
        )
        if (row := result.instance) is not None:
            assert self.predict_row(row) == self.target, result
            assert set(result.features).isdisjoint(self.frozen), result
            assert all(row[i] >= self.x[i] for i in self.increase_only), result
            assert all(row[i] <= self.x[i] for i in self.decrease_only), result
        is_feasible = self.reference.classes == self.target
        is_feasible &= ~self.changed_mask[:, self.frozen].any(1)
        is_feasible &= (self.steps[:, self.increase_only] >= 0).all(1)
        is_feasible &= (self.steps[:, self.decrease_only] <= 0).all(1)
        self._assert_change(result, is_feasible, np.array(self.costs))

    def _assert_change(self, result, is_feasible, costs):
        is_feasible = is_feasible & self.allowed_mask
        row_costs = np.where(is_feasible, self.changed_mask @ costs, inf)
        min_cost = row_costs.min()
        assert result.lower_bound <= min_cost, result
        if result.instance is not None:
            assert find_changed_features(result.instance, self.x) == set(result.features), result
            assert not result.size or self.predict_row(result.instance) != self.label, result
        if result.closest and self.reference.finite:
            distances = np.abs(self.steps)
            unordered = list(self.reference.unordered)
            distances[:, unordered] = self.changed_mask[:, unordered]
            actual = distances[self.reference.rows.index(tuple(result.instance))].sum()
            assert actual == distances[row_costs == result.cost].sum(1).min(), result
        require_decided(result)
        assert result.status == ("optimal" if is_feasible.any() else "impossible"), result
        assert not is_feasible.any() or result.cost == result.lower_bound == min_cost, result

    def check_has_change(self, solver):
        result = self.explainer.has_change(self.x, self.k, solver=solver, **self.options)
        assert bool(result) == (self.min_change_size <= self.k), result
        if result:
            assert self.predict_row(result.witness) != self.label, result
            assert len(find_changed_features(result.witness, self.x)) <= self.k, result

    def check_reason(self, solver):
        fixed = self.fixed_features
        result = self.explainer.check_reason(self.x, fixed, solver=solver, **self.options)
        assert bool(result) == self._is_sufficient(fixed), result
        if not result:
            assert self.predict_row(result.counterexample) != self.label, result
            assert find_changed_features(result.counterexample, self.x).isdisjoint(fixed), result

    def check_minimal_reason(self, solver):
        result = self.explainer.minimal_reason(self.x, solver=solver, **self.options)
        self._assert_reason(result, "minimal")

    def check_minimum_reason(self, solver):
        result = self.explainer.minimum_reason(self.x, solver=solver, **self.options)
        self._assert_reason(result, "optimal")
        assert result.size == result.lower_bound == self.min_reason_size, result

    def _assert_reason(self, result, expected_status):
        assert result.lower_bound <= self.min_reason_size, result
        assert self._is_sufficient(result.features), result
        meets_conditions = np.ones(len(self.steps), bool)
        for feature, value, low, high, _ in result.conditions:
            if low == high or value != value or value is None:
                meets_conditions &= ~self.changed_mask[:, feature]
            else:
                inside = np.array([low <= v <= high for v in self.reference.values[feature]])
                meets_conditions &= inside[self.reference.codes[:, feature]]
        assert not (meets_conditions & self.other_class_mask).any(), result
        require_decided(result)
        assert result.status == expected_status, result
        assert frozenset(result.features) in self.reasons, result

    def _is_sufficient(self, features):
        return all(change & {*features} for change in self.counterexamples)

    def check_has_reason(self, solver):
        result = self.explainer.has_reason(self.x, self.k, solver=solver, **self.options)
        assert bool(result) == (self.min_reason_size <= self.k), result
        if result:
            assert len(result.witness) <= self.k and self._is_sufficient(result.witness), result

    def check_all_changes(self, solver):
        results = self.explainer.changes(self.x, solver=solver, **self.options)
        actual = self._collect_feature_sets(results, self.changes)
        assert actual == sorted(actual, key=len), actual

    def check_all_reasons(self, solver):
        results = self.explainer.reasons(self.x, solver=solver, **self.options)
        self._collect_feature_sets(results, self.reasons)

    @staticmethod
    def _collect_feature_sets(results, expected):
        actual = []
        for result in results:
            actual.append(frozenset(result.features))
            assert actual[-1] in expected, result
        assert Counter(actual) == Counter(expected), actual
        return actual

    def check_count(self, solver, epsilon=0):
        known = self.fixed_features[::2]
        result = self.explainer.count(
            {i: self.x[i] for i in known},
            target=self.target,
            epsilon=epsilon,
            delta=1e-6,
            solver=solver,
            **self.options,
        )
        classes = self.reference.classes[~self.changed_mask[:, known].any(1)]
        expected = int((classes == self.target).sum())
        assert result.lower <= expected <= result.upper, (result, expected)
        assert result.total == len(classes), result
        require_decided(result)
        assert result.status == "exact" or (epsilon and result.status == "approximate"), result
        assert epsilon or result.lower == result.value == result.upper, result

    def _get_probabilities(self):
        return {
            feature: {
                value: Fraction(weight, sum(weights))
                for value, weight in zip(self.reference.values[feature], weights, strict=True)
            }
            for feature, weights in self.value_weights.items()
        }

    def _compute_probability(self, label, fixed=()):
        weights = (~self.changed_mask[:, list(fixed)].any(1)).astype(np.int64)
        for feature in self.value_weights.keys() - set(fixed):
            weights *= np.array(self.value_weights[feature])[self.reference.codes[:, feature]]
        return Fraction(int(weights[self.reference.classes == label].sum()), int(weights.sum()))

    def check_weighted_count(self, solver):
        result = self.explainer.count(
            target=self.target,
            epsilon=0,
            probabilities=self._get_probabilities(),
            solver=solver,
            **self.options,
        )
        expected = self._compute_probability(self.target) * result.total
        assert result.lower <= expected <= result.upper, (result, expected)
        require_decided(result)
        assert result.status == "exact" and result.value == expected, (result, expected)

    def check_probable_reason(self, solver):
        threshold = 1 if self.increasing else 0.75
        result = self.explainer.probable_reason(
            self.x,
            threshold,
            delta=1e-6,
            probabilities=self._get_probabilities(),
            solver=solver,
            **self.options,
        )
        features = set(result.features)
        probability = self._compute_probability(self.label, features)
        assert threshold <= result.probability <= float(probability), result
        require_decided(result)
        if result.status == "minimal":
            subsets = (features - {feature} for feature in features)
            assert all(self._compute_probability(self.label, s) < threshold for s in subsets), (
                result
            )

    def _compute_linf_distances(self):
        """Return each row's distance from `x`, which is infinite where a category differs."""
        distances = np.zeros(len(self.steps))
        for i, values in enumerate(self.reference.values):
            is_ordered = i not in self.reference.unordered
            by_value = [
                0 if v == self.x[i] else abs(v - self.x[i]) if is_ordered else inf for v in values
            ]
            distances = np.maximum(distances, np.array(by_value)[self.reference.codes[:, i]])
        return np.where(self.other_class_mask, distances, inf)

    def check_robust(self, solver):
        result = self.explainer.check_robust(self.x, self.radius, solver=solver, **self.options)
        is_adversarial = self._compute_linf_distances() <= self.radius
        assert bool(result) == (not is_adversarial.any()), result
        assert result or is_adversarial[self.reference.rows.index(tuple(result.counterexample))]

    def check_safe_radius(self, solver):
        result = self.explainer.safe_radius(self.x, solver=solver, **self.options)
        distances = self._compute_linf_distances()
        expected = distances.min()
        assert result.radius < expected or expected == inf, (result, expected)
        if result.counterexample is not None:
            distance = distances[self.reference.rows.index(tuple(result.counterexample))]
            assert result.upper_bound == pytest.approx(distance), result
        require_decided(result)
        assert result.status == ("impossible" if expected == inf else "optimal"), result
        assert result.upper_bound <= expected * 1.002 + 1e-3, (result, expected)

    def check_output_range(self, solver):
        result = self.explainer.output_range(solver=solver, **self.options)
        scores = np.array(self.reference.compute_scores(self.reference.rows), object)
        scores = scores.reshape(len(scores), -1)
        lows, highs = scores.min(0), scores.max(0)
        assert all(result.low <= lows) and all(highs <= result.high), (result, lows, highs)
        require_decided(result)
        tolerance = 1e-3 * max(1, float(np.abs(scores).max()))
        assert result.low == pytest.approx(lows.astype(float), abs=tolerance), (result, lows)
        assert result.high == pytest.approx(highs.astype(float), abs=tolerance), (result, highs)

    def check_equivalent(self, solver):
        variant, predict = self.reference.variant
        result = self.explainer.check_equivalent(variant, solver=solver, **self.options)
        differs = np.array(predict(self.reference.rows)) != self.reference.classes
        assert bool(result) == (not differs.any()), result
        assert result or differs[self.reference.rows.index(tuple(result.counterexample))], result

    def check_monotone(self, solver):
        feature, sign = self.feature, 1 if self.increasing else -1
        result = self.explainer.check_monotone(
            feature, self.increasing, solver=solver, **self.options
        )
        expected = (sign * np.diff(self.reference.grid, axis=feature) >= 0).all()
        assert bool(result) == expected, result
        if not result:
            low, high = self._get_pair(result, [feature])
            assert low[feature] < high[feature], result
            assert sign * (self.predict_row(high) - self.predict_row(low)) < 0, result

    def check_independent(self, solver):
        features = [*{self.feature, *self.frozen}]
        result = self.explainer.check_independent(features, solver=solver, **self.options)
        assert bool(result) == (not np.ptp(self.reference.grid, axis=tuple(features)).any()), result
        if not result:
            first, second = self._get_pair(result, features)
            assert self.predict_row(first) != self.predict_row(second), result

    @staticmethod
    def _get_pair(result, features):
        first, second = map(tuple, result.counterexample)
        assert find_changed_features(first, second) <= set(features), result
        return first, second
