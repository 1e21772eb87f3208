"""The corpora that `data.path` knows by name."""
