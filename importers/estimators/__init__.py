"""The framework-neutral part of importing fitted estimators."""
