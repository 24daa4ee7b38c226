from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from workload.contract.options import Device, Distinct, Needs, OnGpu, Options, Samples, Shape
from workload.contract.units import CommaSeparated, Count

VOCABULARY = 33_278


def _divides_into_heads(width: int) -> int:
    if width % 16:
        raise ValueError(f"{width} is not a multiple of 16, the width of an attention head")
    return width


class CheckpointOptions(Options):
    """Trains a sharded Lightning transformer for one step, then saves and loads its checkpoint."""

    uses_storage = True

    name: str = "checkpoint"
    strategies: Annotated[list[Literal["node-local", "lightning"]], CommaSeparated, Distinct] = Field(
        ["node-local"], min_length=1, description="node-local, and lightning (stock; the default with --storage)."
    )
    num_layers: Annotated[Count, OnGpu(24)] = Field(2, description="Encoder layers, and as many decoder layers.")
    width: Annotated[Count, AfterValidator(_divides_into_heads), OnGpu(1024)] = Field(64, description="Model width.")
    optimizer: Literal["adamw", "sgd"] = Field("adamw", description="adamw triples the checkpoint; sgd adds nothing.")
    num_save_calls: Samples = Field(3, description="Timed saves.")
    num_load_calls: Samples = Field(3, description="Timed loads.")

    @property
    def package_groups(self) -> tuple[str, ...]:
        return ("lightning",)

    def resolved(self, device: Device, storage: str | None) -> Self:
        options = super().resolved(device, storage)
        if storage is None or "strategies" in self.model_fields_set:
            return options
        return options.model_copy(update={"strategies": ["lightning"]})

    @property
    def parameters(self) -> int:
        layer_pair = 28 * self.width**2 + 32 * self.width
        return (2 * self.width + 1) * VOCABULARY + 4 * self.width + self.num_layers * layer_pair

    def needs(self, shape: Shape) -> Needs:
        stored = self.parameters * (12 if self.optimizer == "adamw" else 4) // shape.nodes
        unsharded = 16 * self.width * (2 * VOCABULARY + 28 * self.width) if shape.device == "cpu" else 0
        return Needs(memory=3 * stored + shape.procs * unsharded, disk=stored)
