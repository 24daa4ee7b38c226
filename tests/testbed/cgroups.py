"""One cgroup tree for all containers, with a branch for each node so that no kubelet reaps another's pods.

The tree competes for the CPU as one process would, however many ranks run in it.
"""

import contextlib
from pathlib import Path

from tests.testbed import layout
from tests.testbed.commands import wait_until

MOUNT = Path("/sys/fs/cgroup")


def branch(node):
    return f"/{layout.NAME}/{node}"


def _is_version_2():
    return (MOUNT / "cgroup.controllers").exists()


def _hierarchies():
    if _is_version_2():
        return [MOUNT]
    return sorted({procs.parent.resolve() for procs in MOUNT.glob("*/cgroup.procs")})


def create():
    for hierarchy in _hierarchies():
        top = hierarchy / layout.NAME
        for group in (top, *(top / node for node in layout.NODES)):
            group.mkdir(exist_ok=True)
            if _is_version_2():
                offered = (group.parent / "cgroup.controllers").read_text().split()
                (group.parent / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in offered))
            elif (group / "cpuset.cpus").exists():
                # A new version 1 cpuset is empty and admits no process.
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (group / setting).write_text((group.parent / setting).read_text())


def remove():
    for hierarchy in _hierarchies():
        top = hierarchy / layout.NAME
        wait_until(lambda top=top: _try_to_remove(top), f"the cgroup {top} to empty")


def _try_to_remove(top):
    for group in sorted(top.glob("**/"), reverse=True):
        # Busy until the kernel has finished with the last process.
        with contextlib.suppress(OSError):
            group.rmdir()
    return not top.exists()
