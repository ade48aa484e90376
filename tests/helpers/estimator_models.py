"""Calibrated, combined and third-party classifiers as models of the differential run."""

import random
from dataclasses import replace

import sufficit as sf
from helpers.estimators import NAMES, REGRESSORS, make_estimator_case
from helpers.reference_models import TIME_LIMIT, ReferenceModel


class IndexedExplainer:
    """Lets `QueryCases`, which numbers the features, query named ones."""

    def __init__(self, explainer):
        self._explainer, self._names = explainer, list(explainer.space.names)

    def __getattr__(self, query):
        def call(*arguments, **options):
            arguments = list(arguments)
            position = {"check_reason": 1, "check_monotone": 0, "check_independent": 0, "count": 0}
            if position.get(query, len(arguments)) < len(arguments):
                arguments[position[query]] = self._to_names(arguments[position[query]])
            for key in options.keys() & {
                "frozen",
                "increase_only",
                "decrease_only",
                "probabilities",
            }:
                options[key] = self._to_names(options[key])
            result = getattr(self._explainer, query)(*arguments, **options)
            if query in ("changes", "reasons"):
                return (self._to_indices(query, item) for item in result)
            return self._to_indices(query, result)

        return call

    def _to_names(self, value):
        if isinstance(value, dict):
            return {self._names[index]: item for index, item in value.items()}
        return self._names[value] if isinstance(value, int) else [*map(self._to_names, value)]

    def _to_indices(self, query, result):
        get_index, fields = self._names.index, {}
        if hasattr(result, "features"):
            fields["features"] = tuple(map(get_index, result.features))
        if hasattr(result, "conditions"):
            fields["conditions"] = [
                c._replace(feature=get_index(c.feature)) for c in result.conditions
            ]
        if query == "has_reason" and result.witness:
            fields["witness"] = tuple(map(get_index, result.witness))
        if query in ("check_monotone", "check_independent") and result.counterexample:
            fields["counterexample"] = [[*row.values()] for row in result.counterexample]
        return replace(result, **fields)


def build_estimator_model(seed):
    """Odd seeds use a threshold, where the model has a probability."""
    rng = random.Random(seed)
    name = rng.choice([name for name in NAMES if name not in REGRESSORS])
    model, rows, classes, probabilities = make_estimator_case(name, seed)
    threshold = None
    if seed % 2 and probabilities is not None:
        threshold = float(rng.choice(probabilities.round(2)))
        classes = (probabilities >= threshold) * 1
    explainer = sf.Explainer(model, rows, threshold=threshold, time_limit=TIME_LIMIT)
    truth_table = dict(zip(rows.itertuples(index=False), classes.tolist(), strict=True))
    return ReferenceModel(
        IndexedExplainer(explainer),
        [sorted(rows[column].unique().tolist()) for column in rows],
        lambda rows: [truth_table[tuple(row)] for row in rows],
        unordered=(2, 4),
    )
