"""Judges a cluster that has no history: against fixed thresholds, and node by node."""
