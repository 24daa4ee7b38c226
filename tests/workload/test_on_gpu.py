"""Every benchmark on CUDA, for correctness only. `make test-gpu` runs these."""

import pytest

from tests.commands import free_port
from workload.contract.benchmarks import BENCHMARKS, DEFAULT_SUITE

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def test_the_default_suite_with_its_gpu_defaults(commands):
    record = commands.start("workload", "--json", env={"CUDA_VISIBLE_DEVICES": None}).wait(timeout=850).record
    assert (record["environment"]["device"], record["environment"]["backend"]) == ("cuda", "nccl")
    assert record["environment"]["driver"] and record["environment"]["nccl_transport"]
    assert {each["benchmark"] for each in record["measurements"]} == set(DEFAULT_SUITE)


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_benchmark_on_nccl_ranks_that_share_one_gpu(commands, ranks):
    """NCCL takes ranks with different host ids for different machines. The CPU's defaults keep the work small."""
    sizes = [
        f"--set={name}.{option}={','.join(map(str, default)) if isinstance(default, list) else default}"
        for name, options in BENCHMARKS.items()
        for option in options.gpu_defaults()
        if (default := options.model_fields[option].default) is not None
    ]
    shared = {
        "COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}",
        "NUM_NODES": ranks,
        "CUDA_VISIBLE_DEVICES": 0,
        "NCCL_SOCKET_IFNAME": "lo",
    }
    own = [{"NODE_RANK": rank, "NCCL_HOSTID": f"host-{rank}"} for rank in range(ranks)]
    leader, *_ = (commands.start("workload", *BENCHMARKS, *sizes, "--json", env=shared | each) for each in own)
    leader.popen.wait(850)
    assert [each["failure"] for each in leader.record["benchmarks"]] == [None] * len(BENCHMARKS)
    assert leader.record["environment"]["nccl_transport"] == "Socket"
