"""Rewards and encoders that run a frozen neural network."""
