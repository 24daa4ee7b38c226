"""DeepSpeed's tensor-save benchmark for FastPersist."""

from workload.contract.errors import UsageError
from workload.contract.units import parse_whole_number

BENCHMARK = "tensor-io"
SWITCHES = ()


def translate(flags: dict[str, str], variables: dict[str, str]) -> None:
    if not {"folder", "mb_size"} & flags.keys():
        return
    for theirs, ours in (("folder", "storage"), ("mb_size", "size")):
        if theirs in flags and ours in flags:
            raise UsageError(f"--{theirs} and --{ours} set the same thing. Drop one.")
    if "folder" in flags:
        flags["storage"] = flags.pop("folder")
    if "mb_size" in flags:
        try:
            flags["size"] = f"{parse_whole_number(flags.pop('mb_size'))}MiB"
        except ValueError as error:
            raise UsageError(f"--mb_size: {error} of MiB.") from None
    # Its command line means its defaults.
    writers = "torch,discard,python,gds,direct" if flags.get("gpu") == "true" else "torch,discard,python,direct"
    flags.update({"writers": writers, "gpu": "false", "zipfile": "false", "statistics": "true"} | flags)
