"""GPUDirect Storage, through `torch.cuda.gds`: between a GPU's memory and a file, with no stop on the host."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from workload.storage.files import Filesystem

_LANES = 8
# Those that NVIDIA lists as able to take the direct path.
_DIRECT_FILESYSTEMS = ("ext4", "xfs", "nfs", "nfs4", "lustre", "wekafs", "gpfs", "beegfs", "scatefs")


def why_compatibility_mode(filesystem: Filesystem, environ: Mapping[str, str], root: Path = Path("/")) -> str | None:
    """cuFile turns to POSIX calls and a host buffer without a word, so its conditions for that are checked here."""
    if environ.get("CUFILE_FORCE_COMPAT_MODE", "").lower() == "true":
        return "CUFILE_FORCE_COMPAT_MODE is set"
    settings = Path(environ.get("CUFILE_ENV_PATH_JSON") or root / "etc/cufile.json")
    with contextlib.suppress(OSError, ValueError, AttributeError):
        without_comments = re.sub(r'("[^"]*")|//.*', lambda match: match[1] or "", settings.read_text())
        if json.loads(without_comments).get("properties", {}).get("force_compat_mode"):
            return f"{settings} sets force_compat_mode"
    if not (root / "proc/driver/nvidia-fs").exists():
        return "the nvidia-fs driver is not loaded"
    if not any((root / "dev").glob("nvidia-fs*")):
        return "the container has no /dev/nvidia-fs devices"
    if filesystem.type not in _DIRECT_FILESYSTEMS:
        return f"{filesystem.type} has no direct path to a GPU"
    return None


class GdsIo:
    """A cuFile call blocks, and has one request out at a time, so a tensor is cut up among threads."""

    def __init__(self, device: torch.device, part_size: int) -> None:
        self._part_size = part_size
        self._pool = ThreadPoolExecutor(_LANES, initializer=torch.cuda.set_device, initargs=(device,))

    def close(self) -> None:
        self._pool.shutdown()

    def write(self, path: Path, offset: int, tensor: torch.Tensor) -> None:
        file = torch.cuda.gds.GdsFile(str(path), os.O_RDWR)
        self._each_part(file.save_storage, offset, tensor)

    def read(self, path: Path, offset: int, tensor: torch.Tensor) -> None:
        file = torch.cuda.gds.GdsFile(str(path), os.O_RDONLY)
        self._each_part(file.load_storage, offset, tensor)

    def _each_part(self, move: Callable[[Any, int], None], offset: int, tensor: torch.Tensor) -> None:
        # cuFile is on no stream, so it would not wait for the kernels that fill the tensor.
        torch.cuda.synchronize(tensor.device)
        storage, size = tensor.untyped_storage(), tensor.nbytes
        starts = range(0, size, self._part_size)
        parts = [storage[start : min(start + self._part_size, size)] for start in starts]
        list(self._pool.map(move, parts, [offset + start for start in starts]))
