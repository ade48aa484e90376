"""A recursive-descent parser for constraints and derived columns. No text is evaluated as code.

disjunction = conjunction {"or" conjunction}      conjunction = negation {"and" negation}
negation    = "not" negation | comparison
comparison  = sum {relation sum} | sum ["not"] "in" list
sum         = product {("+" | "-") product}       product     = factor {("*" | "/") factor}
factor      = ("+" | "-") factor | "(" disjunction ")" | number | string | name | delta(name)
"""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..errors import InputError
from ..models.constraints.expressions import (
    Constant,
    Expression,
    Variable,
    build_operation,
    promote_operands,
)
from ..models.constraints.formulas import Comparison, Conjunction, Disjunction, Formula
from ..models.features import FeatureSpace, Point
from .tabular.table_space import TableSpace
from .tabular.values import is_missing

MAX_NESTING_DEPTH = 50
MAX_OPERANDS = 400
"""In one arithmetic expression, which is evaluated recursively."""
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!\w))
      | (?P<string>'[^']*'|"[^"]*")
      | (?P<symbol>[<>=!]=|\*\*|[-+*/<>()\[\],&|~]|(?:and|or|not|in|True|False)(?!\w))
      | (?P<name>x\[[0-9]+\]|[^\W\d][\w.]*|`[^`]+`)
      | (?P<invalid>\S)""",
    re.VERBOSE,
)
_RELATIONS = {
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
    ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_UNKNOWN = Comparison(Constant(math.nan), Constant(0.0))
"""It holds, and so does its negation."""


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


@dataclass(frozen=True)
class _Operand:
    """A parsed subexpression: a number, a condition, a string, or an enumerated feature."""

    token: _Token
    expression: Expression | None = None
    formula: Formula | None = None
    string: str | None = None
    feature: int | None = None


class ExpressionParser:
    def __init__(
        self, text: Any, space: FeatureSpace, label: str, row: Point | None = None
    ) -> None:
        """`label` names the argument in errors. `delta` is measured from `row`."""
        if not isinstance(text, str):
            raise InputError(f"{label} must be a string, not {text!r}")
        self._text, self._space, self._label, self._row = text, space, label, row
        matches = _TOKEN.finditer(text)
        self._tokens = [_Token(str(m.lastgroup), m.group(), m.start()) for m in matches]
        self._tokens.append(_Token("end", "", len(text.rstrip())))
        self._index = self._depth = 0
        self.uses_delta = False

    def parse_formula(self) -> Formula:
        return self._to_formula(self._parse_all())

    def parse_expression(self) -> Expression:
        return self._to_expression(self._parse_all())

    def _parse_all(self) -> _Operand:
        operand = self._parse_disjunction()
        if self._peek_token().kind != "end":
            self._raise_unexpected("an operator or the end")
        return operand

    def _parse_disjunction(self) -> _Operand:
        return self._parse_junction(Disjunction, ("or", "|"), self._parse_conjunction)

    def _parse_conjunction(self) -> _Operand:
        return self._parse_junction(Conjunction, ("and", "&"), self._parse_negation)

    def _parse_junction(
        self, junction: Any, symbols: tuple[str, ...], parse_part: Callable[[], _Operand]
    ) -> _Operand:
        parts = [parse_part()]
        while self._accept_symbol(*symbols):
            parts.append(parse_part())
        if len(parts) == 1:
            return parts[0]
        return _Operand(parts[0].token, formula=junction(tuple(map(self._to_formula, parts))))

    def _parse_negation(self) -> _Operand:
        if token := self._accept_symbol("not", "~"):
            formula = self._to_formula(self._parse_nested(self._parse_negation))
            return _Operand(token, formula=formula.negate())
        return self._parse_comparison()

    def _parse_comparison(self) -> _Operand:
        operands, relations = [self._parse_sum()], []
        if token := self._accept_symbol("in", "not"):
            if token.text == "not":
                self._expect_symbol("in")
            equality = token._replace(text="==")
            parts = (
                self._build_comparison(operands[0], equality, item) for item in self._parse_list()
            )
            formula = Disjunction(tuple(parts))
            return _Operand(token, formula=formula if token.text == "in" else formula.negate())
        while token := self._accept_symbol(*_RELATIONS):
            relations.append(token)
            operands.append(self._parse_sum())
        if not relations:
            return operands[0]
        links = zip(pairwise(operands), relations, strict=True)
        chain = tuple(
            self._build_comparison(left, relation, right) for (left, right), relation in links
        )
        return _Operand(
            operands[0].token, formula=chain[0] if len(chain) == 1 else Conjunction(chain)
        )

    def _parse_list(self) -> list[_Operand]:
        closing = "]" if self._expect_symbol("[", "(").text == "[" else ")"
        items = [self._parse_sum()]
        while self._accept_symbol(",") and self._peek_token().text != closing:
            items.append(self._parse_sum())
        self._expect_symbol(closing)
        return items

    def _parse_sum(self) -> _Operand:
        operand = self._parse_product()
        while token := self._accept_symbol("+", "-"):
            operand = self._apply_operator(operand, token, self._parse_product())
        return operand

    def _parse_product(self) -> _Operand:
        operand = self._parse_factor()
        while token := self._accept_symbol("*", "/"):
            operand = self._apply_operator(operand, token, self._parse_factor())
        return operand

    def _parse_factor(self) -> _Operand:
        if token := self._accept_symbol("+", "-"):
            sign = _Operand(token, Constant(1.0 if token.text == "+" else -1.0))
            operand = self._parse_nested(self._parse_factor)
            return self._apply_operator(sign, token._replace(text="*"), operand)
        if self._accept_symbol("("):
            operand = self._parse_nested(self._parse_disjunction)
            self._expect_symbol(")")
            return operand
        if token := self._accept_symbol("True", "False"):
            return _Operand(token, Constant(float(token.text == "True")))
        token = self._peek_token()
        if token.kind not in ("number", "string", "name"):
            self._raise_unexpected("a column, a number or a quoted category")
        self._index += 1
        if token.kind == "number":
            return _Operand(token, self._check_finite(Constant(float(token.text)), token))
        if token.kind == "string":
            return _Operand(token, string=token.text[1:-1])
        return self._parse_delta(token) if self._accept_symbol("(") else self._resolve_column(token)

    def _parse_delta(self, token: _Token) -> _Operand:
        if token.text != "delta":
            self._raise_error(token, f"unknown function {token.text!r}; the only one is delta")
        if self._peek_token().kind != "name":
            self._raise_unexpected("a column")
        column, self.uses_delta = self._resolve_column(self._peek_token()), True
        self._index += 1
        self._expect_symbol(")")
        row, variable = (
            self._space.domain.low if self._row is None else self._row,
            column.expression,
        )
        if variable is None:
            assert column.feature is not None
            codes = self._get_ranks(column.feature)
            if column.feature not in self._space.ordinal:  # any other category is at distance 1
                codes = (np.arange(len(codes)) != row[column.feature]) * 1.0
            variable = Variable(column.feature, True, table=codes)
        reference = Constant(float(variable.evaluate(row)))
        return _Operand(token, build_operation("-", variable, reference))

    def _parse_nested(self, parse: Callable[[], _Operand]) -> _Operand:
        self._depth += 1
        if self._depth > MAX_NESTING_DEPTH:
            self._raise_error(
                self._peek_token(), f"nesting is limited to {MAX_NESTING_DEPTH} levels"
            )
        operand = parse()
        self._depth -= 1
        return operand

    def _resolve_column(self, token: _Token) -> _Operand:
        space, name = self._space, token.text.strip("`")
        if name in (members := getattr(space, "group_members", {})):
            feature, code = members[name]
            indicator = (np.arange(len(space.labels[feature])) == code) * 1.0
            return _Operand(token, Variable(feature, True, table=indicator))
        try:
            index = re.fullmatch(r"x\[([0-9]{1,18})\]|([0-9]{1,18})", name)
            is_index = index is not None and not (space.has_names and name in space.names)
            feature = space.get_index(int(index[1] or index[2]) if index and is_index else name)
        except InputError as error:
            self._raise_error(token, str(error))
        if feature not in space.labels:
            width = int(TableSpace.from_space(space).float_width[feature])
            return _Operand(token, Variable(feature, bool(space.integral[feature]), width))
        if (table := get_numeric_labels(space, feature)) is None:
            return _Operand(token, feature=feature)
        return _Operand(token, Variable(feature, False, table=table), feature=feature)

    def _apply_operator(self, left: _Operand, token: _Token, right: _Operand) -> _Operand:
        first, second = self._to_expression(left), self._to_expression(right)
        if token.text == "/" and isinstance(second, Constant) and not second.value:
            self._raise_error(token, "division by zero")
        result = self._check_finite(build_operation(token.text, first, second), token)
        if result.size > MAX_OPERANDS:
            self._raise_error(token, f"an expression is limited to {MAX_OPERANDS} operands")
        # An error about a nonlinear expression points at its first nonlinear operator.
        tokens = [o.token for o, e in ((left, first), (right, second)) if e.linear_form is None]
        return _Operand([*tokens, token][0] if result.linear_form is None else left.token, result)

    def _build_comparison(self, left: _Operand, token: _Token, right: _Operand) -> Formula:
        if left.feature is not None and (left.expression is None or right.string is not None):
            return self._compare_category(left.feature, token, right, _RELATIONS[token.text])
        if right.feature is not None and (right.expression is None or left.string is not None):
            relation = _RELATIONS[token.text]
            return self._compare_category(right.feature, token, left, lambda a, b: relation(b, a))
        first, second = promote_operands(self._to_expression(left), self._to_expression(right))
        for operand, expression in ((left, first), (right, second)):
            if (form := expression.linear_form) is None:
                self._raise_error(
                    operand.token,
                    "a constraint must be linear; multiply a ratio out, or use derived=",
                )
            if math.isnan(form.constant):  # delta of a missing value
                return _UNKNOWN
        match token.text:
            case ">" | ">=":
                return Comparison(first, second, token.text == ">")
            case "<" | "<=":
                return Comparison(second, first, token.text == "<")
        equality = Conjunction((Comparison(first, second), Comparison(second, first)))
        return equality if token.text == "==" else equality.negate()

    def _compare_category(
        self, feature: int, token: _Token, other: _Operand, relation: Callable[[Any, Any], Any]
    ) -> Formula:
        name, labels = self._space.names[feature], self._space.labels[feature]
        if other.string is None and not isinstance(other.expression, Constant):
            self._raise_error(
                other.token, f"compare the categorical {name!r} with a quoted category"
            )
        value = other.expression.value if isinstance(other.expression, Constant) else other.string
        codes = [code for code, label in enumerate(labels) if value in (label, str(label))]
        if not codes:
            known = ", ".join(map(repr, labels[:10])) + ", ..." * (len(labels) > 10)
            self._raise_error(other.token, f"{name!r} has no category {value!r}; it has {known}")
        if token.text in ("==", "!="):
            table = relation(np.arange(len(labels)), codes[0]) * 1.0
        elif feature in self._space.ordinal:
            ranks = self._get_ranks(feature)
            table = np.where(np.isnan(ranks), np.nan, relation(ranks, codes[0]))
        else:
            self._raise_error(token, f"the categories of {name!r} have no order; use == or !=")
        return Comparison(Variable(feature, True, table=table), Constant(1.0))

    def _get_ranks(self, feature: int) -> Any:
        labels = self._space.labels[feature]
        return np.where(list(map(is_missing, labels)), np.nan, np.arange(len(labels)))

    def _to_expression(self, operand: _Operand) -> Expression:
        if operand.expression is None:
            kind = "a condition" if operand.formula else "a category"
            self._raise_error(operand.token, f"expected a number, but this is {kind}")
        return operand.expression

    def _to_formula(self, operand: _Operand) -> Formula:
        if operand.formula is not None:
            return operand.formula
        if isinstance(variable := operand.expression, Variable):
            low, high = variable.compute_bounds(self._space.domain)
            if low >= 0 and high <= 1 and (variable.is_integer or variable.table is not None):
                return Comparison(variable, Constant(1.0))
        self._raise_error(operand.token, "expected a comparison, such as age >= 18")

    def _check_finite(self, expression: Expression, token: _Token) -> Expression:
        if isinstance(expression, Constant) and not math.isfinite(expression.value):
            self._raise_error(token, "this number is too large for a float")
        return expression

    def _peek_token(self) -> _Token:
        return self._tokens[self._index]

    def _accept_symbol(self, *symbols: str) -> _Token | None:
        if (token := self._peek_token()).kind != "symbol" or token.text not in symbols:
            return None
        self._index += 1
        return token

    def _expect_symbol(self, *symbols: str) -> _Token:
        return self._accept_symbol(*symbols) or self._raise_unexpected(
            " or ".join(map(repr, symbols))
        )

    def _raise_unexpected(self, expected: str) -> NoReturn:
        token = self._peek_token()
        actual = "the end" if token.kind == "end" else repr(token.text)
        hint = {"=": "; equality is ==", "**": "; powers are not linear"}.get(token.text, "")
        if token.kind == "name" and self._tokens[self._index - 1].kind == "name":
            hint = "; put a name with spaces in backticks"
        self._raise_error(token, f"expected {expected}, but found {actual}{hint}")

    def _raise_error(self, token: _Token, message: str) -> NoReturn:
        start = max(0, token.offset - 60)
        excerpt = "".join(c if c.isprintable() else " " for c in self._text[start : start + 120])
        raise InputError(
            f"{self._label}, at character {token.offset + 1}: {message}\n"
            f"    {excerpt}\n    {' ' * (token.offset - start)}^"
        )


def get_numeric_labels(space: FeatureSpace, feature: int) -> Any:
    """Return an enumerated feature's labels as floats, or None if one is not numeric."""
    labels = [math.nan if is_missing(label) else label for label in space.labels[feature]]
    is_numeric = all(isinstance(label, Real | np.bool_) for label in labels)
    return np.array(labels, np.float64) if is_numeric else None
