"""Counterfactual explanations: minimum cardinality or cost first, then minimum distance."""
