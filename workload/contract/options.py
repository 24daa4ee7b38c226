"""Each benchmark's options. An option is declared here once, for the spec file, `--set` and the workload's flags."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field

from workload.contract.settings import Settings, key_name
from workload.contract.units import CommaSeparated, Count, Size

Device = Literal["cuda", "cpu"]
MIB = 2**20
VOCABULARY = 33_278

Samples = Annotated[Count, Field(le=10_000)]
Distinct = AfterValidator(lambda items: list(dict.fromkeys(items)))


@dataclass(frozen=True)
class OnGpu:
    """An option's default on GPUs. The field's own default is the one for CPUs."""

    default: Any


@dataclass(frozen=True)
class Needs:
    """Upper estimates in bytes for one node, beyond what its processes take when idle."""

    memory: int = 0
    disk: int = 0


@dataclass(frozen=True)
class Shape:
    nodes: int
    procs: int
    device: Device

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs


class Options(Settings):
    """A subclass's docstring is its benchmark's description."""

    package_groups: ClassVar[tuple[str, ...]] = ()
    uses_storage: ClassVar[bool] = False

    name: str

    @property
    def module(self) -> str:
        return f"workload.benchmarks.{key_name(self.name)}"

    @classmethod
    def gpu_defaults(cls) -> dict[str, Any]:
        fields = cls.model_fields.items()
        return {name: mark.default for name, field in fields for mark in field.metadata if isinstance(mark, OnGpu)}

    def resolved(self, device: Device, storage: str | None) -> Self:
        """These options with the defaults that suit the device and the storage."""
        given = self.model_dump(exclude_unset=True)
        return self.model_validate(self.model_dump() | (self.gpu_defaults() if device == "cuda" else {}) | given)

    def needs(self, shape: Shape) -> Needs:
        return Needs()


class AllreduceOptions(Options):
    """Sums many float32 buckets over all ranks at once, as data-parallel training does."""

    name: str = "allreduce"
    num_buckets: Annotated[Count, OnGpu(64)] = Field(4, description="Buckets in flight in one epoch.")
    bucket_size: Annotated[Count, OnGpu(6_553_600)] = Field(262_144, description="Elements in a bucket, not bytes.")
    num_epochs: Annotated[Samples, OnGpu(20)] = Field(10, description="Timed epochs; each is one sample.")

    def needs(self, shape: Shape) -> Needs:
        on_host = self.num_buckets + 4 if shape.device == "cpu" else 0
        return Needs(memory=shape.procs * on_host * self.bucket_size * 4)


class TensorIoOptions(Options):
    """Saves one tensor from every rank at once, then loads it cold."""

    uses_storage = True

    name: str = "tensor-io"
    size: Annotated[Size, OnGpu(1024 * MIB)] = Field(16 * MIB, description="Size of each rank's tensor.")
    writers: Annotated[list[Literal["torch", "direct"]], CommaSeparated, Distinct] = Field(
        ["torch", "direct"], min_length=1, description="torch (torch.save) and direct (direct I/O)."
    )
    num_samples: Annotated[Samples, OnGpu(5)] = Field(3, description="Timed saves, and loads, for each writer.")
    io_buffer_mb: Annotated[Count, Field(le=4096)] = Field(64, description="The direct writer's buffer, in MiB.")

    def needs(self, shape: Shape) -> Needs:
        return Needs(memory=shape.procs * (2 * self.size + self.io_buffer_mb * MIB), disk=shape.procs * self.size)


def _divides_into_heads(width: int) -> int:
    if width % 16:
        raise ValueError(f"{width} is not a multiple of 16, the width of an attention head")
    return width


class CheckpointOptions(Options):
    """Trains a sharded Lightning transformer for one step, then saves and loads its checkpoint."""

    package_groups = ("lightning",)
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


BENCHMARKS: dict[str, type[Options]] = {
    options.model_fields["name"].default: options for options in (AllreduceOptions, TensorIoOptions, CheckpointOptions)
}
DEFAULT_SUITE = ("allreduce", "tensor-io", "checkpoint")


def benchmark_name(typed: object) -> str:
    return str(typed).strip().replace("_", "-")
