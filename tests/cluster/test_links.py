"""The verdicts of `links` on real, rate-limited links. One launch runs it once for each fault."""

import json

import pytest

from tests.cluster.link_faults import WAIT_AT_GATE, dead_link, limited, named

HEALTHY, SLOW_NODE, DEAD_LINK = 11, 12, 13


@pytest.mark.disruptive
def test_links_names_the_slow_node_the_dead_link_and_nothing_else(user, cluster):
    gate, spec = user.claim("gate"), user.commands.folder / "spec.json"
    common = {"name": "links", "size": "2MiB", "num_samples": 2, "retests": 2, "check_devices": False}
    own = {HEALTHY: {}, SLOW_NODE: {}, DEAD_LINK: {"pair_timeout": 3}}
    spec.write_text(json.dumps({"benchmarks": [common | more | {"max_rounds": key} for key, more in own.items()]}))
    run = user.start("-f", spec, "--nodes", 4, "--procs", 1, "--storage", "pvc://gate", *user.planting(WAIT_AT_GATE))
    run.wait_for("Joined")
    nodes = [user.pod(rank)["spec"]["nodeName"] for rank in range(4)]

    with limited(cluster):
        (gate / str(HEALTHY)).touch()
        assert "SUSPECT" not in run.wait_for("Running links (2 of 3)").stderr
    with limited(cluster, slow_node=nodes[2]):
        (gate / str(SLOW_NODE)).touch()
        run.wait_for("Running links (3 of 3)")
    with limited(cluster), dead_link(nodes[1], nodes[3]):
        (gate / str(DEAD_LINK)).touch()
        record = run.wait(exit_code=3).record

    assert record["status"] == "succeeded"
    assert named(record) == [("node", nodes[2], None, [0]), ("link", nodes[1], nodes[3], [0])]
    assert [each["check"] for each in record["suspects"]] == ["bandwidth", "unreachable"]
    assert f"--exclude-nodes {nodes[2]}" in user.commands.orchestrator("show", "latest").stdout
    user.wait_until_clean()
