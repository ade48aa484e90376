"""Feature spaces, model types with exact evaluation, and their files."""
