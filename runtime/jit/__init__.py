"""Kernel compilation. No other package imports Numba's internal modules."""
