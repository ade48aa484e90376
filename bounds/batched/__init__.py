"""Bound propagation on the operator graph, batched for NumPy and PyTorch."""
