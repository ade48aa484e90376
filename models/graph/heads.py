"""Output heads: a final sigmoid, softmax or argmax, which queries bypass to reach the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...runtime.arrays import Ints
from . import operations
from .builder import GraphBuilder, SymbolicTensor
from .smooth import Sigmoid


class OutputActivation(StrEnum):
    NONE = auto()
    SIGMOID = auto()
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    COMPLEMENT = auto()
    """`1 - sigmoid(z)` of one logit. It only occurs as the first half of a `PAIR`."""
    PAIR = auto()
    """`(1 - sigmoid(z), sigmoid(z))` of one logit."""


@dataclass(frozen=True, slots=True, eq=False)
class Head:
    """`activation` of the values `logits` or, with `labels`, the label of the largest of those."""

    logits: Ints
    activation: OutputActivation
    shape: tuple[int, ...]
    labels: tuple[Any, ...] | None = None
    last_wins: bool = False
    """Whether a tie goes to the last of the labels."""


class Tracer(GraphBuilder):
    """A builder that remembers which tensors are order-preserving activations of logits."""

    def __init__(self, input_count: int) -> None:
        super().__init__(input_count)
        self._heads: dict[bytes, Head] = {}

    def add_sigmoid(self, x: SymbolicTensor) -> SymbolicTensor:
        return self._record_head(
            self.add_nonlinearity(Sigmoid(), x), x.ids, OutputActivation.SIGMOID
        )

    def add_softmax(self, x: SymbolicTensor, axes: Sequence[int], *, log: bool) -> SymbolicTensor:
        result = operations.apply_softmax(self, x, axes, log=log)
        if not 1 < math.prod(x.shape[axis] for axis in axes) == x.ids.size:
            return result
        activation = OutputActivation.LOG_SOFTMAX if log else OutputActivation.SOFTMAX
        return self._record_head(result, x.ids, activation)

    def add_difference(self, a: operations.Tensor, b: operations.Tensor) -> SymbolicTensor:
        result = operations.add_tensors(self, a, b, -1.0)
        if isinstance(b, SymbolicTensor) and result.ids.size == 1 and isinstance(a, np.ndarray):
            head = self.find_head(b)
            if a.item() == 1 and head.activation is OutputActivation.SIGMOID:
                return self._record_head(result, head.logits, OutputActivation.COMPLEMENT)
        return result

    def find_head(self, x: SymbolicTensor) -> Head:
        """Describe `x` as an activation of logits, which is `NONE` unless one is recognized."""
        ids = x.ids.ravel()
        head = self._heads.get(ids.tobytes())
        if head and head.activation is not OutputActivation.COMPLEMENT:
            return replace(head, shape=x.shape)
        if len(ids) == 2:
            first, second = (self._heads.get(value.tobytes()) for value in ids)
            if first and second and np.array_equal(first.logits, second.logits):
                activations = first.activation, second.activation
                if activations == (OutputActivation.COMPLEMENT, OutputActivation.SIGMOID):
                    return Head(first.logits, OutputActivation.PAIR, x.shape)
        return Head(ids, OutputActivation.NONE, x.shape)

    def add_argmax(self, x: SymbolicTensor, axis: int, *, last_wins: bool = False) -> Head:
        if not 1 < x.shape[axis] == x.ids.size:
            raise UnsupportedError(
                f"it must choose among all the scores, at least two, but their shape is {x.shape}"
            )
        labels = tuple(range(x.ids.size))
        return replace(self.find_head(x), shape=(1,), labels=labels, last_wins=last_wins)

    def _record_head(
        self, result: SymbolicTensor, logits: Ints, activation: OutputActivation
    ) -> SymbolicTensor:
        self._heads[result.ids.tobytes()] = Head(logits.ravel(), activation, result.shape)
        return result
