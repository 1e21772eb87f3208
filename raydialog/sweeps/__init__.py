"""Planning a search, running its trials and keeping its record. Nothing here imports Ray."""
