"""`soft_delete`, `history` and `changelog`, and the options beside them."""

import pytest

from schemas.errors import UsageError
from schemas.lsn import parse_lsn
from tests.support.lake import LakeRows

LARGE = "(select string_agg(md5(n::text), '') from generate_series(1, 300) n)"
TABLE = f"create table t (id int primary key, v text, body text); insert into t values (1, 'a', {LARGE}), (2, 'b', '')"
CHANGES = """
update t set v = 'a1' where id = 1;
begin; update t set v = 'never' where id = 1; update t set v = 'a2' where id = 1;
       insert into t values (9, 'never'); delete from t where id = 9; commit;
delete from t where id = 2;
update t set id = 3 where id = 1;
"""
VERSIONS = "select id, v, length(body), _valid_to is null from t order by id, _lsn"
HISTORY = [
    (1, "a", 9600, False),
    (1, "a1", 9600, False),
    (1, "a2", 9600, False),
    (2, "b", 0, False),
    (3, "a2", 9600, True),
]


def resync(schema):
    schema.pipeline.change_tables("resync", f"{schema.name}.t")


def test_soft_delete_marks_rows_and_keeps_their_last_values(schema):
    schema.begin_with(TABLE, mode="soft_delete", metadata=True)
    query = "select id, v, length(body), _deleted_at is not null, _op from t order by id"
    schema.assert_verified(CHANGES)
    gone = [(1, "a2", 9600, True, "delete"), (2, "b", 0, True, "delete")]
    assert schema.lake(query) == [*gone, (3, "a2", 9600, False, "update")]
    schema.assert_verified("truncate t; insert into t values (2, 'back', '')")
    rows = schema.lake("select * from t order by id")
    assert schema.lake(query) == [gone[0], (2, "back", 0, False, "insert"), (3, "a2", 9600, True, "truncate")]
    resync(schema)
    schema.assert_verified()
    assert schema.lake("select * from t order by id") == rows and schema.table()["copies"] == 2


@pytest.mark.parametrize("in_one_batch", [False, True])
def test_history_has_every_committed_version(schema, in_one_batch):
    schema.begin_with(TABLE, mode="history")
    if in_one_batch:
        schema.pipeline.change_tables("pause", f"{schema.name}.t")
        schema.play(CHANGES)
        schema.pipeline.change_tables("resume", f"{schema.name}.t")
    for change in [""] if in_one_batch else CHANGES.replace(";\n  ", "; ").splitlines():
        schema.assert_verified(change)
    assert schema.lake(VERSIONS) == HISTORY
    spans = schema.lake("select _valid_from, _valid_to from t where id <> 2 order by _lsn")
    assert [end for _, end in spans[:-1]] == [start for start, _ in spans[1:]] and spans == sorted(
        spans, key=lambda s: s[0]
    )
    assert schema.lake("select max(_lsn) from t") == [(parse_lsn(schema.events()[-1]["lsn"]),)]


def test_a_resync_keeps_the_history_and_the_changes_that_the_lake_had_not_taken(schema):
    schema.begin_with(TABLE, mode="history")
    schema.pipeline.change_tables("pause", f"{schema.name}.t")
    schema.play(CHANGES)
    resync(schema)
    schema.pipeline.change_tables("resume", f"{schema.name}.t")
    schema.assert_verified()
    assert schema.lake(VERSIONS) == HISTORY and schema.table()["copies"] == 2

    schema.pipeline.change_tables("remove", f"{schema.name}.t")
    schema.play("update t set v = 'unseen'; insert into t values (4, 'new', '')")
    schema.pipeline.change_tables("add", f"{schema.name}.t")
    schema.assert_verified()
    assert schema.lake(VERSIONS) == [
        *HISTORY[:4],
        (3, "a2", 9600, False),
        (3, "unseen", 9600, True),
        (4, "new", 0, True),
    ]


def test_history_keeps_the_values_of_columns_that_are_dropped_or_retyped(schema):
    schema.begin_with(
        "create table t (id int primary key, a text, b text, n int); insert into t values (1, 'a', 'x', 1)",
        mode="history",
    )
    schema.assert_verified(
        """update t set a = 'last'; begin; update t set b = 'y'; alter table t drop a; commit;
           alter table t alter b type int using 7, alter n type bigint; alter table t rename n to m"""
    )
    schema.assert_verified("truncate t")
    assert schema.lake("select b, m, _was_a, _was_b, _valid_to is null from t order by _lsn") == [
        (None, 1, "a", "x", False),
        (None, 1, "last", "x", False),
        (None, 1, "last", "y", False),
        (7, 1, None, None, False),
    ]


def test_history_follows_partitions_and_a_swap(schema):
    schema.begin_with(
        """create table t (id int primary key, v text) partition by range (id);
           create table low partition of t for values from (0) to (10);
           create table high partition of t for values from (10) to (20);
           insert into t values (1, 'a'), (2, 'b'), (11, 'c')""",
        mode="history",
    )
    schema.assert_verified("update t set id = 12 where id = 1; truncate low; insert into t values (3, 'd')")
    schema.assert_verified("drop table high")
    schema.assert_verified(
        """begin; create table fresh (extra int, v text, id int primary key); insert into fresh values (null, 'e', 4);
           drop table t; alter table fresh rename to t; commit"""
    )
    closed = [(1, "a"), (2, "b"), (3, "d"), (11, "c"), (12, "a")]
    assert schema.lake("select id, v from t where _valid_to is not null order by id") == closed


