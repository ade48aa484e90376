"""Constraints between features, derived columns and step sizes: the feasible set of a query."""
