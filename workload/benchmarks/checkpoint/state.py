"""This rank's share of the model and the optimizer, and the check that a load restores it."""

import hashlib
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from workload.benchmarks.checkpoint.model import local_part
from workload.contract.record import RunError
from workload.runtime.data import as_bytes, fill_with_random_bits


class TrainingState:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._count = trainer, 1

    def tensors(self) -> dict[str, torch.Tensor]:
        """Looked up afresh, because a load may put new tensors in the optimizer."""
        found, optimizer = {}, self._trainer.optimizers[0]
        for name, parameter in self._trainer.lightning_module.named_parameters():
            found[name] = local_part(parameter.detach())
            found |= {f"{name} ({key})": local_part(value) for key, value in optimizer.state.get(parameter, {}).items()}
        return found

    def scramble(self, seed: int) -> None:
        for number, tensor in enumerate(self.tensors().values()):
            # A step counter is the same on every rank, and is stored once.
            if tensor.dim() == 0:
                tensor.fill_(self._count)
            elif tensor.numel():
                fill_with_random_bits(tensor, seed + number)
        self._count += 1

    def digests(self) -> dict[str, bytes]:
        tensors = ((name, tensor) for name, tensor in self.tensors().items() if tensor.numel())
        return {name: hashlib.sha256(as_bytes(tensor).cpu().numpy().data).digest() for name, tensor in tensors}

    def check(self, saved: dict[str, bytes], folder: Path) -> None:
        loaded = self.digests()
        if wrong := [name for name in saved if loaded.get(name) != saved[name]]:
            raise RunError(
                "WrongResult",
                f"{len(wrong)} of {len(saved)} tensors loaded from {folder} differ from what was saved, "
                f"such as {wrong[0]}.",
                "No time is reported for wrong data. Suspect the storage, or this node's memory.",
            )
