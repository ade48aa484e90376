"""Detects a subclass or an instance that replaces a method on which predictions depend."""

from collections.abc import Hashable, Iterator
from functools import cache
from types import CodeType
from typing import Any, cast

from .registry import get_package

_ENTRY_METHODS = (
    "predict", "predict_proba", "decision_function", "transform", "inverse_transform",
    "__getattr__", "__getattribute__",
)  # fmt: skip
_READ_BY_IMPORTERS = frozenset({"_get_support_mask", "get_feature_names_out", "get_params"})
"""Importers call these too, or they affect no value, so an override is safe."""


def find_overridden_method(instance: Any, base: type) -> str | None:
    """Name a method of `base`, reachable from its prediction methods, that `instance` replaces.

    Subclasses from the package of `base` are that library's own, and are trusted.
    """
    names, overridden = _inspect_class(cast(Hashable, type(instance)), cast(Hashable, base))
    return overridden or min(getattr(instance, "__dict__", {}).keys() & names, default=None)


@cache
def _inspect_class(cls: type, base: type) -> tuple[frozenset[str], str | None]:
    """Return the reachable methods, and one that a class outside the package of `base` replaces."""
    classes = cls.__mro__
    trusted = next(
        c for c in classes if issubclass(c, base) and get_package(c) == get_package(base)
    )
    subclasses = [c for c in classes[: classes.index(base)] if c not in trusted.__mro__]
    names = _find_reachable_methods(trusted)
    overridden = (name for name in names if any(name in vars(c) for c in subclasses))
    return frozenset(names), next(overridden, None)


def _find_reachable_methods(cls: type) -> tuple[str, ...]:
    """Return the transitive closure of the method names in the bytecode of the entry methods."""
    names = list(_ENTRY_METHODS)
    for name in names:
        for owner in cls.__mro__:
            for referenced in _iterate_names(_get_code(vars(owner).get(name))):
                is_method = any(_get_code(vars(base).get(referenced)) for base in cls.__mro__)
                is_exempt = referenced.startswith("__") or referenced in _READ_BY_IMPORTERS
                if is_method and not is_exempt and referenced not in names:
                    names.append(referenced)
    return tuple(names)


def _get_code(attribute: Any) -> CodeType | None:
    """Unwrap decorators, properties and scikit-learn's `available_if`."""
    for wrapped in "__wrapped__", "fn", "fget", "__func__":
        if (inner := getattr(attribute, wrapped, None)) is not None:
            return _get_code(inner)
    return getattr(attribute, "__code__", None)


def _iterate_names(code: CodeType | None) -> Iterator[str]:
    if code is not None:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _iterate_names(constant)
