"""The small policies of the two papers, which are trained from nothing."""
