import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workload.contract.explanations import explained
from workload.contract.handover import read_termination_message, termination_message
from workload.contract.limits import Limits
from workload.contract.record import Failure
from workload.contract.redaction import Redactor, looks_secret


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 11040).", "DriverTooOld"),
        ("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'", "DriverTooOld"),
        ("CUDA error: no kernel image is available for execution on the device", "GpuNewerThanImage"),
        ("Found no NVIDIA driver on your system.", "DriverNotFound"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "GpuOutOfMemory"),
        ("CUDA error: uncorrectable ECC error encountered", "GpuFault"),
        ("Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)", "SharedMemoryTooSmall"),
        ("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "GpuSharedByRanks"),
        ("NCCL WARN Bootstrap : no socket interface found", "NetworkInterfaceMissing"),
        ("OSError: [Errno 28] No space left on device", "StorageFull"),
        ("ZeroDivisionError: division by zero", "PythonError"),
    ],
)
def test_common_errors_get_a_plain_explanation(error, reason):
    for failure in (
        Failure(reason="PythonError", message=error),
        Failure(reason="PythonError", message="x", log=[error]),
    ):
        assert explained(failure).reason == reason
        assert bool(explained(failure).advice) == (reason != "PythonError")


@given(st.text(max_size=20), st.integers(0, 2000), st.integers(0, 40))
def test_a_termination_message_is_whole_json_within_the_kubelets_limit(text, repeats, lines):
    failure = Failure(reason="R", message=text * repeats, advice=text * repeats, log=[text * 30] * lines, node_rank=3)
    message = termination_message(failure)
    read = read_termination_message(message.decode())
    assert len(message) <= 4096
    assert read.node_rank == 3 and failure.message.startswith(read.message)


def test_which_variables_look_secret():
    assert all(map(looks_secret, ["PGPASSWORD", "GOOGLE_CREDENTIALS", "GITHUB_PAT", "AUTH_HEADER", "wandb_api_key"]))
    assert not any(map(looks_secret, ["PATH", "TOKENIZERS_PARALLELISM", "NCCL_DEBUG", "GIT_AUTHOR_NAME"]))


def test_secrets_are_hidden_by_name_by_source_and_in_urls():
    redactor = Redactor({"HF_TOKEN": "hf_abcdef", "HUB": "from-a-secret", "MODE": "visible-value"}, ["HUB"])
    shown = json.dumps(redactor.data({"log": ["hf_abcdef from-a-secret visible-value https://me:p@ss@host/x"]}))
    assert shown == '{"log": ["[redacted] [redacted] visible-value https://[redacted]@host/x"]}'


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/cpu.max": "50000 100000",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
        }
        | {"sys/fs/cgroup/a/b/memory.max": "4096", "sys/fs/cgroup/a/b/memory.events": "oom 3\noom_kill 2"},
        {"proc/self/cgroup": "3:cpu,cpuacct:/pod\n2:memory:/pod", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000"}
        | {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000", "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096"}
        | {"sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 2"},
    ],
    ids=["v2", "v1"],
)
def test_limits_come_from_either_version_of_cgroups(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    limits = Limits(tmp_path)
    assert (limits.cpus(), limits.memory(), limits.oom_kills()) == (0.5, 4096, 2)
