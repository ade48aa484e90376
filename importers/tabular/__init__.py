"""Tables, rows and feature domains."""
