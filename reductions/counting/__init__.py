"""Model counting: exact where that is cheap, otherwise with an (epsilon, delta) guarantee."""
