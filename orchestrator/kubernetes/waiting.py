"""Asks the cluster why a run is waiting: its queue, its free GPUs, and whether it can grow."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orchestrator.kubernetes import names
from orchestrator.kubernetes.api import Api, ApiError, ignoring
from orchestrator.kubernetes.inventory import api_groups, describe_fit, gpu_use, list_nodes
from orchestrator.kubernetes.scheduling import unschedulable
from orchestrator.kubernetes.view import Capacity, Top, View, conditions_of
from workload.contract.units import counted

_AUTOSCALER_GROUPS = ("karpenter.sh", "autoscaling.x-k8s.io")


class Enquiries:
    """Adds to a view what the watches do not show, asking only while it matters and not too often."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._answers: dict[Callable[[Api, Top], Any], tuple[float, Any]] = {}

    def answered(self, view: View) -> View:
        if view.top.is_suspended:
            return replace(view, queue_message=self._ask(_queue_message, view.top, good_for=3))
        if unschedulable(view):
            capacity = self._ask(_capacity, view.top, good_for=3 + view.top.nodes / 20)
            return replace(
                view,
                capacity=capacity,
                may_have_autoscaler=bool(self._ask(_may_have_autoscaler, view.top, good_for=3600)),
            )
        return view

    def _ask(self, question: Callable[[Api, Top], Any], top: Top, good_for: float) -> Any:
        if question not in self._answers or time.monotonic() - self._answers[question][0] > good_for:
            try:
                answer = question(self._api, top)
            except ApiError:
                return None
            self._answers[question] = time.monotonic(), answer
        return self._answers[question][1]


def _capacity(api: Api, top: Top) -> Capacity:
    nodes, use, wishes = list_nodes(api), gpu_use(api, top.run_id), top.wishes
    if nodes is None:
        asked = (
            f"Asked for {counted(top.nodes, 'node')} with {counted(wishes.gpus, 'GPU')} each; nodes cannot be listed."
        )
        return Capacity(asked, is_freeing=use.being_freed.total() > 0)
    soon_free = [node for node in nodes if not wishes.obstacle(node) and node.gpus - use.held[node.name] >= wishes.gpus]
    is_freeing = len(soon_free) >= top.nodes and any(use.being_freed[node.name] for node in soon_free)
    return Capacity(describe_fit(nodes, wishes, top.nodes, use), is_freeing)


def _may_have_autoscaler(api: Api, _: Top) -> bool:
    if "-gke." in api.get("/version").get("gitVersion", "") or api_groups(api).keys() & set(_AUTOSCALER_GROUPS):
        return True
    with ignoring(403):
        return api.find(f"{names.collection('ConfigMap', 'kube-system')}/cluster-autoscaler-status") is not None
    return False


def _queue_message(api: Api, top: Top) -> str | None:
    """Kueue's own words for why it has not admitted the run."""
    if (version := api_groups(api).get(names.KUEUE_GROUP)) is None:
        return "it is suspended, and this cluster has no Kueue to resume it"
    path = f"/apis/{names.KUEUE_GROUP}/{version}/namespaces/{api.namespace}/workloads"
    with ignoring(403):
        for workload in api.items(path, labelSelector=f"{names.KUEUE_GROUP}/job-uid={top.data['metadata']['uid']}"):
            conditions = conditions_of(workload)
            if (quota := conditions.get("QuotaReserved")) and not quota.holds:
                evicted = conditions.get("Evicted")
                return (f"evicted ({evicted.reason}); " if evicted and evicted.holds else "") + quota.message
            for check in workload.get("status", {}).get("admissionChecks", ()):
                if check["state"] != "Ready":
                    return f"quota is reserved, and the check {check['name']} is {check['state']}: {check['message']}"
            return "behind other workloads"
    return None
