"""Data sets, baselines, suites and the runner of `sufficit bench`."""
