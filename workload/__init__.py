"""What runs on each node. `python -m workload` is the interface; every module is private."""
