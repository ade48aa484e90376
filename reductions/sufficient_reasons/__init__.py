"""Sufficient reasons (abductive explanations): deletion, CEGAR, enumeration and intervals."""
