"""Writes and checks certificates: turns their statements into problems for the checker."""
