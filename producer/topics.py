"""Makes, measures, trims and deletes the pipeline's topics."""

import time
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from schemas.errors import WalbrookError
from schemas.kafka import REQUEST_SECONDS, client_config
from schemas.problems import Code, Problem
from schemas.settings import Settings

CONTROL_CONFIG = {"cleanup.policy": "compact", "segment.bytes": str(4 << 20), "min.cleanable.dirty.ratio": "0.3"}
# Compaction would drop events that a cut has counted. Small segments let trimming free the disk.
_DATA_CONFIG = {"cleanup.policy": "delete", "segment.bytes": str(128 << 20)}
COPY_CONFIG = _DATA_CONFIG | {"retention.bytes": "-1"}


def table_config(settings: Settings) -> dict[str, str]:
    segment = min(int(_DATA_CONFIG["segment.bytes"]), max(settings.max_topic_size // 4, 1 << 20))
    return _DATA_CONFIG | {"retention.bytes": str(int(settings.max_topic_size)), "segment.bytes": str(segment)}


def has_shrunk(before: Sequence[int], after: Sequence[int]) -> bool:
    """End offsets go back only if a topic was made anew, or the broker lost its tail."""
    return any(was > now for was, now in zip_longest(before, after, fillvalue=0))


def topic_changed(topic: str) -> WalbrookError:
    cause = f"The topic {topic} was deleted, lost records or gained partitions"
    return Problem(
        Code.TOPIC_CHANGED, cause, "nothing, unless it keeps happening; what is missing is sent again."
    ).error()


class Topics:
    def __init__(self, address: str) -> None:
        self._admin = AdminClient(client_config(address))
        self._partitions: dict[str, int] = {}

    def ensure(self, names: Collection[str], partitions: int, config: Mapping[str, str]) -> None:
        """Makes those that do not exist, and returns once each has a leader."""
        if not names:
            return
        existing = self._admin.list_topics(timeout=REQUEST_SECONDS).topics
        if new := [NewTopic(name, partitions, config=dict(config)) for name in names if name not in existing]:
            for made in self._admin.create_topics(new, request_timeout=REQUEST_SECONDS).values():
                made.result()
        deadline = time.monotonic() + REQUEST_SECONDS
        while True:
            existing = self._admin.list_topics(timeout=REQUEST_SECONDS).topics
            counts = {name: len(existing[name].partitions) if name in existing else 0 for name in names}
            self._partitions |= counts
            try:
                if not all(counts.values()):
                    raise KafkaException(KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART))
                self.end_offsets(names)
                return
            except KafkaException:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def partitions(self, topic: str) -> int:
        return self._partitions[topic]

    def end_offsets(self, names: Collection[str]) -> dict[str, tuple[int, ...]]:
        latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
        wanted = {TopicPartition(name, n): latest for name in names for n in range(self._partitions[name])}
        if not wanted:
            return {}
        answers = self._admin.list_offsets(
            wanted, isolation_level=IsolationLevel.READ_UNCOMMITTED, request_timeout=REQUEST_SECONDS
        )
        ends = {(each.topic, each.partition): answer.result().offset for each, answer in answers.items()}
        return {name: tuple(ends[name, n] for n in range(self._partitions[name])) for name in names}

    def audit(self, known_ends: Mapping[str, Sequence[int]]) -> None:
        """Raises an error unless the topics are as they were."""
        existing = self._admin.list_topics(timeout=REQUEST_SECONDS).topics
        for name in known_ends:
            if name not in existing or len(existing[name].partitions) != self._partitions[name]:
                raise topic_changed(name)
        for name, ends in self.end_offsets(known_ends).items():
            if has_shrunk(known_ends[name], ends):
                raise topic_changed(name)

    def trim(self, topic: str, before: int) -> None:
        for trimmed in self._admin.delete_records([TopicPartition(topic, 0, before)]).values():
            trimmed.result()

    def delete(self, names: Collection[str]) -> None:
        if names:
            for deleted in self._admin.delete_topics(list(names), request_timeout=REQUEST_SECONDS).values():
                deleted.result()
