"""DDP and FSDP, and the same step with their communication taken out."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from workload.runtime.harness import Harness


class Parallel(Protocol):
    details: dict[str, Any]

    def without_communication(self) -> contextlib.AbstractContextManager[None]: ...


class Replicated:
    def __init__(self, model: nn.Module, has_unused_parameters: bool) -> None:
        self.model = DistributedDataParallel(model, find_unused_parameters=has_unused_parameters)
        self.details: dict[str, Any] = {"find_unused_parameters": has_unused_parameters}

    def without_communication(self) -> contextlib.AbstractContextManager[None]:
        return self.model.no_sync()


class Sharded:
    """Shards the model in place: each member of its lists of modules apart, then the rest."""

    def __init__(self, model: nn.Module, half: torch.dtype | None, harness: Harness) -> None:
        # Batch norm refuses half-precision weights beside its float32 statistics.
        half = None if any(buffer.is_floating_point() for buffer in model.buffers()) else half
        policy = MixedPrecisionPolicy(half, reduce_dtype=half and torch.float32, cast_forward_inputs=False)
        mesh, self._units = init_device_mesh(harness.device.type, (harness.world_size,)), [*_blocks(model), model]
        for unit in self._units:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        self.details: dict[str, Any] = {"fsdp_units": len(self._units), "gathered_as": str(half or "stored")}

    @contextlib.contextmanager
    def without_communication(self) -> Iterator[None]:
        """For good: the model is of no use afterwards."""
        stand_in: Any = _LocalCopy()
        for unit in self._units:
            assert isinstance(unit, FSDPModule)
            unit.set_custom_all_gather(stand_in)
            unit.set_custom_reduce_scatter(stand_in)
        yield


class _LocalCopy:
    """Fills a collective's output from this rank's own input, so that the step works on ordinary numbers."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        if output_tensor.numel() > input_tensor.numel():
            # All-gather's input is a slice of its output.
            output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.clone())
        else:
            output_tensor.copy_(input_tensor[: output_tensor.numel()])


def _blocks(module: nn.Module) -> list[nn.Module]:
    found = []
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        found += [child] if is_block and any(True for _ in child.parameters()) else _blocks(child)
    return list(dict.fromkeys(found))
