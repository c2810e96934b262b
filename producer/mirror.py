"""The control topic as the apply job sees it. Status is read from here, so it shows only what is stored."""

import logging
import threading
from collections.abc import Callable

from confluent_kafka import KafkaException

from schemas.control import Ack
from schemas.control_state import ControlState
from schemas.kafka import Cluster, ControlReader

log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, kafka: Cluster, pipeline: str) -> None:
        self._reader = ControlReader(kafka, pipeline)
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self.state = ControlState()
        self._publish(self._reader.catch_up())
        self._thread = threading.Thread(target=self._follow, name="mirror", daemon=True)
        self._thread.start()

    def ack_of(self, oid: int) -> Ack | None:
        return self.state.acks.get(oid)

    def wait_for(self, condition: Callable[[ControlState], bool], seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: condition(self.state), seconds)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._reader.close()

    def _publish(self, state: ControlState) -> None:
        self.is_whole = state.is_whole
        self.state = state if self.is_whole else self.state

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                if not self._reader.poll(0.2):
                    continue
                while self._reader.poll(0):
                    pass
            except KafkaException as error:
                log.debug("Reading the control topic: %s", error)
            with self._changed:
                self._publish(self._reader.state.frozen())
                self._changed.notify_all()
