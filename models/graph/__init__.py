"""Networks as operator graphs: construction, evaluation, rounding analysis and dense lowering."""
