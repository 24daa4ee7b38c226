"""ChocoSGD's `main.py`."""

from workload.contract.errors import UsageError

BENCHMARK = "model-sync"
SWITCHES = ("on_cuda",)
_RENAMED = {
    "graph_topology": "graphs",
    "manual_seed": "seed",
    # There too it turns the deterministic mode on, whatever its name suggests.
    "train_fast": "deterministic",
    "momentum_factor": "momentum",
    "local_step": "local_steps",
    "checkpoint": "checkpoint_dir",
}


def translate(flags: dict[str, str], variables: dict[str, str]) -> None:
    for old, new in _RENAMED.items():
        if old in flags:
            flags.setdefault(new, flags.pop(old))
    if flags.get("resume") == "":
        flags["resume"] = "latest"
    if flags.pop("on_cuda", "true").lower() in ("false", "no", "f", "n", "0"):
        flags.setdefault("device", "cpu")
    if "n_mpi_process" in flags:
        counts = flags.pop("n_mpi_process"), flags.get("n_sub_process", "1"), variables.get("NUM_NODES", "1")
        if not all(count.isdecimal() and int(count) for count in counts):
            raise UsageError("--n_mpi_process, --n_sub_process and NUM_NODES must be whole numbers from 1.")
        vertices, each, nodes = map(int, counts)
        if vertices * each % nodes:
            raise UsageError(f"--n_mpi_process: {vertices * each} processes do not divide among {nodes} nodes.")
        variables["NUM_DEVICES"] = str(vertices * each // nodes)
