"""VNN-LIB suites and reasons within a radius, beside α,β-CROWN, nnenum and Marabou.

`--data` is a directory of suites. Each has its ONNX and VNN-LIB files and a `verdicts.csv` with the
columns `onnx`, `vnnlib` and, if known, `verdict`. The peers need Pythons of their own:

    --peer abcrown=CHECKOUT --peer abcrown-python=PYTHON
    --peer nnenum=CHECKOUT --peer nnenum-python=PYTHON --peer marabou=PYTHON

`--peer abcrown-SUITE=FILE` replaces a configuration of α,β-CROWN, and `--peer device=cuda` runs
both it and sufficit on a GPU.
"""

from ...runner import BenchmarkSession
from .reasons import run_reasons
from .suites import run_suites


def run_suite(session: BenchmarkSession) -> None:
    run_suites(session)
    run_reasons(session)
