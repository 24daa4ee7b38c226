"""A real CronJob, whose launcher has only the rights that the schedule gives it."""

import json

import yaml

from tests.cluster.user import QUICK
from tests.testbed.commands import wait_until

NEVER = "0 0 31 2 *"
SLOT = "batch.kubernetes.io/cronjob-scheduled-timestamp"


def test_a_slot_runs_once_a_killed_launcher_frees_its_gpus_and_the_history_is_read_from_outside(cluster, user):
    history, work = user.claim("history") / "runs", user.claim("work")
    admin = {"KUBECONFIG": cluster.kubeconfig, "ORCHESTRATOR_STORE_NAMESPACE": user.namespace}

    def schedule(*args, exit_code=0):
        return user.commands.orchestrator("schedule", *args, "-n", user.namespace, env=admin, exit_code=exit_code)

    def launchers():
        return cluster.get("jobs", None, user.namespace, "gpubench/schedule=nightly")

    def ending(name):
        conditions = user.get("job", name)["status"].get("conditions", [])
        return next((each["type"] for each in conditions if each["type"] in ("Complete", "Failed")), None)

    def log_at_end(name, expected):
        found = wait_until(lambda: ending(name), f"{name} to end", timeout=240, interval=1)
        log = user.kubectl("logs", f"--selector=job-name={name}", "--tail=-1").stdout
        assert found == expected, log
        return log

    def runs_on_cluster():
        return cluster.get("pods", None, user.namespace, "gpubench/run")

    # Later launchers find what the first has installed.
    patch = {"spec": {"volumes": [{"name": "work", "emptyDir": None, "hostPath": {"path": str(work)}}]}}
    shape = ["--gpus=1", "--device=cpu", "--machine=generic", "--image", cluster.workload_image]
    launcher = ["--launcher-image", cluster.stock_image, "--pip-index-url", cluster.index_url]
    store = ["--store", "pvc://history/runs"]
    try:
        launcher.append(f"--launcher-patch={json.dumps(patch)}")
        schedule("create", "nightly", *QUICK, "--cron", "* * * * *", *shape, *launcher, *store)
        (fired,) = wait_until(launchers, "the CronJob to fire", timeout=90, interval=0.5)
        user.kubectl("patch", "cronjob", "nightly", "--patch", '{"spec": {"suspend": true}}')
        assert "never overlap" in schedule("trigger", "nightly", exit_code=2).stderr
        schedule(
            "update", "nightly", "--cron", NEVER, "--set=allreduce.num_epochs=10000", "--set=allreduce.num_buckets=999"
        )
        assert "too little history" in log_at_end(fired["metadata"]["name"], "Complete")

        twin = yaml.safe_load(
            user.kubectl("create", "job", "twin", "--from=cronjob/nightly", "--dry-run=client", "-oyaml").stdout
        )
        twin["metadata"]["annotations"][SLOT] = fired["metadata"]["annotations"][SLOT]
        user.apply(twin)
        assert "has already run this slot" in log_at_end("twin", "Complete")

        job = schedule("trigger", "nightly").stdout.strip().removeprefix("job/")
        wait_until(runs_on_cluster, "the night's run", timeout=120, interval=0.5)
        user.kubectl("delete", "pod", f"--selector=job-name={job}", "--force", "--grace-period=0")
        wait_until(lambda: not runs_on_cluster(), "the GPUs to be freed", interval=0.5)
        wait_until(lambda: len(list(history.glob("*/record.json"))) == 2, "the night's record", timeout=120)

        killed, first = user.commands.orchestrator("runs", *store, "--json", env=admin).record
        assert first["status"] == "succeeded" and killed["failure"]["reason"] in ("LauncherKilled", "Cancelled")
        (listed,) = schedule("list", "--json").record
        assert (listed["cron"], listed["suspended"], listed["last_night"]["job"]) == (NEVER, True, job)
    finally:
        schedule("delete", "nightly")
    kinds = "cronjobs,configmaps,serviceaccounts,roles,rolebindings"
    assert cluster.get(kinds, None, user.namespace, "gpubench/schedule") == []
