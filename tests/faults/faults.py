"""Each fault strikes a running world, and undoes only what it must, such as a freeze. Then the world is checked."""

import json
import os
import re
import shutil
import time
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import psycopg
from confluent_kafka import OFFSET_END, KafkaException, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic, OffsetSpec
from deltalake import DeltaTable

from infra.processes import free_port
from tests.faults.bank import CONTRACTS, TOTALS
from tests.faults.world import STALL_SECONDS
from tests.support.pipeline import WALBROOK, eventually, walbrook
from tests.support.server import is_alive, kill

MOMENTS = ("copy", "stream", "commit", "ack")
FAULTS = {}


def fault(strike):
    """Given the world, `strike` gives the names of the tables that may be copied again."""
    FAULTS[strike.__name__] = strike


def at_each_moment(strike):
    """`strike` yields once it is ready, so that it hits at once."""

    def timed(moment, world):
        steps = strike(world)
        next(steps)
        world.reach(moment)
        next(steps, None)

    FAULTS.update({f"{strike.__name__}_in_{moment}": partial(timed, moment) for moment in MOMENTS})


@contextmanager
def frozen(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _kill_child(program, world):
    victim, driver = world.process(program), world.process("driver")
    yield
    kill(victim)
    eventually(lambda: (world.pipeline.status()["problem"] or {}).get("code") == "process-died")
    eventually(lambda: program == "kafka" or not is_alive(driver))


for _program in ("kafka", "job", "driver"):
    _strike = partial(_kill_child, _program)
    _strike.__name__ = f"kill_{_program}"
    at_each_moment(_strike)


@at_each_moment
def kill_producer(world):
    """It runs in `walbrook run`, whose children must follow it."""
    run, children = world.run, world.run.children(recursive=True)
    yield
    kill(run)
    eventually(lambda: not any(map(is_alive, children)), 30)
    world.pipeline.start()


@at_each_moment
def kill_everything(world):
    yield
    world.pipeline.close()
    world.pipeline.start()


@at_each_moment
def kill_postgres(world):
    yield
    world.server.kill()
    world.server.start()
    world.database.reconnect()


@at_each_moment
def cut_connections(world):
    yield
    for link in world.proxy.links:
        link.cut()


@at_each_moment
def stall_connections(world):
    yield
    links = world.proxy.links
    for link in world.random.choice([links, [world.random.choice(links)]]):
        link.is_stalled = True


@fault
def stop_postgres_while_kafka_hangs(world):
    with frozen(world.process("kafka")):
        world.database.run("update accounts set contract = repeat(md5(contract), 1000)")
        world.server.stop(seconds=5)
    world.server.start()
    world.database.reconnect()
    world.database.run("update accounts set contract = md5(contract) where holder > %s", [CONTRACTS])


@fault
def kafka_away(world):
    """For longer than wal_sender_timeout."""
    with frozen(world.process("kafka")):
        time.sleep(world.random.uniform(STALL_SECONDS, 3 * STALL_SECONDS))


def _slot(world, column):
    with suppress(TypeError):
        query = f"select {column} from pg_replication_slots where slot_name = %s"
        return world.database.value(query, [world.pipeline.name])


@fault
def second_producer(world):
    flags = [*world.pipeline.flags, "--kafka", world.pipeline.status()["kafka"], "--listen", f"127.0.0.1:{free_port()}"]
    done = walbrook("produce", *flags)
    assert (done.returncode, "is in use" in done.stderr) == (2, True), done.stderr


@fault
def frozen_producer_wakes_beside_its_successor(world):
    address = f"127.0.0.1:{free_port()}"
    flags = [*world.pipeline.flags, "--kafka", world.pipeline.status()["kafka"], "--listen", address]
    world.reach(world.random.choice(MOMENTS[1:]))
    with frozen(world.run):
        eventually(lambda: not _slot(world, "active"))
        successor = world.pipeline.spawn([WALBROOK, "produce", *flags])
        eventually(lambda: walbrook("wait", "--url", address, "--timeout", 60).returncode == 0)
    eventually(lambda: (world.pipeline.status()["problem"] or {}).get("code") == "slot-busy")
    assert walbrook("verify", "--url", address, "--timeout", 120).returncode == 0
    kill(psutil.Process(successor.pid))


@fault
def frozen_apply_job_wakes_after_a_second_one_tried(world):
    flags = ["--lake", world.pipeline.lake, "--name", world.pipeline.name, "--kafka", world.pipeline.status()["kafka"]]
    stage = world.process("job"), world.process("driver")
    world.reach("commit")
    with frozen(*stage):
        done = walbrook("apply", *flags, "--state", world.home / "state")
    assert (done.returncode, "Another apply job" in done.stderr) == (2, True), done.stderr


@fault
def frozen_driver_wakes_beside_its_successor(world):
    job, driver = world.process("job"), world.process("driver")
    world.reach("commit")
    with frozen(driver):
        kill(job)
        world.let_work()
        world.pipeline.wait()
    eventually(lambda: not is_alive(driver))


@fault
def delete_sparks_checkpoint(world):
    checkpoints = list((world.home / "state").glob("spark-*/temporary-*"))
    assert checkpoints
    for folder in checkpoints:
        shutil.rmtree(folder, ignore_errors=True)


@fault
def full_disk(world):
    with (filler := world.pipeline.lake / "filler").open("wb", buffering=0) as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, max(1, shutil.disk_usage(filler).free - (10 << 20)))
        file.seek(0, os.SEEK_END)
        while True:
            file.write(bytes(4096))
    problem = eventually(lambda: world.table("accounts")["state"] == "ERRORED" and world.table("accounts")["problem"])
    assert (problem["code"], problem["class"]) == ("lake-full", "resource"), problem
    filler.unlink()


