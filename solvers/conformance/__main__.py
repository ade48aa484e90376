"""Checks the solver named on the command line. Exits with 1 if it fails, and 2 if not found."""

import argparse
import sys

from ...errors import SufficitError
from . import run_checks

parser = argparse.ArgumentParser(
    prog="python -m sufficit.solvers.conformance", description="Check a solver's adapter."
)
parser.add_argument("solver", help="a name that `sufficit solvers` lists")
failed = False
try:
    for finding in run_checks(parser.parse_args().solver):
        print(finding, flush=True)
        failed |= finding.problem is not None
except SufficitError as error:
    parser.error(str(error))
sys.exit(failed)
