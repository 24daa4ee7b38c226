"""The storage that a benchmark measures, as all its ranks see it, and what is said before anything is written."""

import functools
from typing import Any

import torch

from workload.contract.marks import marking_nodes
from workload.contract.options import MIB
from workload.contract.places import LocalPlace, Place, StorageError
from workload.contract.storage_settings import StorageSettings
from workload.contract.units import format_duration, format_size
from workload.runtime.harness import Harness
from workload.runtime.stopwatch import Stopwatch
from workload.storage.direct import DirectIo, why_no_direct_io
from workload.storage.faults import named_faults
from workload.storage.files import Filesystem, evict
from workload.storage.pipeline import Pipeline, Transport
from workload.storage.tenancy import check_room

SCRATCH = "each node's scratch disk"


def first_reason(harness: Harness, own: str | None) -> str | None:
    """So that all ranks decide alike."""
    return next(filter(None, harness.gather(own)), None)


class Site:
    """Every rank makes the same calls."""

    def __init__(self, place: Place, whose: str, settings: StorageSettings, harness: Harness) -> None:
        self.place, self._whose, self._settings, self._harness = place, whose, settings, harness
        self.in_bucket = not isinstance(place, LocalPlace)
        self._bucket: Any = getattr(place, "bucket", None)
        self._filesystem = Filesystem.of(place.path) if isinstance(place, LocalPlace) else None

    @property
    def retries(self) -> int:
        return self._bucket.retries if self._bucket else 0

    def count_retry(self) -> None:
        self._bucket.count_retry()

    @property
    def why_not_durable(self) -> str | None:
        return self._filesystem.why_not_durable if self._filesystem else None

    @functools.cached_property
    def _bucket_settings(self) -> dict[str, Any] | None:
        """Only rank 0's reports count, so only it asks."""
        return self._bucket.settings() if self._harness.rank == 0 else None

    def describe(self) -> dict[str, Any]:
        if self._filesystem:
            return self._filesystem.describe(self._whose)
        known = self._bucket_settings or {}
        where = f"in {known['location']}" if known.get("location") else "of unknown location"
        endpoint = self._bucket.client.api_endpoint
        server = "" if endpoint.endswith(".googleapis.com") else f", served by {endpoint}"
        return {"filesystem": "gcs", **known, "description": f"a bucket {where}, {self._whose}{server}"}

    @functools.cached_property
    def _neighbours(self) -> list[list[int]]:
        """For each node, the nodes that it shares the folder with."""
        harness = self._harness
        if self.in_bucket or harness.num_nodes == 1:
            return [list(range(harness.num_nodes))] * harness.num_nodes
        harness.host_barrier()
        seen = marking_nodes(self.place) if harness.local_rank == 0 else []
        return harness.gather(seen)[:: harness.procs]

    @property
    def why_not_shared(self) -> str | None:
        everybody = set(range(self._harness.num_nodes))
        for node_rank, seen in enumerate(self._neighbours):
            if unseen := everybody - set(seen):
                return f"node {node_rank} does not see what node {min(unseen)} wrote in {self._whose}"
        return None

    @property
    def is_keeper(self) -> bool:
        """True on one rank for each copy of the folder: it counts and removes the files."""
        node_rank = self._harness.node_rank
        return min(self._neighbours[node_rank], default=node_rank) == node_rank and self._harness.local_rank == 0

    def announce(self, in_all: int, at_once: int) -> None:
        """Says how many bytes all ranks will write, and checks that there is room for them."""
        harness = self._harness
        harness.progress(f"will write {format_size(in_all)} to {self._whose}, {format_size(at_once)} at a time")
        if isinstance(self.place, LocalPlace):
            if (sharers := len(self._neighbours[harness.node_rank])) > 1 and self.is_keeper:
                check_room(self.place, at_once * sharers // harness.num_nodes, f"These {sharers} nodes")
            # The check counts on nobody having begun.
            harness.host_barrier()
        elif harness.rank == 0 and (why := self._why_still_billed()):
            harness.notice(
                f"{harness.benchmark} writes {format_size(in_all)} to gs://{self._bucket.name}, and {why}. "
                "Benchmark in a bucket without soft delete and versioning."
            )

    def _why_still_billed(self) -> str | None:
        if (known := self._bucket_settings) is None:
            return "its settings cannot be read; by default, soft delete bills deleted objects for 7 days"
        seconds = known["soft_delete_seconds"]
        period = f"{seconds // 86400} days" if seconds % 86400 == 0 else format_duration(seconds)
        reasons = [f"its soft delete bills them for {period} after they are removed"] if seconds else []
        reasons += ["its versioning bills them until the old versions are deleted"] if known["versioning"] else []
        return " and ".join(reasons) or None

    def say_kept(self) -> None:
        fleeting = " A pod's scratch disk, or --local's, ends with the run: use --storage." * (self._whose == SCRATCH)
        self._harness.notice(
            f"{self._harness.benchmark} kept its files in {self.place}{'.' * bool(fleeting)}{fleeting}"
        )

    def evict(self, files: list[Place]) -> str | None:
        """Returns why a read of these files will not be cold. A bucket's client has no cache."""
        paths = [file.path for file in files if isinstance(file, LocalPlace)]
        with named_faults("read", self.place):
            return evict(paths) if paths else None

    @functools.cached_property
    def why_no_direct_io(self) -> str | None:
        with named_faults("write", self.place):
            own = why_no_direct_io(self.place / f"trial-{self._harness.rank}") if not self._harness.local_rank else None
        return first_reason(self._harness, own)

    def pipeline(self, device: torch.device, stopwatch: Stopwatch, writes: bool = True) -> Pipeline:
        """Direct I/O for a folder, and parallel requests for a bucket."""
        settings = self._settings
        transport: Transport = DirectIo(settings.io_buffer_mb * MIB)
        if self.in_bucket:
            from workload.storage.gcs import BucketIo

            upload = self._upload if writes else "none"
            transport = BucketIo(settings.gcs_connections, settings.gcs_part_mb * MIB, upload)
        return Pipeline(transport, device, stopwatch, overlap=self.in_bucket or not settings.single_io_buffer)

    @functools.cached_property
    def _upload(self) -> str:
        from workload.storage.gcs import why_no_multipart

        asked, harness = self._settings.gcs_upload, self._harness
        if asked == "compose":
            return asked
        if not (why := first_reason(harness, why_no_multipart(self.place / "trial") if harness.rank == 0 else None)):
            return "multipart"
        if asked == "multipart":
            raise StorageError("StorageRefused", f"Cannot write to {self._whose}: {why}.", "Set gcs_upload to compose.")
        harness.notice(f"Parts were uploaded as objects and then composed, because {why}.")
        return "compose"