def _any_table(world):
    name = world.random.choice(list(TOTALS))
    return name, world.table(name)["topic"]


def _results(futures):
    return [future.result() for future in futures.values()]


@fault
def retention_passes_unread_events(world):
    (name, topic), kafka = _any_table(world), world.kafka
    world.pipeline.change_tables("pause", f"public.{name}")
    eventually(lambda: world.table(name)["queued_events"] > 40)
    partitions = kafka.list_topics(topic).topics[topic].partitions
    _results(kafka.delete_records([TopicPartition(topic, number, OFFSET_END) for number in partitions]))
    world.pipeline.change_tables("resume", f"public.{name}")
    return [name]


def _recreate(world, topic, config):
    kafka = world.kafka
    _results(kafka.delete_topics([topic]))
    if world.random.random() < 0.7:
        with suppress(KafkaException):  # the producer may have been quicker
            _results(kafka.create_topics([NewTopic(topic, 1, config=config)]))


@fault
def table_topic_recreated(world):
    name, topic = _any_table(world)
    before = world.copies()[name]
    _recreate(world, topic, {})
    eventually(lambda: world.copies()[name] > before)
    return [name]


@fault
def copy_topic_recreated(world):
    world.reach("copy")
    _recreate(world, f"{world.pipeline.name}.copy", {})
    return ["archive"]


@fault
def control_topic_recreated(world):
    before = world.pipeline.log.read_text().count("it joined the pipeline")
    _recreate(world, f"{world.pipeline.name}.control", {"cleanup.policy": "compact"})
    eventually(lambda: world.pipeline.log.read_text().count("it joined the pipeline") > before)
    return TOTALS


@fault
def more_partitions(world):
    (name, topic), kafka = _any_table(world), world.kafka
    _results(
        kafka.create_partitions([NewPartitions(topic, len(kafka.list_topics(topic).topics[topic].partitions) + 1)])
    )
    added = TopicPartition(topic, len(eventually(lambda: kafka.list_topics(topic).topics[topic].partitions)) - 1)
    if name != "wallets":  # with no key, all events go to one partition, which may be an old one
        eventually(lambda: _has_records(kafka, added))


def _has_records(kafka, partition):
    with suppress(KafkaException):
        return _results(kafka.list_offsets({partition: OffsetSpec.latest()}))[0].offset


@fault
def broker_loses_its_tail(world):
    """Some partitions go back to an earlier moment, as on a broker that did not sync."""
    data, saved = world.home / "state/kafka/data", world.home / "earlier"
    folders = sorted(data.glob(f"{world.pipeline.name}.*-[0-9]"))
    lost = world.random.choice([folders, world.random.sample(folders, 2), list(data.glob("*.control-0"))])
    with frozen(world.process("kafka")):
        for folder in lost:
            shutil.copytree(folder, saved / folder.name)
    world.let_work(world.random.choice([5, 100]))
    kafka = world.process("kafka")
    with frozen(world.run):
        kill(kafka)
        for folder in lost:
            shutil.rmtree(folder)
            (saved / folder.name).rename(folder)
    return TOTALS


