"""CNF encodings of models and queries, with their decoders."""
