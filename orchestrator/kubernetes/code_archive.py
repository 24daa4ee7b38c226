"""Packs the workload into one file that `python` can run from a ConfigMap."""

import io
import zipfile
from collections.abc import Mapping

from workload.contract.version import workload_files

ARCHIVE_NAME = "workload.zip"


def code_archive() -> bytes:
    files = workload_files()
    # Compressed as one piece, the code is a third smaller. `kubectl apply` can keep only 256 KiB of an object.
    inner = _zip(files, zipfile.ZIP_STORED)
    return _zip({"__main__.py": files["workload/bootstrap/unpack.py"], "code.zip": inner}, zipfile.ZIP_DEFLATED)


def _zip(files: Mapping[str, bytes], compression: int) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, content in files.items():
            writer.writestr(zipfile.ZipInfo(name), content, compression)
    return archive.getvalue()
