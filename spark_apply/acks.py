"""Sends the apply job's records to the control topic, and sees that no older ones take their place."""

import threading

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from schemas.control import Ack, Batch
from schemas.control_state import dump_record, load_record
from schemas.kafka import Cluster, client_config


class AckSender:
    """Threads may share it."""

    def __init__(self, kafka: Cluster, topic: str) -> None:
        self._topic = topic
        self._producer = Producer(
            client_config(kafka, {"enable.idempotence": True, "linger.ms": 1, "message.timeout.ms": 0})
        )
        self._turn = threading.Lock()
        self._sent: dict[str, Ack | Batch | None] = {}
        self._on_its_way: dict[str, bytes | None] = {}  # sent, and not yet read back
        self._undelivered: KafkaError | None = None

    def send(self, key: str, record: Ack | Batch | None) -> None:
        with self._turn:
            if not self.has_sent(key, record):
                stored = None if record is None else dump_record(record)
                self._producer.produce(self._topic, stored, key.encode(), 0, on_delivery=self._note_delivery)
                self._sent[key], self._on_its_way[key] = record, stored
        self._producer.poll(0)

    def has_sent(self, key: str, record: Ack | Batch | None) -> bool:
        return self._sent.get(key, ...) == record

    def note_read(self, key: str, stored: bytes | None) -> None:
        """A second job may write an older state over ours, and then stop. Ours must go out again."""
        with self._turn:
            if key in self._on_its_way:
                if stored == self._on_its_way[key]:
                    del self._on_its_way[key]
            elif stored and (ours := self._sent.get(key)) and _rank(load_record(type(ours), stored)) < _rank(ours):
                del self._sent[key]

    def require_delivery(self) -> None:
        if self._undelivered:
            raise KafkaException(self._undelivered)

    def close(self) -> None:
        self._producer.purge()  # its successor sends them again

    def _note_delivery(self, error: KafkaError | None, _: Message) -> None:
        self._undelivered = self._undelivered or error


def _rank(record: Ack | Batch) -> tuple[int, ...]:
    """Of two jobs, only the one that is further repeats itself, or they would answer each other for ever."""
    if isinstance(record, Batch):
        return record.cut, record.is_damaged, -len(record.behind)
    is_broken, staged = record.broken_generation is not None, sum(each.rows for each in record.staged.values())
    return record.revision, is_broken, record.cut, staged, record.version or 0, record.problem is None
