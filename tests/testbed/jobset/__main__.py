"""Runs the webhooks, and reconciles every JobSet whenever a JobSet or one of their Jobs changes."""

import contextlib
import threading
import time
import traceback

from tests.testbed.api import FAILURES, Api
from tests.testbed.commands import say
from tests.testbed.jobset import names, webhook
from tests.testbed.jobset.reconciler import Reconciler

JOBS = f"/apis/batch/v1/jobs?labelSelector={names.LABEL}jobset-uid"
# Retries and TTLs have no change to wake them.
IDLE_SECONDS = 1


def _signal_changes(path, changed):
    while True:
        with contextlib.suppress(*FAILURES, ValueError), Api(timeout=None) as api:
            for _ in api.watch(path):
                changed.set()
        time.sleep(0.5)


def _reconcile_all(api):
    jobsets = api.call("GET", names.JOBSETS)["items"]
    jobs = api.call("GET", JOBS)["items"] if jobsets else []
    for jobset in jobsets:
        uid = jobset["metadata"]["uid"]
        owned = [job for job in jobs if any(ref["uid"] == uid for ref in job["metadata"].get("ownerReferences", []))]
        try:
            Reconciler(api, jobset, owned).run()
        except FAILURES as error:
            say(f"{jobset['metadata']['namespace']}/{jobset['metadata']['name']}: {error}")
        except Exception:
            # One odd JobSet must not stop the others.
            traceback.print_exc()


def main():
    changed = threading.Event()
    threading.Thread(target=webhook.serve, daemon=True).start()
    for path in (f"{names.JOBSETS}?watch=true", f"{JOBS}&watch=true"):
        threading.Thread(target=_signal_changes, args=(path, changed), daemon=True).start()
    with Api() as api:
        while True:
            changed.wait(IDLE_SECONDS)
            changed.clear()
            with contextlib.suppress(*FAILURES):
                _reconcile_all(api)


if __name__ == "__main__":
    main()
