"""Shared test fixtures, model generators and brute-force references."""
