import itertools

import pytest

from orchestrator.acceptance.nodes import judge_nodes
from orchestrator.acceptance.pass_mark import SIZES, Trial, machine_of, pair_spec, trial_of, try_nodes, why_no_mark
from orchestrator.acceptance.thresholds import check_thresholds
from orchestrator.campaign import judged
from orchestrator.kubernetes.plan import make_plan
from orchestrator.kubernetes.survey import Survey
from orchestrator.outcome import Outcome
from orchestrator.results.store import Store
from orchestrator.spec import build_spec
from workload.contract.errors import UsageError
from workload.contract.record import BenchmarkOutcome, Failure, Measurement, Suspect, new_record

NODES = ["a", "b", "c", "d"]


def measured(benchmark, metric, value, params=None, **details):
    figure = {"unit": "GB/s", "better": "higher", "value": value, "samples": [value], "details": details}
    return Measurement(benchmark=benchmark, metric=metric, params=params or {}, **figure)


def run(inside=((400,) * 4,) * 3, thresholds=(), **environment):
    """A made-up record of `launch accept` on four A3 Mega nodes."""
    spec = build_spec(benchmarks=["accept"], flags={"nodes": 4, "gpus": 8, "thresholds": list(thresholds)})
    hardware = {"device": "cuda", "procs_per_node": 8, "gpus_requested": 8, "machine": "a3-mega"}
    nodes = {"nodes": [{"name": name} for name in NODES], "fast_network": "TCPXO"}
    record = new_record(spec.for_record(), hardware | nodes | environment)
    record.status = "succeeded"
    record.benchmarks = [BenchmarkOutcome(name=each.name, status="succeeded", seconds=1) for each in spec.benchmarks]
    for size, rates in zip(SIZES, inside, strict=True):
        params = {"op": "all_reduce", "bytes": size}
        record.measurements.append(measured("collectives", "busbw", min(rates), params, by_node=list(rates)))
    record.measurements.append(measured("links", "matmul", 700, by_device=[[700, 700], [700, 610], [700], [700]]))
    return record


def results(record, mark="none is published", trials=None):
    acceptance = judge_nodes(record, check_thresholds(record), mark, trials or {})
    assert acceptance.accepted == all(node.result == "pass" for node in acceptance.nodes)
    return {node.name: node.result for node in acceptance.nodes if node.result != "pass"}


def test_accept_is_links_and_collectives_inside_nodes_with_the_users_options():
    spec = build_spec(benchmarks=["accept"], assignments=["collectives.ops=all_reduce", "links.retests=5"])
    links, collectives = spec.benchmarks
    assert (spec.accept, links.retests, collectives.ops, collectives.scope) == (True, 5, ["all_reduce"], "within-nodes")


def test_a_node_fails_when_it_lags_at_every_size_and_not_for_one_stall():
    assert results(run()) == {}
    assert results(run([(400, 400, 300, 400)] * 3)) == {"c": "fail"}
    assert results(run([(400,) * 4, (400,) * 4, (400, 400, 30, 400)])) == {}


def test_both_ends_of_a_bad_link_fail_and_so_does_a_node_that_could_not_take_part():
    record = run(left_out_nodes={"e": "with 7 GPUs", "f": "cordoned"})
    link = {"kind": "link", "node": "a", "node_rank": 0, "peer": "d", "peer_node_rank": 3}
    record.suspects = [Suspect(benchmark="links", check="bandwidth", message="Slow.", **link)]
    assert results(record) == {"a": "fail", "d": "fail", "e": "fail", "f": "not tested"}


def test_no_node_passes_a_check_that_did_not_end():
    record = run()
    record.status = record.benchmarks[1].status = "failed"
    record.failure = Failure(reason="NodeLost", message="Gone.", node_rank=1)
    assert results(record) == dict.fromkeys(NODES, "not tested") | {"b": "fail"}
    assert results(run(), mark=150) == dict.fromkeys(NODES, "not tested")


