"""Sound bound propagation through networks."""
