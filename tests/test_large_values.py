"""Rows beyond Kafka's message limit, and beyond Walbrook's."""

import os
import threading
from contextlib import closing

import pytest

from producer.sink import EventSinks
from producer.topics import Topics, table_config
from schemas.kafka import Cluster
from schemas.settings import Settings
from tests.support.lake import query_lake
from tests.support.topics import messages_in

NOISE = "(select string_agg(md5(g::text), '') from generate_series(1, 100000) g)"


def test_large_rows_arrive_in_the_copy_and_in_a_table_with_no_key(schema):
    schema.begin(
        "create table t (n int, big text); alter table t replica identity full; "
        f"insert into t values (1, {NOISE}), (1, {NOISE})"
    )
    tables = schema.after(
        "update t set n = 2 where ctid = (select min(ctid) from t); insert into t values (3, 'small')"
    )
    assert tables["t"]["copies"] == 1


def test_a_row_at_the_limit_arrives(schema):
    schema.begin("create table t (id int primary key, n int, big text)")
    for script in ("insert into t values (1, 0, repeat('0123456789abcdef', 16 << 20))", "update t set n = 1"):
        schema.play(script)
        schema.pipeline.wait()
    (row,) = query_lake(schema.table()["path"]).to_pylist()
    assert (row["n"], len(row["big"]), row["big"].count("0123456789abcdef")) == (1, 256 << 20, 16 << 20)


def test_a_row_past_the_limit_stops_its_table_and_names_the_key(schema):
    schema.begin("create table t (id int primary key, big text); create table u (id int primary key)")
    schema.play("insert into t values (42, repeat('0123456789abcdef', 17 << 20)); insert into u values (1)")
    waited = schema.pipeline.settle()
    assert waited.returncode == 1
    assert "The row with id = 42 takes 272 MiB, over the limit of 256 MiB" in waited.stderr
    assert (schema.table("t")["state"], schema.table("u")["rows"]) == ("ERRORED", 1)
    schema.play("update t set big = 'shrunk'")
    schema.pipeline.must("tables", "resync", f"{schema.name}.t")
    schema.assert_equal()


@pytest.mark.parametrize(
    ("config", "takes_them"),
    [
        (table_config(Settings()), True),
        (table_config(Settings(max_topic_size="8MB")), False),
        ({"cleanup.policy": "delete"}, False),
    ],
)
def test_large_batches_go_only_where_they_fit_and_small_events_do_not_pass_them(services, database, config, takes_them):
    topics, topic = Topics(kafka := Cluster(services.kafka)), f"{database.name}.t"
    topics.ensure([topic], 1, config | {"retention.bytes": "-1"})
    assert topics.takes_large_batches(topic) == takes_them
    values = [*(os.urandom(size) for size in [2000] * 6000), b"small"]
    with closing(EventSinks(kafka, 60, threading.Event())) as sinks:
        sinks.for_topic(topic, are_large=takes_them).send_all(topic, [b"key"] * 6000, values[:-1])
        sinks.for_topic(topic).send(topic, b"key", values[-1])
        sinks.flush()
    assert [message.value() for message in messages_in(services.kafka, topic)] == values
