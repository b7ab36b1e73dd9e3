"""Differential privacy: fits and descriptions from noisy sums, with no survey."""
