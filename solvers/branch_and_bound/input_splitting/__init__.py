"""Branch and bound over a network's input domain, with an α-CROWN bound at each node."""
