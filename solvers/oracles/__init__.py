"""Oracles: each answers a question with one kind of solver."""
