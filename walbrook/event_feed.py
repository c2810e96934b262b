"""Reads table topics as any Avro consumer would, and gives each event as plain JSON values."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import date
from decimal import Decimal
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, TopicPartition

from schemas.columns import Column
from schemas.control import Table
from schemas.errors import UnreachableError, UsageError
from schemas.events import Layout, PieceJoiner, read_avro, split_header
from schemas.kafka import Cluster, ControlReader, list_topics, new_consumer
from schemas.lsn import format_lsn
from schemas.names import RESCUED_COLUMN, TablePattern, control_topic, split_patterns


def read_events(
    kafka: Cluster, pipeline: str, names: Sequence[str], *, from_start: bool, follow: bool
) -> Iterator[dict[str, Any]]:
    if control_topic(pipeline) not in list_topics(kafka):
        raise UsageError(f"Kafka at {kafka} has no pipeline {pipeline}: correct --name.")
    with closing(ControlReader(kafka, pipeline)) as control, closing(new_consumer(kafka, pipeline)) as consumer:
        patterns = _patterns(names, list(control.catch_up().tables.values()))
        tables: dict[str, Table] = {}
        unfinished: set[tuple[str | None, int | None]] = set()
        pieces = PieceJoiner()
        start = OFFSET_BEGINNING if from_start else OFFSET_END
        while True:
            while control.poll(0):
                pass
            for table in control.state.tables.values():
                if table.topic in tables:
                    tables[table.topic] = table
                elif not patterns or any(pattern.matches(table.schema, table.name) for pattern in patterns):
                    tables[table.topic], partitions = table, range(len(table.start.offsets))
                    consumer.incremental_assign([TopicPartition(table.topic, n, start) for n in partitions])
                    unfinished.update((table.topic, n) for n in partitions)
            start = OFFSET_BEGINNING  # of a table that joins later, every event is new
            if not follow and not unfinished:
                return
            for message in consumer.consume(1000, 0.1):
                if error := message.error():
                    if error.code() != KafkaError._PARTITION_EOF:
                        raise UnreachableError(f"Kafka at {kafka} failed a request ({error.str()}): check the broker.")
                    unfinished.discard((message.topic(), message.partition()))
                elif (value := pieces.whole(message.value())) and (layout := _layout_of(value, control)):
                    yield _plain_event(tables[message.topic() or ""], layout, value)


def _patterns(names: Sequence[str], tables: list[Table]) -> list[TablePattern]:
    try:
        patterns = [TablePattern.parse(text) for text in split_patterns(",".join(names))]
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    for pattern in patterns:
        if not any(pattern.matches(table.schema, table.name) for table in tables):
            raise UsageError(f"No table in the pipeline matches {pattern.text}: `walbrook status` lists them.")
    return patterns


def _layout_of(value: bytes, control: ControlReader) -> Layout | None:
    """A layout is stored with the next cut. If its producer died first, the next one sends the event again."""
    header, body = split_header(value)
    epoch = read_avro({"type": "long"}, body[:10])
    while header not in control.state.layouts:
        if control.state.pipeline and any(each.number > epoch for each in control.state.pipeline.epochs):
            return None
        control.poll(0.2)
    return control.state.layouts[header]


def _plain_event(table: Table, layout: Layout, value: bytes) -> dict[str, Any]:
    event = read_avro(layout.value_schema, split_header(value)[1])

    def plain_row(row: dict[str, Any] | None, columns: Sequence[Column]) -> dict[str, Any] | None:
        if row is None:
            return None
        values = {column.name: _plain(each) for column, each in zip(columns, row.values(), strict=False)}
        return {name: each for name, each in values.items() if name not in event["unchanged"]} | (
            row[RESCUED_COLUMN] or {}
        )

    return {
        "table": str(table),
        "op": event["op"],
        "lsn": format_lsn(event["lsn"]),
        "ordinal": event["ordinal"],
        "xid": event["xid"],
        "commit_time": _plain(event["commit_time"]),
        "old": plain_row(event["old"], layout.shape.identity),
        "new": plain_row(event["new"], layout.shape.columns),
        "unchanged": event["unchanged"],
    }


def _plain(value: Any) -> Any:
    match value:
        case list():
            return [_plain(each) for each in value]
        case date():
            return value.isoformat()
        case bytes():
            return "\\x" + value.hex()
        case Decimal():
            return f"{value:f}"
        case float() if not math.isfinite(value):
            return str(Decimal(value))
    return value
