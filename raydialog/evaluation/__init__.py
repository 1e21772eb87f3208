"""Measures of replies."""
