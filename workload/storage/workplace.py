"""The marked folder that one benchmark writes in. Nothing outside it is ever changed."""

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from workload.contract.options import Options, Shape
from workload.contract.record import RunError
from workload.contract.units import format_size

MARKER = ".gpubench"
_REMOVAL_ATTEMPTS = 5


@dataclass(frozen=True)
class Workplace:
    # What the user named. Without it, each node works on its own scratch disk.
    storage: str | None
    scratch: str
    # What the pod may put on the scratch disk before it is evicted.
    scratch_limit: int | None
    run_id: str
    benchmark: str
    node_rank: int

    @property
    def root(self) -> Path:
        return Path(self.storage or self.scratch).expanduser().absolute()

    @property
    def folder(self) -> Path:
        return self.root / f"gpubench-{self.run_id}-{self.benchmark}"

    @property
    def node_folder(self) -> Path:
        return self.folder / f"node-{self.node_rank}"

    def prepare(self, options: Options, shape: Shape) -> None:
        try:
            self.node_folder.mkdir(parents=True, exist_ok=True)
            (self.folder / MARKER).touch()
            free = shutil.disk_usage(self.folder).free
        except OSError as error:
            advice = "Give a folder that this user can write to. For a volume on a cluster, see cluster.fs_group."
            raise RunError("StorageNotWritable", f"Cannot write in {self.root}: {error.strerror}.", advice) from None
        if self.storage is None and self.scratch_limit:
            free = min(free, self.scratch_limit)
        if (needed := options.needs(shape).disk) > free:
            message = (
                f"This node will write {format_size(needed)} in {self.root}, which has room for {format_size(free)}."
            )
            raise RunError("StorageFull", message, "Lower the benchmark's size, or point --storage elsewhere.")

    def remove(self) -> str | None:
        """Says what is left, if anything. On shared storage other nodes are removing the same files."""
        for attempt in range(_REMOVAL_ATTEMPTS):
            time.sleep(attempt * 0.1)
            shutil.rmtree(self.folder, ignore_errors=True)
            if not os.path.lexists(self.folder):
                return None
        return f"Could not remove {self.folder}."
