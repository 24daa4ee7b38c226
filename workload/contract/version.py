"""Which workload this is."""

import hashlib
from pathlib import Path

VERSION = "0.1.0"


def workload_files() -> dict[str, bytes]:
    """Every file that the workload runs from, by its path in an archive."""
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in ("*.py", "*.txt") for path in package.rglob(pattern))
    return {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}


def exact_version() -> str:
    """The version with a digest of the code, which tells two builds of one version apart."""
    digest = hashlib.sha256()
    for name, content in workload_files().items():
        digest.update(name.encode() + b"\0" + content.replace(b"\r\n", b"\n"))
    return f"{VERSION}+{digest.hexdigest()[:8]}"
