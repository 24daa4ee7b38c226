"""Which node is bad? Every device is timed by itself, and against its like on other nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_high

import torch

from workload.benchmarks.links import devices, figures
from workload.benchmarks.links.crew import Crew
from workload.benchmarks.links.investigation import Investigation
from workload.benchmarks.links.rounds import survey_rounds
from workload.benchmarks.links.suspects import Wording
from workload.benchmarks.links.trials import Pair, Rules, Trial
from workload.contract.benchmarks.links import LinksOptions
from workload.contract.record import Suspect
from workload.contract.topology import places_of
from workload.contract.units import counted, format_ranks
from workload.runtime.harness import Harness

_LATENCY_SLACK = {"cpu": 5e-3, "cuda": 20e-6}
_MOST_SUSPECTS = 256


def run(options: LinksOptions, harness: Harness) -> None:
    # Threads that wait for each other would make a busy core look like a slow node.
    torch.set_num_threads(1)
    crew = Crew(options, harness)
    identities = harness.star().gather(devices.identify(harness))
    if harness.rank:
        return crew.follow()
    wording = Wording(identities, harness.procs)
    if options.check_devices:
        _accuse(wording.of_devices(_check_devices(options, harness, crew, identities)), harness)
    names = [each.node for each in identities[:: harness.procs]]
    _accuse(_check_network(options, harness, crew, places_of(names, options.topology or {}), wording), harness)
    return crew.dismiss()


def _check_devices(
    options: LinksOptions, harness: Harness, crew: Crew, identities: Sequence[devices.Identity]
) -> list[devices.SlowDevice]:
    def measure(ranks: set[int]) -> dict[int, devices.Speeds]:
        timed = [crew.measure_devices(turn) for turn in devices.turns(ranks, identities)]
        return {rank: speeds for turn in timed for rank, speeds in turn.items()}

    harness.progress("checking each device")
    speeds = [each for _, each in sorted(measure(set(range(harness.world_size))).items())]
    harness.report_alone(*figures.device_measurements(speeds, harness.procs, devices.LOADS[harness.device.type]))
    models = [each.model for each in identities]
    return devices.slow_devices(speeds, models, options.device_tolerance, options.retests, measure)


def _check_network(
    options: LinksOptions, harness: Harness, crew: Crew, places: list[str], wording: Wording
) -> list[Suspect]:
    rounds = survey_rounds(places, options.max_rounds, harness.seed_for("links"))
    survey: list[Trial] = []
    for number, node_pairs in enumerate(rounds, start=1):
        harness.progress(f"round {number} of {len(rounds)}")
        survey += crew.measure_pairs([Pair.of(*nodes, rail) for nodes in node_pairs for rail in range(harness.procs)])
    rows = figures.pair_measurements(survey, places, harness.procs, options.size // 4 * 4)
    for row in rows:
        harness.report_alone(*row)
    if not rows:
        reason = "no pair passed any data" if survey else "one node has no link to another"
        harness.absent(["bandwidth", "latency"], {}, reason)

    def retest(pairs: list[Pair]) -> list[Trial]:
        harness.progress(f"retesting {counted(len(pairs), 'pair')}")
        return crew.measure_pairs(pairs)

    rules = Rules(options.tolerance, options.retests, _LATENCY_SLACK[harness.device.type])
    investigation = Investigation(survey, places, rules, retest)
    suspects = wording.of_network(investigation.findings(), investigation.standards)
    for caveat in _caveats(investigation, survey, places, options.tolerance):
        harness.notice(f"links: {caveat}")
    return suspects


def _caveats(investigation: Investigation, survey: list[Trial], places: list[str], tolerance: float) -> Iterator[str]:
    """What the verdict does not cover."""
    nodes = len(places)
    if nodes == 2:
        yield (
            "with two nodes it cannot tell which is at fault, nor whether all their links are slow. "
            "Compare the bandwidth with what the network should give, or add a third node."
        )
    measured, possible = len({trial.pair[:2] for trial in survey}), nodes * (nodes - 1) // 2
    if measured < possible:
        yield f"{measured} of the {possible} pairs of nodes were measured. A slow link between others would not show."
    if any(places) and not all(places):
        unplaced = format_ranks(node for node, place in enumerate(places) if not place)
        yield f"the topology does not list nodes {unplaced}, so their pairs were judged only among themselves."
    sizes = Counter(places)
    if nodes > 2 and (alone := [node for node, place in enumerate(places) if place and sizes[place] == 1]):
        yield f"nodes {format_ranks(alone)} are each alone in a zone or block, where slow may pass for distant."
    by_relation = defaultdict(list)
    for (name, rail), standard in investigation.standards.items():
        if rail is not None:
            by_relation[name].append((rail, standard.bandwidth))
    slow_rails = {
        rail
        for rails in by_relation.values()
        for rail, rate in rails
        if rate < (1 - tolerance) * median_high(each for _, each in rails)
    }
    if slow_rails:
        yield (
            f"the devices of index {format_ranks(slow_rails)} are slower than the others on most nodes. "
            "That is how the machine is built, or a fault of their rail's switch."
        )
    if cleared := investigation.cleared:
        involved = format_ranks(node for trial in cleared for node in trial.pair[:2])
        yield f"{counted(len(cleared), 'pair')} among nodes {involved} did badly at first, and well in a retest."


def _accuse(suspects: list[Suspect], harness: Harness) -> None:
    harness.accuse(suspects[:_MOST_SUSPECTS])
    if len(suspects) > _MOST_SUSPECTS:
        harness.notice(f"links: only {_MOST_SUSPECTS} of {len(suspects)} suspects are listed. Suspect the fabric.")
