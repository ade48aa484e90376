"""Load the defaults of a command's options from a TOML file."""

import csv
import difflib
import io
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from ..errors import InputError


def load_config(context: typer.Context, path: Path | None) -> None:
    """Set `context.default_map` from the top-level keys, and from the table named as the command.

    A top-level key of another command is ignored, so that one file serves several commands.
    """
    if path is None or context.resilient_parsing:
        return
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as UTF-8 TOML: {cause}") from None
    commands = getattr(context.find_root().command, "commands", {})
    parameters = _index_parameters(context.command)
    known_keys = {key for command in commands.values() for key in _index_parameters(command)}
    sections = {name: document.pop(name) for name in commands if type(document.get(name)) is dict}
    defaults: dict[str, Any] = {}
    for table, valid_keys in (
        (document, known_keys),
        (sections.get(context.info_name, {}), parameters),
    ):
        for spelling, value in table.items():
            if (key := spelling.replace("-", "_")) not in valid_keys:
                similar = difflib.get_close_matches(key, valid_keys, n=1)
                advice = f"did you mean {similar[0]!r}?" if similar else "see --help"
                raise InputError(f"{path} has the unknown option {spelling!r}; {advice}")
            if key in parameters:
                name, parameter = parameters[key].name, parameters[key]
                try:
                    defaults[name] = _convert_value(context, parameter, value, path.parent)
                except (InputError, typer.BadParameter) as error:
                    raise InputError(f"{path}, option {spelling!r}: {error}") from None
    context.default_map = defaults


def _index_parameters(command: Any) -> dict[str, Any]:
    return {
        flag.lstrip("-").replace("-", "_"): parameter
        for parameter in command.params
        for flag in parameter.opts
        if parameter.name not in ("config", "help")
    }


def _convert_value(context: typer.Context, parameter: Any, value: Any, directory: Path) -> Any:
    """Return `value` as it would be typed. A path is relative to `directory`."""
    if parameter.multiple or parameter.nargs == -1:
        return list(_format_items(value))
    if isinstance(value, list | dict):
        raise InputError(f"expected a single value, not {value!r}")
    is_path = isinstance(parameter.process_value(context, str(value)), Path)
    return str(directory / Path(str(value)).expanduser() if is_path else value)


def _format_items(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"{name}={_format_values(item)}" for name, item in value.items())
    else:
        yield from map(_format_scalar, value if isinstance(value, list) else [value])


def _format_values(value: Any) -> str:
    if not isinstance(value, list):
        return _format_scalar(value)
    csv.writer(line := io.StringIO(), lineterminator="").writerow(map(_format_scalar, value))
    return line.getvalue()


def _format_scalar(value: Any) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"expected text or a number, not {value!r}; quote a name that has a dot")
    return str(value)
