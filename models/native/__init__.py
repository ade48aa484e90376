"""Models constructed directly in Python and evaluated in exact arithmetic."""
