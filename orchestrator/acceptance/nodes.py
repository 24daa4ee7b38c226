"""Pass or fail for each node, from an acceptance run's record. What was not tested never passes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import median_high
from typing import Literal

from pydantic import BaseModel, ConfigDict

from orchestrator.acceptance.pass_mark import Trial
from orchestrator.acceptance.thresholds import ThresholdResult, figures_by_node, node_names
from workload.contract.record import Record
from workload.contract.summary import printable, table
from workload.contract.units import counted, three_digits

Result = Literal["pass", "fail", "not tested"]
_DEVICES, _IN_NODE, _LINKS, _PASS_MARK, _THRESHOLDS = "devices", "in_node", "links", "pass_mark", "thresholds"
_DEVICE_METRICS = ("matmul", "memory_copy")
# How far below the typical node a node's own collectives may be. CPUs are shared with other work.
_IN_NODE_TOLERANCE = {"cuda": 0.2, "cpu": 0.7}
_MOST_REASONS = 3


class NodeResult(BaseModel):
    model_config = ConfigDict(defer_build=True)

    name: str
    # None for a node that could not take part.
    node_rank: int | None = None
    result: Result = "not tested"
    checks: dict[str, Result] = {}
    reasons: list[str] = []


class Acceptance(BaseModel):
    """A record's `acceptance`."""

    model_config = ConfigDict(defer_build=True)

    accepted: bool
    nodes: list[NodeResult]
    # The checks that do not apply, each with the reason.
    not_applicable: dict[str, str]

    def describe(self) -> str:
        checks = list(dict.fromkeys(name for node in self.nodes for name in node.checks))
        rows = [
            [node.name, node.result.upper(), *(node.checks.get(name, "-") for name in checks)] for node in self.nodes
        ]
        passed = sum(node.result == "pass" for node in self.nodes)
        count = f"{passed} of {counted(len(self.nodes), 'node')} passed" if self.nodes else "no node was tested"
        lines = [f"{'ACCEPTED' if self.accepted else 'NOT ACCEPTED'}: {count}"]
        lines += [table([["node", "result", *checks], *rows], "  ")] if rows else []
        lines += [f"  {node.name}: {reason}" for node in self.nodes for reason in node.reasons[:_MOST_REASONS]]
        lines += [f"  Not checked: {name}, as {why}." for name, why in self.not_applicable.items()]
        if failed := list(dict.fromkeys(node.name for node in self.nodes if node.result == "fail")):
            lines += [f"Next: to launch without them, pass --exclude-nodes {','.join(failed)}"] if passed else []
        return printable("\n".join(lines))


def judge_nodes(
    record: Record, thresholds: list[ThresholdResult], mark: float | str, trials: Mapping[str, Trial]
) -> Acceptance:
    """`mark` is the pass mark, or the reason that none holds."""
    names, procs = node_names(record), record.environment.get("procs_per_node")
    skipped = {
        _DEVICES: "links.check_devices is off" if _devices_are_off(record) else None,
        _IN_NODE: "a node has one process" if procs == 1 else None,
        _LINKS: "there is one node" if len(names) == 1 else None,
        _PASS_MARK: mark if isinstance(mark, str) else None,
    }
    not_applicable = {check: why for check, why in skipped.items() if why and names}
    checks = [check for check in skipped if check not in not_applicable]
    checks += [_THRESHOLDS] if any(each.value is not None for each in thresholds) else []
    done = set(_completed(record))
    nodes = [
        NodeResult(
            name=name, node_rank=rank, checks={each: "pass" if each in done else "not tested" for each in checks}
        )
        for rank, name in enumerate(names)
    ]
    for rank, check, reason in (*_suspects(record), *_slow_inside(record), *_missed(thresholds, len(names))):
        nodes[rank].checks[check] = "fail"
        nodes[rank].reasons.append(reason)
    for node in nodes:
        if not isinstance(mark, str) and (trial := trials.get(node.name)):
            node.checks[_PASS_MARK] = "pass" if trial.reaches(mark) else "not tested" if trial.busbw is None else "fail"
            node.reasons += [] if trial.reaches(mark) else [trial.describe(node.name, mark)]
        results = set(node.checks.values())
        node.result = "fail" if "fail" in results else "pass" if results == {"pass"} else "not tested"
    _blame(nodes, record)
    for name, why in record.environment.get("left_out_nodes", {}).items():
        is_broken = why == "not ready" or why.endswith("GPUs")
        reason = f"it could not take part, as a node {'' if why.startswith('with') else 'that is '}{why}."
        nodes.append(NodeResult(name=name, result="fail" if is_broken else "not tested", reasons=[reason]))
    all_pass = all(node.result == "pass" for node in nodes) and all(each.met for each in thresholds)
    return Acceptance(accepted=record.status == "succeeded" and all_pass, nodes=nodes, not_applicable=not_applicable)


