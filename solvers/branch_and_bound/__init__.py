"""Branch-and-bound solvers that work directly on a model's intermediate representation."""
