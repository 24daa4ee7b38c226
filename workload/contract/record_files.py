"""The files of a result store, in a folder or under a gs:// prefix. A reader never sees half of one."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from workload.contract.locations import Location

STORE_VARIABLE = "ORCHESTRATOR_STORE"
FINAL_RECORD = "record.json"
# Written from inside the cluster, so that a run that nobody follows keeps its results.
RANK_0_RECORD = "rank0.json"
_REQUEST_SECONDS = 20
_RETRY_SECONDS = 30


class StoreError(Exception):
    pass


class Files(Protocol):
    def write(self, name: str, content: bytes) -> None: ...

    def read(self, name: str) -> bytes | None: ...

    def remove(self, name: str) -> None: ...

    def list(self, folder: str = "") -> list[str]: ...


def open_files(location: str) -> Files:
    place = Location.parse(location)
    return _Bucket(place) if place.scheme == "gs" else _Folder(Path(place.path).expanduser())


def check_writable(files: Files) -> None:
    name = f".write-check-{secrets.token_hex(4)}"
    files.write(name, b"")
    # Write-only access is enough for a store.
    with contextlib.suppress(StoreError):
        files.remove(name)


class _Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def write(self, name: str, content: bytes) -> None:
        path = self._root / name
        partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        with self._worded("write to"):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def read(self, name: str) -> bytes | None:
        with self._worded("read"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (self._root / name).read_bytes()
        return None

    def remove(self, name: str) -> None:
        with self._worded("write to"):
            (self._root / name).unlink(missing_ok=True)

    def list(self, folder: str = "") -> list[str]:
        with self._worded("read"), contextlib.suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            return sorted(entry.name for entry in entries if not entry.name.startswith("."))
        return []

    @contextlib.contextmanager
    def _worded(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot {verb} the store {self._root}: {error.strerror}.") from None


class _Bucket:
    def __init__(self, place: Location) -> None:
        self._place, self._prefix = place, f"{place.path}/" if place.path else ""
        with self._worded("open"):
            # Imported here because it takes half a second, and only a gs:// store needs it.
            from google.cloud.storage import Client
            from google.cloud.storage.retry import DEFAULT_RETRY

            self._bucket = Client(project=None).bucket(place.container)
            self._limits = {"timeout": _REQUEST_SECONDS, "retry": DEFAULT_RETRY.with_timeout(_RETRY_SECONDS)}

    def write(self, name: str, content: bytes) -> None:
        with self._worded("write to"):
            self._bucket.blob(self._prefix + name).upload_from_string(content, **self._limits)

    def read(self, name: str) -> bytes | None:
        from google.api_core.exceptions import NotFound

        with self._worded("read"), contextlib.suppress(NotFound):
            return bytes(self._bucket.blob(self._prefix + name).download_as_bytes(**self._limits))
        return None

    def remove(self, name: str) -> None:
        with self._worded("write to"):
            self._bucket.blob(self._prefix + name).delete(**self._limits)

    def list(self, folder: str = "") -> list[str]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        with self._worded("read"):
            listing = self._bucket.list_blobs(prefix=prefix, delimiter="/", **self._limits)
            paths = [*(blob.name for blob in listing), *listing.prefixes]
        names = (path.removeprefix(prefix).rstrip("/") for path in paths)
        return sorted(name for name in names if name and not name.startswith("."))

    @contextlib.contextmanager
    def _worded(self, verb: str) -> Iterator[None]:
        try:
            yield
        # Google's libraries raise from several unrelated families.
        except Exception as error:
            causes = {
                "DefaultCredentialsError": "there are no Google credentials. Run `gcloud auth application-default "
                "login`, or in a pod set up Workload Identity",
                "Forbidden": "access is denied. Grant roles/storage.objectUser on the bucket",
                "NotFound": f"the bucket {self._place.container} does not exist",
            }
            cause = causes.get(type(error).__name__, str(error).rstrip("."))
            raise StoreError(f"Cannot {verb} the store {self._place}: {cause}.") from None
