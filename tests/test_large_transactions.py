"""A transaction that the server streams must come out of the spool as protocol 1 gives it."""

import random
import resource
import struct
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, chain, count, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from producer.pgoutput import (
    COMMIT_TIME,
    KIND,
    LSN,
    OID,
    ORDINAL,
    RELATION,
    TRUNCATE,
    XID,
    XLOG_HEADER,
    ProtocolError,
    Scanner,
    parse_truncate,
)
from producer.postgres import barrier, connect, drain_copy_data, run_until_stopped, wait_for_data
from producer.spool import PLUGIN_OPTIONS, Spool
from producer.subtransactions import rolled_back
from schemas.lsn import format_lsn
from tests.support import wire
from tests.test_damaged_input import BODIES, damaged

BATCH_BYTES = 50_000
TABLES = "abcd"


class Reader:
    """Collects the changes of a slot, each with the Relation messages that were in force for it."""

    def __init__(self, database, folder, options):
        self.changes, self.received = [], Counter()
        self._database, self._folder, self._options = database, folder, options
        self._slots = (f"{database.name}_{folder.name}_{number}" for number in count())
        self._slot, self._session = next(self._slots), ExitStack()
        self._scanner = Scanner(0)
        database.run("select pg_create_logical_replication_slot(%s, 'pgoutput')", [self._slot])
        self.resume()

    def resume(self):
        self.close()
        start, self._relations = self._scanner.position, {}
        self._connection = self._session.enter_context(closing(connect(self._database.dsn, replication=True)))
        self._connection.execute("set logical_decoding_work_mem = '64kB'")
        # A copy, so that no session waits for the one before it to let go of the slot.
        slot = next(self._slots)
        self._connection.execute(f"select pg_copy_logical_replication_slot('{self._slot}', '{slot}', true)")
        command = f"START_REPLICATION SLOT {slot} LOGICAL {format_lsn(start)} ({self._options}, publication_names 'p')"
        run_until_stopped(self._connection, command.encode(), threading.Event())
        spool = Spool(self._folder, BATCH_BYTES, partial(rolled_back, self._database.connection))
        self._spool, self._scanner = self._session.enter_context(closing(spool)), Scanner(start)

    def catch_up(self):
        target, deadline = barrier(self._database.connection), time.monotonic() + 60
        while self._scanner.position <= target:
            assert time.monotonic() < deadline
            text, ends = bytearray(), []
            assert drain_copy_data(self._connection, text, ends, BATCH_BYTES)
            self.received.update(chr(text[a + XLOG_HEADER]) for a, b in pairwise([0, *ends]) if b - a > XLOG_HEADER)
            for batch in self._spool.batches(text, ends):
                position = self._scanner.position
                messages = self._scanner.scan(*batch)
                assert (messages.rows[:, LSN] >= position).all()
                self._collect(messages)
            if not ends and not wait_for_data(self._connection, 0.05):
                # A server that hears no status can sleep through new WAL for ten seconds.
                self._connection.pgconn.put_copy_data(b"r" + bytes(33))
                self._connection.pgconn.flush()

    def close(self):
        self._session.close()

    def _collect(self, messages):
        for row in messages.rows.tolist():
            body = messages.body(row)
            if row[KIND] == RELATION:
                self._relations[row[OID]] = body
            else:
                oids = parse_truncate(body) if row[KIND] == TRUNCATE else [row[OID]]
                facts = [row[column] for column in (KIND, OID, LSN, ORDINAL, XID, COMMIT_TIME)]
                self.changes.append((*facts, body, *(self._relations[oid] for oid in oids)))


class Source:
    def __init__(self, database, folder, stack):
        self.database, self._stack = database, stack
        database.run("create type mood as enum ('calm')")
        for table in TABLES:
            database.run(f"create table {table} (id serial primary key, writer int, mood mood, note text)")
            database.run(f"alter table {table} alter note set storage external")
        database.run(f"create publication p for table {', '.join(TABLES)}")
        self.streamed = self._reader(folder / "streamed", PLUGIN_OPTIONS)
        self._plain = self._reader(folder / "plain", "proto_version '1'")

    def connect(self):
        return self._stack.enter_context(closing(self.database.connect()))

    def assert_same(self):
        self.streamed.catch_up()
        self._plain.catch_up()
        assert self.streamed.received["c"] and not self._plain.received["S"]
        assert len(self.streamed.changes) == len(self._plain.changes)
        for streamed, plain in zip(self.streamed.changes, self._plain.changes, strict=True):
            assert streamed == plain
        return self.streamed.changes

    def _reader(self, folder, options):
        return self._stack.enter_context(closing(Reader(self.database, folder, options)))


@pytest.fixture
def source(database, tmp_path):
    with ExitStack() as stack:
        yield Source(database, tmp_path, stack)


