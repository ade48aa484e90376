"""Sparse linear explanations: at most k weights that reproduce f(x) and fit f around x."""
