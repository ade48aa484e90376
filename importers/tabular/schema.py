"""What a model says about its input columns, before there is a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .knowledge import Categories


@dataclass(frozen=True, eq=False)
class Schema:
    """Columns are indexed from 0. A column that is in none of the collections is numeric."""

    n_features: int
    names: Sequence[str] | None = None
    categories: Mapping[int, Categories] = field(default_factory=dict)
    unused_columns: frozenset[int] = frozenset()
    """The columns that the model drops without reading them."""
    opaque_columns: frozenset[int] = frozenset()
    """The columns whose type the model does not reveal, such as the inputs of an unknown step."""
    replaces_spaces: bool = False
    """Whether the names have underscores in place of spaces, as in LightGBM."""
    optional_names: Sequence[str] = ()
    """For a model without `names`: those of its file, which a table may or may not use."""

    @property
    def accepts_text(self) -> bool:
        return bool(self.categories or self.unused_columns or self.opaque_columns)
