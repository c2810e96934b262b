"""Child processes that never outlive their parent."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from schemas.errors import UnreachableError

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_LARGEST_LOG = 20 << 20
_START_SECONDS = 180


def free_port(preferred: int = 0) -> int:
    try:
        with socket.create_server((LOOPBACK, preferred)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        if not preferred:
            raise
        return free_port()


def tie_to_parent(signal_number: int) -> Callable[[], None]:
    """For a child to call before it runs its program."""
    libc = ctypes.CDLL(None)

    def prepare() -> None:
        # Ctrl-C reaches the whole process group, but the parent decides the order of stopping.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if sys.platform == "linux":
            libc.prctl(_PR_SET_PDEATHSIG, int(signal_number))

    return prepare


class Child:
    """Start it from a thread that lasts: Linux ties a child to the thread that made it."""

    def __init__(
        self,
        title: str,
        command: Sequence[str | Path],
        log: Path,
        stop: int = signal.SIGTERM,
        when_orphaned: int | None = None,
        **options: Any,
    ) -> None:
        self.title = title
        self.log = log
        self._command = command
        self._stop = stop
        self._when_orphaned = when_orphaned or stop
        self._options = options
        self.start()

    def start(self) -> None:
        if folder := self._options.get("cwd"):
            Path(folder).mkdir(mode=0o700, exist_ok=True)
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=tie_to_parent(self._when_orphaned),
                **self._options,
            )

    def trim_log(self) -> None:
        """In place, since the child keeps appending to it."""
        with suppress(OSError):
            if self.log.stat().st_size > _LARGEST_LOG:
                shutil.copyfile(self.log, self.log.with_suffix(".old.log"))
                os.truncate(self.log, 0)

    @property
    def last_words(self) -> str:
        return self.log.read_text(errors="replace").strip().rpartition("\n")[2]

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise UnreachableError(f"{self.title} did not start: see {self.log}.")
            time.sleep(0.05)

    def close(self) -> None:
        self.process.send_signal(self._stop)
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
