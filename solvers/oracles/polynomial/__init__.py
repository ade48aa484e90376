"""The polynomial algorithms behind the solver name `direct`."""
