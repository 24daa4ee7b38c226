"""What the orchestrator and the workload agree on. Nothing here imports torch."""
