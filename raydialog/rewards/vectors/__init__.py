"""Word vectors, and the semantic reward that is made of them."""
