"""Watching a sweep: its table of steps, the live view, and experiment trackers."""
