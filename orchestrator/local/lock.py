"""Tells a local run's launcher from another process that has since been given its id."""

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _path(run_id: str) -> Path:
    return Path(tempfile.gettempdir(), f"gpubench-{run_id}.lock")


@contextlib.contextmanager
def running(run_id: str) -> Iterator[None]:
    with _path(run_id).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            _path(run_id).unlink(missing_ok=True)


def is_running(run_id: str) -> bool:
    try:
        with _path(run_id).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
