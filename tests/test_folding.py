"""Random events, spread over Kafka partitions and cut into tiny chunks, must leave the rows that a plain model has."""

import json
import uuid
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from confluent_kafka import Producer
from hypothesis import given, settings
from hypothesis import strategies as st

from producer.topics import COPY_CONFIG, Topics
from schemas.columns import Column, ColumnType, Shape
from schemas.control import Epoch, Part, Pipeline, Position, Table
from schemas.events import Layout, write_avro
from schemas.kafka import Cluster, client_config
from spark_apply import ordering
from spark_apply.apply import apply_span
from spark_apply.draft import Draft
from spark_apply.errors import BrokenGenerationError
from spark_apply.lake_schema import Form
from spark_apply.reading import KafkaReader
from spark_apply.table_folder import DiskFolder

COLUMNS = tuple(
    Column(number, name, ColumnType.parse(kind))
    for number, (name, kind) in enumerate({"k": "integer", "a": "string", "b": "array<double>"}.items(), 1)
)
PIPELINE = Pipeline("id", "folding", "", "", "", "", (Epoch(1, 0),))
PARTITIONS, OID = 3, 7
# A value, and its rescued text.
VALUES = {
    "a": st.tuples(st.none() | st.sampled_from(["", "x", "y"]), st.sampled_from([None, None, "exact"])),
    "b": st.tuples(st.none() | st.sampled_from([[], [None], [0.0], [-0.0]]), st.sampled_from([None, "[0:0]"])),
}


class Topic:
    def __init__(self, kafka):
        self.name, self.ends = f"folding.{uuid.uuid4().hex}", [0] * PARTITIONS
        Topics(kafka).ensure([self.name], PARTITIONS, COPY_CONFIG)
        self.reader, self._producer = KafkaReader(kafka, PIPELINE.name), Producer(client_config(kafka))

    def apply(self, draft, values):
        """`values` pairs each message with its key."""
        layout = Layout.of(draft.shape)
        start = Position(0, 0, tuple(self.ends))
        for key, value in values:
            self._producer.produce(self.name, value, partition=key % PARTITIONS)
            self.ends[key % PARTITIONS] += 1
        self._producer.flush()
        end = Position(1, len(values), tuple(self.ends), len(values), largest_row=60, layouts={layout.header: 1})
        table = Table(OID, "", "", "", self.name, draft.shape, 0, start, "", {OID: Part()})
        apply_span(draft, self.reader, PIPELINE, ordering.Span(table, start, end), {layout.header: layout})

    def close(self):
        self.reader.forget_topics()


@pytest.fixture(scope="module")
def topic(services):
    with closing(Topic(Cluster(services.kafka))) as made:
        yield made


def as_avro(key, row):
    texts = {name: text for name, (_, text) in row.items() if text}
    return {"k": key, **{name: value for name, (value, _) in row.items()}, "_rescued_data": texts or None}


def message(shape, place, op, old=None, new=None, unchanged=()):
    layout, facts = Layout.of(shape), {"epoch": 1, "relation_oid": OID, "xid": 1, "commit_time": 0}
    event = facts | {"op": op, "lsn": place // 3, "ordinal": place, "old": old, "new": new, "unchanged": unchanged}
    return bytes.fromhex(layout.header) + write_avro(layout.value_schema, event)


def draw_change(data, shape, model, place):
    """Changes `model`, a list of keys and rows, and gives the event with its key."""
    taken = {key for key, _ in model} if shape.key else set()
    op = data.draw(st.sampled_from(["insert", "update", "update", "delete"] if model else ["insert"]))
    old_key, old_row = (None, {}) if op == "insert" else model.pop(data.draw(st.integers(0, len(model) - 1)))
    old = as_avro(old_key, {} if shape.key else old_row) if old_row else None
    if op == "delete":
        return old_key, message(shape, place, op, old)
    key = data.draw(st.sampled_from([key for key in range(len(taken) + 3) if key == old_key or key not in taken]))
    kept = [name for name in old_row if shape.key and data.draw(st.booleans())]
    row = {name: data.draw(values) for name, values in VALUES.items() if name not in kept}
    model.append((key, old_row | row))
    return key, message(shape, place, op, None if shape.key and key == old_key else old, as_avro(key, row), kept)


def rows_of(draft):
    for file in draft.files:
        positions = np.arange(file.rows + file.deleted_rows)
        for rows in draft.rows_at(file, COLUMNS, positions[draft.has(file, positions)]):
            for key, a, b, texts in map(dict.values, rows.to_pylist()):
                texts = json.loads(texts or "{}")
                yield key, {"a": (a, texts.get("a")), "b": (b, texts.get("b"))}


@settings(max_examples=120)
@given(st.data(), st.sampled_from([(1,), (1,), ()]), st.sampled_from([200, 1500, 1 << 20]))
def test_batches_leave_the_rows_of_a_model(topic, tmp_path_factory, data, key, chunk_bytes):
    folder, shape, model, files = DiskFolder(str(tmp_path_factory.mktemp("table"))), Shape(COLUMNS, key), [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ordering, "_CHUNK_BYTES", chunk_bytes)
        for _ in range(3):
            draft = Draft(folder, Form.plain(shape))
            draft.files += files
            topic.apply(draft, [draw_change(data, shape, model, n) for n in range(data.draw(st.integers(1, 20)))])
            files = draft.finish()
    draft = Draft(folder, Form.plain(shape))
    draft.files += files
    assert Counter(map(repr, rows_of(draft))) == Counter(map(repr, model))


def test_a_damaged_event_asks_for_a_new_copy(topic, tmp_path):
    shape = Shape(COLUMNS, (1,))
    whole = message(shape, 0, "insert", new=as_avro(1, {"a": ("text", "exact"), "b": ([1.0, None], None)}))
    for size in range(10, len(whole)):
        with pytest.raises(BrokenGenerationError, match="damaged"):
            topic.apply(Draft(DiskFolder(str(tmp_path)), Form.plain(shape)), [(0, whole[:size])])
