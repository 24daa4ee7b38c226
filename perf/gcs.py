"""The gcs strategy's writer and reader beside fsspec and Dataflux, on a stand-in that caps each connection's rate.

python -m perf.gcs [--size 1GiB] [--rounds 3] [--rate 20MB] [--only NAME,...]

The ratios say how well each client uses many connections. They are not figures of Google Cloud Storage.
`--only dataflux` needs gcs-torch-dataflux, which imports only beside google-cloud-storage 2.
"""

import argparse
import os
import pickle
import subprocess
import sys
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from perf.compare import alternate, print_figures, ratio
from workload.contract.benchmarks.checkpoint import CheckpointOptions
from workload.contract.options import MIB
from workload.contract.places import open_place
from workload.contract.units import parse_size
from workload.runtime.data import fill_with_random_bits
from workload.runtime.stopwatch import Stopwatch
from workload.storage.gcs import BucketIo
from workload.storage.pipeline import Pipeline
from workload.storage.sharded import METADATA, ShardReader, ShardWriter

FOLDER = "gs://stand-in/checkpoint"
TENSORS = 64


def plugins(place, peers):
    """For each contender, what makes its writer and what makes its reader."""
    defaults = CheckpointOptions()
    transport = BucketIo(defaults.gcs_connections, defaults.gcs_part_mb * MIB, "multipart")
    pipeline = Pipeline(transport, torch.device("cpu"), Stopwatch())
    anonymous = {"token": "anon", "use_listings_cache": False}
    found = {
        "gcs": (
            lambda: ShardWriter(place, pipeline, Stopwatch()),
            lambda: ShardReader(place, pipeline, Stopwatch(), pickle.loads((place / METADATA).read())),
        ),
        "fsspec": (
            lambda: FsspecWriter(FOLDER, sync_files=False, **anonymous),
            lambda: FsspecReader(FOLDER, **anonymous),
        ),
    }
    if "dataflux" in peers:
        from dataflux_pytorch.dataflux_checkpoint import DatafluxCheckpointBuffer
        from dataflux_pytorch.lightning.gcs_filesystem import GCSDistributedReader, GCSDistributedWriter

        # torch 2.13 closes its stream twice, which Dataflux does not survive.
        close = DatafluxCheckpointBuffer.close
        DatafluxCheckpointBuffer.close = lambda buffer: buffer.closed or close(buffer)
        found["dataflux"] = (lambda: GCSDistributedWriter(FOLDER, "none"), lambda: GCSDistributedReader(FOLDER, "none"))
    return {name: found[name] for name in ("gcs", *peers)}


def save_and_load(place, state, writer, reader):
    restored = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    began = time.perf_counter()
    dcp.save(state, storage_writer=writer(), no_dist=True)
    saved = time.perf_counter()
    dcp.load(restored, storage_reader=reader(), no_dist=True)
    loaded = time.perf_counter()
    assert all(torch.equal(restored[name], state[name]) for name in state)
    place.remove()
    size = sum(tensor.nbytes for tensor in state.values())
    return size / (saved - began) / 1e6, size / (loaded - saved) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rate", type=parse_size, default="20MB")
    parser.add_argument("--only", default="fsspec")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    command = [sys.executable, "-m", "tests.gcs_server", "stand-in", str(arguments.rate)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.stdout.readline().strip()
        os.environ.update(NO_GCE_CHECK="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
        place, empty = open_place(FOLDER), torch.empty(arguments.size // TENSORS, dtype=torch.uint8)
        state = {str(number): fill_with_random_bits(empty.clone(), number) for number in range(TENSORS)}
        chosen = plugins(place, arguments.only.split(","))
        # A whole round of the slower ones takes minutes, so a small checkpoint warms them up.
        for pair in chosen.values():
            save_and_load(place, {"0": state["0"]}, *pair)
        runs = {name: lambda pair=pair: save_and_load(place, state, *pair) for name, pair in chosen.items()}
        both = alternate(runs, arguments.rounds, warmup=0)
    for column, verb in enumerate(("save", "load")):
        figures = {name: [run[column] for run in runs] for name, runs in both.items()}
        print(f"\n{verb}")
        print_figures(figures, "MB/s")
        print("gcs over:", ", ".join(f"{name} {ratio(figures, 'gcs', name):.1f}" for name in figures if name != "gcs"))


if __name__ == "__main__":
    main()
