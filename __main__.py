"""The `sufficit` program."""

from .benchmarks.command import run_bench
from .cli.app import run_app
from .runtime.garbage_collection import raise_gc_threshold


def main() -> None:
    raise_gc_threshold()
    run_app(run_bench)


if __name__ == "__main__":
    main()
