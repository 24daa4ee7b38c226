"""A namespace on the test cluster, and the variables that point the product at it."""

import contextlib
import os
import tempfile
from pathlib import Path

from tests.testbed import bed
from tests.testbed.bed_cluster import BedCluster


@contextlib.contextmanager
def fresh_namespace():
    with bed.borrowed(), tempfile.TemporaryDirectory() as folder:
        cluster = BedCluster(Path(folder))
        namespace = cluster.create_namespace()
        try:
            yield cluster, namespace, os.environ | {"KUBECONFIG": str(cluster.kubeconfig), "ORCHESTRATOR_STORE": folder}
        finally:
            cluster.remove_namespace(namespace)
