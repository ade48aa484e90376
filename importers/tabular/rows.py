"""Encodes rows as points of a feature space, widening it if needed, and decodes them again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...models.features import FeatureSpace, Point, get_changed_mask
from ...models.grouping import Grouping
from ...runtime.arrays import Bools, Ints
from .groups import NONE_SET, GroupedSpace
from .row_formats import UnpackedRow, get_positional_indices, unpack_row
from .table_space import TableSpace
from .values import (
    NUMERIC_KINDS,
    cast_if_lossless,
    format_values,
    get_numeric_dtype,
    is_arrow_backed,
    is_missing,
    is_number,
    is_pandas,
    is_sparse_matrix,
)


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    space: FeatureSpace
    """The requested space, or a wider one that contains the row."""
    point: Point
    restore: Callable[[Point], Any]
    """Converts a point to a row with the type, labels and dtypes of the original."""


class PartialAssignment(NamedTuple):
    space: FeatureSpace
    """The requested space, or a wider one that contains the fixed values."""
    point: Point
    """The fixed values, and some value of its domain for each other feature."""
    fixed: Bools


def read_row(space: FeatureSpace, x: Any) -> Row:
    if isinstance(space, GroupedSpace):
        row = read_row(space.ungrouped, x)
        space, point = space.collapse_point(TableSpace.from_space(row.space), row.point)
        return Row(space, point, partial(_restore_expanded, row, space.grouping))
    table = TableSpace.from_space(space)
    if is_sparse_matrix(x) or hasattr(x, "new_tensor"):
        row = _read_sparse_or_tensor(table, x)
    elif isinstance(x, np.ndarray) and x.dtype.kind in NUMERIC_KINDS and _is_numeric(table):
        row = _read_array(table, x, sparse=False)
    else:
        row = _read_unpacked(table, unpack_row(table.row_layout, x), sparse=False)
    return Row(space, row.point, row.restore) if row.space is table is not space else row


def read_partial(space: FeatureSpace, assignment: Any) -> PartialAssignment:
    """Read a mapping from some features to values, or a sequence with None for the free ones."""
    table, columns = TableSpace.from_space(space), TableSpace.from_space(space.ungrouped)
    if is_arrow_backed(assignment) and hasattr(assignment, "schema"):
        assignment = assignment.to_pandas()
    is_frame = is_pandas(assignment, "DataFrame") and len(assignment) == 1
    if is_frame and assignment.shape[1] < len(columns):
        assignment = assignment.astype(object).iloc[0]
    if is_pandas(assignment, "Series") and assignment.index.tolist() == list(range(len(columns))):
        assignment = assignment.tolist()
    if not (
        assignment is None or isinstance(assignment, Mapping) or is_pandas(assignment, "Series")
    ):
        values = unpack_row(columns.row_layout, assignment).values
        assignment = dict(zip(columns.names, values, strict=True))
    by_name = {} if assignment is None else dict(assignment.items())
    if isinstance(space, GroupedSpace):
        by_name = _collapse_assignment(space, by_name)
    filled, fixed_mask = space.decode_values(space.domain.low), np.zeros(len(space), bool)
    for name, value in by_name.items():
        feature = space.get_index(name)
        if value is not None:
            filled[feature], fixed_mask[feature] = value, True
    wider, point = _encode_values(table, filled)
    return PartialAssignment(space if wider is table else wider, point, fixed_mask)


def _collapse_assignment(space: GroupedSpace, assignment: dict[Any, Any]) -> dict[Any, Any]:
    """Replace the values of one-hot columns by the label of their group."""
    for feature, columns in space.groups.items():
        name = space.names[feature]
        values = {
            label: value
            for label, column in columns.items()
            if (value := assignment.pop(space.column_names[column], None)) is not None
        }
        if values:
            label = space.find_label(feature, values)
            remaining = [other for other in space.labels[feature] if other not in values]
            if label == NONE_SET and len(remaining) > 1:
                raise InputError(
                    f"zeros leave the one-hot group {name!r} the values "
                    f"{format_values(remaining)}; fix one, or remove the others with domains="
                )
            label = remaining[0] if label == NONE_SET and remaining else label
            if assignment.setdefault(name, label) != label:
                raise InputError(f"{name!r} is {assignment[name]!r}, but its columns say {label!r}")
        if assignment.get(name) not in (None, NONE_SET, *columns):
            known = format_values(space.labels[feature])
            raise InputError(
                f"the one-hot group {name!r} is one of {known}, not {assignment[name]!r}"
            )
    return assignment


def _restore_expanded(row: Row, grouping: Grouping, point: Point) -> Any:
    return row.restore(grouping.expand_points(point))


def _is_numeric(space: TableSpace) -> bool:
    """Return whether a point stores every value of a row as it is."""
    return not (space.labels or space.sentinels or space.hidden)


def _read_array(space: TableSpace, x: Any, sparse: bool) -> Row:
    get_positional_indices(space.row_layout, x.shape)
    point = np.array(x, np.float64).reshape(-1)
    if x.dtype.kind == "f" or sparse != space.is_sparse:
        space = space.with_storage(
            min(x.itemsize, 8) if x.dtype.kind == "f" else space.float_width, sparse
        )
    if space.is_boolean and (x.dtype.kind == "b" or not np.count_nonzero(point != (point == 1))):
        return Row(space, point, partial(_cast_point, x.dtype, x.shape))
    space = space.widen_to(point)
    return Row(space, point, partial(_restore_array, space, x.dtype, x.shape))


def _cast_point(dtype: np.dtype[Any], shape: tuple[int, ...], point: Point) -> Any:
    return point.astype(dtype).reshape(shape)


def _restore_array(
    space: TableSpace, dtype: np.dtype[Any], shape: tuple[int, ...], point: Point
) -> Any:
    return cast_if_lossless(space.round_to_dtype(point).copy(), dtype).reshape(shape)


def _read_sparse_or_tensor(space: TableSpace, x: Any) -> Row:
    """Read a sparse matrix or a PyTorch tensor."""
    sparse = is_sparse_matrix(x)
    get_positional_indices(space.row_layout, tuple(x.shape))
    array = x.toarray() if sparse else x.detach().cpu().numpy()
    if not _is_numeric(space):
        row = _read_unpacked(space, unpack_row(space.row_layout, array), sparse)
    else:
        row = _read_array(space, array, sparse)
    return Row(row.space, row.point, partial(_restore_as, type(x) if sparse else x.new_tensor, row))


def _restore_as(make: Callable[[Any], Any], row: Row, point: Point) -> Any:
    return make(row.restore(point))


def _read_unpacked(space: TableSpace, row: UnpackedRow, sparse: bool) -> Row:
    space, point = _encode_values(
        space.with_storage(_get_float_widths(space, row), sparse), row.values
    )
    return Row(space, point, partial(_restore_row, space, point, row))


def _restore_row(space: TableSpace, before: Point, row: UnpackedRow, point: Point) -> Any:
    changed_mask = get_changed_mask(point, before)
    changed_mask[list(space.hidden)] = False
    changed = np.flatnonzero(changed_mask)
    values = zip(changed.tolist(), space.decode_values(point, changed), strict=True)
    return row.rebuild([(row.keys[f], _match_type(row.values[f], new)) for f, new in values])


def _match_type(old: Any, new: Any) -> Any:
    """Convert the number `new` to the type of `old`, if that is lossless."""
    if not (is_number(old) and is_number(new)) or isinstance(new, bool):
        return new
    try:
        typed = type(old)(new)
    except ValueError, OverflowError:
        return new
    return typed if float(typed) == new else new


def _get_float_widths(space: TableSpace, row: UnpackedRow) -> Ints | int:
    """Return each feature's float width: the row's own, or the data's where the row has none."""
    if space.common_width == 8:
        kinds = set(row.dtypes) if row.dtypes else set(map(type, row.values))
        if not any(map(_is_narrow_float, kinds)):
            return 8
    widths = space.float_width.copy()
    for feature, value in enumerate(row.values):
        dtype = get_numeric_dtype(
            row.dtypes[feature] if row.dtypes else getattr(value, "dtype", None)
        )
        if dtype is not None and dtype.kind == "f":
            widths[feature] = min(dtype.itemsize, 8)
        elif widths[feature] < 8 and is_number(value) and value == value:
            with np.errstate(over="ignore"):
                if float(np.dtype(f"f{widths[feature]}").type(value)) != value:
                    widths[feature] = 8
    return widths


