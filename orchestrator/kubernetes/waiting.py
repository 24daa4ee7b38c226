"""Asks the cluster why a run is waiting: its queue, its free GPUs, and whether it can grow."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from orchestrator.kubernetes import names
from orchestrator.kubernetes.api import Api, ignoring
from orchestrator.kubernetes.nodes import Node, Wishes, gpus_of_pod, some_names
from orchestrator.kubernetes.view import Capacity, Top, conditions_of
from workload.contract.units import counted

_AUTOSCALER_GROUPS = ("karpenter.sh", "autoscaling.x-k8s.io")


@dataclass(frozen=True)
class GpuUse:
    held: Counter[str]
    being_freed: Counter[str]
    # False where only this namespace's pods could be counted.
    is_complete: bool


def api_groups(api: Api) -> dict[str, str]:
    return {group["name"]: group["preferredVersion"]["version"] for group in api.get("/apis")["groups"]}


def list_nodes(api: Api) -> list[Node] | None:
    with ignoring(403):
        return [Node.of(data) for data in api.items("/api/v1/nodes")]
    return None


def gpu_use(api: Api, except_run: str | None = None) -> GpuUse:
    for path in ("/api/v1/pods", names.collection("Pod", api.namespace)):
        use = GpuUse(Counter(), Counter(), is_complete=path == "/api/v1/pods")
        with ignoring(403):
            for pod in api.items(path, fieldSelector="status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!="):
                if except_run is None or pod["metadata"].get("labels", {}).get(names.RUN_LABEL) != except_run:
                    counts = use.being_freed if "deletionTimestamp" in pod["metadata"] else use.held
                    counts[pod["spec"]["nodeName"]] += gpus_of_pod(pod["spec"])
            break
    return use


def describe_fit(nodes: list[Node], wishes: Wishes, count: int, use: GpuUse | None = None) -> str:
    """What is asked, and what each node has to say to that."""
    groups = defaultdict(list)
    for node in nodes:
        free = node.gpus - (use.held[node.name] + use.being_freed[node.name] if use else 0)
        busy = f"with only {free} of {node.gpus} GPUs free" if free < wishes.gpus else None
        groups[wishes.obstacle(node) or busy].append(node.name)
    asked = counted(count, "node") + (f" with {counted(wishes.gpus, 'GPU')} each" if wishes.gpus else "")
    others = "".join(f"; {len(found)} {why} ({some_names(found)})" for why, found in groups.items() if why)
    unseen = " Pods of other namespaces cannot be listed, and may hold GPUs too." if use and not use.is_complete else ""
    fit = len(groups.get(None, []))
    return f"Asked for {asked}. Of {counted(len(nodes), 'node')}, {fit} can take a pod{others}.{unseen}"


def capacity_for(api: Api, top: Top) -> Capacity:
    nodes, use, wishes = list_nodes(api), gpu_use(api, top.run_id), top.wishes
    if nodes is None:
        asked = (
            f"Asked for {counted(top.nodes, 'node')} with {counted(wishes.gpus, 'GPU')} each; nodes cannot be listed."
        )
        return Capacity(asked, is_freeing=use.being_freed.total() > 0)
    soon_free = [node for node in nodes if not wishes.obstacle(node) and node.gpus - use.held[node.name] >= wishes.gpus]
    is_freeing = len(soon_free) >= top.nodes and any(use.being_freed[node.name] for node in soon_free)
    return Capacity(describe_fit(nodes, wishes, top.nodes, use), is_freeing)


def may_have_autoscaler(api: Api) -> bool:
    if "-gke." in api.get("/version").get("gitVersion", "") or api_groups(api).keys() & set(_AUTOSCALER_GROUPS):
        return True
    with ignoring(403):
        return api.find(f"{names.collection('ConfigMap', 'kube-system')}/cluster-autoscaler-status") is not None
    return False


def queue_message(api: Api, top: Top) -> str | None:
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
