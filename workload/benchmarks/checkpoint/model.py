"""The transformer, and the Lightning trainer that shards it over the ranks that the supervisor started."""

import logging
import os
import warnings
from collections.abc import Iterator

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from workload.contract.benchmarks.checkpoint import VOCABULARY, CheckpointOptions
from workload.contract.record import RunError
from workload.runtime.harness import Harness

_SEQUENCE = 35


class Transformer(LightningModule):
    def __init__(self, options: CheckpointOptions) -> None:
        super().__init__()
        self._optimizer, width, layers = options.optimizer, options.width, options.num_layers
        # No rank ever holds the whole model: Lightning gives each shard its memory after sharding.
        with torch.device("meta"):
            self.embedding = nn.Embedding(VOCABULARY, width)
            self.body = nn.Transformer(width, width // 16, layers, layers, 4 * width, batch_first=True)
            self.head = nn.Linear(width, VOCABULARY)

    def configure_model(self) -> None:
        assert self.device_mesh is not None
        mesh = self.device_mesh["data_parallel"]
        for module in (*self.body.encoder.layers, *self.body.decoder.layers, self.embedding, self.head, self.body):
            fully_shard(module, mesh=mesh)

    def on_fit_start(self) -> None:
        for parameter in self.parameters():
            local_part(parameter).detach().normal_(std=0.02)

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        embedded = self.embedding(tokens[:, :-1])
        loss = nn.functional.cross_entropy(self.head(self.body(embedded, embedded))[0], tokens[0, 1:])
        if not loss.isfinite():
            raise RunError("WrongResult", f"The training step's loss is {loss.item()}.", "Suspect this rank's device.")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return (torch.optim.AdamW if self._optimizer == "adamw" else torch.optim.SGD)(self.parameters(), lr=1e-3)


class _SupervisedRanks(TorchElasticEnvironment):
    """The ranks exist already and have torchrun's variables, so Lightning starts none."""

    def node_rank(self) -> int:
        return int(os.environ["NODE_RANK"])


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def train_one_step(options: CheckpointOptions, harness: Harness) -> Trainer:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "DTensor random operators|FSDP2-wrapped module .* returned a view")
    torch.manual_seed(harness.seed_for("model", harness.rank))
    trainer = Trainer(
        accelerator=harness.device.type,
        devices=harness.procs,
        num_nodes=harness.num_nodes,
        strategy=ModelParallelStrategy(data_parallel_size=harness.world_size, tensor_parallel_size=1),
        plugins=[_SupervisedRanks()],
        max_steps=1,
        barebones=True,
        use_distributed_sampler=False,
    )
    trainer.fit(Transformer(options), _batches())
    return trainer


def _batches() -> Iterator[torch.Tensor]:
    while True:
        yield torch.randint(VOCABULARY, (1, _SEQUENCE + 1))
