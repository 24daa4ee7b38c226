"""Names what went wrong with a file, whichever library met it."""

import contextlib
import errno
import re
import shutil
from collections.abc import Iterator

from torch.distributed import DistError
from torch.distributed.checkpoint.api import CheckpointException

from workload.contract.explanations import explained
from workload.contract.options import MIB
from workload.contract.places import LocalPlace, Place, StorageError
from workload.contract.record import Failure, RunError

SUSPECT_THE_STORAGE = "No time is reported for wrong data. Suspect the storage, or whatever else writes to it."
# A lost peer, a GPU's fault and a lack of memory have their own diagnoses.
_NOT_THE_STORAGE = re.compile(r"/gloo/|NCCL|CUDA|allocate memory|Connection (closed|reset) by peer")


def truncated(file: object, size: int | None, expected: int) -> StorageError:
    has = "fewer than" if size is None else f"{size:,} bytes, not"
    return StorageError("ShardTruncated", f"{file} is truncated: it has {has} {expected:,}.", SUSPECT_THE_STORAGE)


@contextlib.contextmanager
def named_faults(verb: str, place: Place) -> Iterator[None]:
    """The verb is `write` or `read`."""
    try:
        yield
    except (Exception, CheckpointException) as caught:
        error: BaseException = caught
        rank = None
        if isinstance(caught, CheckpointException):
            rank, (error, _) = min(caught.failures.items())
        named = error if isinstance(error, RunError) else _name(error, verb, place)
        if named is None:
            raise
        if rank is not None:
            named.failure.rank = rank
        raise named from None


def _name(error: BaseException, verb: str, place: Place) -> StorageError | None:
    text = " ".join(str(error).split())[:300].rstrip(".")
    if isinstance(error, FileNotFoundError):
        return StorageError("ShardMissing", f"Cannot {verb} {error.filename or text}: it is gone.", SUSPECT_THE_STORAGE)
    if not isinstance(place, LocalPlace):
        from workload.contract.buckets import BucketPlace, explain

        assert isinstance(place, BucketPlace)
        if named := explain(error, verb, place.bucket.name, place.key):
            return named
    elif verb == "write" and _is_full(error, place):
        advice = "Free some space, lower the benchmark's size, or point --storage elsewhere."
        return StorageError("StorageFull", f"The storage filled up while {place} was being written.", advice)
    if _NOT_THE_STORAGE.search(str(error)) or isinstance(error, MemoryError | ImportError | DistError):
        return None
    if isinstance(error, OSError) and error.errno:
        message = f"Cannot {verb} {error.filename or place}: {error.strerror}."
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return StorageError("StorageForbidden", message, "Check the folder's owner, its mode and its mount.")
        known = explained(Failure(reason="StorageFailed", message=message, advice="Look at this node's kernel log."))
        return StorageError(known.reason, message, known.advice)
    if verb == "read":
        message = f"{place} is corrupt: reading it gave {type(error).__name__}: {text}."
        return StorageError("ShardCorrupt", message, SUSPECT_THE_STORAGE)
    return None


def _is_full(error: BaseException, place: LocalPlace) -> bool:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return True
    # torch's zip writer loses the system's error.
    folder = next(path for path in (place.path, *place.path.parents) if path.exists())
    return isinstance(error, RuntimeError) and shutil.disk_usage(folder).free < MIB
