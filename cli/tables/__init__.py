"""Read table files, and match their columns and cells to a model's features and categories."""