@pytest.mark.parametrize(
    ("environment", "why"),
    [
        ({}, None),
        ({"device": "cpu"}, "it is for GPUs, and this run used none"),
        ({"procs_per_node": 4}, "it is for all 8 GPUs of a node"),
        ({"fast_network": None}, "it is for TCPXO, which this run did without"),
        ({"nodes": [{"name": "a"}]}, "it is for two nodes"),
        ({"machine": "l4"}, "none is published for l4"),
    ],
)
def test_the_pass_mark_holds_only_under_its_own_conditions(environment, why):
    record = run(**environment)
    assert why_no_mark(record, machine_of(record, build_spec())) == why


def test_a_pair_runs_all_gather_from_2_to_8_gib_on_the_fast_network_and_is_judged_by_the_mean():
    record = run()
    plan = make_plan(pair_spec(build_spec(benchmarks=["accept"], flags={"nodes": "all"}), record, ("b", "d")), Survey())
    assert (plan.placing.wishes.only, plan.spec.gpus, plan.handover.needs_fast_network) == (["b", "d"], 8, True)
    sizes = {"min_size": 2**31, "max_size": 2**33, "factor": 2}
    assert plan.handover.work["benchmarks"] == [{"name": "collectives", "ops": ["all_gather"], **sizes}]
    assert trial_of(("b", "d"), run([(100,), (110,), (180,)])).busbw == 130
    del record.measurements[2]
    assert trial_of(("b", "d"), record).busbw is None


@pytest.mark.parametrize("count", [3, 4, 5, 8])
def test_a_slow_node_fails_the_pass_mark_and_its_first_partner_does_not(count):
    nodes = list("abcdefgh"[:count])
    for slow in ["", *nodes, *(["ad"] if count > 3 else [])]:

        def run_pairs(pairs, slow=slow):
            assert len(set(itertools.chain(*pairs))) == 2 * len(pairs), "pairs that run together share no node"
            return [Trial(pair, "run", 90 if set(pair) & set(slow) else 188) for pair in pairs]

        trials = try_nodes(nodes, 150, run_pairs)
        assert set(trials) == set(nodes)
        assert {node for node, trial in trials.items() if not trial.reaches(150)} == set(slow)


def test_a_threshold_names_the_node_that_misses_it_and_is_missed_when_nothing_answers_it():
    assert results(run(thresholds=[{"benchmark": "links", "metric": "matmul", "min": 650}])) == {"b": "fail"}
    thresholds = [
        {"benchmark": "collectives", "metric": "busbw", "params": {"bytes": "8GiB"}, "min": 400},
        {"benchmark": "collectives", "metric": "busbw", "params": {"bytes": "2GiB"}, "max": 399},
        {"benchmark": "collectives", "metric": "bus_bw", "min": 1},
        {"benchmark": "collectives", "metric": "busbw", "min": 1e6, "nodes": 2},
        {"benchmark": "checkpoint", "metric": "save_time", "max": 1},
    ]
    found = check_thresholds(run(thresholds=thresholds))
    assert [each.met for each in found] == [True, False, False]
    assert "was not measured. Did you mean busbw?" in found[2].message


def test_a_threshold_that_cannot_work_is_refused():
    with pytest.raises(UsageError, match=r"(?s)has no limit.*Did you mean links"):
        build_spec(flags={"thresholds": [{"benchmark": "links", "metric": "m"}, {"benchmark": "link", "metric": "m"}]})


def test_check_makes_a_regression_exit_3(tmp_path):
    store = Store(str(tmp_path))
    for night in range(20):
        record = run([(400 + night % 3,) * 4] * 3)
        store.save(Outcome(record.model_copy(update={"run_id": f"202001{night + 1:02}-020000-000000"})))
    slow = run([(200,) * 4] * 3)
    assert [judged(*case).exit_code for case in ((run(), store, True), (slow, store, True), (slow, store, False))] == [
        0,
        3,
        0,
    ]
