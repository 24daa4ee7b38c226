"""The reasoning of `links`, on a stand-in for the network whose faults are known."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workload.benchmarks.links.devices import Identity, slow_devices, turns
from workload.benchmarks.links.figures import pair_measurements
from workload.benchmarks.links.investigation import Investigation
from workload.benchmarks.links.rounds import survey_rounds
from workload.benchmarks.links.suspects import Wording
from workload.benchmarks.links.trials import Pair, Rules, Trial
from workload.contract.events import Measured
from workload.contract.framing import frame_lines


class Network:
    """`speed(pair, round)` is the share of full speed; 0 is a dead link."""

    def __init__(self, nodes, procs, speed, places=None, latency=lambda pair: 1):
        self.places, self.procs = places or [""] * nodes, procs
        self.speed, self.latency, self.rounds, self.noise = speed, latency, 0, random.Random(0)
        self.survey = [
            trial
            for pairs in survey_rounds(self.places, 15, 0)
            for trial in self.measure([Pair.of(*pair, rail) for pair in pairs for rail in range(procs)])
        ]

    def measure(self, pairs):
        ends = [end for pair in pairs for end in pair.ends]
        assert len(set(ends)) == len(ends)
        self.rounds += 1
        return [self.trial(pair, self.speed(pair, self.rounds)) for pair in pairs]

    def trial(self, pair, share):
        def samples(middle):
            return (middle * self.noise.uniform(0.95, 1.05),)

        if not share:
            return Trial(pair, error="no answer")
        return Trial(pair, samples(25 * share), samples(25 * share), samples(2e-5 * self.latency(pair)))

    def suspects(self):
        ranks = itertools.product(range(len(self.places)), range(self.procs))
        identities = [Identity(f"n{node}", "H100", f"GPU {rail}: of n{node}") for node, rail in ranks]
        investigation = Investigation(self.survey, self.places, Rules(0.2, 3, 2e-5), self.measure)
        return Wording(identities, self.procs).of_network(investigation.findings(), investigation.standards)

    def named(self):
        return sorted((each.kind, each.node, each.peer, each.devices, each.check) for each in self.suspects())


@given(st.lists(st.sampled_from(["a/1", "a/2", "b/3"]), min_size=1, max_size=40))
def test_a_small_cluster_gets_all_pairs_and_a_large_one_bounded_rounds(places):
    nodes, rounds = len(places), survey_rounds(places, 15, 0)
    for pairs in rounds:
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
    measured = sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs)
    if nodes <= 16:
        assert measured == list(itertools.combinations(range(nodes), 2))
        assert len(rounds) == (nodes - 1 + nodes % 2 if nodes > 1 else 0)
    else:
        assert len(rounds) == 15 and {node for pair in measured for node in pair} == set(range(nodes))


@settings(max_examples=40)
@given(nodes=st.integers(3, 24), procs=st.integers(1, 4), share=st.sampled_from([0, 0.1, 0.5, 0.7]), data=st.data())
def test_one_bad_nic_is_named_and_only_it(nodes, procs, share, data):
    bad = data.draw(st.tuples(st.integers(0, nodes - 1), st.integers(0, procs - 1)))
    (suspect,) = Network(nodes, procs, lambda pair, _: share if bad in pair.ends else 1).suspects()
    assert (suspect.node, suspect.devices, suspect.gpus) == (f"n{bad[0]}", [bad[1]], [f"GPU {bad[1]}: of n{bad[0]}"])
    assert (suspect.kind, suspect.check) == ("device" if procs > 1 else "node", "bandwidth" if share else "unreachable")
    assert f"GPU {bad[1]}" in suspect.message


@pytest.mark.parametrize("nodes", [3, 4, 9])
@pytest.mark.parametrize(("share", "check"), [(0.5, "bandwidth"), (0, "unreachable")])
def test_a_bad_link_is_no_bad_node(nodes, share, check):
    (suspect,) = Network(nodes, 2, lambda pair, _: share if pair[:2] == (1, 2) else 1).suspects()
    assert (suspect.kind, suspect.node, suspect.peer, suspect.check) == ("link", "n1", "n2", check)
    assert "cannot tell" not in suspect.message


def test_half_of_the_nodes_may_be_bad():
    named = Network(4, 1, lambda pair, _: 0.5 if pair[:2] != (0, 2) else 1).named()
    assert named == [("node", node, None, [0], "bandwidth") for node in ("n1", "n3")]


def test_a_node_with_two_bad_links_of_three_is_cleared_by_the_third():
    named = Network(4, 1, lambda pair, _: 0.5 if pair[:2] in ((0, 1), (0, 2)) else 1).named()
    assert named == [("link", "n0", peer, [0], "bandwidth") for peer in ("n1", "n2")]


def test_high_latency_is_a_fault():
    network = Network(4, 1, lambda *_: 1, latency=lambda pair: 10 if 3 in pair[:2] else 1)
    assert network.named() == [("node", "n3", None, [0], "latency")]


def test_with_two_nodes_it_finds_the_rail_and_cannot_tell_the_node():
    (suspect,) = Network(2, 8, lambda pair, _: 0.5 if pair.rail == 5 else 1).suspects()
    assert (suspect.kind, suspect.devices) == ("link", [5]) and "cannot tell which" in suspect.message


@pytest.mark.parametrize(
    "speed",
    [
        pytest.param(lambda pair, round: 0.3 if round <= 7 and 2 in pair[:2] else 1, id="slow only in the survey"),
        pytest.param(lambda pair, round: 0.3 if round >= 7 else 1, id="all slow from the last round on"),
        pytest.param(lambda pair, round: 0.5 if pair.rail else 1, id="a rail that is slow by design"),
    ],
)
def test_healthy_hardware_is_not_accused(speed):
    assert Network(8, 2, speed).named() == []


@pytest.mark.parametrize("each", [2, 3, 20])
def test_like_pairs_are_judged_together(each):
    places = ["a/1"] * each + ["a/2"] * each + ["b/3"] * each

    def by_distance(pair, _):
        one, other = places[pair.first], places[pair.second]
        return 1 if one == other else 0.6 if one[0] == other[0] else 0.2

    assert Network(len(places), 1, by_distance, places).named() == []
    assert Network(len(places), 1, by_distance).named() != []
    capped = Network(len(places), 1, lambda pair, _: min(by_distance(pair, _), 0.3 if 1 in pair[:2] else 1), places)
    assert capped.named() == [("node", "n1", None, [0], "bandwidth")]


def test_8000_ranks_take_few_rounds_and_fit_the_log():
    bad = {(node, node % 8) for node in range(0, 1000, 50)}
    network = Network(1000, 8, lambda pair, _: 1 if bad.isdisjoint(pair.ends) else 0.5)
    assert {(each.node_rank, *each.devices) for each in network.suspects()} == bad
    assert network.rounds == 15 + 3
    (row,) = pair_measurements(network.survey, network.places, 8, 2**28)
    assert row[0].details["by_device"][50][2] == pytest.approx(12.5, rel=0.06)
    lines = frame_lines("0" * 8, "r1", Measured(measurements=row).model_dump_json().encode())
    assert sum(map(len, lines)) < 300_000


def test_a_device_is_named_only_if_it_stays_slower_than_its_model():
    def speeds(matmul):
        return {"matmul": (matmul,) * 3, "memory_copy": (1500,) * 3}

    first, later = [700, 400, 400, 700, 700, 300, 300], [700, 400, 700, 700, 700, 300, 300]
    models = ["H100"] * 5 + ["A100"] * 2
    slow = slow_devices(list(map(speeds, first)), models, 0.15, 3, lambda ranks: {r: speeds(later[r]) for r in ranks})
    assert [(each.rank, each.check, each.value, each.expected) for each in slow] == [(1, "matmul", 400, 700)]


def test_ranks_on_one_machine_are_timed_in_turns():
    identities = [Identity("node", "AVX2", None, machine) for machine in "aabab"]
    assert turns({0, 1, 2, 3, 4}, identities) == [{0, 2}, {1, 4}, {3}]
