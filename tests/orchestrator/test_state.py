"""States that the test cluster cannot reach, or only slowly, from objects written as GKE and its controllers would."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from orchestrator.kubernetes.endgame import Wait, final_wait
from orchestrator.kubernetes.state import Phase, State, derive
from orchestrator.kubernetes.view import Capacity, Event, Pod, Top, View
from workload.contract.collector import Collector
from workload.contract.events import Envelope, RunEnded
from workload.contract.framing import frame_lines
from workload.runtime.publisher import ROTATION_SECONDS

START = 1_800_000_000


def at(seconds):
    return datetime.fromtimestamp(START + seconds, UTC).isoformat()


def condition(kind, status, reason="", message="", seconds=0):
    return {
        "type": kind,
        "status": str(status),
        "reason": reason,
        "message": message,
        "lastTransitionTime": at(seconds),
    }


def pod(index, state=None, conditions=(), attempt=0, created=0, deleted=None, **status):
    meta = {"name": f"p{index}", "uid": f"{index}-{attempt}-{created}", "creationTimestamp": at(created)}
    meta["annotations"] = {"batch.kubernetes.io/job-completion-index": str(index)}
    meta["labels"] = {"jobset.sigs.k8s.io/restart-attempt": str(attempt)}
    containers = [{"name": "workload", "state": state}] if state else []
    return Pod.of(
        {
            "metadata": meta | ({} if deleted is None else {"deletionTimestamp": at(deleted)}),
            "spec": {"nodeName": f"n{index}"} if state else {},
            "status": {"conditions": conditions, "containerStatuses": containers, **status},
        }
    )


def event(about, reason, message="", first=1, last=1):
    return Event(about.name, about.uid, reason, message, START + first, START + last)


RUNNING, CREATING = {"running": {}}, {"waiting": {"reason": "ContainerCreating"}}
STUCK = pod(1, conditions=[condition("PodScheduled", False, "Unschedulable", "0/1 nodes are available")])


@pytest.fixture
def top(rendered):
    return rendered(nodes=2, gpus=8, max_restarts=1, image="i")[0]


@pytest.fixture
def state(top):
    def state(seconds, pods, events=(), status=None, suspend=False, **answers):
        data = top | {"metadata": top["metadata"] | {"creationTimestamp": at(0)}, "status": status}
        data["spec"] = top["spec"] | {"suspend": suspend}
        return derive(
            View(START + seconds, Top(data), pods, list(events), **{"capacity": Capacity("None free.")} | answers), []
        )

    return state


def test_pods_without_a_node_are_waited_for_only_while_something_is_at_work(state):
    pods, growing = [pod(0, RUNNING), STUCK], event(STUCK, "TriggeredScaleUp", "1->2")
    assert state(10, pods).failure.reason == "Unschedulable"
    assert "autoscaler to answer" in state(30, pods, may_have_autoscaler=True).text
    assert state(200, pods, may_have_autoscaler=True).failure.reason == "Unschedulable"
    assert state(600, pods, [growing]).detail == "1 of 2 nodes up, 8 GPUs idle, 10m"
    assert (
        state(
            600, pods, [growing, event(STUCK, "NotTriggerScaleUp", "1 in backoff after failed scale-up", last=9)]
        ).failure
        is None
    )
    at_most = event(STUCK, "NotTriggerScaleUp", "1 max node group size reached", last=9)
    assert (
        "autoscaler: 1 max node group size reached"
        in state(20, pods, [growing, at_most], may_have_autoscaler=True).failure.log
    )
    assert "releasing" in state(20, pods, capacity=Capacity("", is_freeing=True)).text
    assert "preempted" in state(20, [pods[0], replace(STUCK, is_preempting=True)]).text
    assert "adding nodes" in state(1300, pods, [growing]).failure.message


def test_a_scale_up_that_fails_is_not_shown_as_progress(state):
    pods, growing = [pod(0, RUNNING), STUCK], event(STUCK, "TriggeredScaleUp", "1->2")
    stock_out, quota = (
        event(STUCK, "FailedScaleUp", f"GCE {why}", last=9) for why in ("out of resources", "quota exceeded")
    )
    assert "trying again: GCE out of resources" in state(60, pods, [growing, stock_out]).text
    assert "autoscaler: GCE quota exceeded" in state(60, pods, [growing, quota]).failure.log


def test_a_queue_is_given_time_to_free_the_nodes_that_it_promised(state):
    admitted = {"conditions": [condition("Suspended", False, seconds=1)]}
    assert "the queue has admitted" in state(30, [pod(0, RUNNING), STUCK], status=admitted).text
    assert state(200, [pod(0, RUNNING), STUCK], status=admitted).failure.reason == "Unschedulable"


def test_a_pull_that_was_cut_off_is_tried_again_for_a_while(state):
    pods = [pod(0, RUNNING), pod(1, {"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}})]
    cut_off = event(pods[1], "Failed", "Failed to pull image: read: connection reset by peer")
    assert state(60, pods, [cut_off]).failure is None
    assert state(300, pods, [cut_off]).failure.log == [cut_off.message]


def test_the_launcher_waits_for_rank_0_to_repeat_results_that_the_log_lost(top):
    view, collector = View(START, Top(top | {"metadata": top["metadata"] | {"creationTimestamp": at(0)}})), Collector()
    ending = Envelope(event=RunEnded(status="succeeded", at=at(0))).model_dump_json().encode()
    collector.feed(*frame_lines("0123abcd", "r2", ending))
    assert final_wait(State(Phase.RUNNING), view, collector, log_is_open=True).value > ROTATION_SECONDS
    assert final_wait(State(Phase.ENDED), view, collector, log_is_open=False) == Wait.TABLE


def test_time_in_a_queue_counts_toward_no_timeout_and_evicted_pods_are_no_failure(state):
    evicted = [pod(index, {"terminated": {"exitCode": 130}}, deleted=100) for index in (0, 1)]
    assert state(90_000, evicted, suspend=True, queue_message="no quota").text == "Queued: no quota"
    resumed = {"conditions": [condition("Suspended", False, seconds=90_000)]}
    pods = [*evicted, pod(0, CREATING, created=90_000), pod(1, CREATING, created=90_000)]
    assert state(90_010, pods, status=resumed).phase == Phase.STARTING
    assert state(91_300, pods, status=resumed).failure.reason == "StartTimeout"


def test_a_spot_preemption_restarts_until_no_restart_is_left(state):
    def preempted(attempt):
        shutdown = condition(
            "DisruptionTarget",
            True,
            "TerminationByKubelet",
            "Pod was terminated in response to imminent node shutdown.",
        )
        return [pod(0, RUNNING, attempt=attempt), pod(1, RUNNING, [shutdown], attempt)]

    assert state(50, preempted(0)).phase == Phase.RESTARTING
    assert (
        state(50, [*preempted(0), pod(0, RUNNING, attempt=1), pod(1, RUNNING, attempt=1)], status={"restarts": 1}).phase
        == Phase.RUNNING
    )
    failure = state(50, preempted(1), status={"restarts": 1}).failure
    assert (failure.reason, failure.node) == ("Preempted", "n1")


@pytest.mark.parametrize(
    ("culprit", "events", "reason"),
    [
        (pod(1, {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}), [], "OOMKilled"),
        (pod(1, {"terminated": {"exitCode": 1, "message": "CUDA driver version is insufficient"}}), [], "DriverTooOld"),
        (
            pod(1, {"terminated": {"exitCode": 128, "reason": "StartError", "message": "python: not found"}}),
            [],
            "ImageUnsuitable",
        ),
        (
            pod(1, CREATING, phase="Failed", reason="UnexpectedAdmissionError", message="no healthy devices"),
            [],
            "PodRejected",
        ),
        (
            pod(1, RUNNING, phase="Failed", reason="Evicted", message="Pod ephemeral local storage usage exceeds"),
            [],
            "ScratchDiskFull",
        ),
        (pod(1, RUNNING, [condition("DisruptionTarget", True, "DeletionByPodGC")]), [], "NodeLost"),
        (pod(1, RUNNING, deleted=5), [], "PodDeleted"),
        (
            pod(1, CREATING),
            [("FailedMount", "MountVolume.SetUp failed: rpc error: code = PermissionDenied")],
            "VolumeMissing",
        ),
        (pod(1, CREATING), [("FailedCreatePodSandBox", 'network "vpc1" not found')], "PodNetworkFailed"),
    ],
)
def test_the_cause_is_told_from_the_deletion_of_node_0_that_follows(state, culprit, events, reason):
    victim = pod(0, {"terminated": {"exitCode": 130, "message": '{"reason": "Cancelled", "message": ""}'}}, deleted=9)
    failure = state(100, [victim, culprit], [event(culprit, *each) for each in events]).failure
    assert (failure.reason, failure.node_rank) == (reason, 1) and failure.advice


def test_passing_trouble_on_a_new_node_is_waited_out(state):
    throttled = pod(0, {"waiting": {"reason": "ErrImagePull", "message": "pull QPS exceeded"}})
    no_driver = event(
        late := pod(1, CREATING), "FailedMount", "not found in the list of registered CSI drivers", last=20
    )
    assert "CSI drivers" in state(25, [throttled, late], [no_driver]).text
    assert state(100, [throttled, late], [replace(no_driver, last=START + 90)]).failure.reason == "VolumeMissing"


def test_a_jobs_events_count_only_for_their_own_attempt(state, top):
    job = f"{top['metadata']['name']}-w-0"
    pods = [pod(index, RUNNING, deleted=5000) for index in (0, 1)]
    deadline = Event(job, "first", "DeadlineExceeded", "", START + 5000, START + 5000)
    assert state(5000, pods, [deadline]).failure.reason == "Timeout"
    assert state(5001, pods, [deadline], status={"restarts": 1}).phase == Phase.STARTING
