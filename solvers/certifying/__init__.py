"""Branch and bound that records its proof tree in the certificate format."""
