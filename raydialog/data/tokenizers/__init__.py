"""Turning text into tokens and back."""
