"""Properties of a model: VNN-LIB, robustness, ranges, monotonicity, independence, equivalence."""
