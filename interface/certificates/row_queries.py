"""The statement of a query about one row: its JSON form, its question and its claim in words."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from ...certificates.claims import Claim, make_claim
from ...certificates.validation import parse_list, require
from ...display.text import format_count
from ...errors import UnsupportedError
from ...importers.constraint_compiler import ConstraintCompiler
from ...models.forest import Forest
from ...models.network import Network
from ...models.question import Question
from ...reductions.context import ExplainedInstance
from ...reductions.counterfactuals.options import ChangeOptions
from ...reductions.counterfactuals.query import CounterfactualQuery
from ..session import is_interval
from .domains import decode_value, encode_value, import_over_domain

CERTIFIABLE = (
    "certificates cover diagrams, linear models, tree ensembles and dense piecewise-linear "
    "networks, with any threshold, target, constraints and costs"
)
CHANGE_QUERIES = "minimum_change", "has_change"
_NAME_LISTS = "features", "frozen", "increase_only", "decrease_only", "mutable"
_MAX_LISTED_FEATURES = 50
_MAPPINGS = "costs", "steps", "max_change", "derived"


def encode_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the defaults, and write mappings as lists of pairs."""
    arguments = dict(arguments)
    if arguments.pop("objective", "size") != "size" or arguments.pop("plausible", False):
        raise UnsupportedError(f"objective= and plausible= depend on other rows; {CERTIFIABLE}")
    encoded: dict[str, Any] = {}
    for name, value in arguments.items():
        is_mapping = hasattr(value, "items") and name not in _NAME_LISTS
        if is_mapping or (name == "costs" and value is not None):
            pairs = value.items() if hasattr(value, "items") else enumerate(value)
            encoded[name] = [[encode_value(key), _encode_number(item)] for key, item in pairs]
        elif isinstance(value, Iterable) and not isinstance(value, str):
            encoded[name] = [*map(_encode_number, value)]
        elif value is not None:
            encoded[name] = [encode_value(value)] if name in _NAME_LISTS else _encode_number(value)
    return {
        name: v
        for name, v in encoded.items()
        if v != [] or name in ("mutable", "features", "radius")
    }


def _encode_number(value: Any) -> Any:
    value = float(value) if isinstance(value, Fraction) else value
    return (
        repr(float(value)) if isinstance(value, float) and np.isinf(value) else encode_value(value)
    )


def decode_arguments(encoded: Any) -> dict[str, Any]:
    def decode(value: Any) -> Any:
        return float(value) if value in ("inf", "-inf") else decode_value(value)

    arguments: dict[str, Any] = {}
    for name, value in encoded.items():
        if name in _MAPPINGS or (name == "radius" and isinstance(value, list)):
            arguments[name] = {decode_value(key): decode(item) for key, item in value}
        elif name in _NAME_LISTS:
            arguments[name] = [*map(decode_value, parse_list(value, name))]
        elif name == "target" and not isinstance(value, list):
            arguments[name] = decode_value(value)
        else:
            arguments[name] = [*map(decode, value)] if isinstance(value, list) else decode(value)
    return arguments


@dataclass(frozen=True, eq=False)
class RowStatement:
    query: str
    arguments: dict[str, Any]
    instance: ExplainedInstance
    core: Network | Forest
    question: Question
    cost_unit: Fraction

    @classmethod
    def from_document(cls, document: Mapping[str, Any], model: Any) -> RowStatement:
        """Import `model` over the document's domain, and pose its query. No solver runs."""
        query, arguments = document["query"], decode_arguments(document["arguments"])
        options, unit = dict(arguments), Fraction(1)
        source, space, point = import_over_domain(model, document["domain"])
        compiler = ConstraintCompiler(
            space, options.pop("constraints", ()), options.pop("derived", None)
        )
        classifier, point = source.lower(compiler.space), compiler.validate_row(point)
        if (threshold := options.pop("threshold", None)) is not None:
            classifier = classifier.with_threshold(threshold)
        if is_interval(options.get("target")):
            classifier, options["target"] = classifier.with_target(options["target"]), True
        instance = replace(
            ExplainedInstance.from_point(classifier, point), constraints=compiler.feasible_set
        )
        options.pop("k" if query == "has_change" else "features", None)
        if query in CHANGE_QUERIES:
            require(
                query == "minimum_change" or "costs" not in options, "has_change takes no costs"
            )
            require(not options.keys() & {"objective", "plausible"}, "an argument is unknown")
            instance = replace(instance, constraints=compiler.bind_changes(point))
            change = CounterfactualQuery.from_options(instance, ChangeOptions(**options))
            question, unit = change.question, change.cost_unit
        else:
            require(options.keys() <= {"radius", "target"}, "an argument is unknown")
            require(
                instance.predicted_class or "target" not in options, "the row misses the target"
            )
            instance = instance.with_radius(options["radius"]) if "radius" in options else instance
            question = instance.build_question()
        if not isinstance(classifier.core, Network | Forest) or question.goal.nonlinear:
            raise UnsupportedError(f"this model is kept as a graph or is nonlinear; {CERTIFIABLE}")
        return cls(query, arguments, instance, classifier.core, question, unit)

    def describe_row(self) -> str:
        """Return the row and the domains, which the file's author chose and the claim omits."""
        space, point = self.instance.classifier.space, self.instance.point
        features = space.reported_features.tolist()
        parts = [
            f"{space.names[f]!r} = {space.decode_value(f, point[f])!r} "
            f"in {space.describe_domain(f)}"
            for f in features[:_MAX_LISTED_FEATURES]
        ]
        if omitted_count := len(features) - len(parts):
            parts.append(f"and {format_count(omitted_count, 'feature')} listed only in the file")
        return f"the row and its domains are {', '.join(parts)}"

    def build_claim(self, answer: Mapping[str, Any]) -> tuple[Claim, str]:
        """Return what `answer` asserts, for the checker and in words."""
        status, space = answer["status"], self.instance.classifier.space
        reason_record = self.arguments if self.query == "check_reason" else answer
        has_features = self.query in ("check_reason", "minimal_reason", "minimum_reason")
        fixed_mask = space.get_mask(
            parse_list(reason_record["features"], "features") if has_features else []
        )
        size: Any = (
            self.arguments.get("k") if self.query == "has_change" else answer.get("cost_units")
        )
        claim = make_claim(self.core, self.question, self.query, status, fixed_mask, size)
        outcome = self.instance.get_scope()["scope"].format_class(self.instance.label)
        features = f"the features {[*space.get_names(fixed_mask)]}"
        match self.query:
            case "minimum_change" if status == "impossible":
                text = f"no change exists for the row with {outcome}"
            case "minimum_change":
                cost = size * self.cost_unit
                text = f"the least cost of a change for the row with {outcome} is {cost}"
            case "has_change":
                article, limit = "a" if status == "holds" else "no", format_count(size, "feature")
                text = f"the row with {outcome} has {article} change of at most {limit}"
            case "check_robust":
                quantifier = "every" if status == "holds" else "not every"
                text = f"{quantifier} row near the row has {outcome}"
            case _:
                suffixes = {"minimal": ", and none can be dropped", "optimal": ", and no fewer do"}
                verb = "do not force" if status == "fails" else "force"
                text = f"{features} of the row {verb} {outcome}{suffixes.get(status, '')}"
        options = [f"{k}={v!r}" for k, v in self.arguments.items() if k not in ("features", "k")]
        return claim, f"{text}, with {', '.join(options)}" if options else text
