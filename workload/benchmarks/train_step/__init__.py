"""Where a training step's time goes, and how fast steps follow each other when nothing watches them."""

import contextlib
import math
import statistics

import torch

# An optimizer imports it when first made, which would count as its set-up time.
import torch._dynamo
from torch.distributed.tensor import DTensor

from workload.benchmarks.train_step import trace
from workload.benchmarks.train_step.built_in import built_in_profile
from workload.benchmarks.train_step.inputs import NodeInputs
from workload.benchmarks.train_step.parts import timing_submodules
from workload.benchmarks.train_step.results import Results
from workload.benchmarks.train_step.setup import Setup, set_up
from workload.benchmarks.train_step.training import Trainer, check_finite
from workload.benchmarks.train_step.user_code import UserCode
from workload.contract.benchmarks.train_step import TrainStepOptions
from workload.contract.record import RunError
from workload.runtime.clock import Timing
from workload.runtime.harness import Harness
from workload.runtime.phase_clock import PhaseClock, StageClock

_MOST_WINDOWS = 5


def run(options: TrainStepOptions, harness: Harness) -> None:
    stages, trace_place = StageClock(harness), trace.checked_place(options, harness)
    with contextlib.ExitStack() as stack:
        inputs = stack.enter_context(NodeInputs(harness))
        if options.config or options.weights:
            with stages.stage("fetch"):
                inputs.fetch(options)
        if options.config:
            code = UserCode.find(options, inputs.shipped_config)
            stack.enter_context(code.showing_the_users_line())
            with stages.stage("config"):
                profile = code.profile(inputs.data)
            weights = inputs.weights or code.weights_beside_config
        else:
            profile, weights = built_in_profile(options, harness.seed_for("dataset", harness.rank)), inputs.weights
        setup = set_up(profile, weights, options, harness, stages)
        _measure(setup, options, harness, stages, trace_place)


def _measure(
    setup: Setup, options: TrainStepOptions, harness: Harness, stages: StageClock, trace_place: str | None
) -> None:
    trainer, results = setup.trainer, Results(setup, options, harness)
    if harness.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    clock, losses = PhaseClock(harness, options.warmup_steps), []
    with timing_submodules(setup.module, options.submodules, clock):
        for _ in range(options.warmup_steps + options.num_steps):
            with clock.step():
                loss = trainer.step(clock.end_phase, clock.add_part)
            losses += check_finite([loss], trainer.number)
    step_time = _free_running(trainer, options, harness)
    memory = results.peak_memory()
    if setup.parallel:
        _check_replicas(setup, options, harness)
    results.report_phases(clock.timings(), losses)
    results.report_throughput(step_time, memory)
    results.report_setup(stages.timings() | {"first_step": clock.first_step()})
    recorded = trace.record(trainer, harness) if trace_place else None
    if setup.parallel:
        # Last, because it leaves the weights wrong.
        with setup.parallel.without_communication():
            results.report_communication(step_time, *_alone(trainer, options, harness))
    if recorded and trace_place:
        trace.deliver(recorded, trace_place, harness)


def _windows(options: TrainStepOptions) -> tuple[int, int]:
    """How many samples, and how many steps in each."""
    windows = min(_MOST_WINDOWS, options.num_steps)
    return windows, math.ceil(options.num_steps / windows)


def _free_running(trainer: Trainer, options: TrainStepOptions, harness: Harness) -> Timing:
    windows, steps = _windows(options)
    clock = harness.clock(warmup=1, operations=steps)
    for _ in clock.rounds(windows):
        with clock:
            losses = [trainer.step() for _ in range(steps)]
        check_finite(losses, trainer.number)
    return clock.timing()


def _alone(trainer: Trainer, options: TrainStepOptions, harness: Harness) -> tuple[Timing, list[float]]:
    """A step's time when no rank waits for another: of the slowest rank, and each rank's median."""
    (windows, steps), stages = _windows(options), StageClock(harness)
    for _ in range(1 + windows):
        with stages.stage("alone"):
            for _ in range(steps):
                trainer.step()
    by_rank = [[seconds / steps for seconds in own[1:]] for own in stages.by_rank("alone")]
    slowest = [max(window) for window in zip(*by_rank, strict=True)]
    return Timing(slowest, {"warmup": 1, "operations_per_sample": steps}), list(map(statistics.median, by_rank))


def _check_replicas(setup: Setup, options: TrainStepOptions, harness: Harness) -> None:
    whole = (each for each in setup.module.parameters() if each.requires_grad and not isinstance(each, DTensor))
    # A sum of the bits is exact in any order, and a NaN equals itself in it.
    pieces = (piece for each in whole for piece in each.detach().reshape(-1).view(torch.uint8).split(2**22))
    sums = harness.gather([int(piece.sum()) for piece in pieces])
    if apart := [rank for rank, own in enumerate(sums) if own != sums[0]]:
        message = f"After the same steps, rank {apart[0]}'s weights differ from rank 0's."
        if not options.config:
            raise RunError("WrongResult", message, "Suspect that rank's device, or the network.", rank=apart[0])
        harness.notice(f"train-step: {message} Unless your model changes them itself, suspect that rank's device.")
