"""Which node this is, from the rank variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from workload.contract.errors import UsageError

DEFAULT_PORT = 29500
_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Placement:
    node_rank: int = 0
    num_nodes: int = 1
    host: str = "127.0.0.1"
    port: int = 0
    # None stands for every visible GPU.
    num_devices: int | None = None
    # Set under torchrun, which has started this many processes and says nothing of their device.
    launcher_procs: int | None = None
    launcher_local_rank: int = 0
    launcher_holds_port: bool = False


def node_variables(coordinator: str, num_nodes: int, num_devices: int | str) -> dict[str, str]:
    """What a launcher gives every node alike. Each also gets its own NODE_RANK."""
    return {"COORDINATOR_ADDRESS": coordinator, "NUM_NODES": str(num_nodes), "NUM_DEVICES": str(num_devices)}


def read_placement(environ: Mapping[str, str]) -> Placement:
    variables = _Variables(environ)
    under_torchrun = variables.has("LOCAL_RANK")
    placement = _from_torchrun(variables) if under_torchrun else _from_node_variables(variables)
    if variables.problems:
        raise UsageError(*dict.fromkeys(variables.problems))
    return placement


class _Variables:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._values = {name: value.strip() for name, value in environ.items() if value.strip()}
        self.problems: list[str] = []

    def has(self, name: str) -> bool:
        return name in self._values

    def text(self, name: str) -> str:
        return self._values.get(name, "")

    def number(self, name: str, least: int = 0, most: int = 10**7) -> int | None:
        text = self.text(name)
        if re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most:
            return int(text)
        if text.startswith("$("):
            self.problems.append(f"{name} is {text}, which Kubernetes left unexpanded. Set it with a fieldRef.")
        elif text:
            self.problems.append(f"{name} is {text!r}. It must be a whole number from {least} to {most}.")
        return None

    def agree(self, name: str, expected: int, source: str) -> None:
        if (value := self.number(name)) not in (None, expected):
            self.problems.append(f"{name} is {value}, but {source} makes it {expected}. Correct or unset one.")

    def num_devices(self) -> int | None:
        return None if self.text("NUM_DEVICES").lower() == "auto" else self.number("NUM_DEVICES", most=256)


def _from_node_variables(variables: _Variables) -> Placement:
    node_rank = _node_rank(variables)
    num_nodes = variables.number("NUM_NODES", least=1)
    host, port = _coordinator(variables)
    signs = ("COORDINATOR_ADDRESS", "NODE_RANK", "JOB_INDEX", "JOB_COMPLETION_INDEX", "RANK", "WORLD_SIZE")
    if not variables.has("NUM_NODES") and (present := [name for name in signs if variables.has(name)]):
        variables.problems.append(
            f"NUM_NODES is not set, but {' and '.join(present)} {'are' if present[1:] else 'is'}. Set NUM_NODES, "
            "NODE_RANK and COORDINATOR_ADDRESS on every node, or start the workload with torchrun."
        )
    if num_nodes is not None and num_nodes > 1:
        if not variables.has("COORDINATOR_ADDRESS"):
            variables.problems.append(
                f"COORDINATOR_ADDRESS is not set. With NUM_NODES={num_nodes}, give node 0's host."
            )
        if not variables.has("NODE_RANK") and not variables.has("JOB_COMPLETION_INDEX"):
            variables.problems.append(f"NODE_RANK is not set. Give each node its own, from 0 to {num_nodes - 1}.")
    if num_nodes is not None and node_rank is not None and node_rank >= num_nodes:
        variables.problems.append(f"The node rank is {node_rank}, but NUM_NODES={num_nodes} ends at {num_nodes - 1}.")
    if num_nodes in (None, 1):
        return Placement(port=port or 0, num_devices=variables.num_devices())
    return Placement(node_rank or 0, num_nodes, host, port or DEFAULT_PORT, variables.num_devices())


def _node_rank(variables: _Variables) -> int | None:
    given = variables.number("NODE_RANK")
    pod_index, job_index = variables.number("JOB_COMPLETION_INDEX"), variables.number("JOB_INDEX")
    pods_in_job = variables.number("PROCESSES_IN_JOB", least=1)
    # Kubernetes sets JOB_COMPLETION_INDEX unasked, so by itself it does not contradict NODE_RANK.
    if pod_index is None or (given is not None and (job_index is None or pods_in_job is None)):
        return given
    if job_index and not variables.has("PROCESSES_IN_JOB"):
        variables.problems.append(f"JOB_INDEX is {job_index}, but PROCESSES_IN_JOB (pods in each Job) is not set.")
    if pods_in_job is not None and pod_index >= pods_in_job:
        variables.problems.append(f"JOB_COMPLETION_INDEX is {pod_index}, but PROCESSES_IN_JOB is only {pods_in_job}.")
    derived = (job_index or 0) * (pods_in_job or 0) + pod_index
    variables.agree("NODE_RANK", derived, "JOB_INDEX x PROCESSES_IN_JOB + JOB_COMPLETION_INDEX")
    return derived


def _coordinator(variables: _Variables) -> tuple[str, int | None]:
    address = variables.text("COORDINATOR_ADDRESS")
    master_port = variables.number("MASTER_PORT", least=1, most=65535)
    if not address or re.fullmatch(r"[0-9a-fA-F]*(:[0-9a-fA-F]*){2,7}", address):
        return address, master_port
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::([0-9]{1,5}))?", address)
    if match is None or not 0 < int(match[3] or 1) < 65536:
        variables.problems.append(f"COORDINATOR_ADDRESS is {address!r}. It must be host or host:port.")
        return address, master_port
    if match[3]:
        variables.agree("MASTER_PORT", int(match[3]), "COORDINATOR_ADDRESS")
    return match[1] or match[2], int(match[3]) if match[3] else master_port


def _from_torchrun(variables: _Variables) -> Placement:
    if missing := [name for name in (*_TORCHRUN, "MASTER_ADDR", "MASTER_PORT") if not variables.has(name)]:
        variables.problems.append(f"LOCAL_RANK is set, as under torchrun, but not {', '.join(missing)}.")
    rank, local_rank = variables.number("RANK"), variables.number("LOCAL_RANK")
    world, procs = variables.number("WORLD_SIZE", least=1), variables.number("LOCAL_WORLD_SIZE", least=1)
    port = variables.number("MASTER_PORT", most=65535)
    if rank is None or local_rank is None or world is None or procs is None or port is None:
        return Placement()
    if world % procs or rank >= world or rank % procs != local_rank:
        variables.problems.append(
            f"RANK={rank}, LOCAL_RANK={local_rank}, WORLD_SIZE={world} and LOCAL_WORLD_SIZE={procs} do not fit "
            "together. Every node must run the same number of processes."
        )
        return Placement()
    variables.agree("NUM_NODES", world // procs, "torchrun")
    if variables.num_devices():
        variables.agree("NUM_DEVICES", procs, "torchrun")
    holds_port = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
    alone = world == procs
    return Placement(
        node_rank=rank // procs,
        num_nodes=world // procs,
        host=Placement.host if alone else variables.text("MASTER_ADDR"),
        port=0 if alone else port,
        num_devices=variables.num_devices(),
        launcher_procs=procs,
        launcher_local_rank=local_rank,
        launcher_holds_port=holds_port and not alone,
    )
