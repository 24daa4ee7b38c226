"""Tells `links` each node's zone and block, which a pod cannot read for itself."""

from collections.abc import Sequence

from orchestrator.kubernetes.nodes import Node
from workload.contract.benchmarks.links import LinksOptions
from workload.contract.options import Options
from workload.contract.topology import Topology, compact

_ZONE_LABEL = "topology.kubernetes.io/zone"
_BLOCK_LABEL = "cloud.google.com/gce-topology-block"


def with_topology(benchmarks: list[Options], nodes: Sequence[Node] | None) -> tuple[list[Options], list[str]]:
    """The benchmarks, and what the user should be told about them. A topology that the user gave stands."""
    lacking = [options for options in benchmarks if isinstance(options, LinksOptions) and options.topology is None]
    if not lacking:
        return benchmarks, []
    topology: Topology = {}
    for node in nodes or ():
        zone, block = node.labels.get(_ZONE_LABEL, ""), node.labels.get(_BLOCK_LABEL)
        topology.setdefault(f"{zone}/{block}" if block else zone, []).append(node.name)
    if len(topology) == 1:
        return benchmarks, []
    if not nodes or (carried := compact(topology, copies=len(lacking))) is None:
        why = "too many nodes fit" if nodes else "no node that fits could be listed"
        return benchmarks, [f"links judges all pairs together, whatever their zones, as {why}. Set links.topology."]
    return [each.model_copy(update={"topology": carried}) if each in lacking else each for each in benchmarks], []
