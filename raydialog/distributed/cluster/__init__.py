"""A local autoscaling cluster, and recording, comparing and planning sweeps on clusters."""
