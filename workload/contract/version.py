"""Which workload this is."""

import functools
import hashlib
from pathlib import Path

VERSION = "0.1.0"
# Shipped code is only part of the workload, so it is told which one it came from.
SHIPPED_VERSION = "workload/shipped-from"


@functools.cache
def workload_files() -> dict[str, bytes]:
    """Every file that the workload runs from, by its path in an archive."""
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in ("*.py", "*.txt") for path in package.rglob(pattern))
    return {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}


@functools.cache
def exact_version() -> str:
    """The version with a digest of the code, which tells two builds of one version apart."""
    if (stamp := Path(__file__).parents[2] / SHIPPED_VERSION).exists():
        return stamp.read_text()
    digest = hashlib.sha256()
    for name, content in workload_files().items():
        digest.update(name.encode() + b"\0" + content.replace(b"\r\n", b"\n"))
    return f"{VERSION}+{digest.hexdigest()[:8]}"
