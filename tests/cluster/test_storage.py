"""The storage benchmarks on a volume that pods share."""

from tests.commands import find
from tests.storage_runs import SMALL_SHARDS, absence, spec_file


def test_stock_code_loads_what_a_run_kept_on_a_claim(user):
    folder = user.claim("checkpoints")
    saving = SMALL_SHARDS | {"strategies": ["direct"], "keep_files": True, "distributed_filesystem": True}
    cases = {"save": saving | {"save_only": True}, "load": SMALL_SHARDS | {"load_only": True}}
    record = user.launch("-f", spec_file(user.commands, cases, nodes=2, storage="pvc://checkpoints")).record

    load = find(record, "load_time", strategy="lightning")["details"]
    assert load["cold"] and load["saved_by"] == "direct" and len(load["throughput_by_node"]) == 2
    assert absence(record, "load_time") == "save_only is set"
    (kept,) = folder.iterdir()
    assert load["stored_bytes"] == sum(
        path.stat().st_size for path in (kept / "direct-1").iterdir() if path.suffix != ".json"
    )
