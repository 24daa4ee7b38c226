"""One module a benchmark, each with a `run(harness, options)`."""
