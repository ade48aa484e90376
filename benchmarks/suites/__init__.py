"""One module or package for each `sufficit bench` suite."""
