"""The `__main__` of the shipped archive: `python workload.zip FOLDER GROUP...` unpacks it there and starts it."""

import importlib
import io
import sys
import zipfile
from pathlib import Path

if __name__ == "__main__":
    archive, folder, *groups = sys.argv
    code = Path(folder, "code")
    with zipfile.ZipFile(archive) as outer, zipfile.ZipFile(io.BytesIO(outer.read("code.zip"))) as files:
        files.extractall(code)
    sys.path[0] = str(code)
    importlib.import_module("workload.bootstrap.start").main(code, groups)
