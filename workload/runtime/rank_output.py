"""Relays what a rank prints, keeps its last lines, and reads NCCL's account of itself out of them."""

import re
from collections import deque
from collections.abc import Callable, Mapping

from workload.runtime.console import Console
from workload.runtime.messages import NcclSeen

_TAIL_LINES = 12
_LONGEST_LINE = 2**20
# NCCL's watchdog ends a rank with an abort, and the cause is then pages above a C++ backtrace.
_ALARM = re.compile(r"NCCL WARN|what\(\):|nccl\w+Error|Last error|CUDA error|NET/\w+ ?:")
_BACKTRACE = re.compile(r"frame #\d+:|Exception raised from|Extension modules:")
_NCCL_VERSION = re.compile(r"NCCL version (\d+\.\d+\.\d+)")
_NCCL_TRANSPORT = re.compile(r"NCCL INFO Using network (\S+)")


def nccl_logging_variables(environ: Mapping[str, str], must_see_it: bool) -> dict[str, str]:
    """NCCL names its transport only in its INFO log. A log that it opens as a file is not held in a buffer."""
    variables = {"NCCL_DEBUG_FILE": "/dev/stdout" if must_see_it else environ.get("NCCL_DEBUG_FILE", "/dev/stdout")}
    if not _user_wants_nccl_info(environ):
        variables |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
    elif (subsystems := environ.get("NCCL_DEBUG_SUBSYS")) and not subsystems.startswith("^"):
        variables["NCCL_DEBUG_SUBSYS"] = f"{subsystems},INIT"
    return variables


def _user_wants_nccl_info(environ: Mapping[str, str]) -> bool:
    return environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")


class RankOutput:
    def __init__(
        self, rank: int, console: Console, environ: Mapping[str, str], on_nccl: Callable[[NcclSeen], None]
    ) -> None:
        self._prefix, self._console, self._on_nccl = f"[rank {rank}] ", console, on_nccl
        self._shows_nccl_info = _user_wants_nccl_info(environ)
        self._unfinished = b""
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._alarms: list[str] = []

    @property
    def alarms(self) -> list[str]:
        """The first complaints of NCCL and CUDA."""
        return self._shown(self._alarms)

    @property
    def tail(self) -> list[str]:
        return self._shown([*self._alarms, *(line for line in self._tail if line not in self._alarms)])

    def _shown(self, lines: list[str]) -> list[str]:
        return [self._console.redactor.text(line)[:400] for line in lines]

    def feed(self, chunk: bytes) -> None:
        """An empty chunk is the end."""
        text = self._unfinished + chunk
        end = text.rfind(b"\n") + 1 if chunk and len(text) < _LONGEST_LINE else len(text)
        self._unfinished = text[end:]
        shown = []
        for line in text[:end].decode(errors="replace").splitlines():
            if "NCCL" in line:
                self._read_nccl(line)
            if "NCCL INFO" not in line and line.strip() and not _BACKTRACE.match(line):
                self._tail.append(line)
                if len(self._alarms) < _TAIL_LINES // 2 and _ALARM.search(line) and line not in self._alarms:
                    self._alarms.append(line)
            if self._shows_nccl_info or "NCCL INFO" not in line:
                shown.append(self._prefix + line)
        if shown:
            self._console.say("\n".join(shown))

    def _read_nccl(self, line: str) -> None:
        if match := _NCCL_VERSION.search(line):
            self._on_nccl(NcclSeen(version=match[1]))
        if match := _NCCL_TRANSPORT.search(line):
            self._on_nccl(NcclSeen(transport=match[1]))