def _is_narrow_float(kind: Any) -> bool:
    return kind in (np.float32, np.float16) or get_numeric_dtype(kind) in (np.float32, np.float16)


def _encode_values(space: TableSpace, values: Sequence[Any]) -> tuple[TableSpace, Point]:
    numbers = list(values)
    for feature, sentinel in space.sentinels.items():
        if is_missing(value := values[feature]) and not sentinel.matches_nan:
            raise InputError(
                f"feature {space.names[feature]!r} is {value!r}, but the model expects "
                f"{sentinel.value!r} for a missing value"
            )
        if np.isscalar(value) and value == sentinel.value:
            numbers[feature] = np.nan
    for feature in space.hidden - space.labels.keys():
        if not (is_number(values[feature]) and np.isfinite(float(values[feature]))):
            numbers[feature] = space.domain.low[feature]
    for feature in space.labels:
        label = numbers[feature]
        if feature not in space.hidden and space.get_code(feature, label) is None:
            space = space.with_label(feature, label)
        numbers[feature] = 0 if feature in space.hidden else space.get_code(feature, label)
    if not set(map(type, numbers)) <= {int, float, bool}:
        for feature, value in enumerate(numbers):
            if is_missing(value):
                numbers[feature] = np.nan
            elif not is_number(value):
                expected = "0 or 1, as it is Boolean" if space.boolean_mask[feature] else "a number"
                raise InputError(
                    f"feature {space.names[feature]!r} must be {expected}, not {value!r}"
                )
    try:
        point = np.array(numbers, np.float64)
    except OverflowError:
        raise InputError("the row has a number that is too large for a float") from None
    return space.widen_to(point), point
