"""Writes to Kafka: events and copied rows idempotently, control records in transactions."""

import threading
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from producer.postgres import StoppingError
from producer.topics import LARGEST_BATCH
from schemas.control import Cut
from schemas.control_state import dump_record, record_checksum
from schemas.events import MAX_MESSAGE_BYTES, PIECE_HEADER, PIECE_SCHEMA, write_avro
from schemas.kafka import REQUEST_SECONDS, Cluster, client_config
from schemas.names import control_topic

ANY_PARTITION = -1
_LARGE_BATCH_BYTES = LARGEST_BATCH - 200_000  # data that does not compress grows a little

_SMALL_EVENTS = {"compression.type": "lz4"}
# The broker syncs each batch in turn, and on text with few repeats zstd is faster than librdkafka's lz4.
_LARGE_EVENTS = {
    "compression.type": "zstd",
    "compression.level": 1,
    "batch.size": _LARGE_BATCH_BYTES,
    "message.max.bytes": _LARGE_BATCH_BYTES,
}
# Arrow compresses by column.
COPIES = {"compression.type": "none", "delivery.report.only.error": False}


def into_pieces(value: bytes) -> list[bytes]:
    if len(value) <= MAX_MESSAGE_BYTES:
        return [value]
    starts, message = range(0, len(value), MAX_MESSAGE_BYTES), uuid.uuid4().hex
    pieces = (
        {"message": message, "index": index, "count": len(starts), "data": value[start : start + MAX_MESSAGE_BYTES]}
        for index, start in enumerate(starts)
    )
    return [PIECE_HEADER + write_avro(PIECE_SCHEMA, piece) for piece in pieces]


class Sink:
    """Sending blocks while Kafka is behind, which is what slows the readers down."""

    def __init__(
        self, kafka: Cluster, patience: float, stop: threading.Event, kind: Mapping[str, Any] = _SMALL_EVENTS
    ) -> None:
        self._stop = stop
        self._failure: KafkaError | None = None
        tuning = {
            "enable.idempotence": True,
            "partitioner": "murmur2",
            "linger.ms": 20,
            "batch.num.messages": 20_000,
            "queue.buffering.max.messages": 100_000,
            "queue.buffering.max.kbytes": 32 << 10,
            "message.timeout.ms": int(1000 * patience),
            "delivery.report.only.error": True,
            "on_delivery": self._note_failure,
        }
        self._producer = Producer(client_config(kafka, {**tuning, **kind}))

    def send_all(self, topic: str, keys: Iterable[bytes], values: Iterable[bytes]) -> None:
        produce = self._producer.produce
        for key, value in zip(keys, values, strict=True):
            try:
                produce(topic, value, key)
            except BufferError:
                self.send(topic, key, value)
        self.poll()

    def send(
        self,
        topic: str,
        key: bytes,
        value: bytes | None,
        partition: int = ANY_PARTITION,
        delivered: Callable[[int], None] | None = None,
    ) -> None:
        """`delivered` is given the message's offset."""

        def report(error: KafkaError | None, message: Message) -> None:
            self._note_failure(error, message)
            if delivered and not self._failure:
                delivered(message.offset() or 0)

        while True:
            try:
                self._producer.produce(topic, value, key, partition, on_delivery=report)
                return
            except BufferError:
                self.poll(0.01)

    def poll(self, seconds: float = 0) -> None:
        self._producer.poll(seconds)
        if self._failure:
            raise KafkaException(self._failure)
        if self._stop.is_set():
            raise StoppingError

    def flush(self) -> None:
        """Returns only if Kafka has everything; librdkafka's own flush also succeeds after failed deliveries."""
        while self._producer.flush(0.2):
            self.poll()
        self.poll()

    def close(self) -> None:
        self._producer.purge()
        self._producer.flush(0)

    def _note_failure(self, error: KafkaError | None, _: Message) -> None:
        self._failure = self._failure or error


class EventSinks:
    """One for small events, and one for large."""

    def __init__(self, kafka: Cluster, patience: float, stop: threading.Event) -> None:
        self._sinks = [Sink(kafka, patience, stop, kind) for kind in (_SMALL_EVENTS, _LARGE_EVENTS)]
        self._chosen: dict[str, Sink] = {}

    def for_topic(self, topic: str, *, are_large: bool = False) -> Sink:
        """The two keep no order between them, so a topic stays with one until the next flush."""
        return self._chosen.setdefault(topic, self._sinks[are_large])

    def flush(self) -> None:
        for sink in self._sinks:
            sink.flush()
        self._chosen.clear()

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()


class ControlWriter:
    """Making one fences any earlier producer of the pipeline, whose next cut then fails."""

    def __init__(self, kafka: Cluster, pipeline: str) -> None:
        self._topic = control_topic(pipeline)
        self._written: Mapping[str, Any] = {}
        self._checksums: dict[str, int] = {}
        self.end_offset = 0
        tuning = {"transactional.id": self._topic, "linger.ms": 1, "compression.type": "lz4", "retry.backoff.ms": 10}
        # The record of a wide table is large, but the broker judges it compressed.
        tuning |= {"message.max.bytes": 64 << 20, "batch.size": MAX_MESSAGE_BYTES}
        self._producer = Producer(client_config(kafka, tuning))
        self._producer.init_transactions(REQUEST_SECONDS)
        self._producer.list_topics(self._topic, REQUEST_SECONDS)

    def assume(self, keys: Iterable[str]) -> None:
        """Notes which records the topic holds already, so that those that go away are deleted."""
        self._written = dict.fromkeys(keys)

    def commit(self, records: Mapping[str, Any], cut: Cut | None) -> None:
        """Makes the topic hold exactly these records of the producer's, by writing what differs."""
        self._producer.begin_transaction()
        for key in self._written.keys() - records.keys():
            self._checksums.pop(key, None)
            self._producer.produce(self._topic, None, key.encode(), 0)
        for key, record in records.items():
            before = self._written.get(key)
            if before is not record and before != record:
                stored = dump_record(record)
                self._checksums[key] = record_checksum(key, stored)
                self._producer.produce(self._topic, stored, key.encode(), 0)
        sealed = dump_record(replace(cut, checksum=sum(self._checksums.values()))) if cut else None
        self._producer.produce(self._topic, sealed, b"cut", 0, on_delivery=self._note_offset)
        self._producer.commit_transaction(REQUEST_SECONDS)
        self._written = records

    def _note_offset(self, _: KafkaError | None, message: Message) -> None:
        self.end_offset = max(self.end_offset, (message.offset() or 0) + 1)
