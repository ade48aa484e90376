"""Text, plots and HTML, rendered from the JSON records of results."""
