"""Fine-tuning a Hugging Face model on ratings and preferences, to make a reward model."""
