"""Batched branch and bound on the operator graph, for large and for nonlinear networks."""
