"""The ways of saving a checkpoint until it is durable, and of loading it."""

import importlib.util
import io
import logging
import os
import pickle
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from workload.benchmarks.checkpoint.manifest import Layout, Saved
from workload.benchmarks.checkpoint.subject import PROGRESS_FILE, Subject
from workload.benchmarks.storage_site import Site, first_reason
from workload.contract.places import LocalPlace, Place, sync
from workload.runtime.harness import Harness
from workload.runtime.stopwatch import Stopwatch
from workload.storage.direct import path_of, why_no_direct_reads
from workload.storage.sharded import METADATA, ShardReader, ShardWriter

Plugin = TypeVar("Plugin")


@dataclass(frozen=True)
class Bench:
    harness: Harness
    subject: Subject
    stopwatch: Stopwatch


class Strategy:
    """One object does the saves, or the loads, at one site. `why_not` gives the same answer on every rank."""

    def __init__(self, bench: Bench, site: Site, saved: Saved | None) -> None:
        self._harness, self._subject, self._stopwatch, self._site = bench.harness, bench.subject, bench.stopwatch, site
        self.layout = saved.manifest.layout if saved else self._layout_for_saves()
        self.details: dict[str, Any] = {"layout": self.layout}
        warnings.filterwarnings("ignore", "torch.distributed is disabled")

    @classmethod
    def why_not(cls, site: Site, harness: Harness, saved: Saved | None) -> str | None:
        if site.in_bucket:
            return "it needs a filesystem. Mount the bucket as gcsfuse://, or use load_only with stage"
        return None

    def save(self, folder: Place) -> None:
        own = self._own(folder)
        self._save_state(own)
        if self.layout == "per-rank" or self._harness.rank == 0:
            torch.save(self._subject.progress(), progress := io.BytesIO())
            (own / PROGRESS_FILE).write(progress.getvalue())
            if isinstance(folder, LocalPlace):
                sync(folder.path, folder.path.parent)

    def load(self, folder: Place) -> None:
        own, state = self._own(folder), self._subject.state()
        dcp.load(state, storage_reader=self._reader(own), no_dist=self.layout == "per-rank")
        self._subject.restore(state, torch.load(io.BytesIO(self._read_once(own / PROGRESS_FILE)), weights_only=True))

    def close(self) -> None:
        pass

    def _layout_for_saves(self) -> Layout:
        return "per-rank" if self._site.why_not_shared else "shared"

    def _own(self, folder: Place) -> Place:
        return folder / f"rank-{self._harness.rank}" if self.layout == "per-rank" else folder

    def _save_state(self, folder: Place) -> None:
        dcp.save(self._subject.state(), **self._saving(folder))

    def _saving(self, folder: Place) -> dict[str, Any]:
        return {"storage_writer": self._writer(folder), "no_dist": self.layout == "per-rank"}

    def _writer(self, folder: Place) -> dcp.StorageWriter:
        return self._timed(dcp.FileSystemWriter(path_of(folder)), "write_data")

    def _reader(self, folder: Place) -> dcp.StorageReader:
        return self._timed(dcp.FileSystemReader(path_of(folder)), "read_data")

    def _timed(self, plugin: Plugin, method: str) -> Plugin:
        setattr(plugin, method, self._stopwatch.span("own")(getattr(plugin, method)))
        return plugin

    def _read_once(self, file: Place) -> bytes:
        """What all ranks need, rank 0 reads for them."""
        content = [file.read() if self.layout == "per-rank" or self._harness.rank == 0 else None]
        if self.layout != "per-rank":
            dist.broadcast_object_list(content)
        if content[0] is None:
            raise FileNotFoundError(str(file))
        return content[0]


class NodeLocal(Strategy):
    """Each rank's folder holds all that it reads, so a load needs no shared storage."""

    def _layout_for_saves(self) -> Layout:
        return "per-rank"


class StockLightning(Strategy):
    def _layout_for_saves(self) -> Layout:
        return "scattered" if self._site.why_not_shared else "shared"

    def save(self, folder: Place) -> None:
        self._subject.save_stock(path := path_of(folder))
        # Lightning syncs the shards, but neither its own file nor the folder.
        if self._site.is_keeper:
            sync(*path.glob(PROGRESS_FILE), path, path.parent)

    def load(self, folder: Place) -> None:
        self._subject.load_stock(path_of(folder))


