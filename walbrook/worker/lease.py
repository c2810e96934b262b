"""Decides which of the workers of one name leads: the one that wrote the last record of a topic.

Two may both think so for a moment. That is safe, since a slot has one reader and a new producer fences the old.
"""

import logging
import socket
import threading
import time
from dataclasses import dataclass, replace

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from producer.diagnosis import diagnose
from producer.topics import COMPACTED_CONFIG, Topics
from schemas.control_state import dump_record, load_record
from schemas.errors import WalbrookError
from schemas.kafka import Cluster, client_config, new_consumer, not_served
from schemas.names import leader_topic
from schemas.problems import Problem
from schemas.settings import Settings

log = logging.getLogger(__name__)

_STEP_SECONDS, _REQUEST_SECONDS = 1, 5


@dataclass(frozen=True)
class Claim:
    holder: str
    url: str
    at: float  # in seconds since 1970; 0 once the holder has left


class Lease:
    def __init__(self, settings: Settings, kafka: Cluster) -> None:
        self._timeout = settings.takeover_timeout
        self._kafka = kafka
        self._topic = leader_topic(settings.name)
        self._topics = Topics(kafka, settings.replication_factor)
        self._topics.ensure([self._topic], 1, COMPACTED_CONFIG)
        # Whoever has the same port on the same machine knows that its predecessor is gone.
        self._own = Claim(f"{socket.gethostname()}/{settings.listen}", settings.advertised_url, 0)
        self._consumer = new_consumer(kafka, settings.name)
        self._producer = Producer(client_config(kafka, {"message.timeout.ms": 1000 * _REQUEST_SECONDS}))
        self._closed = threading.Event()
        self._end = -1
        self._last: Claim | None = None
        self._heard_at = 0.0
        self.problem: Problem | None = None
        self._step()
        self._thread = threading.Thread(target=self._keep_stepping, name="lease", daemon=True)
        self._thread.start()

    @property
    def rival(self) -> Claim | None:
        """The leader, unless that is this worker."""
        last = self._last
        return last if last and last.holder != self._own.holder else None

    def close(self, *, hands_over: bool = True) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join()
            if hands_over and not self.rival and not self.problem:
                self._producer.produce(self._topic, dump_record(self._own), b"leader", 0)
                self._producer.flush(_STEP_SECONDS)
            self._consumer.close()

    def _keep_stepping(self) -> None:
        while not self._closed.wait(_STEP_SECONDS):
            try:
                if self.problem and not self.rival:
                    self._topics.ensure([self._topic], 1, COMPACTED_CONFIG, _REQUEST_SECONDS)
                self._step()
                self.problem = None
            except (KafkaException, WalbrookError) as error:
                if self.rival and not self.problem:
                    log.warning("This worker cannot take over. %s", diagnose(error))
                # The leader cannot reach Kafka either, perhaps, so its silence proves nothing.
                self.problem, self._heard_at = diagnose(error), time.monotonic()

    def _step(self) -> None:
        self._read_last()
        if not self.rival or not self.rival.at or time.monotonic() > self._heard_at + self._timeout:
            reports: list[KafkaError | None] = []

            def report(error: KafkaError | None, _: Message) -> None:
                reports.append(error)

            claim = dump_record(replace(self._own, at=time.time()))
            self._producer.produce(self._topic, claim, b"leader", 0, on_delivery=report)
            self._producer.flush()
            if error := reports[0]:
                raise KafkaException(error)
            self._read_last()

    def _read_last(self) -> None:
        start, end = self._consumer.get_watermark_offsets(TopicPartition(self._topic, 0), _REQUEST_SECONDS)
        if end == self._end or end == start:
            return
        self._consumer.assign([TopicPartition(self._topic, 0, end - 1)])
        message = self._consumer.poll(_REQUEST_SECONDS)
        self._consumer.unassign()
        if message is None or message.error():
            raise not_served(self._kafka, self._topic)
        last = load_record(Claim, message.value() or b"")
        # Clocks may differ, so another machine's counts only for the record that was there at the start.
        age = max(time.time() - last.at, 0) if self._end < 0 else 0
        self._end, self._last, self._heard_at = end, last, time.monotonic() - age
