"""A real four-node Kubernetes on one Linux machine; see docs/test-cluster.md."""
