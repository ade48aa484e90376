"""The constraint parser against pandas, its error messages, and fuzzing."""

import random
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sufficit as sf
from sufficit.importers.expression_parser import ExpressionParser
from sufficit.models.features import FeatureSpace, Region

NAMES, PLANS = ("a", "net income", "flag", "plan"), ("basic", "plus", "pro")
SPACE = FeatureSpace(
    NAMES,
    Region(np.array([-3.0, 0, 0, 0]), np.array([3.0, 2, 1, 2]), np.zeros(4, bool)),
    np.array([True, False, True, True]),
    {3: PLANS},
)
POINTS = np.array(list(product(range(-3, 4), [0, 0.1, 0.3, 0.7, 2], (0, 1), range(3))))
FRAME = pd.DataFrame(POINTS, columns=NAMES).assign(plan=np.array(PLANS)[POINTS[:, 3].astype(int)])
TOKENS = [
    *[
        "a",
        "flag",
        "plan",
        "`net",
        "income`",
        "'pro'",
        "delta",
        "(",
        ")",
        "[",
        "]",
        ",",
        "+",
        "-",
        "*",
        "/",
        "**",
        "<",
        "<=",
        "==",
        "!=",
        "=",
        "and",
        "or",
        "not",
        "in",
    ],
    *[
        "0",
        "1",
        "0.1",
        "1e308",
        "1e-320",
        "1e999",
        "`",
        "'",
        "x[0]",
        "True",
        "&",
        "|",
        "~",
        "é",
        "__import__",
    ],
]


def generate_sum(rng):
    terms = [
        rng.choice(["{}", "0.1 * {}", "{} / 3", "-{}", "({} - 0.2) * 7", "1"]).format(name)
        for name in rng.choices(["a", "`net income`", "flag"], k=rng.randint(1, 3))
    ]
    return rng.choice([" + ", " - "]).join(terms)


def generate_formula(rng, depth=2):
    if depth and rng.random() < 0.6:
        parts = generate_formula(rng, depth - 1), generate_formula(rng, depth - 1)
        return rng.choice(["({}) and ({})", "{} or {}", "not ({} or {})"]).format(*parts)
    if rng.random() < 0.2:
        return rng.choice(["plan == 'pro'", "'plus' != plan", "plan not in ['basic', 'pro']"])
    relation = rng.choice(["<", "<=", "==", "!=", ">"])
    return f"a * 2 + {generate_sum(rng)} {relation} {generate_sum(rng)}"


@pytest.mark.parametrize("seed", range(60))
def test_formula_equals_pandas_and_propagation_keeps_every_solution(seed):
    rng = random.Random(seed)
    text = generate_formula(rng)
    formula = ExpressionParser(text, SPACE, "constraint").parse_formula()
    expected = FRAME.eval(text, engine="python").to_numpy()
    assert (formula.evaluate(POINTS) == expected).all(), text
    for _ in range(10):
        corners = np.array(rng.choices(POINTS, k=rng.choice([1, 2, 2])))
        box = Region(corners.min(axis=0), corners.max(axis=0), np.zeros(4, bool))
        solutions = POINTS[expected & ((box.low <= POINTS) & (box.high >= POINTS)).all(axis=1)]
        is_possible = formula.tighten(box)
        assert all(is_possible and box.contains(point) for point in solutions), text
        assert len(corners) > 1 or is_possible == bool(len(solutions)), text


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.one_of(st.text(), st.lists(st.sampled_from(TOKENS), max_size=9).map(" ".join)))
def test_any_text_parses_or_raises_input_error(text):
    with suppress(sf.InputError):
        formula = ExpressionParser(text, SPACE, "constraint").parse_formula()
        assert formula.evaluate(POINTS).shape == (len(POINTS),)


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("a >= flg", 6, "did you mean 'flag'"),
        ("a = 1", 3, "equality is =="),
        ("a * flag > 1", 3, "must be linear"),
        ("1 + 2 / a > 1", 7, "must be linear"),
        ("a + net income > 1", 5, "unknown feature 'net'"),
        ("plan == 'gold'", 9, "no category 'gold'"),
        ("plan < 'pro'", 6, "no order"),
        ("plan + 1 > 0", 1, "expected a number"),
        ("(a > 1", 7, r"expected '\)'"),
        ("a + 1", 1, "expected a comparison"),
        ("a / 0 > 1", 3, "division by zero"),
        ("open('x') > 1", 1, "unknown function"),
        ("", 1, "found the end"),
        pytest.param("(" * 5000 + "a", 52, "nesting", id="deep"),
        pytest.param("a+" * 5000 + "a > 0", 800, "operands", id="long"),
    ],
)
def test_errors_show_the_position(text, column, message):
    with pytest.raises(sf.InputError, match=f"at character {column}: .*{message}"):
        ExpressionParser(text, SPACE, "constraint").parse_formula()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"derived": {"a": "b + 1", "b": "a - 1"}}, "cycle"),
        ({"derived": {"a": "1 / b"}}, "unbounded"),
        ({"derived": {"a": "delta(b)"}}, "without delta"),
        ({"derived": {"c": "a"}}, "unknown feature 'c'"),
        ({"derived": ["a"]}, "must map"),
        ({"constraints": ["a > 0", 7]}, r"constraints\[1\] must be a string"),
    ],
)
def test_invalid_definitions_are_refused(options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.Explainer(sf.Perceptron([1, 1], 0), domains=dict.fromkeys("ab", (-1.0, 1.0)), **options)


def test_comparison_with_a_missing_value_holds():
    point = np.array([1, np.nan, 0, 0])
    for text in "`net income` > a", "not `net income` > a", "delta(`net income`) > 0":
        assert ExpressionParser(text, SPACE, "constraint", point).parse_formula().evaluate(point)
