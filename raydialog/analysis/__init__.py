"""Results tables and the statistics drawn from them."""
