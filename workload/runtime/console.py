"""The node's output. All of it passes here, so that it is redacted and whole lines stay whole."""

import contextlib
import os
import select

from workload.contract.redaction import Redactor

_STDOUT, _STDERR = 1, 2


class Console:
    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self.bytes_written = 0

    def say(self, text: str) -> None:
        self._write(_STDERR, self.redactor.text(text))

    def result(self, text: str) -> None:
        """For text made from events, which are redacted before they are encoded."""
        self._write(_STDOUT, text)

    def _write(self, descriptor: int, text: str) -> None:
        rest = memoryview(text.encode(errors="replace") + b"\n")
        self.bytes_written += len(rest)
        # A reader that has gone must not stop the run.
        with contextlib.suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(descriptor, rest) :]
                except BlockingIOError:
                    select.select([], [descriptor], [])
