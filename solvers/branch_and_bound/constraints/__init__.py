"""Compiled constraint propagation, which the forest and network searches call at each node."""
