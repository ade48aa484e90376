"""Gradient boosting libraries."""