def test_changelog_has_every_event_once(schema):
    schema.begin_with(TABLE, mode="changelog")
    schema.assert_verified(CHANGES)
    schema.assert_verified("alter table t rename body to text")
    schema.assert_verified("truncate t; insert into t values (5, 'e', '')")
    resync(schema)
    schema.assert_verified()
    large = ["text"]
    assert schema.lake("select _op, id, v, _unchanged from t order by _lsn, _ordinal, id") == [
        *[("snapshot", 1, "a", None), ("snapshot", 2, "b", None), ("update", 1, "a1", large)],
        *[("update", 1, "never", large), ("update", 1, "a2", large), ("insert", 9, "never", None)],
        *[("delete", 9, None, None), ("delete", 2, None, None), ("before", 1, None, None), ("update", 3, "a2", large)],
        *[
            ("truncate", None, None, None),
            ("insert", 5, "e", None),
            ("reset", None, None, None),
            ("snapshot", 5, "e", None),
        ],
    ]
    logged = schema.lake("select distinct _lsn, _ordinal, _xid from t where _xid <> 0 order by 1, 2")
    assert logged == list(dict.fromkeys((parse_lsn(e["lsn"]), e["ordinal"], e["xid"]) for e in schema.events()))


def test_under_a_where_it_asks_for_old_rows(schema):
    schema.play(
        "create table t (id int primary key, n int); create table bag (n int); alter table bag replica identity full"
    )
    schema.configure("*", mode="changelog", where="n > 0")
    schema.follow()
    assert f'ALTER TABLE "{schema.name}"."t" REPLICA IDENTITY FULL' in schema.pipeline.settle().stderr
    schema.assert_verified("alter table t replica identity full")
    schema.assert_verified(
        """insert into t values (1, 0); update t set n = -1; update t set n = 1; update t set n = 0; delete from t;
           insert into bag values (1), (1), (0); update bag set n = n + 1"""
    )
    assert schema.lake("select _op, id from t order by _lsn") == [("insert", 1), ("delete", 1)]


def test_ignore_truncate_keeps_rows_through_a_resync(schema):
    schema.begin_with(TABLE, ignore_truncate=True)
    schema.assert_verified("truncate t; insert into t values (2, 'again'), (3, 'c'); delete from t where id = 3")
    resync(schema)
    schema.assert_verified()
    assert schema.lake("select id, v from t order by id") == [(1, "a"), (2, "again")]


def test_only_a_chosen_mode_erases_a_history(schema):
    schema.begin_with(TABLE, mode="history")
    schema.assert_verified(CHANGES)
    schema.configure(unset=["mode"])
    assert "a mirror would erase" in schema.pipeline.settle().stderr
    assert schema.lake(VERSIONS) == HISTORY
    assert "ERRORED" not in schema.pipeline.must("tables", "set", f"{schema.name}.t", "--mode", "mirror")
    assert schema.assert_equal()["t"]["rows"] == 1


def test_a_mode_that_needs_a_key_is_refused_without_one(schema):
    schema.play("create table t (n int); alter table t replica identity full")
    with pytest.raises(UsageError, match="has no key"):
        schema.configure(mode="history")


def test_older_versions_get_a_default_through_a_resync_but_not_that_of_a_column_that_was_private(schema):
    schema.begin_with(
        "create table t (id int primary key); insert into t values (1); alter table t add a int default 1;"
        "update t set a = 2",
        mode="history",
        exclude="a",
    )
    schema.pipeline.change_tables("pause", f"{schema.name}.t")
    schema.play("alter table t add b int default 7")
    resync(schema)
    schema.pipeline.change_tables("resume", f"{schema.name}.t")
    schema.assert_verified()
    schema.configure(unset=["exclude"])
    schema.assert_verified()
    assert schema.lake("select a, b from t order by _lsn") == [(None, 7), (2, 7)]


def test_a_former_column_has_only_old_values_and_goes_once_its_name_is_private(schema):
    schema.begin_with("create table t (id int primary key, n bigint); insert into t values (1, 1)", mode="history")
    schema.assert_verified("alter table t alter n type int using 2")
    schema.assert_verified("update t set n = 3")
    assert schema.lake("select n, _was_n from t order by _lsn") == [(None, 1), (2, None), (3, None)]
    schema.assert_verified("alter table t drop n")
    schema.assert_verified("alter table t add n int")
    schema.configure(exclude=["n"])
    schema.assert_verified()
    assert not [name for name in LakeRows(schema.path()).types if name.startswith("_was_")]


def test_a_dropped_column_can_be_erased_from_a_changelog(schema):
    schema.begin_with("create table t (id int primary key, ssn text); insert into t values (1, 's')", mode="changelog")
    schema.assert_verified("alter table t drop ssn")
    assert schema.lake("select _was_ssn from t") == [("s",)]
    schema.configure(exclude=["_was_ssn"])
    schema.assert_verified()
    assert "_was_ssn" not in LakeRows(schema.path()).types and schema.lake("select id from t") == [(1,)]


def test_a_swap_to_a_partitioned_table_leaves_no_two_versions_valid_at_once(schema):
    schema.begin_with("create table t (id int primary key); insert into t values (1)", mode="history")
    schema.assert_verified(
        """begin; drop table t; create table t (id int primary key) partition by range (id);
           create table rest partition of t default; insert into t values (1); commit"""
    )
    (_, ended), (began, _) = schema.lake("select _valid_from, _valid_to from t order by _lsn")
    assert ended == began


def test_ignore_truncate_stops_at_a_key_that_its_rows_lack(schema):
    schema.begin_with(TABLE, ignore_truncate=True)
    schema.play("truncate t; alter table t alter id type text")
    assert "have no value for the new one" in schema.pipeline.settle().stderr
    assert schema.lake("select id from t order by id") == [(1,), (2,)]
