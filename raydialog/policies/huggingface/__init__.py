"""Pretrained Hugging Face language models as policies."""
