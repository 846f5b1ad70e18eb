"""Predictions to scores and submissions, without a model."""
