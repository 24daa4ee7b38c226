"""A node is one kubelet and one containerd under a process whose death takes all of the node's pods with it."""

import json
import shutil
from pathlib import Path

from tests.testbed import cgroups, containerd, credentials, daemons, layout, network, tools
from tests.testbed.api import Api

GPU = "nvidia.com/gpu"


def folder(node):
    return layout.STATE / node


def create(node):
    home = folder(node)
    (home / "cni").mkdir(parents=True)
    (home / "cni" / "10-pods.conflist").write_text(json.dumps(_pod_network(node)))
    (home / "kubelet.json").write_text(json.dumps(_kubelet_config(node)))
    (home / "resolv.conf").write_text(f"nameserver {layout.HUB_ADDRESS}\n")
    shutil.copy(credentials.COMPONENT_KUBECONFIG, home / "kubeconfig")
    containerd.configure_for_node(home)


def _pod_network(node):
    addresses = {"type": "host-local", "subnet": layout.pod_range(node), "routes": [{"dst": "0.0.0.0/0"}]}
    return {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}


def _kubelet_config(node):
    home = folder(node)
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{containerd.socket(home)}",
        "podLogsDir": str(home / "pod-logs"),
        "volumePluginDir": str(home / "volume-plugins"),
        "authentication": {
            "x509": {"clientCAFile": str(credentials.CERTIFICATE)},
            "anonymous": {"enabled": False},
            "webhook": {"enabled": False},
        },
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDomain": "cluster.local",
        "clusterDNS": [layout.HUB_ADDRESS],
        "resolvConf": "",
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": cgroups.branch(node),
        "enforceNodeAllocatable": [],
        "nodeLeaseDurationSeconds": 8,
        "nodeStatusUpdateFrequency": "4s",
        # The rest keeps the kubelet from managing the host that it shares.
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "evictionHard": {},
        "imageGCHighThresholdPercent": 100,
        "featureGates": {"KubeletInUserNamespace": True},
    }


def start(node):
    """Boot the node, and return once pods that ask for GPUs can be scheduled on it."""
    path = f"/api/v1/nodes/{node}"
    with Api() as api:
        last_heartbeat = _ready_condition(api.find(path)).get("lastHeartbeatTime")
        network.plug(node, connected=True)
        isolate = ("unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")
        boot = ("bash", Path(__file__).with_name("node.sh"), node, folder(node), tools.BIN, layout.node_address(node))
        daemons.start(node, [*isolate, *boot], place=node)

        def reported_ready():
            condition = _ready_condition(api.find(path))
            return condition.get("status") == "True" and condition["lastHeartbeatTime"] != last_heartbeat

        def untainted():
            taints = api.find(path)["spec"].get("taints", [])
            return not {taint["key"] for taint in taints} & {
                "node.kubernetes.io/not-ready",
                "node.kubernetes.io/unreachable",
            }

        daemons.wait_for(node, reported_ready, f"{node} to be Ready")
        # After registration, because a kubelet that starts sets extended resources to zero.
        count = {GPU: str(layout.GPUS_PER_NODE)}
        api.call("PATCH", f"{path}/status", {"status": {"capacity": count, "allocatable": count}})
        daemons.wait_for(node, untainted, f"{node} to lose its taints")


def _ready_condition(node_object):
    conditions = (node_object or {}).get("status", {}).get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == "Ready"), {})


def kill(node):
    # Unplugged first, so that peers get silence as from a machine without power, not a reset from its kernel.
    network.plug(node, connected=False)
    daemons.stop(node)
    network.end_processes(node)
