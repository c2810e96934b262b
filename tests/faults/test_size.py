"""Large transactions, large copies and long lives."""

import os
import signal
import time
from pathlib import Path

import pytest
from deltalake import DeltaTable

from tests.support.lake import query_lake
from tests.support.pipeline import WALBROOK, eventually
from tests.support.proxy import Proxy

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]


def test_ten_million_rows_in_one_transaction(database, new_pipeline):
    database.run("create table t (id bigint primary key, v text, at timestamptz)")
    pipeline = new_pipeline("public.t").start()
    path = pipeline.assert_equal("public")["t"]["path"]
    database.run(
        """begin; insert into t select n, md5(n::text), now() from generate_series(1, 10000000) n;
           savepoint mistake; delete from t where id % 20 = 0; rollback to mistake; commit"""
    )
    assert pipeline.cli("wait", "--timeout", 1800).returncode == 0
    began = time.monotonic()
    assert pipeline.verify().ok
    verified_in = time.monotonic() - began
    counts = [
        query_lake(path, "select count(*) as n from t", n)["n"][0].as_py()
        for n in range(DeltaTable(path).version() + 1)
    ]
    assert set(counts) == {0, 10_000_000}
    peak = 1024 * int(Path(f"/proc/{pipeline.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    print(f"The producer's peak: {peak / 1e6:.0f} MB. verify took {verified_in:.0f} s")
    assert peak < 400e6
    assert (
        database.value("select spill_bytes from pg_stat_replication_slots where slot_name = %s", [pipeline.name]) == 0
    )


@pytest.mark.parametrize("large_values", [False, True])
def test_a_killed_copy_reads_at_most_a_tenth_again(database, new_pipeline, large_values, request):
    rows = 3_000_000
    database.run(
        f"""create table t (id uuid, n int, big text) with (autovacuum_enabled = off);
            alter table t alter big set storage external;
            insert into t select md5(n::text)::uuid, n,
                case when {large_values} and n % 1000 = 0 then repeat('x', 9000) end
            from generate_series(1, {rows}) n;
            alter table t add primary key (id); create index on t (n); analyze t"""
    )
    with database.connection.cursor().copy("copy t to stdout") as lines:
        once = sum(len(line) + 5 for line in lines)  # with the protocol's header
    proxy = Proxy(port := database.connection.info.port)
    request.addfinalizer(proxy.close)
    pipeline = new_pipeline("public.t", "--source", database.dsn.replace(f":{port}/", f":{proxy.port}/")).start(
        "produce"
    )
    pipeline.spawn([WALBROOK, "apply", *pipeline.flags])
    eventually(lambda: (pipeline.tables()["public", "t"]["copying"] or {"rows": 0})["rows"] > rows // 2)
    os.killpg(pipeline.process.pid, signal.SIGKILL)
    database.run(
        f"""delete from t where n in (select generate_series(1, {rows}, 1000));
            update t set n = -n where n in (select generate_series(500, {rows}, 500));
            insert into t select md5(n::text)::uuid, n from generate_series({rows + 1}, {rows + 2000}) n;
            update t set id = gen_random_uuid() where n in (select generate_series(2, {rows}, 1000))"""
    )
    pipeline.start("produce").wait()
    print(f"Read again, with the stream and all else: {proxy.traffic / once - 1:.1%}")
    assert once < proxy.traffic < 1.1 * once
    assert pipeline.verify().ok and pipeline.tables()["public", "t"]["copies"] == 1


def test_two_thousand_small_commits(database, new_pipeline):
    database.run(
        "create table t (id int primary key, n int); insert into t select n, 0 from generate_series(1, 100000) n"
    )
    pipeline = new_pipeline("public.t").start()
    path = Path(pipeline.assert_equal("public")["t"]["path"])

    def write_until(version):
        database.run("update t set n = n + 1 where id in (select (random() * 1e5)::int from generate_series(1, 5))")
        return (path / "_delta_log" / f"{version:020}.json").exists()

    def files_on_disk():
        return sum(len(files) for _, _, files in os.walk(path))

    for version in range(250, 2001, 250):
        began = time.monotonic()
        eventually(lambda: write_until(version), 1000)  # noqa: B023
        seconds, live = (time.monotonic() - began) / 250, len(DeltaTable(path).file_uris())
        print(f"{version}: {seconds:.2f} s a commit, {live} live files, {files_on_disk()} on disk", flush=True)
        assert live < 40
    pipeline.stop()
    pipeline.flags += ["--lake-history", "0.005"]
    pipeline.start()
    database.run("delete from t where id = 1")
    eventually(lambda: files_on_disk() < 900)  # the log keeps two spans between checkpoints, at four files a commit
    print(f"Once the history has passed: {files_on_disk()} on disk")
    assert pipeline.assert_equal("public")["t"]["copies"] == 1
