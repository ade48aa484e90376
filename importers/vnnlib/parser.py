"""Reads VNN-LIB version 1, and version 2 with one network, into disjunctive normal form."""

import os
from itertools import chain, pairwise, product

import numpy as np

from ...errors import InputError, UnsupportedError
from ...models.features import Region
from ...models.specification import (
    Disjunction,
    OutputConstraint,
    UnsafeRegion,
    VerificationProperty,
)
from ...runtime.clock import Deadline
from ..size_limit import read_limited_bytes
from .comparisons import MAX_NUMBER, Clause, InputBound, parse_inequality
from .declarations import SymbolTable
from .expressions import Expression, format_expression, parse_expressions

MAX_BYTES = 2**27
MAX_DISJUNCTS = 100_000
MAX_EXPANDED_TERMS = 5_000_000
"""How many more comparisons and box bounds the normal form may have than the file has bytes."""

_IGNORED_COMMANDS = frozenset(
    {"set-logic", "set-info", "set-option", "check-sat", "get-model", "exit", "vnnlib-version"}
)
_NEGATIONS = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "=": "!=", "==": "!=", "!=": "="}


def read_vnnlib(path: str | os.PathLike[str], parser: VnnlibParser) -> VerificationProperty:
    """Parse a plain or gzipped file. Raise `TimeLimitError` at the parser's deadline."""
    content = read_limited_bytes(path, MAX_BYTES)
    try:
        return parser.parse(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{os.fspath(path)} is not UTF-8 text, so not VNN-LIB") from None
    except InputError as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from None


class VnnlibParser:
    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline
        self.version = 1
        """Known even if the deadline interrupts the parsing."""
        self.symbols = SymbolTable()
        self._common_atoms: list[InputBound | OutputConstraint] = []
        self._disjunctions: list[list[Clause]] = []
        self._comparison_cache: dict[Expression, list[Clause]] = {}
        self._remaining_terms = MAX_EXPANDED_TERMS

    def parse(self, text: str) -> VerificationProperty:
        self._remaining_terms += len(text)
        self.version = 2 if "(declare-network" in text else 1
        for line, command in parse_expressions(text, self.deadline):
            try:
                self._run_command(command)
            except InputError as error:
                raise type(error)(f"line {line}: {error}") from None
        declarations = self.symbols.get_declarations()
        return VerificationProperty(declarations, self._build_regions(declarations.input_count))

    def _run_command(self, command: tuple[Expression, ...]) -> None:
        match command:
            case ["assert", formula]:
                clauses = self._convert_to_dnf(formula, is_negated=False)
                if len(clauses) == 1:
                    self._common_atoms += clauses[0]
                else:
                    self._disjunctions.append(clauses)
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
                self.symbols.declare_scalar(name)
            case ["declare-network", str(), *tensors]:
                self.symbols.declare_network(tensors)
            case [str(name), *_] if name in _IGNORED_COMMANDS:
                pass
            case _:
                raise InputError(
                    f"{format_expression(command)} is not a supported declaration or assertion"
                )

    def _convert_to_dnf(self, formula: Expression, *, is_negated: bool) -> list[Clause]:
        """Return `formula`, or its negation, in disjunctive normal form."""
        if not is_negated and (cached := self._comparison_cache.get(formula)):
            return cached
        self.deadline.raise_if_expired()
        match formula:
            case [str(relation), left, right] if relation in _NEGATIONS:
                if is_negated:
                    return self._convert_comparison(_NEGATIONS[relation], left, right)
                clauses = self._comparison_cache[formula] = self._convert_comparison(
                    relation, left, right
                )
                return clauses
            case [str(relation), *sides] if relation in _NEGATIONS and len(sides) > 2:
                pairs = ((relation, *pair) for pair in pairwise(sides))
                return self._convert_to_dnf(("and", *pairs), is_negated=is_negated)
            case ["and" | "or" as connective, *operands] if operands:
                forms = [
                    self._convert_to_dnf(operand, is_negated=is_negated) for operand in operands
                ]
                if (connective == "and") != is_negated:
                    return self._conjoin_forms(forms)
                self._count_terms(_check_disjunct_count(sum(map(len, forms))))
                return list(chain.from_iterable(forms))
            case ["not", operand]:
                return self._convert_to_dnf(operand, is_negated=not is_negated)
            case ["=>", premise, conclusion]:
                return self._convert_to_dnf(
                    ("or", ("not", premise), conclusion), is_negated=is_negated
                )
            case "true" | "false":
                return [()] if (formula == "true") != is_negated else []
        raise InputError(
            f"{format_expression(formula)} is not a comparison, or an and, or or not of them"
        )

    def _convert_comparison(
        self, relation: str, left: Expression, right: Expression
    ) -> list[Clause]:
        if relation == "!=":
            return self._convert_comparison("<", left, right) + self._convert_comparison(
                ">", left, right
            )
        if relation[0] == "=":
            return self._conjoin_forms(
                [self._convert_comparison(weak, left, right) for weak in ("<=", ">=")]
            )
        greater, lesser = (right, left) if relation[0] == "<" else (left, right)
        return parse_inequality(greater, lesser, len(relation) == 1, self.symbols, self.deadline)

    def _conjoin_forms(self, forms: list[list[Clause]]) -> list[Clause]:
        if not all(forms):
            return []
        count = 1
        for length in map(len, forms):
            if length > 1:
                count = _check_disjunct_count(count * length)
        if count > 1:
            self._count_terms(sum(count // len(f) * (len(f) + sum(map(len, f))) for f in forms))
        return [tuple(chain.from_iterable(clauses)) for clauses in product(*forms)]

    def _count_terms(self, term_count: int) -> None:
        self._remaining_terms -= term_count
        if self._remaining_terms < 0:
            raise UnsupportedError(
                f"the property expands past the limit of {MAX_EXPANDED_TERMS:,} terms"
            )

    def _build_regions(self, input_count: int) -> list[UnsafeRegion]:
        common_bounds, common_constraints = _partition_atoms(tuple(self._common_atoms))
        disjuncts_by_box: dict[tuple[InputBound, ...], Disjunction] = {}
        for clause in self._conjoin_forms(self._disjunctions):
            self.deadline.raise_if_expired()
            bounds, constraints = _partition_atoms(clause)
            self._count_terms(len(common_constraints))
            disjuncts_by_box.setdefault(bounds, []).append(common_constraints + constraints)
        tightest_common = _tighten_bounds({}, common_bounds)
        self._count_terms(len(disjuncts_by_box) * len(tightest_common))
        regions = []
        for bounds, disjuncts in disjuncts_by_box.items():
            self.deadline.raise_if_expired()
            tightest = _tighten_bounds(tightest_common.copy(), bounds)
            if not _is_empty(tightest):
                regions.append(_build_region(input_count, tightest, disjuncts))
        return regions


def _check_disjunct_count(count: int) -> int:
    if count > MAX_DISJUNCTS:
        raise UnsupportedError(
            f"the property has more alternatives than the limit of {MAX_DISJUNCTS:,}"
        )
    return count


def _partition_atoms(clause: Clause) -> tuple[tuple[InputBound, ...], tuple[OutputConstraint, ...]]:
    bounds = tuple([atom for atom in clause if isinstance(atom, InputBound)])
    return bounds, tuple([atom for atom in clause if isinstance(atom, OutputConstraint)])


def _tighten_bounds(
    tightest: dict[int, InputBound], bounds: tuple[InputBound, ...]
) -> dict[int, InputBound]:
    for bound in bounds:
        if bound.slot not in tightest or bound > tightest[bound.slot]:
            tightest[bound.slot] = bound
    return tightest


def _is_empty(bounds: dict[int, InputBound]) -> bool:
    for slot, lower in bounds.items():
        if slot % 2 or not (upper := bounds.get(slot + 1)) or lower.value < upper.negated_value:
            continue
        if lower.strict or upper.strict or lower.value > upper.negated_value:
            return True
    return False


def _build_region(
    input_count: int, bounds: dict[int, InputBound], disjuncts: Disjunction
) -> UnsafeRegion:
    try:
        ordered = [bounds[slot] for slot in range(2 * input_count)]
    except KeyError as error:
        index, is_upper = divmod(error.args[0], 2)
        side = "upper" if is_upper else "lower"
        raise InputError(f"the input X_{index} is unbounded: it has no {side} bound") from None
    outer = np.array([bound.outer for bound in ordered])
    inner = np.array([bound.inner for bound in ordered])
    if outer.min(initial=0) < -MAX_NUMBER:
        raise InputError(
            f"the input X_{outer.argmin() // 2} is unbounded: a bound exceeds {MAX_NUMBER:g}"
        )
    region = Region(outer[::2] + 0.0, 0.0 - outer[1::2], np.zeros(input_count, bool))
    return UnsafeRegion(region, inner[::2] + 0.0, 0.0 - inner[1::2], disjuncts)
