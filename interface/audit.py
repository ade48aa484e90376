"""Check a model's properties, and measure acceptance and recourse by group on a table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from ..display.text import format_feature, format_value
from ..errors import InputError
from ..models.features import Name
from ..reductions.results import Check, to_json_value
from ..runtime.clock import Deadline
from .batch.job import Record
from .explainer import Explainer

_MAX_NUMERIC_GROUPS = 10
"""A numeric column with more distinct values is grouped by quartile."""
_MAX_EXAMPLES = 5


class Audit:
    """`rows` is a DataFrame of the model's columns, whose index has the row numbers."""

    def __init__(
        self, explainer: Explainer, rows: pd.DataFrame, *, n_jobs: int = 1, progress: bool = True
    ) -> None:
        if rows.empty:
            raise InputError("an audit needs at least one valid row")
        self._explainer, self._rows = explainer, rows
        self._batch_options: dict[str, Any] = {"n_jobs": n_jobs, "progress": progress}
        self._errors: dict[str, None] = {}
        self.status_counts: Counter[str] = Counter()

    def run(
        self,
        *,
        protected: Mapping[Name, Any],
        increasing: Sequence[Name],
        decreasing: Sequence[Name],
        on: str,
        radius: Any,
        change_options: Mapping[str, Any],
    ) -> Record:
        """Return the audit as JSON.

        `protected` maps each feature to `None`, and each other column to its values for the rows.
        Protected features are frozen in the search for recourse.
        """
        timer, explainer, space = Deadline(), self._explainer, self._explainer.space
        is_regressor, target = explainer.classifier.is_regressor, change_options["target"]
        if is_regressor and protected:
            raise InputError("--protected needs a classifier, and this model is a regressor")
        features = [name for name, values in protected.items() if values is None]
        space.get_mask([*features, *increasing, *decreasing])  # rejects unknown names early
        properties = [
            self._describe_check(explainer.check_monotone(name, is_increasing, on=on))
            for is_increasing, names in ((True, increasing), (False, decreasing))
            for name in names
        ]
        properties += [self._describe_check(explainer.check_independent([f])) for f in features]
        record: Record = {"row_count": len(self._rows), "properties": properties}
        record["robustness"] = record["recourse"] = None
        if radius is not None:
            interval = {"target": target} if is_regressor else {}
            checks = self._run_batch(self._rows, "check_robust", radius=radius, **interval)
            record["robustness"] = {"radius": radius} | _summarize_witnesses(checks, "fails")
        record["protected"] = []
        if not is_regressor:
            target = explainer.classifier.classes[-1] if target is None else target
            options = {**change_options, "target": target}
            options["frozen"] = list(dict.fromkeys([*options["frozen"], *features]))
            outcomes = self._find_recourse(options)
            restrictions = {
                name: value for name, value in options.items() if value and name != "target"
            }
            record["recourse"] = {"target": target, "options": restrictions}
            record["recourse"] |= _summarize_outcomes(outcomes)
            record["protected"] = [
                self._audit_column(name, values, outcomes) for name, values in protected.items()
            ]
        record["domains"] = [
            {
                "feature": format_feature(space.names[feature]),
                "kind": space.get_kind(feature),
                "values": space.describe_domain(feature),
                "is_list": feature in space.labels,
                "has_missing": bool(space.domain.missing[feature]),
            }
            for feature in space.reported_features
        ]
        record |= {"domain_origin": space.describe_origins(), "errors": list(self._errors)}
        result: Record = to_json_value(record | {"seconds": timer.elapsed})
        return result

    @cached_property
    def _predictions(self) -> pd.DataFrame:
        """The class and the parsed row of each valid row."""
        labels: list[Any] = []
        rows: list[Any] = []
        for values in self._rows.astype(object).to_dict("records"):
            try:
                row, classifier, _ = self._explainer.session.read_row(values)
                labels.append(classifier.classes[classifier.classify_point(row.point)])
                rows.append(row)
            except InputError as error:
                self._errors[str(error)] = None
                self.status_counts["error"] += 1
                labels.append(None)
                rows.append(None)
        return pd.DataFrame({"label": labels, "row": rows}, self._rows.index, dtype=object).dropna()

    def _describe_check(self, check: Check) -> Record:
        self.status_counts[check.status] += 1
        record = check.to_dict()
        return {name: record[name] for name in record if name not in ("domains", "listed")}

    def _run_batch(self, rows: pd.DataFrame, query: str, **options: Any) -> pd.DataFrame:
        results = self._explainer.explain_all(rows, query, **self._batch_options, **options)
        self.status_counts.update(results["status"])
        self._errors |= dict.fromkeys(results["error"].dropna())
        return results

    def _find_recourse(self, options: Mapping[str, Any]) -> pd.DataFrame:
        """Return each row's `is_accepted`, and the `status` and `size` of its change if not."""
        is_accepted = self._predictions["label"] == options["target"]
        declined = self._rows.loc[is_accepted.index[~is_accepted]]
        changes = self._run_batch(declined, "minimum_change", **options)
        outcomes = changes.reindex(index=is_accepted.index, columns=["status", "size"])
        return outcomes.assign(is_accepted=is_accepted)

    def _audit_column(self, name: Name, values: Any, outcomes: pd.DataFrame) -> Record:
        record: Record = {"name": format_feature(name), "flips": None}
        if values is None:
            feature = self._explainer.space.get_index(name)
            rows = self._predictions["row"]
            if name in self._rows:
                values = self._rows[name].loc[outcomes.index]
            else:  # a one-hot group
                values = [row.space.decode_value(feature, row.point[feature]) for row in rows]
            checks = self._run_batch(
                self._rows.loc[outcomes.index], "has_change", k=1, mutable=[name]
            )
            record["flips"] = _summarize_witnesses(checks, "holds")
            outcomes = outcomes.assign(is_flipped=checks["status"] == "holds")
        else:
            values = pd.Series(values, self._rows.index, dtype=object)[outcomes.index]
        groups = outcomes.groupby(pd.CategoricalIndex(_assign_groups(list(values))), observed=True)
        record["groups"] = [
            {"group": label} | _summarize_outcomes(members) for label, members in groups
        ]
        return record


