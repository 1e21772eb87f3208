"""Estimators and losses, as pure functions."""
