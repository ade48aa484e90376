"""Candidate generators for minimum sufficient reasons: hitting sets and knapsack bounds."""
