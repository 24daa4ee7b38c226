from typing import Annotated

from pydantic import Field

from workload.contract.options import Needs, OnGpu, Options, Samples, Shape
from workload.contract.units import Count


class AllreduceOptions(Options):
    """Sums many float32 buckets over all ranks at once, as data-parallel training does."""

    name: str = "allreduce"
    num_buckets: Annotated[Count, OnGpu(64)] = Field(4, description="Buckets in flight in one epoch.")
    bucket_size: Annotated[Count, OnGpu(6_553_600)] = Field(262_144, description="Elements in a bucket, not bytes.")
    num_epochs: Annotated[Samples, OnGpu(20)] = Field(10, description="Timed epochs; each is one sample.")

    def needs(self, shape: Shape) -> Needs:
        on_host = self.num_buckets + 4 if shape.device == "cpu" else 0
        return Needs(memory=shape.procs * on_host * self.bucket_size * 4)
