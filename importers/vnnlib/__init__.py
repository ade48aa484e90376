"""VNN-LIB property files."""
