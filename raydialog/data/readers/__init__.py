"""Reading users' own files and hub data sets."""
