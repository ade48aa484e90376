"""CROWN with optimised slopes on dense networks, one node at a time, in Numba."""
