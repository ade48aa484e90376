"""Branch and bound over ReLU phases, with a dual simplex bound at each node."""
