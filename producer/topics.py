"""Makes, measures, trims and deletes the pipeline's topics."""

import time
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
    OffsetSpec,
    ResourceType,
)

from schemas.errors import WalbrookError
from schemas.kafka import REQUEST_SECONDS, Cluster, client_config
from schemas.problems import Code, Problem
from schemas.settings import Settings

COMPACTED_CONFIG = {"cleanup.policy": "compact", "segment.bytes": str(4 << 20), "min.cleanable.dirty.ratio": "0.3"}
# Compaction would drop events that a cut has counted. Small segments let trimming free the disk.
_DATA_CONFIG = {"cleanup.policy": "delete", "segment.bytes": str(128 << 20)}
COPY_CONFIG = _DATA_CONFIG | {"retention.bytes": "-1"}
_MOST_REPLICAS = 3
LARGEST_BATCH = 4 << 20


def table_config(settings: Settings) -> dict[str, str]:
    segment = min(int(_DATA_CONFIG["segment.bytes"]), max(settings.max_topic_size // 4, 1 << 20))
    sizes = {"retention.bytes": settings.max_topic_size, "segment.bytes": segment, "max.message.bytes": LARGEST_BATCH}
    return _DATA_CONFIG | {name: str(int(size)) for name, size in sizes.items()}


def has_shrunk(before: Sequence[int], after: Sequence[int]) -> bool:
    """End offsets go back only if a topic was made anew, or the broker lost its tail."""
    return any(was > now for was, now in zip_longest(before, after, fillvalue=0))


def topic_changed(topic: str) -> WalbrookError:
    cause = f"The topic {topic} was deleted, lost records or gained partitions"
    return Problem(
        Code.TOPIC_CHANGED, cause, "nothing, unless it keeps happening; what is missing is sent again."
    ).error()


class Topics:
    def __init__(self, kafka: Cluster, replicas: int | None = None) -> None:
        self._admin = AdminClient(client_config(kafka))
        self._replicas = replicas
        self._partitions: dict[str, int] = {}
        self._largest_batches: dict[str, int] = {}
        self._erased_within: dict[str, float | None] = {}

    def ensure(
        self, names: Collection[str], partitions: int, config: Mapping[str, str], seconds: float = REQUEST_SECONDS
    ) -> None:
        """Makes those that do not exist, and returns once each has a leader."""
        if not names:
            return
        cluster = self._admin.list_topics(timeout=seconds)
        self._require_policy(cluster.topics.keys() & names, config["cleanup.policy"])
        replicas = self._replicas or min(len(cluster.brokers), _MOST_REPLICAS)
        # The slot lets go of what Kafka has taken, so a second broker must have it.
        config = dict(config) | ({"min.insync.replicas": "2"} if replicas >= _MOST_REPLICAS else {})
        if new := [NewTopic(name, partitions, replicas, config=config) for name in names if name not in cluster.topics]:
            for made in self._admin.create_topics(new, request_timeout=REQUEST_SECONDS).values():
                try:
                    made.result()
                except KafkaException as error:
                    if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:  # another worker was quicker
                        raise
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

    def _require_policy(self, names: Collection[str], policy: str) -> None:
        """Deletion would lose the state, and compaction the events."""
        for name, config in self.configs(names).items():
            if config["cleanup.policy"] != policy:
                cause = f"The topic {name} has cleanup.policy={config['cleanup.policy']}"
                raise Problem(Code.KAFKA_REFUSES, cause, f"set it to {policy}.").error()

    def configs(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        if not names:
            return {}
        wanted = [ConfigResource(ResourceType.TOPIC, name) for name in names]
        answers = self._admin.describe_configs(wanted, request_timeout=REQUEST_SECONDS)
        return {
            topic.name: {name: entry.value for name, entry in answer.result().items()}
            for topic, answer in answers.items()
        }

    def erase_within(self, topic: str, hours: float | None) -> None:
        """A message waits for its segment to close, and then for its retention. None gives the broker's defaults."""
        if self._erased_within.get(topic, 0) == hours:
            return
        kind = AlterConfigOpType.DELETE if hours is None else AlterConfigOpType.SET
        entries = [
            ConfigEntry(name, str(round(3_600_000 * share * (hours or 0))), incremental_operation=kind)
            for name, share in (("retention.ms", 0.5), ("segment.ms", 0.25))
        ]
        change = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=entries)
        self._admin.incremental_alter_configs([change], request_timeout=REQUEST_SECONDS)[change].result()
        self._erased_within[topic] = hours

    def with_messages(self, prefix: str) -> list[str]:
        existing = self._admin.list_topics(timeout=REQUEST_SECONDS).topics
        found = {name: len(topic.partitions) for name, topic in existing.items() if name.startswith(prefix)}
        self._partitions |= found
        return sorted(name for name, ends in self.end_offsets(found).items() if any(ends))

    def cluster_id(self) -> str:
        return str(self._admin.list_topics(timeout=REQUEST_SECONDS).cluster_id)

    def takes_large_batches(self, topic: str) -> bool:
        """One that someone else made may not."""
        if topic not in self._largest_batches:
            config = self.configs([topic])[topic]
            self._largest_batches[topic] = min(int(config[name]) for name in ("max.message.bytes", "segment.bytes"))
        return self._largest_batches[topic] >= LARGEST_BATCH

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
