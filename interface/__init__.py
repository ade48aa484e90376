"""The Python API: the Explainer, sparse explanations, verification, certificates and batches."""
