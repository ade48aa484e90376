import gc
import itertools
import math

import numpy as np

from sufficit.runtime.jit.cache import kernel
from sufficit.runtime.jit.inline import subroutine


@subroutine
def _compute_min(a, b):
    return min(a, b)


@kernel(_nrt=False)
def _evaluate_builtins(a, b, out):
    out[0], out[1], out[2], out[3] = _compute_min(a, b), max(a, b), max(0, a), min(a, b, 1.0)
    out[4] = int(a) if abs(a) < 10 else int(a > b)


def test_builtins_have_python_semantics():
    numbers = -2.7, -0.0, 0.0, 1.5, math.inf, math.nan
    for a, b in itertools.product(numbers, repeat=2):
        out = np.zeros(5)
        _evaluate_builtins(a, b, out)
        truncated = int(a) if abs(a) < 10 else int(a > b)
        expected = [min(a, b), max(a, b), max(0, a), min(a, b, 1.0), truncated]
        assert str(out.tolist()) == str([float(number) for number in expected])
    assert gc.isenabled()
