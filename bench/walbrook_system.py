"""Walbrook with its default settings, as `walbrook produce` and `walbrook apply`."""

import os
import sys
from contextlib import suppress

from bench.system import Services, System
from infra.processes import LOOPBACK, Child, free_port
from producer.postgres import Connection
from schemas.errors import UnreachableError
from schemas.kafka import Cluster, ControlReader
from schemas.settings import Settings
from schemas.status import TableStatus
from walbrook.client import Client

WALBROOK = (sys.executable, "-P", "-m", "walbrook")


class Walbrook(System):
    title = "Walbrook"

    def __init__(self, services: Services, source: Connection, capture: str = "logical") -> None:
        super().__init__(services, source)
        self._capture = capture
        self.address = f"{LOOPBACK}:{free_port()}"
        self.client = Client(Settings.model_validate({}), self.address)
        self._control: ControlReader | None = None

    def _launch(self, command: str) -> Child:
        flags = [f"--kafka={self.services.kafka}", f"--name={self.name}", f"--listen={self.address}"]
        words = [
            *WALBROOK,
            command,
            "--tables=public.*",
            f"--lake={self.lake}",
            "--state=state",
            f"--capture={self._capture}",
            *flags,
        ]
        environment = os.environ | {"WALBROOK_SOURCE": self.services.dsn, "WALBROOK_HASH_KEY": self.name}
        return Child(command, words, self.home / f"{command}.log", env=environment, cwd=self.home)

    def _launch_capture(self) -> Child:
        return self._launch("produce")

    def _launch_apply(self, *, bulk: bool) -> Child:
        return self._launch("apply")

    def _tables(self) -> list[TableStatus]:
        with suppress(UnreachableError):
            return self.client.pipeline().tables
        return []

    def has_copied(self) -> bool:
        return {table.copies for table in self._tables()} == {1}

    def captured(self) -> int:
        self._control = self._control or ControlReader(Cluster(self.services.kafka), self.name)
        return sum(position.events for position in self._control.catch_up().positions.values())

    def close(self) -> None:
        if self._control:
            self._control.close()
            self._control = None
        super().close()
        self.source.execute(f"drop schema if exists walbrook_queue_{self.name} cascade")
