"""The result types of the queries, with their sentences and JSON records."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from enum import Enum, StrEnum, auto
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from ..display.terminal import escape_controls
from ..display.text import format_count, format_feature, format_value
from ..errors import TimeLimitError
from ..models.features import FeatureSpace, Name
from ..solvers.oracle import Proof

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_JSON_TYPES = frozenset({str, int, bool, type(None)})


class Status(StrEnum):
    OPTIMAL = auto()
    IMPOSSIBLE = auto()
    MINIMAL = auto()
    HOLDS = auto()
    FAILS = auto()
    EXACT = auto()
    APPROXIMATE = auto()
    FEASIBLE = auto()
    RELAXED = auto()
    TIMEOUT = auto()

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, slots=True)
class Scope:
    """What a claim covers besides the domains, as phrases for its sentence."""

    target: tuple[float | None, float | None] | None = None
    """If set, labels are predictions, and the claim is about this interval."""
    has_constraints: bool = False
    held_features: tuple[Name, ...] = ()
    """The features that a radius does not move."""
    clipped_features: tuple[Name, ...] = ()
    """The features whose domain excludes some values within the radius."""

    def format_class(self, label: Any) -> str:
        if self.target is None:
            return f"class {label}"
        low, high = self.target
        is_inside = (low is None or low <= label) and (high is None or label <= high)
        if low is None or high is None:
            relation = ("above", "of at most") if low is None else ("below", "of at least")
            return f"a prediction {relation[bool(is_inside)]} {high if low is None else low:.15g}"
        return f"a prediction {'in' if is_inside else 'outside'} [{low:.15g}, {high:.15g}]"

    def format_statement(self, label: Any) -> str:
        if self.target is None:
            return f"the class is {label}"
        return f"the model gives {self.format_class(label)}"

    def format_radius(self, radius: Any, noun: str = "radius") -> str:
        if radius is None:
            return ""
        size = radius if isinstance(radius, dict) else f"{radius:.15g}"
        return f" within {noun} {size}{self.held_clause}"

    @property
    def held_clause(self) -> str:
        return f" with {format_features(self.held_features, 8)} held fixed" * bool(
            self.held_features
        )

    @property
    def clipping_note(self) -> str:
        names = format_features(self.clipped_features, 5)
        return f"The domains rule out some values that close for {names}." if names else ""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """Subclasses print as a sentence, and every field without `hidden` goes into `to_dict`."""

    status: Status
    solver: str
    seconds: float
    proof: Proof
    space: FeatureSpace | None = field(default=None, metadata={"hidden": True})
    scope: Scope = field(default=Scope(), metadata={"hidden": True})

    def __post_init__(self) -> None:
        if self.space is not None:
            object.__setattr__(self, "space", self.space.redacted)

    @property
    def domain_clause(self) -> str:
        """The phrase with which a universal sentence says where its domains came from."""
        origins = "" if self.space is None else self.space.describe_origins()
        clause = f" in the domains {origins}" if origins else ""
        clause = " in the declared domains" if origins == "from domains=" else clause
        return clause + " under the constraints" * self.scope.has_constraints

    @property
    def domains(self) -> dict[Name, Any]:
        """The values of each feature that the proof covers."""
        if (space := self.space) is None:
            return {}
        return {space.names[f]: space.describe_domain(f) for f in space.reported_features.tolist()}

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain JSON.

        Its `domains` leave out the Boolean features, and are ranges unless named in `listed`.
        `input` is the row that was explained.
        """
        record: dict[str, Any] = {"type": type(self).__name__.lower(), "text": str(self)}
        for name in _get_public_fields(cast(type, type(self))):
            record[name] = to_json_value(getattr(self, name))
        domains, listed = _get_json_domains(self.space)
        record["domains"] = {name: domain.copy() for name, domain in domains.items()}
        record["listed"] = list(listed)
        if (space := self.space) is not None and hasattr(self, "row"):
            features = space.reported_features if space.has_names else np.arange(len(space))
            values = to_json_value(space.decode_values(self.row, features))
            names = map(str, space.get_names(features)) if space.has_names else ()
            record["input"] = dict(zip(names, values, strict=True)) if space.has_names else values
            if space.tensor_shape:
                record["input_shape"] = list(space.tensor_shape)
        return record

    def plot(
        self,
        kind: str | None = None,
        *,
        ax: Axes | None = None,
        shape: tuple[int, int] | None = None,
    ) -> Figure:
        """Draw the result with Matplotlib, on `ax` if given, and return the figure.

        The kinds are `features`, `mask` (for an image of this `shape`, or a square one), `weights`,
        `share` and `bounds`. By default, it is the first of those that suits the result.
        """
        from ..display.plots import plot_record

        return plot_record(self.to_brief_dict(), kind, ax, shape)

    def _repr_html_(self) -> str:
        from ..display.page import render_card

        return render_card(self.to_brief_dict())

    def to_brief_dict(self) -> dict[str, Any]:
        """Return the fields alone: what a subclass adds to its record may take long to compute."""
        return Result.to_dict(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def __str__(self) -> str:
        return self.status.value


class Move(NamedTuple):
    feature: Name
    before: Any
    after: Any


class Condition(NamedTuple):
    """A feature keeps `value` or, where `low` or `high` differ from it, stays between them."""

    feature: Name
    value: Any
    low: Any
    high: Any
    text: str


type History = tuple[tuple[float, float, float | None], ...]
"""The seconds elapsed, the lower bound and the upper bound, each time that either moved."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Change(Result):
    row: Any = field(metadata={"hidden": True})
    label: Any
    size: int | None = None
    features: tuple[Name, ...] = ()
    instance: Any = None
    new_label: Any = None
    moves: tuple[Move, ...] = ()
    cost: float | None = None
    """The objective: `size`, the changed features' total cost, or the distance."""
    lower_bound: float
    """No change costs less. It is infinite if there is none."""
    closest: bool = False
    """Whether it is proved that no change of this cost moves the row less."""
    history: History = ()
    has_target: bool = field(default=False, metadata={"hidden": True})
    """Whether another class may be reachable although the query's goal is not."""
    minimizes_distance: bool = field(default=False, metadata={"hidden": True})
    is_restricted: bool = field(default=False, metadata={"hidden": True})
    """Whether the query's options rule out some changes."""

    def __str__(self) -> str:
        scope, change = self.scope, "allowed change" if self.is_restricted else "change"
        if self.status is Status.IMPOSSIBLE:
            finding = (
                "none reaches the target" if self.has_target else f"the class stays {self.label}"
            )
            return f"No {change} is possible{self.domain_clause}: {finding}."
        bound = f"none costs less than {self.lower_bound:g}"
        if self.size is None:
            return f"Undecided: no {change} found, and {bound}{self.domain_clause}."
        if not self.size:
            return f"No change is needed: the row already has {scope.format_class(self.label)}."
        claims = {Status.OPTIMAL: "proved minimum", Status.MINIMAL: "proved minimal"}
        claim = claims.get(self.status, f"best found; {bound}")
        if self.minimizes_distance:
            claim = "the nearest that is left" if self.status is Status.MINIMAL else claim
            claim = f"distance {self.cost:.4g}, {claim}"
        if scope.target is not None:
            effect = f"moves the prediction from {self.label:.6g} to {self.new_label:.6g}"
        elif self.label == self.new_label:
            effect = f"gives {scope.format_class(self.new_label)}"
        else:
            effect = f"turns class {self.label} into {self.new_label}"
        features = format_count(self.size, "feature")
        moves = _format_moves(self.moves)
        return f"Changing {features} {effect} ({claim}){self.domain_clause}: {moves}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Reason(Result):
    row: Any = field(metadata={"hidden": True})
    label: Any
    size: int
    features: tuple[Name, ...]
    conditions: tuple[Condition, ...]
    """The most important comes first."""
    radius: Any = None
    """If given, the proof covers only moves of the other features by at most this much."""
    lower_bound: int
    history: History = ()

    def __str__(self) -> str:
        scope, radius = self.scope, self.scope.format_radius(self.radius)
        note = scope.clipping_note
        if not self.size:
            statement = scope.format_statement(self.label).replace("the", "The", 1)
            return (
                f"{statement} whatever the features are{radius}{self.domain_clause}. {note}".strip()
            )
        claim = {Status.OPTIMAL: "proved minimum", Status.MINIMAL: "proved minimal"}.get(
            self.status, f"best found; none is smaller than {self.lower_bound}"
        )
        conditions = join_truncated([condition.text for condition in self.conditions], " and ")
        subject = f"{format_count(self.size, 'feature')} {'forces' if self.size == 1 else 'force'}"
        return (
            f"{subject} {scope.format_class(self.label)}{radius} ({claim}){self.domain_clause}: "
            f"{conditions}{note and '. '}{note}"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Check(Result):
    claim: str
    """The statement that holds or fails."""
    counterexample: Any = None
    witness: Any = None
    """A row from `has_change`, or the names of features from `has_reason`."""
    moves: tuple[Move, ...] = ()
    """How the counterexample or witness differs from the row, or its two rows from each other."""
    note: str = ""
    negation: str = field(default="", metadata={"hidden": True})
    """The statement that is true if `claim` fails."""
    advice: str = field(default="raise time_limit", metadata={"hidden": True})
    """What can decide the claim, if it is undecided."""

    def __bool__(self) -> bool:
        if self.status is Status.TIMEOUT:
            raise TimeLimitError(f"it is undecided whether {self.claim}; {self.advice}")
        return self.status is Status.HOLDS

    def __str__(self) -> str:
        finding = {
            Status.HOLDS: f"Holds: {self.claim}",
            Status.FAILS: f"Fails: {self.negation or f'it is not true that {self.claim}'}",
        }.get(self.status, f"Undecided: whether {self.claim}")
        is_universal = self.counterexample is None and not self.moves
        moves = self.moves and f"({_format_moves(self.moves)})"
        parts = f"{finding}{self.domain_clause if is_universal else ''}.", self.note, moves
        return " ".join(part for part in parts if part)


@cache
def _get_public_fields(kind: type) -> tuple[str, ...]:
    return tuple(item.name for item in fields(kind) if not item.metadata.get("hidden"))


@lru_cache(4)  # the rows of a batch share one space
def _get_json_domains(space: FeatureSpace | None) -> tuple[dict[str, list[Any]], list[str]]:
    if space is None:
        return {}, []
    features = space.reported_features[~space.boolean_mask[space.reported_features]].tolist()
    domains = to_json_value(
        {space.names[feature]: space.describe_domain(feature) for feature in features}
    )
    return domains, [
        str(space.names[feature]) for feature in space.labels if feature not in space.hidden
    ]


def format_feature_value(value: Any) -> str:
    return format_value(None if to_json_value(value) is None else value)


def format_features(names: Iterable[Name], max_parts: int = 40) -> str:
    return join_truncated(list(map(format_feature, names)), ", ", max_parts)


def _format_moves(moves: Iterable[Move]) -> str:
    parts = [
        f"{format_feature(name)}: {format_feature_value(before)} -> {format_feature_value(after)}"
        for name, before, after in moves
    ]
    return join_truncated(parts, ", ")


def join_truncated(parts: list[str], separator: str, max_parts: int = 40) -> str:
    rest = [f"{len(parts) - max_parts} more"] if len(parts) > max_parts else []
    return separator.join(map(escape_controls, parts[:max_parts] + rest))


def to_json_value(value: Any) -> Any:
    """Return a value as JSON types. Missing and infinite numbers become `None`."""
    kind = type(value)
    if kind in _JSON_TYPES or (kind is float and math.isfinite(value)):
        return value
    if kind is list or kind is tuple:
        return _to_json_list(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.generic):
        return to_json_value(value.item())
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Result):
        return value.to_dict()
    if hasattr(value, "_asdict"):
        return to_json_value(value._asdict())
    if hasattr(value, "to_pandas"):  # a polars or PyArrow row
        value = value.to_pandas()
    if hasattr(value, "columns"):  # a one-row DataFrame
        return to_json_value(value.to_dict("records")[0])
    if hasattr(value, "toarray"):  # a sparse row
        return to_json_value(value.toarray())
    if kind is dict or hasattr(value, "items"):
        items = value if kind is dict else dict(value.items())
        return dict(zip(map(str, items), _to_json_list(items.values()), strict=True))
    if hasattr(value, "tolist"):
        return to_json_value(value.tolist())
    if isinstance(value, list | tuple | range):
        return _to_json_list(value)
    return None if kind.__name__ in ("NAType", "NaTType") else str(value)


def _to_json_list(items: Iterable[Any]) -> list[Any]:
    # `v - v` is 0 for finite floats only.
    return [
        v if type(v) in _JSON_TYPES or (type(v) is float and v - v == 0) else to_json_value(v)
        for v in items
    ]
