"""What a fitted model shows about the values of its input features."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...models.features import Sentinel
from .columns import Column
from .values import get_label_key, is_missing


@dataclass(frozen=True, eq=False)
class Categories:
    """What a fitted model knows about a feature that it reads as categories."""

    known: tuple[Any, ...] = ()
    rejects_unknown: bool = False
    """Whether `predict` raises on other values, missing ones aside."""
    ordered: bool = False
    as_category: bool = False
    """Whether the column must have the pandas dtype `category`."""
    fill_values: tuple[Any, ...] = ()
    """Known values that an imputer inserts, which rows need not contain."""
    missing_sentinels: tuple[Any, ...] = ()
    """Values that an imputer replaces before the encoder can reject them."""

    def find_rejected(self, labels: Iterable[Any]) -> list[Any]:
        if not self.rejects_unknown:
            return []
        accepted = set(map(get_label_key, self.known + self.missing_sentinels))
        return [label for label in labels if not (is_missing(label) or label in accepted)]


class FittedRange(NamedTuple):
    """In the training data, `column` took values of at most `low` and of at least `high`."""

    column: Column
    low: float
    high: float
    variance: float = 0.0
    """If positive, the column's variance; `low` and `high` are then its mean."""
    is_magnitude: bool = False
    """Whether `low` and `high` are an absolute value, whose sign is unknown."""


class InputLimit(NamedTuple):
    """`step` is undefined unless `low <= column <= high`."""

    column: Column
    low: float
    high: float
    step: str


@dataclass(eq=False)
class ModelKnowledge:
    """Collected while the preprocessing steps are traced, and keyed by feature index."""

    categories: dict[int, Categories] = field(default_factory=dict)
    sentinels: dict[int, Sentinel] = field(default_factory=dict)
    fitted_ranges: list[FittedRange] = field(default_factory=list)
    constant_imputed: set[int] = field(default_factory=set)
    """The features whose missing values are replaced by a constant, often outside their range."""
    limits: list[InputLimit] = field(default_factory=list)
    range_dependent: set[int] = field(default_factory=set)
    """The features whose cells or limits must be recomputed when their range changes."""
    ignored: frozenset[int] = frozenset()
