"""A failover carries on. A different or restored database stops the pipeline, and leaves the lake as it is."""

import re
import shutil
from contextlib import ExitStack, closing

import psycopg
import pytest

from tests.support.database import Database
from tests.support.pipeline import WALBROOK, Pipeline, eventually, walbrook
from tests.support.proxy import Proxy
from tests.support.server import Server

pytestmark = pytest.mark.long

# Enough to take a restored server's WAL well past the pipeline's position.
BUSY = "insert into t select n, 'other' from generate_series(1000, 300000) n"


class Site:
    def __init__(self, stack, kafka, home):
        self.stack, self.home = stack, home
        self.server = self.new_server()
        self.proxy = stack.enter_context(closing(Proxy(self.server.port)))
        self.database = Database(self.server.dsn.replace(f":{self.server.port}/", f":{self.proxy.port}/"))
        self.database.run("create table t (id int primary key, v text); insert into t values (1, 'first')")
        self.pipeline = stack.enter_context(closing(Pipeline(self.database, kafka, home, "public.t"))).start()
        self.pipeline.assert_equal("public")

    def new_server(self):
        return self.stack.enter_context(closing(Server()))

    def write_and_stop(self):
        self.database.run("insert into t values (2, 'after the backup')")
        self.pipeline.assert_equal("public")
        self.pipeline.stop()

    def restore(self, folder):
        self.server.stop()
        self.server.restore(folder)
        self.server.start()
        self.database.reconnect()
        eventually(lambda: not self.database.value("select pg_is_in_recovery()"))

    def refusal(self):
        lake = {path: path.stat().st_mtime_ns for path in (self.pipeline.lake / "public").rglob("*")}
        assert self.pipeline.spawn([WALBROOK, "run", *self.pipeline.flags]).wait(120) == 2
        assert lake == {path: path.stat().st_mtime_ns for path in (self.pipeline.lake / "public").rglob("*")}
        return next(line for line in reversed(self.pipeline.log.read_text().splitlines()) if not line[:4].isdigit())


@pytest.fixture
def site(services, tmp_path):
    with ExitStack() as stack:
        yield Site(stack, services.kafka, tmp_path)


def test_a_base_backup_until_it_is_accepted(site):
    backup = site.server.back_up(site.home / "backup")
    site.write_and_stop()
    site.restore(backup)
    site.database.run(BUSY)
    message = site.refusal()
    assert "seems to be restored, since it has restarted without the slot" in message
    site.pipeline.flags += re.search(r"--accept-restored \S+", message)[0].split()
    assert site.pipeline.start().assert_equal("public")["t"]["rows"] == 299_002


def test_a_recovery_to_an_earlier_point(site):
    backup = site.server.back_up(site.home / "backup")
    (backup / "recovery.signal").touch()
    (backup / "postgresql.auto.conf").write_text("restore_command = 'false'\n")
    site.write_and_stop()
    site.restore(backup)
    site.database.run(BUSY)
    assert "left the pipeline's timeline" in site.refusal()


def test_a_snapshot_of_the_disk_which_has_the_slot(site):
    site.server.stop()
    snapshot = shutil.copytree(site.server.data, site.home / "snapshot")
    site.server.start()
    site.database.reconnect()
    site.write_and_stop()
    site.restore(snapshot)
    site.database.run(BUSY.replace("300000", "1003"))
    site.database.run("create table noise as select generate_series(1, 100000)")
    assert "its WAL holds other transactions" in site.refusal()


def test_a_dump_loaded_under_the_same_name_and_another_server(site):
    site.write_and_stop()
    name = site.database.name
    site.database.connection.close()
    with psycopg.connect(site.server.dsn, autocommit=True) as admin:
        admin.execute(f"drop database {name} with (force)")
        admin.execute(f"create database {name} owner {name}")
    site.database.reconnect()
    site.database.run("create table t (id int primary key, v text)")
    assert "the database was dropped and made again" in site.refusal()

    other = Database(site.new_server().dsn)
    other.run("create table t (id int primary key, v text)")
    site.pipeline.flags += ["--source", other.dsn]
    assert "correct --source, or start a new pipeline" in site.refusal()


def test_a_failover_needs_a_copy_only_before_postgresql_17(site):
    database, name = site.database, site.pipeline.name
    has_failover_slots = database.connection.info.server_version >= 170000
    backup = site.server.back_up(site.home / "backup", "--write-recovery-conf", "--create-slot", "--slot=standby")
    if has_failover_slots:
        with (backup / "postgresql.auto.conf").open("a") as settings:
            settings.write("hot_standby_feedback = on\nsync_replication_slots = on\n")
        assert "synchronized_standby_slots is empty" in walbrook("check", *site.pipeline.flags).stdout
        database.as_admin("alter system set synchronized_standby_slots = 'standby'")
        database.as_admin("select pg_reload_conf()")
    standby = site.new_server()
    standby.stop()
    standby.restore(backup)
    standby.start()

    with psycopg.connect(
        site.server.dsn.replace(f":{site.server.port}/", f":{standby.port}/"), autocommit=True
    ) as admin:

        def is_synced():
            database.run("insert into t select max(id) + 1, 'before' from t")
            return admin.execute(
                "select from pg_replication_slots where slot_name = %s and not temporary", [name]
            ).rowcount

        eventually(lambda: is_synced() or not has_failover_slots)
        site.pipeline.assert_equal("public")
        database.run("update t set v = 'just before the end'")
        # Without failover slots, only a clean stop keeps the lake from being ahead of the standby.
        (site.server.kill if has_failover_slots else site.server.stop)()
        site.proxy.target_port = standby.port
        eventually(lambda: "is a standby" in (site.pipeline.status()["error"] or ""))
        admin.execute("select pg_promote()")
    database.reconnect()
    database.run("insert into t values (0, 'after')")
    assert site.pipeline.assert_equal("public")["t"]["copies"] == (1 if has_failover_slots else 2)
    assert site.pipeline.verify().ok
