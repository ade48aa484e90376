"""The complexity table, and the scaling series that measure each of its cells."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from . import instances
from .scaling import Growth, ScalingCase, ScalingSeries

MODELS = ("diagram", "perceptron", "MLP")
CLASSES = {
    "MCR": ("P", "P", "NP-complete"),
    "MSR": ("NP-complete", "P", "Σ₂ᵖ-complete"),
    "CSR": ("P", "P", "coNP-complete"),
    "CC": ("P", "#P-complete", "#P-complete"),
}
SAME_FUNCTION, BITS, FPTAS = "one function", "CC by bit length", "CC by 1/ε"
SOLVERS = ("auto", "search", "sat", "highs")
DEPQBF = "exec:qdimacs:depqbf --qdo"

_MAX_LEAVES = 96
_TREE_SOLVERS = (*SOLVERS, "direct")
type _Family = tuple[str, range, Callable[[int, int], ScalingCase], tuple[str, ...]]
_HARD_FAMILIES: dict[tuple[str, str], list[_Family]] = {
    ("MCR", "MLP"): [
        ("vertex cover", range(20, 200, 10), instances.make_vertex_cover, SOLVERS),
        ("planted cover", range(30, 400, 30), instances.make_planted_cover, SOLVERS),
        ("majority circuit", range(12, 60, 3), instances.make_minimum_weight_input, SOLVERS),
    ],
    ("MSR", "diagram"): [
        ("hitting set", range(10, 200, 10), instances.make_hitting_set, _TREE_SOLVERS),
        ("dominating set", range(20, 400, 20), instances.make_dominating_set, _TREE_SOLVERS),
        (
            "planted hitting set",
            range(15, 200, 30),
            instances.make_planted_hitting_set,
            _TREE_SOLVERS,
        ),
    ],
    ("MSR", "MLP"): [("implicant core", range(4, 60, 2), instances.make_implicant_core, SOLVERS)],
    ("CSR", "MLP"): [("tautology", range(20, 400, 20), instances.make_tautology, SOLVERS)],
    ("CC", "MLP"): [
        ("#3-SAT", range(16, 120, 6), instances.make_model_counting, SOLVERS[:3]),
        (
            "few models",
            range(20, 400, 20),
            partial(instances.make_model_counting, ratio=4.5),
            SOLVERS[:3],
        ),
    ],
    ("CC", "perceptron"): [
        ("#knapsack", range(12, 64, 4), instances.make_knapsack, (*SOLVERS[:3], "direct"))
    ],
}


def format_cell_name(query: str, model: str) -> str:
    return f"{query} on {model}s"


def list_hard_series() -> Iterator[ScalingSeries]:
    for (query, model), families in _HARD_FAMILIES.items():
        has_qbf = (query, model) == ("MSR", "MLP") and shutil.which("depqbf")
        for family, steps, make_case, solvers in families:
            panel, solvers = format_cell_name(query, model), (*solvers, *[DEPQBF] * bool(has_qbf))
            yield ScalingSeries(panel, family, steps, make_case, "exponential", solvers)


def list_series(quick: bool) -> Iterator[ScalingSeries]:
    sizes = [1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000][: 4 if quick else None]
    shapes = {"diagram": ("wide", "deep"), "perceptron": ("random",), "MLP": ()}
    for column, model in enumerate(MODELS):
        for shape in shapes[model]:
            for query in (query for query, row in CLASSES.items() if row[column] == "P"):
                make = partial(instances.make_large_case, query, shape)
                yield ScalingSeries(
                    format_cell_name(query, model), shape, sizes, make, "polynomial"
                )
    yield from list_hard_series()
    features = [8, 12, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128, 192, 256][:: 2 if quick else 1]
    for query, row in CLASSES.items():
        for model, complexity in zip(MODELS, row, strict=True):
            growth: Growth = "exponential" if complexity.startswith("#") else "power"
            make = partial(instances.make_trained_case, query, model)
            # A tree has fitted the data by then, and grows no further.
            limited = [n for n in features if model != "diagram" or n <= _MAX_LEAVES]
            yield ScalingSeries(format_cell_name(query, model), "trained", limited, make, growth)
            make = partial(instances.make_threshold_function, query, model)
            yield ScalingSeries(f"{query}, {SAME_FUNCTION}", model, features, make, "power")
    methods = ("direct:dp", "direct:mitm")
    yield ScalingSeries(
        BITS, "32 weights", range(4, 34, 2), _make_bit_length_case, "exponential", methods
    )
    inverses = [2**power for power in range(1, 13)]
    yield ScalingSeries(
        FPTAS, "50 weights of 50 bits", inverses, _make_epsilon_case, "power", ("direct:fptas",)
    )


def _make_bit_length_case(bits: int, seed: int) -> ScalingCase:
    return instances.make_knapsack(32, seed, bits)


def _make_epsilon_case(inverse: int, seed: int) -> ScalingCase:
    return replace(instances.make_knapsack(50, seed, 50), options={"epsilon": 1 / inverse})
