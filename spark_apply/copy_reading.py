"""Reads a copy's rows from Kafka. They come in Arrow's columns, so Spark's rows would only be a detour."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import SpooledTemporaryFile

import pyarrow as pa
from confluent_kafka import KafkaError, Message, TopicPartition

from schemas.arrow_rows import Rows, range_reader
from schemas.control import Copy
from schemas.kafka import REQUEST_SECONDS, new_consumer, not_served
from schemas.names import copy_topic
from spark_apply.errors import BrokenGenerationError

COPY_GAP = "Kafka no longer has all the rows of its copy"
_RANGE_BYTES_IN_MEMORY = 16 << 20
# Most copies are small, and what follows them is of no use.
_READ_AHEAD = {"queued.max.messages.kbytes": 8 << 10, "fetch.queue.backoff.ms": 5}


def copied_rows(kafka: str, pipeline: str, copy: Copy, start: int, scratch: Path) -> Iterator[tuple[int, Rows]]:
    """Each batch from the offset `start` on, with its part's OID."""
    ends = {key.encode(): end for key, end in copy.attempts.items()}
    with SpooledTemporaryFile(_RANGE_BYTES_IN_MEMORY, dir=str(scratch)) as file:
        for message in _messages(kafka, pipeline, start, copy.end_offset):
            if (message.offset() or 0) >= ends.get(message.key() or b"", 0):
                continue
            if piece := message.value():
                file.write(piece)
                continue
            file.seek(0)
            try:
                part, batches = range_reader(file)
                yield from ((part, rows) for rows in batches)
            except (pa.ArrowInvalid, OSError) as error:
                raise BrokenGenerationError(COPY_GAP) from error
            file.seek(0)
            file.truncate()


def _messages(kafka: str, pipeline: str, start: int, end: int) -> Iterator[Message]:
    topic = copy_topic(pipeline)
    with closing(new_consumer(kafka, pipeline, _READ_AHEAD)) as consumer:
        consumer.assign([TopicPartition(topic, 0, start)])
        for offset in range(start, end):
            message = consumer.poll(REQUEST_SECONDS)
            error = message.error() if message is not None else None
            if message is None or (error and error.code() != KafkaError._PARTITION_EOF):
                raise not_served(kafka, topic)
            if error or message.offset() != offset:
                raise BrokenGenerationError(COPY_GAP)
            yield message
