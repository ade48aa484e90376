"""scikit-learn estimators, transformers and pipelines."""