def _assign_groups(values: list[Any]) -> pd.Categorical:
    column = pd.Series(to_json_value(values), dtype=object)
    numbers = pd.to_numeric(column, errors="coerce")
    if numbers.count() == column.count() and numbers.nunique() > _MAX_NUMERIC_GROUPS:
        keys = pd.qcut(numbers, 4, labels=False, duplicates="drop")
        ends = (column.groupby(keys).transform(extreme) for extreme in ("min", "max"))
        names = [
            "missing" if pd.isna(low) else f"{low:g} to {high:g}"
            for low, high in zip(*ends, strict=True)
        ]
    else:
        names = list(map(format_value, column))
    order = pd.DataFrame({"number": numbers, "name": names}).sort_values(["number", "name"])
    return pd.Categorical(names, order["name"].unique())


def _summarize_outcomes(outcomes: pd.DataFrame) -> Record:
    sizes, accepted_count = outcomes["size"].dropna(), int(outcomes["is_accepted"].sum())
    impossible_count = int((outcomes["status"] == "impossible").sum())
    return {
        "row_count": len(outcomes),
        "accepted_count": accepted_count,
        "recourse_count": len(sizes),
        "no_recourse_count": impossible_count,
        "undecided_count": len(outcomes) - accepted_count - len(sizes) - impossible_count,
        "median_size": float(sizes.median()) if len(sizes) else None,
        "flip_count": int(outcomes["is_flipped"].sum()) if "is_flipped" in outcomes else None,
    }


def _summarize_witnesses(checks: pd.DataFrame, witness_status: str) -> Record:
    """Count the checks that found a row of another class, and list the first few."""
    witnesses = checks[checks["status"] == witness_status]
    examples = witnesses[:_MAX_EXAMPLES].get("moves", pd.Series())
    return {
        "row_count": len(checks),
        "flip_count": len(witnesses),
        "undecided_count": int((~checks["status"].isin(["holds", "fails"])).sum()),
        "examples": [{"row": number, "moves": moves} for number, moves in examples.items()],
    }
