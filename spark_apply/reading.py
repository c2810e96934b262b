"""Reads events between Kafka offsets.

Spark's own check for lost data misses a recreated topic, so it is off: callers compare counts with the cut's.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from schemas.control import Pipeline, Position, Table, Trait
from schemas.events import HEADER_BYTES, PIECE_HEADER, PIECE_SCHEMA, AvroSchema, Layout
from schemas.lsn import Lsn
from spark_apply.errors import BrokenGenerationError
from spark_apply.memory import Breaker, Memory
from spark_apply.rows import conform_avro, from_avro, text

EVENTS_PER_TASK = 100_000


@dataclass(frozen=True)
class Span:
    """A table's events after one position, up to another."""

    table: Table
    start: Position
    end: Position
    overlaps_until: Lsn = 0  # earlier events may already show in a copy that was resumed

    @property
    def count(self) -> int:
        return self.end.events - self.start.events

    def has(self, trait: Trait) -> bool:
        return self.end.traits.get(trait, 0) > self.start.cut


def consumer_options(address: str, pipeline: str) -> dict[str, str]:
    return {
        "kafka.bootstrap.servers": address,
        # With a fixed group, executors reuse their consumers.
        "kafka.group.id": f"{pipeline}.reader",
        "kafka.isolation.level": "read_committed",
        "kafka.allow.auto.create.topics": "false",
        "kafka.enable.metrics.push": "false",
        "kafka.max.poll.records": "20000",
        "kafka.fetch.max.wait.ms": "10",
        "kafka.receive.buffer.bytes": "-1",
        "kafkaConsumer.pollTimeoutMs": "30000",
    }


class KafkaReader:
    def __init__(self, spark: SparkSession, address: str, pipeline: str) -> None:
        self.memory = Memory(spark)
        self.address = address
        self._spark = spark
        self.options = consumer_options(address, pipeline)

    def events(self, span: Span, pipeline: Pipeline, layouts: Mapping[str, Layout]) -> DataFrame:
        """With the table's present columns, and the old identity as `old_c<n>` and `old_rescued`."""
        tasks = span.count // EVENTS_PER_TASK
        messages = self._read(span.table.topic, span.start.offsets, span.end.offsets, tasks)
        breaker = self.memory.breaker(span.end.largest_row)
        messages = _joined(messages, breaker) if span.has(Trait.PIECES) else messages
        shape, frames = span.table.shape, []
        for header in (header for header, cut in span.end.layouts.items() if cut > span.start.cut):
            written = layouts[header].shape
            ids = ", ".join(f"{text(column.name)}, {column.id}" for column in written.columns)
            frames.append(
                _decoded(messages.where(_starts_with(header)), layouts[header].value_schema)
                .where(_is_in_its_epoch(pipeline, span))
                .selectExpr(
                    "record.op",
                    "record.lsn",
                    "record.ordinal",
                    "record.relation_oid as part",
                    "record.old is not null as has_old",
                    *conform_avro(written.columns, shape.columns, "record.new"),
                    *conform_avro(written.identity, shape.identity, "record.old", "old_"),
                    *(
                        [f"transform(record.unchanged, name -> map({ids})[name]) as unchanged"]
                        * span.has(Trait.UNCHANGED)
                    ),
                )
            )
        events = reduce(DataFrame.union, frames)
        # One partition spares a small batch every shuffle, and gives it one file.
        return breaker(events if tasks or span.has(Trait.PIECES) else events.coalesce(1))

    def _read(self, topic: str, start: Sequence[int], end: Sequence[int], tasks: int) -> DataFrame:
        ranges = {n: pair for n, pair in enumerate(zip_longest(start, end, fillvalue=0)) if pair[0] < pair[1]}
        if not ranges:
            raise BrokenGenerationError(f"the topic {topic} was made anew, or Kafka lost its tail")

        def offsets(side: int) -> str:
            return json.dumps({topic: {n: pair[side] for n, pair in ranges.items()}})

        return self._spark.read.load(
            format="kafka",
            assign=json.dumps({topic: list(ranges)}),
            startingOffsets=offsets(0),
            endingOffsets=offsets(1),
            minPartitions=max(1, min(tasks, self._spark.sparkContext.defaultParallelism)),
            failOnDataLoss=False,
            **self.options,
        )


def _starts_with(header: str) -> str:
    return f"substring(value, 1, {HEADER_BYTES}) = x'{header}'"


def _decoded(messages: DataFrame, schema: AvroSchema) -> DataFrame:
    # Behind a generator, Spark cannot copy the decoding into the filters that follow.
    return messages.selectExpr(
        f"explode(array({from_avro(f'substring(value, {HEADER_BYTES + 1})', schema)})) as record"
    )


def _joined(messages: DataFrame, breaker: Breaker) -> DataFrame:
    """Puts messages that travelled in pieces together again. A producer that died may have left one incomplete."""
    is_piece = _starts_with(PIECE_HEADER.hex())
    pieces = _decoded(messages.where(is_piece), PIECE_SCHEMA).select("record.*")
    whole = (
        breaker(pieces)
        .groupBy("message")
        .agg(
            F.expr("listagg(data) within group (order by index) as value"), F.expr("count(*) = max(count) as is_whole")
        )
    )
    return breaker(messages.where(f"not {is_piece}").select("value").union(whole.where("is_whole").select("value")))


def _is_in_its_epoch(pipeline: Pipeline, span: Span) -> str:
    """What a producer sent after its last cut, its successor sent again."""
    *earlier, current = pipeline.epochs
    tests = [f"record.epoch = {current.number}"]
    for epoch, successor in zip(earlier, pipeline.epochs[1:], strict=True):
        if successor.start > max(span.start.lsn, epoch.start):
            tests.append(f"record.epoch = {epoch.number} and record.lsn < {successor.start}")
    return _any_of(tests)


def _any_of(tests: Sequence[str]) -> str:
    """Balanced, since Spark recurses into a long chain of ORs."""
    half = len(tests) // 2
    return f"({_any_of(tests[:half])}) or ({_any_of(tests[half:])})" if half else next(iter(tests), "false")
