"""Reads Kafka between given offsets. Where it no longer has just those messages, the table needs a new copy."""

import queue
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from schemas.kafka import REQUEST_SECONDS, Cluster, new_consumer, not_served
from spark_apply.errors import BrokenGenerationError

_MOST_AT_ONCE = 10_000
_LAGGING_END_SECONDS = 5  # a new leader shows its last messages only once its followers have reported
_TUNING = {
    # What follows the last offset is of no use, and waiting for it would delay the next read.
    "queued.max.messages.kbytes": 8 << 10,
    "fetch.queue.backoff.ms": 5,
    "fetch.wait.max.ms": 5,
}


def gap_in(topic: str) -> BrokenGenerationError:
    return BrokenGenerationError(f"Kafka no longer has all of its messages in {topic}")


class KafkaReader:
    """Threads may share it."""

    def __init__(self, kafka: Cluster, pipeline: str) -> None:
        self._kafka = kafka
        self._pipeline = pipeline
        self._idle = queue.LifoQueue[Consumer]()

    def messages(self, topic: str, partition: int, offsets: range, at_once: int) -> Generator[list[Message]]:
        """In lists of at most `at_once`."""
        with self._consumer() as consumer:
            consumer.assign([TopicPartition(topic, partition, offsets.start)])
            heard_at, is_at_end = time.monotonic(), False
            while offsets:
                batch = consumer.consume(min(len(offsets), at_once, _MOST_AT_ONCE), 0.1)
                if errors := {error.code() for error in filter(None, map(Message.error, batch))}:
                    if errors != {KafkaError._PARTITION_EOF}:
                        raise not_served(self._kafka, topic)
                    batch, is_at_end = [message for message in batch if not message.error()], True
                if batch:
                    if (batch[0].offset(), batch[-1].offset()) != (offsets[0], offsets[len(batch) - 1]):
                        raise gap_in(topic)
                    offsets = offsets[len(batch) :]
                    yield batch
                    heard_at, is_at_end = time.monotonic(), bool(errors)
                elif time.monotonic() > heard_at + (_LAGGING_END_SECONDS if is_at_end else REQUEST_SECONDS):
                    raise gap_in(topic) if is_at_end else not_served(self._kafka, topic)

    def forget_topics(self) -> None:
        """A consumer goes on asking for a topic by its old id, after the topic was made anew."""
        idle, self._idle = self._idle, queue.LifoQueue()
        with suppress(queue.Empty):
            while True:
                idle.get_nowait().close()

    @contextmanager
    def _consumer(self) -> Iterator[Consumer]:
        idle = self._idle
        try:
            consumer = idle.get_nowait()
        except queue.Empty:
            consumer = new_consumer(self._kafka, self._pipeline, _TUNING)
        try:
            with suppress(GeneratorExit):  # the caller has read enough
                yield consumer
            consumer.unassign()
        except BaseException:
            consumer.close()
            raise
        if idle is self._idle:
            idle.put(consumer)
        else:
            consumer.close()
