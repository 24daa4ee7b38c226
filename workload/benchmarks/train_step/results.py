"""Turns a training run's timings into measurements."""

import resource
import statistics
import sys
from pathlib import Path
from typing import Any, Literal

import torch

from workload.benchmarks.train_step.setup import Setup
from workload.contract.benchmarks.train_step import TrainStepOptions
from workload.contract.record import Measurement, Params
from workload.contract.redaction import HIDDEN, looks_secret
from workload.runtime.clock import Timing
from workload.runtime.harness import Harness

_STRAGGLER_RATIO = 1.2


class Results:
    def __init__(self, setup: Setup, options: TrainStepOptions, harness: Harness) -> None:
        self._setup, self._options, self._harness = setup, options, harness
        self._params = _identity(setup, options, harness)

    def report_phases(self, timings: dict[str, Timing], losses: list[float]) -> None:
        setup, harness = self._setup, self._harness
        details = setup.details | (setup.parallel.details if setup.parallel else {})
        details |= {
            "parameters": sum(each.numel() for each in setup.module.parameters()),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "seeds": sorted({harness.spec.seed_of(rank) for rank in range(harness.world_size)}),
            "first_loss": losses[0],
            "last_loss": losses[-1],
        }
        harness.report(
            *(
                harness.time("time", {"phase": phase} | self._params, timing, **(details if phase == "total" else {}))
                for phase, timing in timings.items()
            )
        )
        for name in self._options.submodules:
            if f"forward/{name}" not in timings:
                harness.absent(["time"], {"phase": f"forward/{name}"} | self._params, "the model never called it")

    def report_throughput(self, step_time: Timing, memory: Measurement) -> None:
        setup, harness = self._setup, self._harness
        samples = setup.batch_size * harness.world_size
        found = [
            harness.time("step_time", self._params, step_time),
            self._rate("samples_per_second", "samples/s", step_time, samples),
        ]
        if setup.tokens_per_sample:
            found.append(self._rate("tokens_per_second", "tokens/s", step_time, samples * setup.tokens_per_sample))
        if setup.peak_tflops and setup.flops_per_sample:
            at_peak = setup.batch_size * setup.flops_per_sample / (setup.peak_tflops * 1e12)
            known = {"flops_per_sample": setup.flops_per_sample, "peak_tflops": setup.peak_tflops}
            found.append(self._rate("mfu", "%", step_time, 100 * at_peak, **known))
        elif setup.peak_tflops:
            harness.absent(["mfu"], self._params, "torch counts no FLOPs in this model; give it flops_per_sample")
        else:
            harness.absent(["mfu"], self._params, "the device's peak is not known; peak_tflops gives it")
        harness.report(*found, memory)

    def report_setup(self, timings: dict[str, Timing]) -> None:
        time = self._harness.time
        self._harness.report(*(time("setup_time", {"stage": key} | self._params, timings[key]) for key in timings))

    def report_communication(self, together: Timing, alone: Timing, by_rank: list[float]) -> None:
        harness, rank = self._harness, by_rank.index(max(by_rank))
        ratio = by_rank[rank] / statistics.median_low(by_rank)
        found = [harness.time("compute_time", self._params, alone)]
        if together.median > alone.median:
            added = [seconds - alone.median for seconds in together.samples]
            found.append(harness.time("communication_time", self._params, Timing(added, {})))
        else:
            harness.absent(["communication_time"], self._params, "it adds less than the steps' times vary")
        ranks = {"slowest_rank": rank, "node_rank": rank // harness.procs, "seconds_by_rank": by_rank}
        harness.report(*found, self._measurement("slowest_rank_ratio", "x", "lower", ratio, [ratio], ranks))
        if ratio >= _STRAGGLER_RATIO:
            harness.notice(
                f"train-step: on its own, rank {rank} (node {rank // harness.procs}) takes {ratio:.2f} times as long "
                "for a step as the median rank."
            )

    def peak_memory(self) -> Measurement:
        details: dict[str, Any] = {"of": "the process"}
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if self._harness.device.type == "cuda":
            reserved = max(self._harness.gather(torch.cuda.max_memory_reserved()))
            own, details = torch.cuda.max_memory_allocated(), {"of": "the GPU's tensors", "reserved": reserved}
        most = max(self._harness.gather(own))
        return self._measurement("peak_memory", "B", "lower", most, [most], details)

    def _rate(self, metric: str, unit: str, timing: Timing, amount: float, **details: Any) -> Measurement:
        samples = [amount / seconds for seconds in timing.samples]
        return self._measurement(metric, unit, "higher", amount / timing.median, samples, details)

    def _measurement(
        self,
        metric: str,
        unit: str,
        better: Literal["lower", "higher"],
        value: float,
        samples: list[float],
        details: dict[str, Any],
    ) -> Measurement:
        named = {"benchmark": self._harness.benchmark, "metric": metric, "params": self._params}
        return Measurement(**named, unit=unit, better=better, value=value, samples=samples, details=details)


def _identity(setup: Setup, options: TrainStepOptions, harness: Harness) -> Params:
    """What makes two runs' times comparable. A switch that is off is left out."""
    if options.config:
        arguments = sorted(options.profile_args.items())
        listed = ",".join(f"{key}={HIDDEN if looks_secret(key) else value}" for key, value in arguments)
        model = f"{Path(options.config).name}:{options.profile}" + (f"({listed})" if listed else "")
    elif options.model == "transformer":
        model = f"transformer-L{options.num_layers}-W{options.width}-S{options.sequence_length}-V{options.vocabulary}"
    else:
        model = f"autoencoder-W{options.width}-{options.image_size}px"
    params: Params = {
        "model": model,
        "batch_size": setup.batch_size,
        "precision": options.precision,
        "parallel": options.parallel if setup.parallel else False,
        "num_workers": options.num_workers,
        "compile": options.compile,
        "scripting": options.scripting,
        "deterministic": harness.spec.deterministic,
    }
    return {key: value for key, value in params.items() if value}
