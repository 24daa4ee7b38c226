"""What the supervisor tells a rank."""

from dataclasses import dataclass

from workload.contract.options import Options, Shape
from workload.contract.spec import WorkSpec
from workload.storage.workplace import Workplace


@dataclass(frozen=True)
class RankTask:
    spec: WorkSpec
    options: Options
    shape: Shape
    node_rank: int
    local_rank: int
    threads: int
    workplace: Workplace
    master_addr: str
    master_port: int
    # Set for the rank, on top of the variables that say which rank it is.
    variables: dict[str, str]

    @property
    def rank(self) -> int:
        return self.node_rank * self.shape.procs + self.local_rank

    @property
    def environment(self) -> dict[str, str]:
        values = {
            "RANK": self.rank,
            "LOCAL_RANK": self.local_rank,
            "NODE_RANK": self.node_rank,
            "WORLD_SIZE": self.shape.world_size,
            "LOCAL_WORLD_SIZE": self.shape.procs,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "OMP_NUM_THREADS": self.threads,
        }
        return {name: str(value) for name, value in values.items()} | self.variables
