"""The launcher pod's first process, run as a script: unpack the orchestrator, install what it lacks, become it."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from urllib.parse import urlsplit


def main(shipped: Path, work: Path) -> None:
    # A container's first process ignores a SIGTERM that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(130))
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit(f"The launcher's image has Python {sys.version.split()[0]}; it needs 3.11 or newer.")
    code, packages = work / "code", work / "packages"
    parts = b"".join(path.read_bytes() for path in sorted(shipped.glob("part-*")))
    with tarfile.open(fileobj=io.BytesIO(parts)) as archive:
        for member in archive:
            (path := code / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes((archive.extractfile(member) or io.BytesIO()).read())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(code), str(packages), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, str(code / "installer/packages.py"), "--target", str(packages)]
    installed = subprocess.run(command, stderr=subprocess.PIPE, errors="replace", check=False)
    if installed.returncode:
        sys.path.insert(0, str(code))
        _report_failed_install(installed.stderr)
    night = ["-P", "-m", "orchestrator", "schedule", "run-night", str(shipped / "schedule.json"), str(code)]
    os.execv(sys.executable, [sys.executable, *night])


def _report_failed_install(log: str) -> None:
    from orchestrator.schedule.webhook import notify

    # An index's URL may come from a Secret, with a token in its path.
    if len(path := urlsplit(os.environ.get("PIP_INDEX_URL", "").strip()).path.strip("/")) > len("simple"):
        log = log.replace(path, "[redacted]")
    advice = "Name a mirror with --pip-index-url, or an image that has the packages with --launcher-image."
    message = f"{log.strip().rpartition(chr(10))[2]} {advice}"
    with contextlib.suppress(OSError):
        Path("/dev/termination-log").write_text(message)
    notify(f"gpubench schedule {os.environ['GPUBENCH_SCHEDULE']}: the launcher could not start", message)
    sys.exit(log + advice)


if __name__ == "__main__":
    main(Path(__file__).parent, Path(sys.argv[1]))