class Fsspec(Strategy):
    """torch's fsspec writer and reader; on a bucket, over gcsfs."""

    def __init__(self, bench: Bench, site: Site, saved: Saved | None) -> None:
        super().__init__(bench, site, saved)
        self._options: dict[str, Any] = {}
        if site.in_bucket:
            is_emulated = bool(os.environ.get("STORAGE_EMULATOR_HOST"))
            # Left to choose, gcsfs goes on anonymously when it finds no credentials.
            self._options = {"token": "anon" if is_emulated else "google_default", "use_listings_cache": False}
            if is_emulated:
                # That part of gcsfs talks gRPC, which emulators do not.
                os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
            self._log.setLevel(logging.DEBUG)
            self._log.addFilter(self._count_retry)

    _log = logging.getLogger("gcsfs")

    @classmethod
    def why_not(cls, site: Site, harness: Harness, saved: Saved | None) -> str | None:
        is_missing = site.in_bucket and importlib.util.find_spec("gcsfs") is None
        return first_reason(harness, "gcsfs is not installed" if is_missing else None)

    def close(self) -> None:
        self._log.removeFilter(self._count_retry)

    def _count_retry(self, record: logging.LogRecord) -> bool:
        """gcsfs tells of its retries only in its log."""
        if "retrying after exception" in str(record.msg):
            self._site.count_retry()
        return record.levelno >= logging.WARNING

    def _writer(self, folder: Place) -> dcp.StorageWriter:
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

        writer = FsspecWriter(str(folder), sync_files=not self._site.in_bucket, **self._options)
        return self._timed(writer, "write_data")

    def _reader(self, folder: Place) -> dcp.StorageReader:
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

        return self._timed(FsspecReader(str(folder), **self._options), "read_data")


class Direct(Strategy):
    _saves_a_host_copy = False

    def __init__(self, bench: Bench, site: Site, saved: Saved | None) -> None:
        super().__init__(bench, site, saved)
        device = torch.device("cpu") if self._saves_a_host_copy and saved is None else bench.harness.device
        self._pipeline = site.pipeline(device, bench.stopwatch, writes=saved is None)
        self.details |= self._pipeline.transport.details

    @classmethod
    def why_not(cls, site: Site, harness: Harness, saved: Saved | None) -> str | None:
        if saved is None or site.in_bucket:
            return site.why_no_direct_io
        return first_reason(harness, why_no_direct_reads(path_of(saved.folder / min(saved.manifest.files))))

    def close(self) -> None:
        self._pipeline.close()

    def _saving(self, folder: Place) -> dict[str, Any]:
        # Otherwise what all ranks have in common is spread over all files, and every rank opens every file.
        return super()._saving(folder) | {"planner": dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)}

    def _writer(self, folder: Place) -> dcp.StorageWriter:
        return ShardWriter(folder, self._pipeline, self._stopwatch)

    def _reader(self, folder: Place) -> dcp.StorageReader:
        metadata = pickle.loads(self._read_once(folder / METADATA))
        return ShardReader(folder, self._pipeline, self._stopwatch, metadata)


class Gcs(Direct):
    @classmethod
    def why_not(cls, site: Site, harness: Harness, saved: Saved | None) -> str | None:
        return None if site.in_bucket else "it needs a bucket; pass --storage gs://BUCKET"


class Async(Direct):
    """Training waits for a copy to host memory. A thread then writes the copy as `direct` or `gcs` does."""

    _saves_a_host_copy = True

    def __init__(self, bench: Bench, site: Site, saved: Saved | None) -> None:
        super().__init__(bench, site, saved)
        # The thread's collectives must not come between those of training.
        timeout = timedelta(seconds=bench.harness.spec.stall_timeout + 120)
        has_collectives = saved is None and self.layout == "shared"
        self._group = dist.new_group(backend="gloo", timeout=timeout) if has_collectives else None
        self._stager = BlockingAsyncStager(cache_staged_state_dict=bench.harness.device.type == "cuda")
        self._base: type[Strategy] = Direct
        if not site.in_bucket and (why := Direct.why_not(site, bench.harness, saved)):
            bench.harness.notice(f"async used torch's own buffered writer and reader, because {why}.")
            self._base, self.details = Strategy, {"layout": self.layout, "io": "buffered"}

    @classmethod
    def why_not(cls, site: Site, harness: Harness, saved: Saved | None) -> str | None:
        return None

    def _writer(self, folder: Place) -> dcp.StorageWriter:
        return self._base._writer(self, folder)

    def _reader(self, folder: Place) -> dcp.StorageReader:
        return self._base._reader(self, folder)

    def close(self) -> None:
        super().close()
        self._stager.state_dict_cache = None
        if self._group:
            dist.destroy_process_group(self._group)

    def _save_state(self, folder: Place) -> None:
        with self._stopwatch.span("blocked"):
            state = self._subject.state()
            saving: Any = dcp.async_save(
                state, process_group=self._group, async_stager=self._stager, **self._saving(folder)
            )
            self._harness.synchronize()
        saving.result()


STRATEGIES: dict[str, type[Strategy]] = {
    "node-local": NodeLocal,
    "lightning": StockLightning,
    "fsspec": Fsspec,
    "gcs": Gcs,
    "direct": Direct,
    "async": Async,
}
