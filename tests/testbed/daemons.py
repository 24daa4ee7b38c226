"""Detached processes that outlive their starter and that any later process can stop."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from tests.testbed import layout, network
from tests.testbed.commands import SYSTEM_PATH, BedError, wait_until

RECORDS = layout.STATE / "processes"
URGENT = ("nice", "-n", "-10")


def start(name, command, place=layout.HUB):
    """Start `command` in the network namespace of `place`."""
    record = RECORDS / name
    record.unlink(missing_ok=True)
    record_then_run = ["sh", "-c", 'cat /proc/$$/stat > "$0.new" && mv "$0.new" "$0" && exec "$@"', record]
    with (layout.LOGS / f"{name}.log").open("ab") as log:
        subprocess.run(
            [str(word) for word in ("setsid", "--fork", *record_then_run, *network.inside(place), *command)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=layout.REPOSITORY,
            # Nothing ambient, such as a proxy or a kubeconfig, reaches the cluster.
            env={"PATH": SYSTEM_PATH, "HOME": str(layout.STATE), "PYTHONUNBUFFERED": "1"},
            check=True,
        )
    wait_until(record.exists, f"{name} to start", interval=0.02)


def pid(name):
    """The daemon's process id, or None. The start time tells it from a later process with the same id."""
    try:
        number, _, started = _parse_stat((RECORDS / name).read_text())
        _, state, started_now = _parse_stat(Path(f"/proc/{number}/stat").read_text())
    except (FileNotFoundError, ProcessLookupError):
        return None
    return number if started_now == started and state != "Z" else None


def _parse_stat(text):
    fields = text.rpartition(")")[2].split()
    # A killed process shows as a zombie while its other threads still hold its sockets.
    state = fields[0] if fields[17] == "1" else "R"
    return int(text.split()[0]), state, fields[19]


def started():
    return sorted(record.name for record in RECORDS.glob("*") if not record.suffix)


def stop(name, how=signal.SIGKILL):
    if number := pid(name):
        with contextlib.suppress(ProcessLookupError):
            os.kill(number, how)
        wait_until(lambda: not pid(name), f"{name} to end", interval=0.05)


def forget(name):
    (RECORDS / name).unlink(missing_ok=True)


def wait_for(name, condition, what, timeout=120):
    """Wait for something that the daemon brings about, and show its log if it does not."""

    def check():
        if not pid(name):
            raise BedError(f"{name} ended while waiting for {what}")
        return condition()

    try:
        return wait_until(check, what, timeout)
    except BedError as error:
        log = (layout.LOGS / f"{name}.log").read_text(errors="replace")
        raise BedError(f"{error}; the log of {name} ends:\n{log[-4000:]}") from None
