from typing import Annotated, Literal

from pydantic import Field

from workload.contract.options import MIB, Distinct, Needs, OnGpu, Options, Samples, Shape
from workload.contract.units import CommaSeparated, Count, Size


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
