"""External solver programs that read a competition format: `exec:FORMAT:COMMAND`."""
