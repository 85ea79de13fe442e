"""Predictions and labels -> metrics with confidence intervals."""
