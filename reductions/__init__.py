"""Queries turned into solver calls."""
