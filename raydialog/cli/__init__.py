"""Argument handling and printing. Commands import what is heavy when they run."""
