"""Oracles, solver adapters, the registry that finds them, and their conformance kit."""
