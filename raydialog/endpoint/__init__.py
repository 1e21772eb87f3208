"""Requests to OpenAI-compatible endpoints, for judges and partners."""
