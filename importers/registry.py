"""A registry from the classes of other libraries to the code that imports them."""

from collections.abc import Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Any

from ..errors import UnsupportedError


def get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def get_class_key(cls: type) -> str:
    """Return `package.ClassName`, which does not change when a library moves private modules."""
    return f"{get_package(cls)}.{cls.__name__}"


class Registry[T]:
    """Maps `package.ClassName` to a handler, or to a `module:name` that is imported on first use.

    Keys are strings, so that an optional library is imported only by those who use it. Each entry
    point of `group` adds a key, unless that key is built in.
    """

    def __init__(self, group: str, handlers: Mapping[str, T | str]) -> None:
        self._group, self._handlers = group, dict(handlers)

    def register(self, cls: type | str, handler: T | str) -> None:
        self._handlers[cls if isinstance(cls, str) else get_class_key(cls)] = handler

    def find(self, instance: Any) -> tuple[type, T] | None:
        """Return the first class in the MRO of `instance` that has a handler, and that handler."""
        for cls in type(instance).__mro__:
            key = get_class_key(cls)
            if key in self._handlers:
                handler = self._handlers[key]
                return cls, resolve_name(handler) if isinstance(handler, str) else handler
            if key in self._entry_points:
                return cls, self._load_plugin(self._entry_points[key])
        return None

    @cached_property
    def _entry_points(self) -> dict[str, EntryPoint]:
        return {entry.name: entry for entry in entry_points(group=self._group)}

    def _load_plugin(self, entry: EntryPoint) -> T:
        try:
            handler: T = entry.load()
        except Exception as error:
            raise UnsupportedError(
                f"the plug-in for {entry.name} ({entry.value}, in the entry point group "
                f"{self._group}) failed to load: {type(error).__name__}: {error}"
            ) from error
        return handler
