"""A machine profile's published pass mark, under its own conditions.

The mark is a floor on the mean bus bandwidth of all_gather from 2 to 8 GiB, on two whole nodes and their fast network.
It says nothing of more nodes, so each pair gets a run of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import mean

from orchestrator.acceptance.thresholds import node_names
from orchestrator.kubernetes.machines import Machine, load_machine
from orchestrator.launching import Session, Submitted, see_through, submit
from orchestrator.spec import LaunchSpec
from workload.contract.benchmarks.collectives import CollectivesOptions
from workload.contract.record import Record
from workload.contract.units import three_digits

Pair = tuple[str, str]
SIZES = (2 * 2**30, 4 * 2**30, 8 * 2**30)
_PAIRS_AT_ONCE = 32


@dataclass(frozen=True)
class Trial:
    pair: Pair
    run_id: str
    # None, with the reason, if the conditions were not met.
    busbw: float | None
    reason: str = ""

    def reaches(self, mark: float) -> bool:
        return self.busbw is not None and self.busbw >= mark

    def describe(self, node: str, mark: float) -> str:
        (partner,) = set(self.pair) - {node}
        if self.busbw is None:
            return f"run {self.run_id} with {partner} gave no figure: {self.reason}"
        return f"all_gather reached {three_digits(self.busbw)} GB/s with {partner}; the mark is {mark:g}."


def machine_of(record: Record, spec: LaunchSpec) -> Machine | None:
    name = None if spec.local else spec.cluster.machine or record.environment.get("machine")
    return load_machine(name, spec.cluster) if name else None


def why_no_mark(record: Record, machine: Machine | None) -> str | None:
    """Why the mark does not hold for a run's nodes. A lesser test is never held against it."""
    environment = record.environment
    if machine is None or machine.pass_mark is None:
        return f"none is published for {machine.name if machine else 'this machine'}"
    if environment.get("device") != "cuda":
        return "it is for GPUs, and this run used none"
    if machine.gpus not in (None, environment.get("procs_per_node")):
        return f"it is for all {machine.gpus} GPUs of a node"
    if machine.fast_network and not environment.get("fast_network"):
        return f"it is for {machine.fast_network.name}, which this run did without"
    return "it is for two nodes" if len(node_names(record)) < 2 else None


def try_nodes(nodes: list[str], mark: float, run_pairs: Callable[[list[Pair]], list[Trial]]) -> dict[str, Trial]:
    """Each node's deciding trial. A pair that misses does not say who is at fault, so each gets a proven partner."""
    trials = run_pairs(list(zip(nodes[::2], nodes[1::2], strict=False)))
    deciding = {node: trial for trial in trials for node in trial.pair}
    proven = [node for node, trial in deciding.items() if trial.reaches(mark)]
    doubtful = [node for node in nodes if node not in proven]
    for turn in {2: (), 3: (1, 2)}.get(len(nodes), (1,)):
        if proven:
            break
        # Every pair may have had one bad node. Other partners can show that, and give the odd node its turn.
        turned = [*nodes[turn:], *nodes[:turn]]
        for trial in run_pairs(list(zip(turned[::2], turned[1::2], strict=False))):
            deciding |= dict.fromkeys(trial.pair, trial)
        proven = [node for node, trial in deciding.items() if trial.reaches(mark)]
        doubtful = [node for node in nodes if node not in proven]
    while proven and doubtful:
        pairs, doubtful = list(zip(doubtful, proven, strict=False)), doubtful[len(proven) :]
        deciding |= {trial.pair[0]: trial for trial in run_pairs(pairs)}
    return deciding


def pair_spec(spec: LaunchSpec, record: Record, pair: Pair) -> LaunchSpec:
    sizes = {"min_size": SIZES[0], "max_size": SIZES[-1], "factor": 2}
    all_gather = CollectivesOptions.model_validate({"name": "collectives", "ops": ["all_gather"], **sizes})
    placed = {"on_nodes": list(pair), "machine": spec.cluster.machine or record.environment["machine"]}
    shape = {"nodes": 2, "all_nodes": False, "gpus": record.environment["gpus_requested"]}
    plain = {"accept": False, "check": False, "thresholds": [], "keep": False, "storage": None}
    cluster = spec.cluster.model_copy(update=placed)
    return spec.model_copy(update=shape | plain | {"benchmarks": [all_gather], "cluster": cluster})


def launch_pairs(pairs: list[Pair], spec: LaunchSpec, record: Record, session: Session) -> list[Trial]:
    """Pairs share no node, so many run at once. Once one is cancelled, no more are started."""
    tags = {key: value for key, value in session.tags.items() if key != "sweep"} | {"pass_mark_for": record.run_id}
    own, trials = replace(session, tags=tags, amend=None), list[Trial]()
    for first in range(0, len(pairs), _PAIRS_AT_ONCE):
        wave = pairs[first : first + _PAIRS_AT_ONCE]
        started = [submit(pair_spec(spec, record, pair), own) for pair in wave]
        ended = [see_through(each.api, each.top, own) if isinstance(each, Submitted) else each for each in started]
        if any(each.status == "cancelled" for each in ended):
            raise KeyboardInterrupt
        trials += map(trial_of, wave, ended)
    return trials


def trial_of(pair: Pair, record: Record) -> Trial:
    if failure := record.failure:
        return Trial(pair, record.run_id, None, f"{failure.reason}: {failure.message.partition(chr(10))[0]}")
    rates = {each.params["bytes"]: each.value for each in record.measurements if each.metric == "busbw"}
    if set(rates) != set(SIZES):
        return Trial(pair, record.run_id, None, "its messages were not 2, 4 and 8 GiB.")
    return Trial(pair, record.run_id, mean(rates.values()))
