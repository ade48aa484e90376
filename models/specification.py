"""A verification property: input boxes, each with a disjunction of unsafe linear conditions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..runtime.arrays import Floats
from .features import Region


class FloatArithmetic(NamedTuple):
    """The floating-point semantics of a comparison whose sides contain arithmetic.

    Its rounding error is at most `error_constant + sum(factor * |variable|)` over `error_terms`.
    """

    evaluate: Callable[[Callable[[int], float]], bool]
    """Decides the comparison, given a function from a variable's index to its value."""
    error_terms: tuple[tuple[int, float], ...]
    error_constant: float


class OutputConstraint(NamedTuple):
    """`constant + sum(factor * variable) >= 0` over `terms`, or `> 0` if `strict`.

    Variable `i >= 0` is output `i`, and `i < 0` is input `~i`.
    """

    terms: tuple[tuple[int, Fraction], ...]
    constant: Fraction
    strict: bool
    arithmetic: FloatArithmetic | None = None

    def is_satisfied_by(self, inputs: Sequence[float], outputs: Sequence[float | Fraction]) -> bool:
        """Check a witness. Like the competition's checker, read `constant` as a float64."""
        if self.arithmetic:
            return self.arithmetic.evaluate(lambda i: float(outputs[i] if i >= 0 else inputs[~i]))
        values = [outputs[i] if i >= 0 else inputs[~i] for i, _ in self.terms]
        if not all(map(math.isfinite, values)):
            return False
        products = (Fraction(v) * factor for v, (_, factor) in zip(values, self.terms, strict=True))
        total = sum(products, Fraction(float(self.constant)))
        return total > 0 if self.strict else total >= 0


type Disjunction = list[tuple[OutputConstraint, ...]]


@dataclass(frozen=True, slots=True, eq=False)
class UnsafeRegion:
    """A box whose inputs are unsafe where they satisfy every constraint of one disjunct."""

    region: Region
    """The bounds rounded outward, so that a proof covers every real number between them."""
    low: Floats
    high: Floats
    """The bounds rounded to the nearest float64. A witness lies between these."""
    disjuncts: Disjunction


class TensorSpec(NamedTuple):
    """An input or output tensor, as a network has it or as a property declares it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None = None
    """`None` stands for the real numbers."""
    onnx_name: str | None = None
    """The graph's tensor to which a declaration is explicitly bound."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True, eq=False)
class Declarations:
    """The variables of a property. Version 1 has one flat input `X` and one flat output `Y`."""

    version: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def input_count(self) -> int:
        return sum(tensor.size for tensor in self.inputs)

    @property
    def output_count(self) -> int:
        return sum(tensor.size for tensor in self.outputs)

    @property
    def has_float_semantics(self) -> bool:
        """Whether the property is about the runtime's rounded outputs, and not the real ones."""
        return any(tensor.dtype is not None for tensor in self.outputs)


@dataclass(frozen=True, slots=True, eq=False)
class VerificationProperty:
    declarations: Declarations
    unsafe_regions: list[UnsafeRegion]
    """The boxes that are not empty."""
