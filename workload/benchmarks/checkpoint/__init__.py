"""A sharded Lightning transformer: one training step, then timed saves and loads."""

import shutil

from workload.benchmarks import storage_results
from workload.benchmarks.checkpoint.model import train_one_step
from workload.benchmarks.checkpoint.state import TrainingState
from workload.benchmarks.checkpoint.strategies import STRATEGIES, Strategy
from workload.contract.benchmarks.checkpoint import CheckpointOptions
from workload.contract.record import Params
from workload.runtime.harness import Harness
from workload.storage.files import evict


def run(options: CheckpointOptions, harness: Harness) -> None:
    harness.progress(f"training one step of {options.parameters / 1e6:.1f} M parameters")
    trainer = train_one_step(options, harness)
    state = TrainingState(trainer)
    for name in options.strategies:
        params: Params = {"strategy": name, "parameters": options.parameters, "optimizer": options.optimizer}
        _measure(STRATEGIES[name](trainer, harness), state, params, options, harness)


def _measure(
    strategy: Strategy, state: TrainingState, params: Params, options: CheckpointOptions, harness: Harness
) -> None:
    # A step leaves most of the optimizer's state zero, which would compress.
    state.scramble(harness.seed_for("saved", strategy.name, harness.rank))
    saved = state.digests()
    saving, folder = harness.clock(), strategy.folder(0)
    for number in saving.rounds(options.num_save_calls):
        # Only one checkpoint is kept at a time, so the disk needs room for one.
        if number and strategy.owns_folder:
            shutil.rmtree(folder)
        folder = strategy.folder(number)
        with saving:
            strategy.save(folder)
    files = sorted(path for path in folder.rglob("*") if path.is_file()) if harness.local_rank == 0 else []
    stored = sum(path.stat().st_size for path in files) if strategy.owns_folder else 0
    harness.report(*storage_results.saves(harness, params, saving.timing(), stored))
    if strategy.why_no_load:
        harness.absent(["load_time", "load_throughput"], params, strategy.why_no_load)
    else:
        loading, why_not_cold = harness.clock(), []
        for number in loading.rounds(options.num_load_calls):
            state.scramble(harness.seed_for("before a load", number, harness.rank))
            why_not_cold.append(evict(files))
            with loading:
                strategy.load(folder)
            state.check(saved, folder)
        harness.report(*storage_results.loads(harness, params, loading.timing(), stored, why_not_cold))
    if strategy.owns_folder:
        shutil.rmtree(folder)