def _devices_are_off(record: Record) -> bool:
    links = [each for each in record.spec.get("benchmarks", ()) if each["name"] == "links"]
    return bool(links) and not any(each.get("check_devices", True) for each in links)


def _completed(record: Record) -> Iterator[str]:
    outcomes = defaultdict(set)
    for outcome in record.benchmarks:
        outcomes[outcome.name].add(outcome.status)
    if outcomes["links"] == {"succeeded"}:
        yield from (_DEVICES, _LINKS)
    if outcomes["collectives"] == {"succeeded"} and any("by_node" in each.details for each in record.measurements):
        yield _IN_NODE
    if record.status == "succeeded":
        yield _THRESHOLDS


def _suspects(record: Record) -> Iterator[tuple[int, str, str]]:
    for suspect in record.suspects:
        for rank in {suspect.node_rank, suspect.peer_node_rank}:
            if rank is not None:
                yield rank, _DEVICES if suspect.check in _DEVICE_METRICS else _LINKS, suspect.message


def _slow_inside(record: Record) -> Iterator[tuple[int, str, str]]:
    """A node must lag at each of an op's largest sizes, so that one stall does not condemn it."""
    by_op = defaultdict(list)
    for each in record.measurements:
        if each.benchmark == "collectives" and "by_node" in each.details:
            by_op[each.params["op"]].append(dict(figures_by_node(each)))
    for op, sizes in by_op.items():
        typical = [median_high(rates.values()) for rates in sizes]
        floors = [(1 - _IN_NODE_TOLERANCE[record.environment["device"]]) * rate for rate in typical]
        for rank, rate in sizes[-1].items():
            if all(rates[rank] < floor for rates, floor in zip(sizes, floors, strict=True)):
                found = f"reaches {three_digits(rate)} GB/s, where a typical node reaches {three_digits(typical[-1])}"
                yield rank, _IN_NODE, f"{op} among its own devices {found}."


def _missed(thresholds: list[ThresholdResult], nodes: int) -> Iterator[tuple[int, str, str]]:
    """A figure of the whole run names no node, so all that made it share the miss."""
    for each in thresholds:
        if not each.met and each.value is not None:
            yield from ((rank, _THRESHOLDS, each.message) for rank in each.node_ranks or range(nodes))


def _blame(nodes: list[NodeResult], record: Record) -> None:
    """A failure that names its node fails it."""
    for failure in filter(None, [record.failure, *(outcome.failure for outcome in record.benchmarks)]):
        if failure.reason == "Cancelled":
            continue
        node = next((each for each in nodes if each.node_rank == failure.node_rank), None)
        if node is None and failure.node and not (node := next((n for n in nodes if n.name == failure.node), None)):
            nodes.append(node := NodeResult(name=failure.node))
        reason = f"{failure.reason}: {failure.message.partition(chr(10))[0]}"
        if node and reason not in node.reasons:
            node.result, node.reasons = "fail", [reason, *node.reasons]
