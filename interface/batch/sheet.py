"""Flatten result records into the columns of a spreadsheet."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...display.text import format_explanation, format_feature
from .job import KEPT_COLUMNS, Record

_LEADING_TYPES = {
    "alternative": "int64", "status": "string", "label": "string", "new_label": "string",
    "prediction": "double", "baseline": "double", "size": "int64", "features": "list",
    "explanation": "string", "cost": "double", "fidelity": "double", "lower_bound": "double",
    "radius": "double", "probability": "double",
}  # fmt: skip
_TRAILING_TYPES = {
    "instance": "string", "counterexample": "string", "witness": "string", "solver": "string",
    "proof": "string", "seconds": "double", "error": "string",
}  # fmt: skip
_FIELD_TYPES = {"row": "int64"} | _LEADING_TYPES | _TRAILING_TYPES
_RESERVED_NAMES = {*_FIELD_TYPES, "type", "text", "input", "note", "claim", "terms", "scores"}
_INFERRED_TYPES = {
    frozenset({bool}): "bool",
    frozenset({int}): "int64",
    frozenset({float}): "double",
    frozenset({int, float}): "double",
}


def rename_kept_columns(names: Iterable[str], used_names: Iterable[str]) -> dict[str, str]:
    """Map each copied column to its output name: `input_NAME` if a result field has its name."""
    names, reserved = list(names), _RESERVED_NAMES.union(used_names)
    renamed: dict[str, str] = {}
    for name in names:
        new_name = name
        while new_name in reserved or (new_name != name and new_name in names):
            new_name = f"input_{new_name}"
        reserved.add(renamed.setdefault(name, new_name))
    return renamed


def format_json_line(record: Record) -> str:
    """Serialize `record` with its copied columns at the top level."""
    if KEPT_COLUMNS not in record:
        return json.dumps(record)
    fields = record.copy()
    kept = fields.pop(KEPT_COLUMNS)
    names = rename_kept_columns(kept, fields)
    return json.dumps({"row": fields["row"]} | {names[name]: kept[name] for name in kept} | fields)


class Sheet:
    """A first pass over the records finds the columns and their Arrow types."""

    def __init__(self, read_records: Callable[[], Iterator[Record]]) -> None:
        self._read_records = read_records
        fields, feature_order = {"status", "explanation", "error"}, dict[str, int]()
        kept_types: dict[str, set[type]] = {}
        code_types: dict[str, set[type]] = {}
        move_types: dict[str, set[type]] = {}
        for record in read_records():
            fields.update(record)
            if not feature_order and "input" in record:
                row = record["input"]
                names = row if isinstance(row, dict) else range(len(row))
                feature_order = {format_feature(name): i for i, name in enumerate(names)}
            _collect_types(kept_types, record.get(KEPT_COLUMNS, {}))
            _collect_types(code_types, _get_reason_code_cells(record))
            _collect_types(move_types, _get_move_cells(record))
        moved = sorted(move_types, key=lambda name: feature_order.get(name.rpartition("_")[0], -1))
        self._kept_names = rename_kept_columns(kept_types, [*code_types, *moved])
        self.types = (
            {"row": "int64"}
            | {self._kept_names[name]: _infer_type(kept_types[name]) for name in kept_types}
            | {name: kind for name, kind in _LEADING_TYPES.items() if name in fields}
            | {name: _infer_type(types) for name, types in code_types.items()}
            | {name: _infer_type(move_types[name]) for name in moved}
            | {name: kind for name, kind in _TRAILING_TYPES.items() if name in fields}
        )
        """The columns in order, each with its type."""

    def iterate_rows(self) -> Iterator[list[Any]]:
        for record in self._read_records():
            cells = record | _get_reason_code_cells(record) | _get_move_cells(record)
            if record["status"] != "error":
                cells["explanation"] = format_explanation(record)
            if "features" in record:
                cells["features"] = list(map(str, record["features"]))
            for name, value in record.get(KEPT_COLUMNS, {}).items():
                cells[self._kept_names[name]] = (
                    json.dumps(value) if type(value) in (dict, list) else value
                )
            for name in "instance", "counterexample", "witness":
                if isinstance(record.get(name), dict | list):
                    cells[name] = json.dumps(record[name], ensure_ascii=False)
            yield list(map(cells.get, self.types))


def _get_reason_code_cells(record: Record) -> dict[str, Any]:
    ranking, cells = record.get("reason_codes", record), {}
    for rank, score in enumerate(ranking.get("scores", ()), 1):
        cells[f"reason_{rank}"] = format_feature(ranking["features"][rank - 1])
        cells[f"score_{rank}"] = score
    return cells


def _get_move_cells(record: Record) -> dict[str, Any]:
    return {
        f"{format_feature(move['feature'])}_{suffix}": move[field]
        for move in record.get("moves", ())
        for suffix, field in (("old", "before"), ("new", "after"))
    }


def _collect_types(types: dict[str, set[type]], cells: dict[str, Any]) -> None:
    for name, value in cells.items():
        is_too_large = type(value) is int and abs(value) >= 2**63
        types.setdefault(name, set()).add(str if is_too_large else type(value))


def _infer_type(types: set[type]) -> str:
    return _INFERRED_TYPES.get(frozenset(types - {type(None)}), "string")
