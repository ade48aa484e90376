"""Garbage collector settings for the command line and its workers."""

import atexit
import gc


def raise_gc_threshold() -> None:
    """Collections over the imported libraries' objects take a fifth of a short run."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
