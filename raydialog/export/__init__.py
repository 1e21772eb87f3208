"""From a trained model to a plain Hugging Face folder that servers can open."""