def insert(table, rows, writer=0):
    return f"insert into {table} (writer, mood) select {writer}, 'calm' from generate_series(1, {rows})"


class Writer:
    """Takes random steps, but none that would wait for another writer."""

    def __init__(self, number, connection, chance):
        self.used, self.locked = set(), set()
        self._number, self._run, self._chance = number, connection.execute, chance
        self._savepoints, self._names = 0, count()
        self._run("begin")

    def step(self, others):
        chance = self._chance
        (action,) = chance.choices(["change", "alter", "save", "release", "undo", "end"], [10, 2, 4, 1, 3, 2])
        table = chance.choice(TABLES)
        if action == "change" and not any(table in other.locked for other in others):
            self.used.add(table)
            self._run(self._change(table))
        elif action == "alter" and not any(table in other.used for other in others):
            self.used.add(table)
            self.locked.add(table)
            column = f"c{self._number}_{next(self._names)}"
            self._run(chance.choice([f"truncate {table}", f"alter table {table} add {column} int default 7"]))
            self._run(self._change(table))
        elif action == "save":
            self._run(f"savepoint s{self._savepoints}")
            self._savepoints += 1
        elif action in ("release", "undo") and self._savepoints:
            level = chance.randrange(self._savepoints)
            self._run(f"release s{level}" if action == "release" else f"rollback to s{level}")
            self._savepoints = level + (action == "undo")
        elif action == "end":
            self.end(chance.choice(["commit", "commit", "commit", "rollback"]))

    def end(self, how):
        self._run(f"{how} and chain")
        self.used, self.locked, self._savepoints = set(), set(), 0

    def _change(self, table):
        chance, writer = self._chance, self._number
        mine = f"id in (select id from {table} where writer = {writer} order by id desc limit {chance.choice([1, 60])})"
        return chance.choice(
            [
                insert(table, 1, writer),
                insert(table, chance.randrange(900), writer),
                insert(table, 40, writer) + " on conflict do nothing",
                f"insert into {table} (writer, note) values ({writer}, repeat('x', {chance.randrange(150_000)}))",
                f"update {table} set mood = null where {mine}",
                f"delete from {table} where {mine}",
            ]
        )


@pytest.mark.parametrize("seed", range(3))
def test_random_transactions_give_what_protocol_1_gives(source, seed):
    chance = random.Random(seed)
    writers = [Writer(number, source.connect(), chance) for number in range(3)]
    for step in range(1, 400):
        writer = chance.choice(writers)
        writer.step([other for other in writers if other is not writer])
        # The server takes other paths for a rollback that it can already see, so the reader leads and lags in turn.
        if step // 100 % 2 == 0 and step % 3 == 0:
            source.streamed.catch_up()
        if step % 140 == 0:
            source.streamed.resume()
    for writer in writers:
        writer.end("commit")
    assert {chr(change[0]) for change in source.assert_same()} == set("IUDT")
    assert all(source.streamed.received[kind] for kind in "ABY")


@pytest.mark.parametrize("ddl", ["", "alter table b add undone int"])
def test_a_rollback_that_the_stream_leaves_out_is_found(source, ddl):
    writer = source.connect()
    # The new session spills these rows, and reads them back in more than one go.
    writer.execute(f"begin; {insert('a', 1)}; savepoint s; {ddl}; {insert('c', 1)}; {insert('b', 6000)}")
    source.streamed.catch_up()
    source.streamed.resume()
    for _ in range(20):
        before = source.streamed.received["S"]
        writer.execute(insert("b", 50))
        source.streamed.catch_up()
        if source.streamed.received["S"] > before:
            break
    writer.execute("rollback to s")
    source.database.run(f"alter table c add later int; {insert('c', 1)}")
    writer.execute(f"{insert('b', 1)}; commit")
    source.database.run(f"{insert('b', 1)}; {insert('c', 1)}")
    assert len(source.assert_same()) == 5


def test_a_transaction_keeps_the_commit_time_of_its_origin(source):
    with source.database.connect_as_admin() as writer:
        writer.execute("select pg_replication_origin_create(current_database())")
        writer.execute("select pg_replication_origin_session_setup(current_database())")
        writer.execute(f"begin; select pg_replication_origin_xact_setup('0/1', '2001-01-01'); {insert('a', 2000)}")
        writer.execute("commit")
        assert source.assert_same()[0][5] == 978_307_200_000_000
        assert source.streamed.received["O"]
        writer.execute("select pg_replication_origin_session_reset(), pg_replication_origin_drop(current_database())")


def message(kind, layout="", *fields):
    return b"w" + bytes(24) + kind + struct.pack(">" + layout, *fields)


def segment(*changes, first=True):
    tagged = (message(body[:1], "I", xid) + body[1:] for xid, body in changes)
    return [message(b"S", "I?", wire.XID, first), *tagged, message(b"E")]


