"""Models that write replies, and the kernels that make them fast."""
