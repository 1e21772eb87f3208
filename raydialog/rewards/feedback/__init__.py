"""What people said of replies, and all that ADEM and reward models do with it alike."""