def abort(xid, top=wire.XID):
    return message(b"A", "II", top, xid)


COMMIT = message(b"c", "IxQQQ", wire.XID, wire.COMMIT_LSN, wire.COMMIT_LSN + 48, 77)
KEEPALIVE = b"k" + struct.pack(">QQ?", 2**40, 0, False)
ROW = (wire.XID, BODIES["Insert"])
START, CHANGE, STOP = segment(ROW)


def scans(folder, reads):
    scanner = Scanner(5)
    with closing(Spool(folder, BATCH_BYTES, lambda xids: [])) as spool:
        for read in reads:
            for batch in spool.batches(bytearray(b"".join(read)), list(accumulate(map(len, read)))):
                yield scanner.scan(*batch)


def test_a_replay_comes_in_bounded_batches_and_holds_back_the_position(tmp_path):
    def replay(segments):
        reads = (segment(*[ROW] * 500, first=not number) for number in range(segments))
        return scans(tmp_path, chain(reads, [[COMMIT, KEEPALIVE]]))

    list(replay(1))  # loads the kernels
    tracemalloc.start()
    try:
        seen = [(len(each.text), each.rows[:, ORDINAL].max(initial=0), each.position) for each in replay(100)]
        assert tracemalloc.get_traced_memory()[1] < 12 * BATCH_BYTES
    finally:
        tracemalloc.stop()
    sizes, ordinals, positions = zip(*seen, strict=True)
    assert max(sizes) <= BATCH_BYTES and max(ordinals) == 49_999
    assert set(positions[:-1]) == {5, None} and positions[-1] == 2**40


def test_many_subtransactions_are_rolled_back_across_the_wrap_of_xids(tmp_path):
    xids = [xid % 2**32 for xid in range(wire.XID + 1, wire.XID + 20_000) if xid % 2**32 > 2]
    changes = [(xid, wire.change(b"I", new=[str(xid)])) for xid in xids]
    reads = [segment(*changes), [*map(abort, xids[::2]), abort(9, top=8), abort(8, top=8), COMMIT]]
    bodies = [each.body(row) for each in scans(tmp_path, reads) for row in each.rows]
    assert bodies == [body[5:] for _, body in changes[1::2]]


@pytest.mark.parametrize(
    ("messages", "name"),
    [
        ([START, START], "Stream Start"),
        ([START, STOP, START], "Stream Start"),
        (segment(ROW, first=False), "Stream Start"),
        ([STOP], "Stream Stop"),
        ([START, COMMIT], "Stream Commit"),
        ([COMMIT], "Stream Commit"),
        ([START, STOP, abort(wire.XID), COMMIT], "Stream Commit"),
        ([START, abort(wire.XID)], "Stream Abort"),
        ([START, *wire.transaction()], "Begin"),
        ([wire.transaction()[0], START, STOP, COMMIT], "Begin"),
        (segment((0, BODIES["Insert"])), "Insert"),
        ([START, KEEPALIVE[:-1]], "keepalive"),
    ],
)
def test_a_message_out_of_place_is_refused(tmp_path, messages, name):
    with pytest.raises(ProtocolError, match=f"{name} message"):
        list(scans(tmp_path, [messages]))


@pytest.mark.parametrize(("place", "name"), [(0, "Start"), (1, "Insert"), (3, "Stop"), (4, "Abort"), (5, "Commit")])
def test_a_message_of_the_wrong_size_is_refused(tmp_path, place, name):
    sound = [START, CHANGE, KEEPALIVE, STOP, abort(7), COMMIT]
    assert sum(len(each.rows) for each in scans(tmp_path, [sound])) == 1
    whole = sound[place]
    # The encoder judges a tuple.
    sizes = range(26, 35) if name == "Insert" else [*range(26, len(whole)), len(whole) + 1]
    for size in sizes:
        with pytest.raises(ProtocolError, match=f"{name} message"):
            list(scans(tmp_path, [[*sound[:place], (whole + b"\0")[:size], *sound[place + 1 :]]]))


@given(st.data())
def test_a_damaged_stream_gives_no_other_error(tmp_path_factory, data):
    messages = [*segment(*((wire.XID, body) for body in BODIES.values())), abort(7), COMMIT]
    place = data.draw(st.integers(0, len(messages) - 1))
    messages[place] = data.draw(damaged(messages[place]))
    try:
        list(scans(tmp_path_factory.getbasetemp(), [messages]))
    except ProtocolError as error:
        assert " message" in str(error)


def test_a_write_that_fails_is_reported_and_leaves_no_file(tmp_path):
    reads = [segment(*[ROW] * 20)]
    list(scans(tmp_path, reads))  # Numba may write its cache
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"), ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        list(scans(tmp_path, reads))
    assert not any(tmp_path.iterdir())
