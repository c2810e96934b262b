"""How every part of Walbrook talks to Kafka."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from schemas.control_state import ControlState
from schemas.errors import UsageError, WalbrookError
from schemas.names import control_topic
from schemas.problems import Code, Problem
from schemas.references import resolve_all
from schemas.settings import Settings

REQUEST_SECONDS = 30


@dataclass(frozen=True)
class Cluster:
    address: str
    options: Mapping[str, str] = field(default_factory=dict, repr=False)  # the user's, for every client

    @classmethod
    def at(cls, address: str, settings: Settings) -> Cluster:
        return cls(address, resolve_all(settings.kafka_options))

    def __str__(self) -> str:
        return self.address


def client_config(kafka: Cluster, tuning: Mapping[str, Any] | None = None) -> dict[str, Any]:
    return {
        "bootstrap.servers": kafka.address,
        "client.id": "walbrook",
        "logger": logging.getLogger("librdkafka"),
        "allow.auto.create.topics": False,
        "socket.nagle.disable": True,
        "reconnect.backoff.max.ms": 1000,
        **(tuning or {}),
        **kafka.options,
    }


def list_topics(kafka: Cluster, seconds: float = 5) -> set[str]:
    errors: list[KafkaError] = []
    try:
        admin = AdminClient(client_config(kafka, {"error_cb": errors.append}))
    except KafkaException as error:
        raise UsageError(
            f"Kafka's client refuses its options ({error.args[0].str()}): correct kafka_options."
        ) from None
    try:
        return set(admin.list_topics(timeout=seconds).topics)
    except KafkaException:
        admin.poll(0)
    for failure in errors:
        if failure.code() in (KafkaError._AUTHENTICATION, KafkaError._SSL):
            cause = re.sub(r"^\S+: | \(after .*", "", failure.str())
            raise Problem(
                Code.KAFKA_REFUSES, f"Kafka at {kafka} lets nobody in ({cause})", "correct kafka_options."
            ).error()
    remedy = "start it, or correct --kafka. For TLS or a login, set kafka_options."
    raise Problem(Code.KAFKA_UNREACHABLE, f"Kafka does not answer at {kafka}", remedy).error()


def new_consumer(kafka: Cluster, pipeline: str, tuning: Mapping[str, Any] | None = None) -> Consumer:
    """A consumer that joins no group and stores no offsets."""
    usual = {
        "group.id": f"{pipeline}.reader",
        "enable.auto.commit": False,
        "auto.offset.reset": "earliest",
        "enable.partition.eof": True,
        "isolation.level": "read_committed",
        "fetch.wait.max.ms": 100,
    }
    return Consumer(client_config(kafka, {**usual, **(tuning or {})}))


def not_served(kafka: Cluster, topic: str) -> WalbrookError:
    return Problem(Code.KAFKA_UNREACHABLE, f"Kafka at {kafka} does not serve {topic}", "check the broker.").error()


class TopicReader:
    """Follows a compacted topic from its start, and gives each key and value to `fold`."""

    def __init__(self, kafka: Cluster, pipeline: str, topic: str, fold: Callable[[str, bytes | None], None]) -> None:
        self._kafka = kafka
        self._topic = topic
        self._fold = fold
        self._consumer = new_consumer(kafka, pipeline)
        self._consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
        self._reached = -1

    def poll(self, seconds: float) -> bool:
        """Folds one record, or notes the end of the topic. False if neither came in time."""
        message = self._consumer.poll(seconds)
        if message is None:
            return False
        if error := message.error():
            if error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            self._reached = message.offset() or 0
        else:
            self._fold((message.key() or b"").decode(), message.value())
        return True

    def read_to_end(self) -> None:
        end = self._end_offset()
        while self._reached < end:
            if not self.poll(REQUEST_SECONDS):
                raise not_served(self._kafka, self._topic)

    def _end_offset(self) -> int:
        """A broker that has just started answers before it leads its partitions."""
        deadline = time.monotonic() + REQUEST_SECONDS
        while time.monotonic() < deadline:
            try:
                return self._consumer.get_watermark_offsets(TopicPartition(self._topic, 0), REQUEST_SECONDS)[1]
            except KafkaException as error:
                if error.args[0].code() not in (KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.LEADER_NOT_AVAILABLE):
                    raise
            time.sleep(0.1)
        raise not_served(self._kafka, self._topic)

    def close(self) -> None:
        self._consumer.close()


class ControlReader(TopicReader):
    def __init__(self, kafka: Cluster, pipeline: str) -> None:
        self.state = ControlState()
        super().__init__(kafka, pipeline, control_topic(pipeline), self.state.fold)

    def catch_up(self) -> ControlState:
        self.read_to_end()
        return self.state.frozen()
