"""#Knapsack to and from counting a perceptron's completions. Both maps are bijections."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ...errors import InputError
from ...models.native.mlp import Perceptron
from . import checks
from .problem import Problem, get_count_value


def count_knapsack(sizes: Iterable[int], capacity: int) -> Problem[int]:
    """How many subsets of the sizes fit? The accepted inputs mark them."""
    weights = [
        -checks.validate_integer(size, "each size")
        for size in checks.validate_collection(sizes, "the sizes")
    ]
    return Problem(
        Perceptron(weights, checks.validate_integer(capacity, "capacity", None)),
        "count",
        get_count_value,
    )


@dataclass(frozen=True)
class Knapsack:
    """One item per free feature; packing it gives the feature its unfavourable value."""

    sizes: list[int]
    capacity: int
    features: list[int]
    best: list[int]
    """The completion of highest score, which is the empty packing."""

    def decode(self, packed: Collection[int]) -> list[int]:
        """Return the completion for a set of items. It is accepted exactly if they fit."""
        flipped = {self.features[item] for item in packed}
        return [value ^ (feature in flipped) for feature, value in enumerate(self.best)]


def as_knapsack(model: Perceptron, partial: Sequence[int | None] | None = None) -> Knapsack:
    """Return the knapsack whose packings are the accepted completions."""
    assignment = [None] * model.n_features if partial is None else list(partial)
    if len(assignment) != model.n_features or any(
        value not in (0, 1, None) for value in assignment
    ):
        raise InputError(f"partial must list 0, 1 or None for each of {model.n_features} features")
    column, [bias] = model.network.layers[0].scaled_parameters
    weights: list[int] = column[:, 0].tolist()
    best = [
        int(w > 0 if value is None else value) for w, value in zip(weights, assignment, strict=True)
    ]
    free = [feature for feature, value in enumerate(assignment) if value is None]
    capacity = bias + sum(w for w, value in zip(weights, best, strict=True) if value)
    return Knapsack([abs(weights[feature]) for feature in free], capacity, free, best)
