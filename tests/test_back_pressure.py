"""While Kafka takes nothing the producer stops reading, but the server keeps hearing from it."""

import os
import signal

from tests.support.pipeline import eventually
from tests.test_lifecycle import members

ROWS = 600_000


def test_a_stalled_kafka_pauses_reading_but_not_status_replies(database, new_pipeline):
    database.run("create table t (id int primary key, v text); alter role current_user set wal_sender_timeout = '2s'")
    pipeline = new_pipeline("public.t", kafka=None).start("produce")
    eventually(lambda: pipeline.tables()["public", "t"]["copies"])
    sender = database.value("select active_pid from pg_replication_slots where slot_name = %s", [pipeline.name])
    (kafka,) = (pid for pid, args in members(pipeline.process.pid).items() if "kafka.Kafka" in args)

    os.kill(kafka, signal.SIGSTOP)
    database.run("insert into t select g, md5(g::text) from generate_series(1, %s) g", [ROWS])
    end, stalled_at = database.run("select pg_current_wal_lsn(), now()").fetchone()
    with database.connect_as_admin() as admin:
        query = "select reply_time > %s + interval '5 s', write_lsn < %s from pg_stat_replication where pid = %s"
        eventually(lambda: admin.execute(query, [stalled_at, end, sender]).fetchone()[0])
        assert admin.execute(query, [stalled_at, end, sender]).fetchone()[1]
    os.kill(kafka, signal.SIGCONT)
    eventually(lambda: pipeline.tables()["public", "t"]["queued_events"] == ROWS)
