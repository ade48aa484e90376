import sys

from ..cli.app import run_app
from .command import run_bench

sys.argv.insert(1, "bench")
run_app(run_bench)
