"""Mixed-integer linear encodings of models and queries, with their decoders."""
