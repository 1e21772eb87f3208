"""Corpus readers, tokenisers and batches."""
