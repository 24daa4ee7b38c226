"""One tensor a rank: saved until durable, then loaded cold."""

from pathlib import Path
from typing import IO, cast

import torch

from workload.benchmarks import storage_results
from workload.contract.benchmarks.tensor_io import TensorIoOptions
from workload.contract.options import MIB
from workload.contract.record import Params
from workload.runtime.data import check_equal, fill_with_random_bits
from workload.runtime.harness import Harness
from workload.storage.direct import DirectBuffer, DirectReader, DirectWriter, why_no_direct_io
from workload.storage.files import evict, sync


def run(options: TensorIoOptions, harness: Harness) -> None:
    tensor = torch.empty(options.size, dtype=torch.uint8, device=harness.device)
    folder = harness.workplace.node_folder
    for writer in options.writers:
        params: Params = {"writer": writer, "bytes": options.size}
        buffer = None
        if writer == "direct":
            if reason := next(filter(None, harness.gather(why_no_direct_io(folder, f"trial-{harness.rank}"))), None):
                harness.absent(["save_time", "load_time"], params, reason)
                continue
            buffer = DirectBuffer(min(options.io_buffer_mb * MIB, options.size))
        path = folder / f"{writer}-{harness.rank}.pt"
        saving, loading, why_not_cold = harness.clock(), harness.clock(), []
        for sample in saving.rounds(options.num_samples):
            fill_with_random_bits(tensor, harness.seed_for("tensor", writer, sample, harness.rank))
            with saving:
                _save(tensor, path, buffer)
            why_not_cold.append(evict([path]))
            with loading:
                loaded = _load(path, buffer, harness.device)
            check_equal(loaded, tensor, f"The tensor read from {path}")
            stored = path.stat().st_size
            del loaded
            path.unlink()
        harness.report(
            *storage_results.saves(harness, params, saving.timing(), stored),
            *storage_results.loads(harness, params, loading.timing(), stored, why_not_cold),
        )


def _save(tensor: torch.Tensor, path: Path, buffer: DirectBuffer | None) -> None:
    if buffer is None:
        torch.save(tensor, path)
    else:
        with DirectWriter(path, buffer) as file:
            torch.save(tensor, cast(IO[bytes], file))
    sync(path, path.parent)


def _load(path: Path, buffer: DirectBuffer | None, device: torch.device) -> torch.Tensor:
    with path.open("rb") if buffer is None else DirectReader(path, buffer) as file:
        tensor: torch.Tensor = torch.load(cast(IO[bytes], file), map_location=device, weights_only=True)
    return tensor
