"""A user's own model, from the launcher's disk to the pods, and its trace back."""

import gzip
import json
import shutil

import pytest

from tests.commands import ROOT, find

SHORT = {"name": "train-step", "warmup_steps": 1, "num_steps": 2}
NEEDS_A_PACKAGE = """\
import markdown_it
from config import Train

class Broken(Train):
    def get_loss_weights(self):
        return 1 / 0
"""


@pytest.mark.long
def test_files_packages_and_volumes_reach_the_pods_and_traces_come_back(user, cluster):
    import torch

    folder, volume = user.commands.folder, user.claim("inputs")
    shutil.copytree(ROOT / "examples/own_model", folder / "mine")
    (folder / "mine/broken.py").write_text(NEEDS_A_PACKAGE)
    (volume / "images").mkdir()
    torch.save(torch.ones(1, 32, 32), volume / "images/one.pt")
    torch.save({"encoder.0.bias": torch.zeros(16)}, volume / "weights.pt")
    inputs = {"data": "pvc://inputs/images", "weights": "pvc://inputs/weights.pt"}
    sync = {"name": "model-sync", "graphs": "complete", "n_comm_rounds": 2, "checkpoint_dir": "pvc://inputs/saved"}
    benchmarks = [
        SHORT | inputs | {"config": "mine/config.py", "profiler": "trace.json"},
        SHORT | {"config": "mine/broken.py", "profile": "Broken", "packages": "markdown-it-py"},
        SHORT | {"width": 16, "profiler": "pvc://inputs/traces/kept.json"},
        sync,
        sync | {"resume": "latest", "n_comm_rounds": 3},
    ]
    (folder / "spec.json").write_text(json.dumps({"nodes": 2, "procs": 1, "benchmarks": benchmarks}))
    record = user.launch("-f", "spec.json", "--pip-index-url", cluster.index_url, exit_code=1).record

    assert [each["name"] for each in record["benchmarks"] if each["failure"]] == ["train-step"]
    assert record["failure"]["message"] == "mine/broken.py:6: ZeroDivisionError: division by zero"
    assert any("installed markdown-it-py==" in notice and "mdurl==" in notice for notice in record["notices"])
    assert find(record, "time", phase="total", model="config.py:Train")["details"]["weights"]["loaded"] == 1
    attached = (user.commands.store / record["run_id"] / record["attachments"][0]).read_bytes()
    assert b"aten::convolution" in gzip.decompress(attached)
    assert json.loads((volume / "traces/kept.json").read_text())["traceEvents"]
    assert find(record, "resume_time")["details"]["round"] == 2
