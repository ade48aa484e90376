"""Models and questions lowered to MILP and CNF formulas, each with its decoder."""
