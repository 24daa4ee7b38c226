"""Follows a run on a cluster to its end, for a launch and for `attach` alike."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from orchestrator.interrupts import Interrupts
from orchestrator.kubernetes import waiting
from orchestrator.kubernetes.api import Api, ApiError
from orchestrator.kubernetes.logs import LogFollower, log_tail
from orchestrator.kubernetes.observer import Observer
from orchestrator.kubernetes.scheduling import unschedulable
from orchestrator.kubernetes.state import Phase, State, derive
from orchestrator.kubernetes.view import Pod, Top, View
from orchestrator.outcome import CANCELLED, Outcome, conclude, is_conclusive
from orchestrator.progress import Progress, show_event
from workload.contract.collector import Collector
from workload.contract.events import attached_files
from workload.contract.framing import telling_lines
from workload.contract.record import Failure

_TICK_SECONDS = 0.5
# A thousand pods change many times a second, and each look takes in all of them.
_SHORTEST_TICK_SECONDS = 0.03
# The watches are separate streams, so a cause can arrive just after its effect.
_SETTLE_SECONDS = 1.5
_LAST_LINES_SECONDS = 4
# With nothing else to go on, the log is worth a longer wait.
_ONLY_SOURCE_SECONDS = 60
# For Kubernetes to say why a node that rank 0 saw go has gone.
_CAUSE_SECONDS = 8
_RESTART_SECONDS = 600
_MOST_LOGS_ON_SUCCESS = 8
_MOST_LOGS_ON_FAILURE = 4


class Follower:
    def __init__(self, api: Api, top: Top, progress: Progress) -> None:
        self._api, self._progress = api, progress
        self._observer = Observer(api, top)
        self._view = View(api.now(), top)
        self._collector, self._has_spoken = Collector(), False
        self._log: LogFollower | None = None
        self._node_0_uid: str | None = None
        self._since: dict[str, float] = {}
        self._answers: dict[str, tuple[float, Any]] = {}

    def follow(self, interrupts: Interrupts, cancel: bool = False) -> Outcome:
        """Raises RunError if the cluster goes out of sight. The run may then still be going."""
        try:
            try:
                with interrupts.allowed():
                    cause = self._until_ended(cancel)
            except KeyboardInterrupt:
                self._progress.status("Cancelling")
                cause = CANCELLED
            self._read_log()
            return self._outcome(cause)
        finally:
            self._observer.stop()
            if self._log:
                self._log.stop()

    def _until_ended(self, cancel: bool) -> Failure | None:
        while True:
            self._observer.changed.clear()
            self._view = self._with_answers(self._observer.view())
            self._track_node_0(self._view.node_0)
            self._read_log()
            state = derive(self._view, self._collector.missing_nodes)
            if self._collector.is_whole and is_conclusive(self._collector):
                # The table follows the last result line at once, and the log should have it.
                if self._lasted("whole", True, 0.1):
                    return None
                time.sleep(_SHORTEST_TICK_SECONDS)
                continue
            if not self._observer.is_in_touch:
                # No wait runs down while nothing can be seen.
                self._since = {name: since for name, since in self._since.items() if name == "lost"}
                if self._lasted("lost", True, 3):
                    self._progress.status("Out of touch with the API server; trying again")
            elif cancel and self._lasted("cancel", True, 1) and state.phase != Phase.ENDED:
                return CANCELLED
            elif self._is_over(state):
                return state.failure or self._unexplained()
            else:
                self._show(state)
            time.sleep(_SHORTEST_TICK_SECONDS * (1 + len(self._view.all_pods) // 100))
            self._observer.changed.wait(_TICK_SECONDS)

    def _is_over(self, state: State) -> bool:
        self._since.pop("lost", None)
        node_0, ending = self._view.node_0, self._collector.ending
        if self._log and self._log.error and self._lasted("no log", self._log.error.failure.reason == "Forbidden", 8):
            raise self._log.error
        if self._lasted("restart", state.phase == Phase.RESTARTING, _RESTART_SECONDS):
            return True
        if self._lasted("rank 0 ended", ending is not None and not self._view.top.may_restart, _CAUSE_SECONDS):
            return True
        has_ended = state.phase == Phase.ENDED
        if not self._lasted("ended", has_ended, _SETTLE_SECONDS):
            return False
        # Rank 0 says what it has when it is stopped, which a failed Job does at once.
        being_stopped = node_0 is not None and (node_0.has_ended or node_0.deleted is not None)
        if self._log and not self._log.is_finished and being_stopped:
            return self._lasted("ended", True, _LAST_LINES_SECONDS if state.failure else _ONLY_SOURCE_SECONDS)
        return state.failure is not None or ending is None or is_conclusive(self._collector)

    def _unexplained(self) -> Failure | None:
        """A run that rank 0 calls cancelled, and that nobody here cancelled, has failed."""
        if (ending := self._collector.ending) and ending.status == "cancelled":
            message = "Node 0 was told to stop, and Kubernetes does not say by whom."
            return Failure(
                reason="NodeLost", message=message, node_rank=0, advice="See `kubectl get events`, and run again."
            )
        return None

    def _lasted(self, name: str, holds: bool, seconds: float) -> bool:
        if not holds:
            self._since.pop(name, None)
        return holds and time.monotonic() - self._since.setdefault(name, time.monotonic()) >= seconds

    def _show(self, state: State) -> None:
        if state.text and not (state.phase == Phase.RUNNING and self._has_spoken):
            self._progress.status(state.text, state.detail)

    def _with_answers(self, view: View) -> View:
        if view.top.is_suspended:
            return replace(
                view, queue_message=self._answer("queue", 3, lambda: waiting.queue_message(self._api, view.top))
            )
        if unschedulable(view):
            capacity = self._answer(
                "capacity", 3 + view.top.nodes / 20, lambda: waiting.capacity_for(self._api, view.top)
            )
            can_grow = self._answer("autoscaler", 3600, lambda: waiting.may_have_autoscaler(self._api))
            return replace(view, capacity=capacity, may_have_autoscaler=bool(can_grow))
        return view

    def _answer(self, name: str, good_for: float, ask: Callable[[], Any]) -> Any:
        if name not in self._answers or time.monotonic() - self._answers[name][0] > good_for:
            try:
                answer = ask()
            except ApiError:
                return None
            self._answers[name] = time.monotonic(), answer
        return self._answers[name][1]

    def _track_node_0(self, pod: Pod | None) -> None:
        """Each attempt has its own pod, and so its own log and its own results."""
        is_superseded = self._view.top.is_suspended or any(
            each.uid == self._node_0_uid and each.attempt != self._view.top.restarts for each in self._view.all_pods
        )
        if self._log and (is_superseded or (pod and pod.uid != self._node_0_uid)):
            self._log.stop()
            self._log, self._node_0_uid, self._collector, self._has_spoken = None, None, Collector(), False
            self._progress.say("The run starts afresh, and what it has measured so far is dropped")
        if pod and pod.has_started and self._log is None:
            self._log, self._node_0_uid = LogFollower(self._api, pod.name, self._observer.changed), pod.uid
        if pod and pod.has_ended and self._log:
            self._log.note_container_ended()

    def _read_log(self) -> None:
        for line in self._log.new_lines() if self._log else ():
            for event in self._collector.feed(line):
                # While pods are missing, the cluster says more about why than rank 0 does.
                if not getattr(event, "missing_nodes", None):
                    self._has_spoken |= event.kind == "progress"
                    show_event(event, self._progress)

    def _outcome(self, cause: Failure | None) -> Outcome:
        view, collector = self._view, self._collector
        logs = {0: self._log.text} if self._log else {}
        blamed = cause or (collector.ending.failure if collector.ending else None)
        logs |= self._other_logs(blamed)
        # The other nodes print the result lines too.
        for node_rank, log in logs.items() if not collector.is_whole else ():
            for line in log.decode(errors="replace").splitlines() if node_rank else ():
                collector.feed(line, source=str(node_rank))
        if cause and not cause.log and cause.node_rank in logs:
            cause = cause.model_copy(update={"log": telling_lines(logs[cause.node_rank], count=6)})
        ended = view.top.condition("Failed")
        record = conclude(
            view.top.handover.opening, collector, cause, datetime.fromtimestamp(ended.since, UTC) if ended else None
        )
        if view.node_0 and view.node_0.workload.image_id:
            record.environment["image_id"] = view.node_0.workload.image_id
        if view.top.restarts:
            record.environment["restarts"] = view.top.restarts
            record.notices.append(
                f"This is attempt {view.top.restarts + 1}. The earlier ones were disrupted, and their results dropped."
            )
        ends_by_itself = is_conclusive(collector) and "world_size" in record.environment
        logs = {node_rank: log for node_rank, log in logs.items() if log}
        return Outcome(record, logs, attached_files(collector.events), ends_by_itself)

    def _other_logs(self, failure: Failure | None) -> dict[int, bytes]:
        pods = [pod for pod in self._view.pods if pod.index and pod.has_started and not pod.is_gone]
        if failure and failure.reason == "NodeLost":
            pods = [pod for pod in pods if pod.index != failure.node_rank or pod.has_ended]
        if failure or not self._collector.is_whole:
            blamed = failure.node_rank if failure else None
            pods = sorted(pods, key=lambda pod: (pod.index != blamed, not pod.workload.exit_code))[
                :_MOST_LOGS_ON_FAILURE
            ]
        elif len(pods) >= _MOST_LOGS_ON_SUCCESS:
            pods = []
        with ThreadPoolExecutor(_MOST_LOGS_ON_FAILURE) as pool:
            return dict(
                zip((pod.index for pod in pods), pool.map(lambda pod: log_tail(self._api, pod.name), pods), strict=True)
            )
