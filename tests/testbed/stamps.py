"""Remembers the inputs that each cached thing was made from, so that it is remade only when they change."""

import hashlib
from pathlib import Path

from tests.testbed import layout

FOLDER = layout.CACHE / "stamps"


def fingerprint(*inputs):
    """A hash of strings, files and whole folders."""
    digest = hashlib.sha256()
    for item in inputs:
        if not isinstance(item, Path):
            digest.update(f"{item}\0".encode())
            continue
        for file in sorted(item.rglob("*")) if item.is_dir() else [item]:
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(f"{file.relative_to(item.parent)}\0".encode() + file.read_bytes() + b"\0")
    return digest.hexdigest()


def ensure(name, inputs, make, present=True):
    """Call `make` unless it has already succeeded with the same inputs and its result is still present."""
    stamp = FOLDER / name.replace("/", "_")
    wanted = fingerprint(*inputs)
    if present and stamp.exists() and stamp.read_text() == wanted:
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    make()
    stamp.write_text(wanted)
