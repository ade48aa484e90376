"""ONNX pipelines with encoders, imputers or tree ensembles, imported as estimators."""
