"""A run's state, derived afresh from what the cluster shows and what rank 0 has said."""

from dataclasses import dataclass
from enum import Enum, auto

from orchestrator.kubernetes.diagnosis import DISRUPTIONS, diagnose
from orchestrator.kubernetes.scheduling import reason_to_wait, unschedulable
from orchestrator.kubernetes.view import Pod, View
from workload.contract.record import Failure
from workload.contract.units import counted, format_duration, numbered


class Phase(Enum):
    QUEUED = auto()
    STARTING = auto()
    RUNNING = auto()
    RESTARTING = auto()
    ENDED = auto()


@dataclass(frozen=True)
class State:
    phase: Phase
    text: str = ""
    detail: str = ""
    failure: Failure | None = None


def derive(view: View, missing_nodes: list[int]) -> State:
    """`missing_nodes` are those that rank 0 last said it was waiting for."""
    top = view.top
    if failure := diagnose(view):
        if failure.reason in DISRUPTIONS and top.may_restart and not top.is_deleted:
            return State(Phase.RESTARTING, f"Restarting all nodes: {failure.message}", failure=failure)
        return State(Phase.ENDED, failure=failure)
    if top.has_finished or (view.node_0 and view.node_0.has_ended and not top.may_restart):
        return State(Phase.ENDED)
    if top.is_suspended or top.condition("Suspended"):
        return State(
            Phase.QUEUED,
            f"Queued: {view.queue_message or 'waiting for admission'}",
            format_duration(view.now - top.created),
        )
    started = [pod for pod in view.pods if pod.has_started]
    if len(started) == top.nodes and not missing_nodes:
        return State(Phase.RUNNING, f"All {counted(top.nodes, 'pod')} started" if top.nodes > 1 else "The pod started")
    began = min((pod.created for pod in view.pods), default=view.now) if top.restarts else top.admitted
    waited, limit = view.now - began, float(top.handover.opening.spec["start_timeout"])
    obstacle = _obstacle(view, missing_nodes)
    if waited > limit:
        return State(Phase.ENDED, failure=_start_timeout(view, started, missing_nodes, obstacle, limit))
    idle = f", {counted(len(started) * top.wishes.gpus, 'GPU')} idle" if started and top.wishes.gpus else ""
    return State(Phase.STARTING, obstacle, f"{len(started)} of {top.nodes} nodes up{idle}, {format_duration(waited)}")


def _obstacle(view: View, missing_nodes: list[int]) -> str:
    pods, total = view.pods, view.top.nodes
    if len(pods) < total:
        return "Creating the pods"
    if stuck := unschedulable(view):
        return f"Scheduling {numbered('node', (pod.index for pod in stuck))}: {reason_to_wait(view)}"
    if any(pod.node is None for pod in pods):
        return "Scheduling the pods"
    waiting = {pod.uid for pod in pods if not pod.has_started}
    for pod, event in reversed(
        view.pod_events("Pulling", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
    ):
        if pod.uid in waiting and f'configmap "{view.top.name}"' not in event.message:
            return event.message if event.reason == "Pulling" else f"Waiting on node {pod.index}: {event.message}"
    return (
        "Starting the containers"
        if waiting
        else f"Rendezvous: {numbered('node', missing_nodes)} yet to load torch and join"
    )


def _start_timeout(view: View, started: list[Pod], missing_nodes: list[int], obstacle: str, limit: float) -> Failure:
    absent = sorted(set(range(view.top.nodes)) - {pod.index for pod in started})
    late = absent or missing_nodes
    node = next((pod.node for pod in view.pods if pod.index == late[0]), None)
    which = numbered("node", late)
    if absent:
        message = f"After {format_duration(limit)}, {which} had not started. {obstacle.rstrip('.')}."
        advice = "If that just needs more time, raise --start-timeout."
        return Failure(reason="StartTimeout", message=message, advice=advice, node_rank=late[0], node=node)
    message = f"After {format_duration(limit)}, every pod was running, and {which} had not joined."
    advice = "Check cluster DNS, and that no NetworkPolicy stops traffic between the pods; or raise --start-timeout."
    return Failure(reason="RendezvousTimeout", message=message, advice=advice, node_rank=late[0], node=node)
