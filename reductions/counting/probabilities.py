"""Validation and parsing of the `probabilities` argument into marginals."""

import math
import sys
from fractions import Fraction
from numbers import Rational, Real
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.features import FeatureSpace
from ..results import to_json_value
from .distribution import DiscreteMarginal, Marginal, TruncatedMarginal


def read_marginals(space: FeatureSpace, probabilities: Any) -> dict[int, Marginal]:
    """Read a mapping from features, or a sequence with `None` for the uniform ones."""
    if probabilities is None:
        return {}
    if hasattr(probabilities, "items"):
        specifications = {
            space.get_index(name): specification for name, specification in probabilities.items()
        }
    elif hasattr(probabilities, "__len__") and len(probabilities) == len(space):
        specifications = dict(enumerate(probabilities))
    else:
        raise InputError("probabilities must map features to probabilities, or list one for each")
    return {
        f: _parse_marginal(space, f, specification)
        for f, specification in sorted(specifications.items())
        if specification is not None
    }


def _parse_marginal(space: FeatureSpace, feature: int, specification: Any) -> Marginal:
    name, domain = space.names[feature], space.domain
    is_distribution = all(hasattr(specification, method) for method in ("cdf", "sf", "ppf", "isf"))
    if is_distribution and feature not in space.labels:
        low, high = domain.low[feature], domain.high[feature]
        marginal = TruncatedMarginal(low, high, bool(space.integral[feature]), specification)
        if low < high and not marginal.mass >= sys.float_info.min:
            raise InputError(
                f"the distribution of {name!r} has no weight from {low} to {high}, "
                "or less than a float can represent"
            )
        return marginal
    if hasattr(specification, "items"):
        probabilities = {
            _encode_value(space, feature, value): _parse_probability(name, p)
            for value, p in specification.items()
        }
    elif space.boolean_mask[feature] or space.labels.get(feature) in ((0, 1), (1, 0)):
        probability_of_one = _parse_probability(name, specification)
        probabilities = {
            _encode_value(space, feature, 0): 1 - probability_of_one,
            _encode_value(space, feature, 1): probability_of_one,
        }
    else:
        raise InputError(
            f"feature {name!r} is {space.get_kind(feature)}, so give it a mapping from values to "
            f"probabilities or, if it is a number, a SciPy distribution; not {specification!r}"
        )
    if abs((total := float(sum(probabilities.values()))) - 1) > 1e-6:
        raise InputError(f"the probabilities of {name!r} add up to {total:g}, not to 1")
    scale = math.lcm(*(probability.denominator for probability in probabilities.values()))
    codes = sorted(
        (code for code in probabilities if probabilities[code]), key=lambda c: (c != c, c)
    )
    return DiscreteMarginal(np.array(codes), [int(probabilities[code] * scale) for code in codes])


def _encode_value(space: FeatureSpace, feature: int, value: Any) -> float:
    domain, is_missing = space.domain, to_json_value(value) is None
    for position, label in enumerate(space.labels.get(feature, ())):
        if is_missing if to_json_value(label) is None else not is_missing and label == value:
            return float(position)
    if feature not in space.labels:
        if is_missing and domain.missing[feature]:
            return math.nan
        if not space.integral[feature]:
            raise InputError(
                f"feature {space.names[feature]!r} is real, so give it a SciPy distribution, "
                "or list its values in domains"
            )
        is_integer = isinstance(value, Real | np.bool_) and float(value).is_integer()
        if is_integer and domain.low[feature] <= value <= domain.high[feature]:
            return float(value)
    raise InputError(
        f"{value!r} is not a value of feature {space.names[feature]!r}, "
        f"which takes {space.describe_domain(feature)}"
    )


def _parse_probability(name: Any, number: Any) -> Fraction:
    """Parse a float by its decimal representation, so that 0.1 is exactly 1/10."""
    if not isinstance(number, Real) or not 0 <= float(number) <= 1:
        raise InputError(f"a probability of {name!r} must be from 0 to 1, not {number!r}")
    if isinstance(number, Rational):
        return Fraction(int(number.numerator), int(number.denominator))
    return Fraction(repr(float(number)))
