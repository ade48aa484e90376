"""Resolves solver names: the built-in ones, and those that packages register as entry points."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Literal, NamedTuple

from ..errors import InputError, SolverError, SufficitError, UnsupportedError
from .contract import Capability, Solver

ENTRY_POINT_GROUP = "sufficit.solvers"


class _Registration(NamedTuple):
    module: str
    class_name: str
    library: str | None = None
    variant: Literal["none", "optional", "required"] = "none"
    """Whether the name is `family:variant`. The variant is passed to the class."""


_BUILT_IN_SOLVERS = {
    "auto": _Registration("oracles.builtin", "AutoSolver"),
    "direct": _Registration("oracles.builtin", "PolynomialSolver", variant="optional"),
    "search": _Registration("oracles.builtin", "SearchSolver"),
    "sample": _Registration("oracles.builtin", "SamplingSolver"),
    "highs": _Registration("highs_adapter", "Highs", "highspy"),
    "pyomo": _Registration("pyomo_adapter", "Pyomo", "pyomo", "required"),
    "sat": _Registration("pysat_adapter", "PySat", "pysat", "optional"),
    "approxmc": _Registration("approxmc", "ApproxMc", "pyapproxmc"),
    "exec": _Registration("programs.adapter", "ProgramSolver", variant="required"),
}
_PROGRAM_HELP = "any program that reads cnf, wcnf, opb, count or qdimacs"
_REQUIRED_MEMBERS = {
    Capability.MILP: "solve_milp",
    Capability.SAT: "solve_cnf",
    Capability.INCREMENTAL: "open_session",
    Capability.MAXSAT: "solve_maxsat",
    Capability.PSEUDO_BOOLEAN: "solve_pseudo_boolean",
    Capability.QBF: "solve_qbf",
    Capability.COUNT: "count_models",
    Capability.MODEL: "open_oracle",
    Capability.MODEL_COUNT: "counting_algorithm",
}


@dataclass(frozen=True, slots=True)
class SolverInfo:
    name: str
    origin: str
    """The package that provides the solver."""
    capabilities: frozenset[Capability]
    problem: str | None
    """Why the solver is unavailable, or `None` if it is available."""
    description: str = ""


def find_solver(solver: str | Solver, *accepted_capabilities: Capability) -> Solver:
    """Return the solver with this name, or validate a solver object.

    It must have one of `accepted_capabilities`, if any are given. An error lists those that do.
    """
    try:
        instance = _validate_solver(_load_solver(solver) if isinstance(solver, str) else solver)
        if accepted_capabilities and instance.capabilities.isdisjoint(accepted_capabilities):
            raise UnsupportedError(f"solver {instance.name!r} cannot answer this query")
    except InputError as error:
        choices = ", ".join(list_capable_solvers(accepted_capabilities)) or "a plug-in"
        raise type(error)(f"{error}; choose from {choices}") from None
    return instance


def list_solver_prefixes() -> list[str]:
    """Return the built-in names without loading anything. One that needs a variant ends in ':'."""
    return [
        f"{family}:" if registration.variant == "required" else family
        for family, registration in _BUILT_IN_SOLVERS.items()
    ]


def list_capable_solvers(capabilities: Iterable[Capability]) -> list[str]:
    """Return the available solvers that have one of `capabilities`, or all if that is empty."""
    accepted = set(capabilities) or set(Capability)
    return [s.name for s in list_solvers() if s.problem is None and s.capabilities & accepted]


def list_solvers() -> list[SolverInfo]:
    """Describe the built-in solvers, their known variants, and every plug-in."""
    origins: dict[str, str] = {}
    for family, registration in _BUILT_IN_SOLVERS.items():
        if registration.variant == "required":
            variants = import_module(f".{registration.module}", __package__).KNOWN_VARIANTS
            origins |= {f"{family}:{variant}": "sufficit" for variant in variants}
        else:
            origins[family] = "sufficit"
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        origins.setdefault(entry.name, entry.dist.name if entry.dist else entry.module)
    programs = SolverInfo("exec:FORMAT:COMMAND", "sufficit", frozenset(), None, _PROGRAM_HELP)
    return [*(_describe_solver(name, origin) for name, origin in origins.items()), programs]


def _describe_solver(name: str, origin: str) -> SolverInfo:
    capabilities: frozenset[Capability] = frozenset()
    try:
        solver = _load_solver(name)
        capabilities = frozenset(getattr(solver, "capabilities", ()))
        _validate_solver(solver)
    except SufficitError as error:
        problem = str(error).removeprefix(f"solver {name!r} is not available: ")
        return SolverInfo(name, origin, capabilities, problem)
    description = getattr(solver, "description", ", ".join(sorted(capabilities)))
    return SolverInfo(name, origin, capabilities, None, str(description))


def _load_solver(name: str) -> Solver:
    family, colon, variant = name.partition(":")
    arguments = [variant] if colon else []
    if registration := _BUILT_IN_SOLVERS.get(family):
        if bool(variant) != bool(colon) or registration.variant == (
            "none" if colon else "required"
        ):
            raise InputError(f"unknown solver {name!r}")
        if registration.library and not find_spec(registration.library):
            raise UnsupportedError(
                f"solver {name!r} is not available: it needs the package {registration.library}"
            )
        try:
            adapter = import_module(f".{registration.module}", __package__)
        except ImportError as error:
            raise UnsupportedError(f"solver {name!r} is not available: {error}") from error
        solver: Solver = getattr(adapter, registration.class_name)(*arguments)
        return solver
    entry = next(iter(entry_points(group=ENTRY_POINT_GROUP, name=family)), None)
    if entry is None:
        raise InputError(f"unknown solver {name!r}")
    try:
        target = entry.load()
        plugin: Solver = target(*arguments) if callable(target) else target
    except Exception as error:
        raise SolverError(
            f"the plug-in {name!r} ({entry.value}) failed to load: {type(error).__name__}: {error}"
        ) from error
    return plugin


def _validate_solver(solver: Solver) -> Solver:
    if isinstance(solver, type):
        raise InputError(f"the solver must be an object, not a class: pass {solver.__name__}()")
    capabilities = getattr(solver, "capabilities", None)
    has_name = isinstance(getattr(solver, "name", None), str)
    if not has_name or not isinstance(capabilities, set | frozenset):
        raise InputError(
            f"unknown solver {solver!r:.60}: it must be a name, or an object with a string `name` "
            "and a set of `capabilities`"
        )
    if unknown := capabilities - set(Capability):
        raise InputError(
            f"solver {solver.name!r} claims the unknown capability {next(iter(unknown))!r}"
        )
    for capability, member in _REQUIRED_MEMBERS.items():
        if capability in capabilities and getattr(solver, member, None) is None:
            raise InputError(f"solver {solver.name!r} claims {capability} but has no {member}")
    if problem := getattr(solver, "unavailable", lambda: None)():
        raise UnsupportedError(f"solver {solver.name!r} is not available: {problem}")
    return solver
