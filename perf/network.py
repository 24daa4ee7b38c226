"""The network benchmarks on the test cluster's rate-limited links: truth, speed, overhead and verdicts.

Usage: python -m perf.network truth|speed|overhead|verdicts [RUNS]
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from perf.on_test_cluster import fresh_namespace
from tests.cluster.link_faults import THROTTLE, WAIT_AT_GATE, dead_link, limited, named
from tests.cluster.user import User
from tests.commands import Commands, find
from tests.testbed import layout, network

# Goodput by a plain socket, from the receiver's clock, once the limiter's burst has been spent.
RECEIVER = """
import socket, time
server = socket.create_server(("", 0))
print(server.getsockname()[1], flush=True)
connection, space = server.accept()[0], bytearray(2**23)
connection.recv_into(space, 0, socket.MSG_WAITALL)
began, total = time.perf_counter(), 0
while count := connection.recv_into(space):
    total += count
print(total / (time.perf_counter() - began) / 1e9)
"""
SENDER = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2]))).sendall(bytes(2**27))"
# Planted before `collectives`: the same calls in a bare loop, in turn with the product's own.
BARE_LOOP = """
import json, statistics, time, torch, torch.distributed as dist
from workload.benchmarks.collectives import Batches, time_batch
count, calls = options.min_size // 4, options.iters
batches = Batches(dist.group.WORLD, 0, count * calls, torch.float32, harness.device)
batch = batches.make("all_reduce", count, calls, True)
tensor = torch.zeros(count)

def bare(work):
    seconds = torch.zeros(4)
    for sample in range(4):
        dist.barrier()
        began = time.perf_counter()
        for call in work:
            call()
        seconds[sample] = (time.perf_counter() - began) / calls
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return statistics.median(seconds[1:].tolist())

ratios = {"one buffer": [], "same buffers": []}
for _ in range(options.factor):
    one = bare([lambda: dist.all_reduce(tensor)] * calls)
    ours = time_batch(batch, 3, "all_reduce", harness).timing().median
    ratios["one buffer"].append(ours / one)
    ratios["same buffers"].append(ours / bare(batch.calls))
for loop, found in ratios.items():
    harness.notice(json.dumps({"bytes": options.min_size, "loop": loop, "ratios": found}))
"""


def truth(user, _):
    first, second = user.cluster.nodes[:2]
    large = {"min_size": "64MiB", "max_size": "64MiB", "num_samples": 3}
    benchmarks = [
        {"name": "collectives", "ops": "all_reduce,all_gather,all_to_all,broadcast,reduce,sendrecv", **large},
        {
            "name": "allreduce",
            "algorithms": "native,hierarchical",
            "num_buckets": 1,
            "bucket_size": 2**24,
            "num_epochs": 3,
        },
        {"name": "links", "check_devices": False},
    ]
    with limited(user.cluster):
        goodput = _goodput(first, second)
        record = _start(user, benchmarks, "--on-nodes", f"{first},{second}", "--procs", 1).wait().record
    print(f"{'plain socket':<32}{goodput:.5f} GB/s")
    for each in record["measurements"]:
        if each["metric"] in ("busbw", "bandwidth"):
            name = f"{each['benchmark']} {next(iter(each['params'].values()))}"
            print(f"{name:<32}{each['value']:.5f} GB/s  {each['value'] / goodput - 1:+.1%}")


def speed(user, runs):
    options = {"algorithms": "native,hierarchical", "num_buckets": 4, "bucket_size": 2**22, "num_epochs": runs}
    with limited(user.cluster):
        record = _start(user, [{"name": "allreduce", **options}], "--nodes", 2, "--procs", 4).wait().record
    for algorithm in ("native", "hierarchical"):
        print(f"{algorithm:<16}{find(record, 'time', algorithm=algorithm)['details']['epoch_seconds']:.3f} s an epoch")
    speedup = find(record, "speedup")
    print(f"speedup {speedup['value']:.3f} ({min(speedup['samples']):.3f} to {max(speedup['samples']):.3f})")


def overhead(user, runs):
    planting = user.planting(BARE_LOOP)
    for name, links, rounds in (
        ("400 Mbit/s", limited(user.cluster), runs),
        ("no limit", contextlib.nullcontext(), 20 * runs),
    ):
        # The planted loop reads its number of rounds from `factor`.
        common = {"name": "collectives", "ops": "barrier", "factor": rounds}
        benchmarks = [common | {"min_size": "1MiB", "iters": 10}, common | {"min_size": "16MiB", "iters": 1}]
        with links:
            record = _start(user, benchmarks, "--nodes", 2, "--procs", 1, *planting).wait().record
        for result in (json.loads(text) for text in record["notices"] if text.startswith("{")):
            low, middle, high = statistics.quantiles(result["ratios"])
            quartiles = f"quartiles {low - 1:+.1%}, {high - 1:+.1%}"
            print(f"{name:<12}{result['bytes'] >> 20:>3} MiB, {result['loop']}: {middle - 1:+.1%} ({quartiles})")


def verdicts(user, runs):
    """Each node is the slow one in turn."""
    cases = [*(("slow node", number % 4) for number in range(runs)), *[("healthy", None)] * runs]
    cases += [("slow process", 2), ("dead link", 1)]
    common = {"name": "links", "size": "2MiB", "pair_timeout": 5}
    benchmarks = [
        common | {"max_rounds": 10 + number, "check_devices": name == "slow process"}
        for number, (name, _) in enumerate(cases)
    ]
    throttle = f"if options.check_devices and harness.rank == 2:{textwrap.indent(THROTTLE, '    ')}"
    gate = user.claim("gate")
    flags = ("--nodes", 4, "--procs", 1, "--storage", "pvc://gate", *user.planting(WAIT_AT_GATE + throttle))
    run = _start(user, benchmarks, *flags).wait_for("Joined")
    nodes = [user.pod(rank)["spec"]["nodeName"] for rank in range(4)]
    for number, (name, rank) in enumerate(cases):
        seen = len(run.stderr)
        with contextlib.ExitStack() as faults:
            faults.enter_context(limited(user.cluster, nodes[rank] if name == "slow node" else None))
            if name == "dead link":
                faults.enter_context(dead_link(nodes[rank], nodes[3]))
            (gate / str(10 + number)).touch()
            run.wait_for(f"Running links ({number + 2} of") if number + 1 < len(cases) else run.wait(3)
        said = [line.partition("SUSPECT: ")[2] for line in run.stderr[seen:].splitlines() if "SUSPECT" in line]
        print(f"{name:<14}{'' if rank is None else nodes[rank]:<8}{' | '.join(said) or 'no suspect'}", flush=True)
    print(*named(run.record), sep="\n")


def _start(user, benchmarks, *flags):
    (spec := user.commands.folder / "spec.json").write_text(json.dumps({"benchmarks": benchmarks}))
    return user.start("-f", spec, *flags)


def _goodput(sender, receiver):
    command = [*network.inside(receiver), sys.executable, "-c", RECEIVER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as receiving:
        address = layout.node_address(receiver), receiving.stdout.readline().strip()
        subprocess.run([*network.inside(sender), sys.executable, "-c", SENDER, *address], check=True)
        return float(receiving.stdout.readline())


def main(part, runs=10):
    with (
        fresh_namespace() as (cluster, namespace, _),
        tempfile.TemporaryDirectory() as folder,
        Commands(Path(folder)) as commands,
        User(cluster, namespace, commands) as user,
    ):
        {each.__name__: each for each in (truth, speed, overhead, verdicts)}[part](user, int(runs))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