@fault
def lake_table_deleted(world):
    name, _ = _any_table(world)
    world.reach(world.random.choice(MOMENTS[1:]))
    shutil.rmtree(world.folder(name), ignore_errors=True)
    return [name]


@fault
def outside_commit_gets_in_first(world):
    """One that changes no rows, between our files and our commit."""
    for _ in range(2):
        world.reach("commit")
        for log in (world.folder(name) / "_delta_log" for name in TOTALS):
            (draft := log / ".outside").write_text(json.dumps({"commitInfo": {"operation": "VACUUM START"}}) + "\n")
            with suppress(FileExistsError):
                os.link(draft, log / f"{int(max(log.glob('0*.json')).stem) + 1:020}.json")
            draft.unlink()


@fault
def torn_commit(world):
    """As after a power cut: the newest commit has its name on the disk, and not its content."""
    name, _ = _any_table(world)
    world.pipeline.close()
    newest = DeltaTable(world.folder(name)).version()
    (world.folder(name) / "_delta_log" / f"{newest + 1:020}.json").touch()
    world.pipeline.start()


def _while_nothing_reads(world, action):
    with frozen(world.run):

        def has_worked():
            world.database.run("select pg_terminate_backend(%s)", [_slot(world, "active_pid")])
            with suppress(psycopg.errors.ObjectInUse):
                return action() or True

        eventually(has_worked)
        world.let_work()
    return TOTALS


@fault
def slot_dropped(world):
    drop = partial(world.database.run, "select pg_drop_replication_slot(%s)", [world.pipeline.name])
    return _while_nothing_reads(world, drop)


@fault
def slot_moved(world):
    def advance():
        world.let_work()
        world.database.run("select pg_replication_slot_advance(%s, pg_current_wal_flush_lsn())", [world.pipeline.name])

    return _while_nothing_reads(world, advance)


@fault
def slot_invalidated(world):
    def is_lost():
        for statement in ("select pg_reload_conf()", "select pg_switch_wal()", "checkpoint"):
            world.database.as_admin(statement)
        return _slot(world, "wal_status") == "lost"

    world.database.as_admin("alter system set max_slot_wal_keep_size = 0")
    with frozen(world.run):
        eventually(is_lost)
        world.database.as_admin("alter system reset max_slot_wal_keep_size")
        world.database.as_admin("select pg_reload_conf()")
    return TOTALS


@fault
def publication_dropped(world):
    world.database.run(f"drop publication {world.pipeline.name}")
    return TOTALS


@fault
def publication_replaced_unseen(world):
    with frozen(world.run):
        world.database.run(f"alter publication {world.pipeline.name} rename to aside")
        world.let_work()
        world.database.run(f"alter publication aside rename to {world.pipeline.name}")
    return TOTALS


@fault
def publication_edited(world):
    world.database.run(f"alter publication {world.pipeline.name} set (publish = 'insert')")
    return TOTALS


def _queue(world):
    return f"walbrook_queue_{world.pipeline.name}"


def _until_it_is_no_deadlock(world, statement):
    def has_run():
        with suppress(psycopg.errors.DeadlockDetected):
            return world.database.run(statement)

    eventually(has_run)


@fault
def queue_dropped(world):
    _until_it_is_no_deadlock(world, f"drop schema {_queue(world)} cascade")
    return TOTALS


@fault
def queue_truncated(world):
    with frozen(world.run):
        world.let_work()
        world.database.as_admin(
            "select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'walbrook'"
        )
        _until_it_is_no_deadlock(world, f"truncate {_queue(world)}.queue")
    return TOTALS


@fault
def queue_triggers_disabled(world):
    _until_it_is_no_deadlock(world, "alter table accounts disable trigger user")
    return ["accounts"]


def kinds_for(capture):
    unfit = "slot|publication" if capture == "trigger" else "queue"
    return [name for name in FAULTS if not re.search(unfit, name)]


def strike(world, name):
    """Gives the seconds that the fault and its checks took."""
    began, before = time.monotonic(), world.copies()
    may_copy = FAULTS[name](world) or ()
    before["archive"] += name.endswith("_in_copy")
    world.let_work()
    world.check()
    for link in world.proxy.links:
        if link.is_stalled:
            link.cut()
    after = world.copies()
    assert [table for table in TOTALS if after[table] != before[table] and table not in may_copy] == []
    return time.monotonic() - began
