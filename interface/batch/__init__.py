"""Run one query on many rows: in parallel, with checkpoints, and with output to files."""
