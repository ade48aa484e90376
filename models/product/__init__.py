"""Product construction: several cores as one, whose outputs are concatenated."""
