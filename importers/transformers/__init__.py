"""Preprocessing steps: the tracer, and one rule for each supported transformer."""
