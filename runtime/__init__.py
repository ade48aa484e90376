"""Deadlines, JIT compilation, subprocesses and files."""
