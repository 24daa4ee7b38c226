"""Puts an ended run's record together, from rank 0's log, a few other nodes' logs, and the diagnosis."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from orchestrator.kubernetes.api import Api
from orchestrator.kubernetes.logs import log_tail
from orchestrator.kubernetes.view import Pod, View
from orchestrator.outcome import Outcome, conclude, is_conclusive
from workload.contract.collector import Collector
from workload.contract.events import attached_files
from workload.contract.framing import telling_lines
from workload.contract.record import Failure

_MOST_NODES_FOR_ALL_LOGS = 8
_MOST_LOGS_ON_FAILURE = 4
_LINES_SHOWN = 6


def collect(api: Api, view: View, collector: Collector, node_0_log: bytes, cause: Failure | None) -> Outcome:
    blamed = cause or (collector.ending.failure if collector.ending else None)
    pods = _worth_fetching(view, blamed, collector.is_whole)
    with ThreadPoolExecutor(_MOST_LOGS_ON_FAILURE) as pool:
        logs = dict(pool.map(lambda pod: (pod.index, log_tail(api, pod.name)), pods))
    if not collector.is_whole:
        # The other nodes print the result lines too.
        for node_rank, log in logs.items():
            for line in log.decode(errors="replace").splitlines():
                collector.feed(line, source=str(node_rank))
    logs = {node_rank: log for node_rank, log in ({0: node_0_log} | logs).items() if log}
    cause = cause or _unexplained_stop(collector)
    if cause and not cause.log and cause.node_rank in logs:
        cause = cause.model_copy(update={"log": telling_lines(logs[cause.node_rank], _LINES_SHOWN)})
    failed = view.top.condition("Failed")
    record = conclude(
        view.top.handover.opening, collector, cause, datetime.fromtimestamp(failed.since, UTC) if failed else None
    )
    if view.node_0 and view.node_0.workload.image_id:
        record.environment["image_id"] = view.node_0.workload.image_id
    if restarts := view.top.restarts:
        record.environment["restarts"] = restarts
        record.notices.append(
            f"This is attempt {restarts + 1}. The earlier ones were disrupted, and their results dropped."
        )
    ends_by_itself = is_conclusive(collector) and "world_size" in record.environment
    return Outcome(record, logs, attached_files(collector.events), ends_by_itself, collector.is_whole)


def _worth_fetching(view: View, failure: Failure | None, has_all_results: bool) -> list[Pod]:
    pods = [pod for pod in view.pods if pod.index and pod.has_started and not pod.is_gone]
    if failure is None and has_all_results:
        return pods if view.top.nodes <= _MOST_NODES_FOR_ALL_LOGS else []
    blamed = failure.node_rank if failure else None
    if failure and failure.reason == "NodeLost":
        # A request to a dead node only times out.
        pods = [pod for pod in pods if pod.index != blamed or pod.has_ended]
    pods.sort(key=lambda pod: (pod.index != blamed, not pod.workload.exit_code))
    return pods[:_MOST_LOGS_ON_FAILURE]


def _unexplained_stop(collector: Collector) -> Failure | None:
    """A run that rank 0 calls cancelled, and that nobody cancelled, has failed."""
    if collector.ending is None or collector.ending.status != "cancelled":
        return None
    message = "Node 0 was told to stop, and Kubernetes does not say by whom."
    return Failure(
        reason="NodeStopped", message=message, node_rank=0, advice="See `kubectl get events`, and run again."
    )
