"""Branch and bound over the cells of a forest, in Numba."""
