"""Each node's containerd: its configuration, its images, and lone containers run on it.

Large layers are unpacked once, into a seed kept in the cache. A node starts from hard links to the seed, so all four
share one copy on disk and in memory.
"""

import contextlib
import io
import json
import shutil
import signal
import subprocess
import tarfile
import tempfile
import uuid
from pathlib import Path

from tests.testbed import cgroups, daemons, images, layout, oci, tools
from tests.testbed.commands import BedError, for_each, run

SEED = layout.CACHE / "containerd-seed"


def socket(home):
    return home / "containerd.sock"


def _ctr(home):
    return (tools.which("ctr"), "--address", str(socket(home)), "--namespace", "k8s.io")


def _common_config(home, root, state, disabled=()):
    disabled = ["io.containerd.internal.v1.opt", *disabled]
    return f"""version = 2
root = "{root}"
state = "{state}"
disabled_plugins = {json.dumps(disabled)}
[grpc]
address = "{socket(home)}"
"""


def configure_for_node(home):
    (home / "containerd.toml").write_text(
        _common_config(home, home / "containerd", "/run/containerd")
        + f"""[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{tools.CNI_PLUGINS}"
conf_dir = "{home / "cni"}"
"""
    )


def seed_nodes(homes, names):
    """Give nodes that have not started yet the named images."""
    intact = SEED.with_suffix(".intact")
    if not intact.exists():
        shutil.rmtree(SEED, ignore_errors=True)
    intact.unlink(missing_ok=True)
    home = layout.STATE / "seed"
    home.mkdir()
    config = home / "containerd.toml"
    config.write_text(_common_config(home, SEED, home / "state", disabled=["io.containerd.grpc.v1.cri"]))
    daemons.start("seed", ["unshare", "--mount", "containerd", "--config", config])
    daemons.wait_for("seed", socket(home).exists, "containerd to listen")
    for name in names:
        load(home, name)
    daemons.stop("seed", signal.SIGTERM)
    daemons.forget("seed")
    intact.touch()
    for_each(_clone_seed, homes)


def _clone_seed(home):
    root = home / "containerd"
    if run("cp", "--archive", "--link", SEED, root, check=False).returncode:
        # The cache is on another file system.
        shutil.rmtree(root, ignore_errors=True)
        run("cp", "--archive", SEED, root)
    # Layers never change, but the databases are written in place.
    for database in root.glob("*/*.db"):
        database.unlink()
        shutil.copy(SEED / database.relative_to(root), database)


def load(home, name):
    """Import an image from the OCI folder, sending only the blobs that this containerd lacks."""
    descriptor = oci.descriptor(name)
    if descriptor["digest"] in run(*_ctr(home), "images", "list", f"name=={name}").stdout:
        return
    # Without a name, the old image's layers could be collected while the new one is being unpacked on top of them.
    run(*_ctr(home), "images", "tag", "--force", name, f"{name}-previous", check=False)
    present = set(run(*_ctr(home), "content", "list", "--quiet").stdout.split())
    index = {"schemaVersion": 2, "manifests": [{**descriptor, "annotations": {"io.containerd.image.name": name}}]}
    command = [*_ctr(home), "images", "import", "-"]
    with tempfile.TemporaryFile("w+") as output:
        with (
            contextlib.suppress(BrokenPipeError),
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as importer,
            tarfile.open(fileobj=importer.stdin, mode="w|", bufsize=1 << 16, copybufsize=1 << 16) as archive,
        ):
            _add_json(archive, "oci-layout", {"imageLayoutVersion": "1.0.0"})
            _add_json(archive, "index.json", index)
            for digest in oci.digests(descriptor) - present:
                archive.add(oci.blob(digest), f"blobs/{digest.replace(':', '/')}")
        if importer.wait():
            output.seek(0)
            raise BedError(f"importing {name} into {home.name} failed: {output.read()}")


def _add_json(archive, name, value):
    data = json.dumps(value).encode()
    entry = tarfile.TarInfo(name)
    entry.size = len(data)
    archive.addfile(entry, io.BytesIO(data))


def run_container(home, image, args, env, memory, cpus, timeout):
    """Run an image as `docker run --network none` would."""
    node = home.name
    name = f"lone-{uuid.uuid4().hex[:12]}"
    config = oci.config(images.full_name(image))
    # ctr replaces the entry point with the arguments, where Docker appends them.
    command = [*(config.get("Entrypoint") or []), *(args or config.get("Cmd") or [])]
    hosts = home / "lone-hosts"
    if not hosts.exists():
        hosts.write_text(f"127.0.0.1 localhost {node}\n")
        hosts.chmod(0o644)
    # ctr hands the shim named pipes and mounts the image to look up its user, so it runs inside the node.
    outer = daemons.pid(node)
    first_process = Path(f"/proc/{outer}/task/{outer}/children").read_text().split()[0]
    ctr = ("nsenter", f"--target={first_process}", "--mount", "--pid", *_ctr(home))
    options = [
        "--rm",
        f"--cgroup={cgroups.branch(node)}/{name}",
        f"--mount=type=bind,src={hosts},dst=/etc/hosts,options=rbind:ro",
        *(f"--env={key}={value}" for key, value in env.items()),
        "--mount=type=cgroup,src=cgroup,dst=/sys/fs/cgroup,options=ro:nosuid:noexec:nodev",
        *([f"--memory-limit={_bytes(memory)}"] if memory else []),
        *([f"--cpus={cpus}"] if cpus else []),
    ]
    try:
        return run(*ctr, "run", *options, images.full_name(image), name, *command, check=False, timeout=timeout)
    except BaseException:
        run(*ctr, "tasks", "delete", "--force", name, check=False)
        run(*ctr, "containers", "delete", name, check=False)
        raise


def _bytes(size):
    text = str(size)
    unit = {"Mi": 2**20, "Gi": 2**30}.get(text[-2:])
    return int(text[:-2]) * unit if unit else int(text)
