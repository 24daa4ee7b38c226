"""Running programs to their end and waiting for conditions, with errors that say what went wrong."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class BedError(Exception):
    """A step of the test bed failed."""


class UnavailableError(Exception):
    """This machine cannot have the test bed; the message is the reason."""


class CommandError(subprocess.CalledProcessError):
    def __str__(self):
        return f"{super().__str__()}\n{self.stdout[-3000:]}{self.stderr[-3000:]}"


def search_path():
    return f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}"


def run(*command, input=None, check=True, timeout=900, env=None):
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        input=input or "",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        env={**os.environ, "PATH": search_path(), **(env or {})},
        check=False,
    )
    if check and done.returncode:
        raise CommandError(done.returncode, words, done.stdout, done.stderr)
    return done


def wait_until(condition, what, timeout=90, interval=0.2):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise BedError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


def for_each(action, items):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, items))


def together(*actions):
    return for_each(lambda action: action(), actions)


def say(message):
    sys.stderr.write(f"testbed: {message}\n")
