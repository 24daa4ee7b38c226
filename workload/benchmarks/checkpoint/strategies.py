"""The ways of saving and loading a trainer's checkpoint."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Trainer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from workload.runtime.harness import Harness
from workload.storage.files import sync


class Strategy(Protocol):
    name: str
    # True on one rank for each copy of the folder: it counts and removes the files.
    owns_folder: bool
    why_no_load: str | None

    def folder(self, number: int) -> Path: ...

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class NodeLocal:
    """Each node's folder holds all that its ranks read, so a load needs no shared storage."""

    name = "node-local"
    why_no_load: str | None = None

    def __init__(self, trainer: Trainer, harness: Harness) -> None:
        self._trainer, self._harness, self.owns_folder = trainer, harness, harness.local_rank == 0
        warnings.filterwarnings("ignore", "torch.distributed is disabled")

    def folder(self, number: int) -> Path:
        return self._harness.workplace.node_folder / f"{self.name}-{number}"

    def save(self, folder: Path) -> None:
        own = self._own(folder)
        dcp.save(self._state(), checkpoint_id=own, no_dist=True)
        torch.save(
            {"global_step": self._trainer.global_step, "loops": self._trainer.fit_loop.state_dict()}, own / "meta.pt"
        )
        sync(own / "meta.pt", own, folder, folder.parent)

    def load(self, folder: Path) -> None:
        own, state = self._own(folder), self._state()
        dcp.load(state, checkpoint_id=own, no_dist=True)
        module, optimizer = self._trainer.lightning_module, self._trainer.optimizers[0]
        set_state_dict(module, optimizer, model_state_dict=state["state_dict"], optim_state_dict=state["optimizer_0"])
        self._trainer.fit_loop.load_state_dict(torch.load(own / "meta.pt", weights_only=True)["loops"])

    def _own(self, folder: Path) -> Path:
        return folder / f"rank-{self._harness.rank}"

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._trainer.lightning_module, self._trainer.optimizers[0])
        return {"state_dict": model, "optimizer_0": optimizer}


class StockLightning:
    name = "lightning"

    def __init__(self, trainer: Trainer, harness: Harness) -> None:
        self._trainer, self._harness = trainer, harness
        nodes_seen = harness.gather(sum(1 for _ in harness.workplace.folder.glob("node-*")))
        is_shared = min(nodes_seen) == harness.num_nodes
        self.owns_folder = harness.rank == 0 if is_shared else harness.local_rank == 0
        self.why_no_load = (
            None
            if is_shared
            else "the nodes do not share this storage, and stock Lightning loads only from one that they do"
        )

    def folder(self, number: int) -> Path:
        return self._harness.workplace.folder / f"{self.name}-{number}"

    def save(self, folder: Path) -> None:
        self._trainer.save_checkpoint(folder)
        # Lightning syncs the shards, but neither its own file nor the folder.
        if self.owns_folder:
            sync(*folder.glob("meta.pt"), folder, folder.parent)

    def load(self, folder: Path) -> None:
        self._trainer.strategy.load_checkpoint(folder, weights_only=True)


STRATEGIES: dict[str, Callable[[Trainer, Harness], Strategy]] = {"node-local": NodeLocal, "lightning": StockLightning}
