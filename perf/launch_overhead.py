"""From launch to printed result, against `kubectl apply`, `wait` and `logs` on the same manifest."""

import statistics
import subprocess
import sys
import time

import yaml

from perf.compare import alternate, print_figures, seconds_of
from perf.on_test_cluster import fresh_namespace
from tests.testbed.commands import wait_until


def main():
    with fresh_namespace() as (cluster, namespace, env):
        launch = [sys.executable, "-m", "orchestrator", "launch", "allreduce", "--nodes", "2", "--kind", "job"]
        launch += ["--image", cluster.workload_image, "--namespace", namespace]

        def once_idle(measure):
            wait_until(lambda: not cluster.get("pods", namespace=namespace), "the last run's pods to go")
            return measure()

        def with_kubectl():
            manifests = subprocess.run(
                [*launch, "--dry-run"], env=env, capture_output=True, text=True, check=True
            ).stdout
            name, here = next(yaml.safe_load_all(manifests))["metadata"]["name"], f"--namespace={namespace}"
            began = time.perf_counter()
            cluster.kubectl("apply", "--filename=-", input=manifests)
            cluster.kubectl("wait", here, "--for=condition=Complete", f"job/{name}", "--timeout=120s")
            log = cluster.kubectl("logs", here, "--selector=batch.kubernetes.io/job-completion-index=0", "--tail=-1")
            seconds = time.perf_counter() - began
            assert "busbw" in log.stdout
            cluster.kubectl("delete", "--filename=-", input=manifests)
            return seconds

        contenders = {
            "orchestrator": lambda: once_idle(lambda: seconds_of(*launch, env=env)),
            "kubectl": lambda: once_idle(with_kubectl),
        }
        figures = alternate(contenders, rounds=6)
    print_figures(figures, "s")
    extra = statistics.median(a - b for a, b in zip(figures["orchestrator"], figures["kubectl"], strict=True))
    print(f"orchestrator - kubectl: {extra:+.2f} s (target: at most +2)")


if __name__ == "__main__":
    main()
