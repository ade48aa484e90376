"""Best-subset least squares with one equality and a box: an exact compiled branch and bound."""
