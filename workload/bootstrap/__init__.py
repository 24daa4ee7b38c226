"""Starts the workload on an image that has only Python and torch. Standard library only."""
