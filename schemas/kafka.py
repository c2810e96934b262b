"""How every part of Walbrook talks to Kafka."""

import logging
from collections.abc import Mapping
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from schemas.control_state import ControlState
from schemas.errors import WalbrookError
from schemas.names import control_topic
from schemas.problems import Code, Problem

REQUEST_SECONDS = 30


def client_config(address: str) -> dict[str, Any]:
    return {
        "bootstrap.servers": address,
        "client.id": "walbrook",
        "logger": logging.getLogger("librdkafka"),
        "allow.auto.create.topics": False,
        "socket.nagle.disable": True,
        "reconnect.backoff.max.ms": 1000,
    }


def list_topics(address: str, seconds: float = 5) -> set[str]:
    try:
        return set(AdminClient(client_config(address)).list_topics(timeout=seconds).topics)
    except KafkaException:
        cause = f"Kafka does not answer at {address}"
        raise Problem(Code.KAFKA_UNREACHABLE, cause, "start it, or correct --kafka.").error() from None


def new_consumer(address: str, pipeline: str, tuning: Mapping[str, Any] | None = None) -> Consumer:
    """A consumer that joins no group and stores no offsets."""
    return Consumer(
        client_config(address)
        | {
            "group.id": f"{pipeline}.reader",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 100,
            **(tuning or {}),
        }
    )


def not_served(address: str, topic: str) -> WalbrookError:
    return Problem(Code.KAFKA_UNREACHABLE, f"Kafka at {address} does not serve {topic}", "check the broker.").error()


class ControlReader:
    """Follows a pipeline's control topic from its start."""

    def __init__(self, address: str, pipeline: str) -> None:
        self.state = ControlState()
        self._address = address
        self._consumer = new_consumer(address, pipeline)
        self._topic = control_topic(pipeline)
        self._consumer.assign([TopicPartition(self._topic, 0, OFFSET_BEGINNING)])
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
            self.state.fold((message.key() or b"").decode(), message.value())
        return True

    def catch_up(self) -> ControlState:
        _, end = self._consumer.get_watermark_offsets(TopicPartition(self._topic, 0), REQUEST_SECONDS)
        while self._reached < end:
            if not self.poll(REQUEST_SECONDS):
                raise not_served(self._address, self._topic)
        return self.state.frozen()

    def close(self) -> None:
        self._consumer.close()
