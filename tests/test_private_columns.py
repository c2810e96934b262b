"""Private values reach neither Kafka nor the lake."""

import hmac
import re
from contextlib import closing, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from producer.encoding.hashing import keyed_hash
from producer.selection import Ground, Suspect
from producer.setup import stored_state
from producer.source import Name
from producer.topics import Topics
from schemas.errors import UsageError
from schemas.kafka import Cluster, list_topics
from schemas.names import control_topic
from tests.support.database import Database
from tests.support.lake import query_lake
from tests.support.pipeline import eventually, walbrook
from tests.support.topics import all_bytes

LARGE = "(select 'sesame' || string_agg(md5(n::text), '') from generate_series(1, 500) n)"


def test_they_stay_out_of_copies_and_events_through_renames_until_the_rules_change(services, database, new_pipeline):
    database.run(
        f"""create table people (id int primary key, secret text, name text, secret_sum numeric(4));
            create table log (secret text, n int); alter table log replica identity full;
            create table keyed (secret text primary key); create table wide (id int primary key, a int, b text);
            insert into people values (1, {LARGE}, 'one', 'NaN'); insert into log values ('sesame', 1), ('sesame2', 1);
            insert into keyed values ('sesame'); insert into wide values (1, 1, 'sesame')"""
    )
    rules = ["--exclude-columns", r"/.*\.secret.*/", "--include-columns", r"/public\.(people|log)\..*/,/public.wide.a/"]
    pipeline = new_pipeline("public.*", *rules).start()

    def rows(name):
        return [tuple(row.values()) for row in query_lake(pipeline.lake / "public" / name).to_pylist()]

    assert "private column secret is in the key" in pipeline.settle().stderr
    database.run(
        """update people set name = 'uno'; update wide set a = 2, b = 'sesame';
           delete from log where secret = 'sesame2';
           alter table people rename secret to harmless; alter table wide rename a to renamed;
           alter table keyed rename secret to harmless; alter table people add secret_new text default 'x';
           update people set secret_new = 'sesame', harmless = 'sesame', secret_sum = 'NaN';
           insert into keyed values ('sesame3');
           alter table log add secret_brief text; update log set secret_brief = 'sesame';
           alter table log drop secret_brief"""
    )
    pipeline.settle()
    assert list(map(rows, ("people", "log", "wide"))) == [[(1, "uno", None)], [(1, None)], [(1, 2, None)]]
    assert pipeline.verify("people,log,wide").ok and pipeline.tables()["public", "people"]["copies"] == 1
    for action in ("remove", "add"):
        pipeline.change_tables(action, "people")
    pipeline.settle()
    assert rows("people") == [(1, "uno", None)]
    stored = all_bytes(services.kafka, pipeline.name)
    assert b"uno" in stored and b"sesame" not in stored and "sesame" not in pipeline.log.read_text()

    pipeline.stop()
    assert "No column matches" not in walbrook("check", *pipeline.flags).stdout
    mistyped = walbrook("check", *pipeline.flags, "--exclude-columns", "/name/")
    assert (mistyped.returncode, "error: No column matches /name/" in mistyped.stdout) == (2, True)
    pipeline.flags = [flag for flag in pipeline.flags if flag not in rules]
    pipeline.start()
    eventually(lambda: pipeline.tables()["public", "keyed"]["state"] != "ERRORED")
    assert pipeline.assert_equal("public")["people"]["copies"] == 2


def hashed(text):
    return hmac.new(b"a key for the tests only", text.encode(), "sha256").hexdigest()


@pytest.mark.parametrize("length", [16, 63, 64, 65, 200])
def test_a_hash_is_the_standard_hmac_for_keys_of_any_length(length):
    key, texts = bytes(range(length)), [b"", b"a", "é".encode() * 5000, b"a"]
    assert keyed_hash(texts, key) == b"".join(hmac.digest(key, text, "sha256") for text in texts).hex().encode()


def everything_stored(schema):
    pipeline = schema.pipeline
    files = [path for path in (pipeline.lake / schema.name).rglob("*") if path.is_file()]
    rows = [str(pq.read_table(path).to_pylist()).encode() for path in files if path.suffix == ".parquet"]
    topics = (all_bytes(pipeline.status()["kafka"], f"{pipeline.name}.{topic}") for topic in (schema.name, "control"))
    return b"".join([*map(Path.read_bytes, files), *rows, *topics, pipeline.log.read_bytes()])


def test_hashes_join_and_private_values_are_nowhere(schema):
    schema.play(
        f"""create table people (email text primary key, born date, phone text, name text);
            create table orders (id int primary key, email text, total int);
            insert into people values ('opaque1', 'infinity', {LARGE.replace("sesame", "opaque")}, 'Ann');
            insert into orders values (1, 'opaque1', 5)"""
    )
    schema.configure("*", hash=["email"])
    schema.pipeline.must("tables", "add", f"{schema.name}.people", "--hash", "born", "--exclude", "phone")
    schema.follow()
    schema.assert_verified()
    schema.assert_verified(
        """alter table people rename phone to harmless; alter table people rename email to login;
           alter table people add phone text default 'opaque default';
           insert into people values ('opaque2', null, 'opaque3', 'Bo');
           update people set login = 'opaque4' where name = 'Ann';
           update orders set email = 'opaque4'; insert into orders values (2, 'opaque2', 7), (3, null, 9);
           delete from people where name = 'Bo'"""
    )
    assert schema.lake("select * from t", "people") == [(hashed("opaque4"), hashed("infinity"), "Ann", None)]
    assert schema.lake("select email from t order by id", "orders") == [
        (hashed("opaque4"),),
        (hashed("opaque2"),),
        (None,),
    ]
    schema.pipeline.must("tables", "touch", f"{schema.name}.people", "--key", "opaque4", "--key", "opaque5")
    schema.assert_verified()
    stored = everything_stored(schema)
    assert b"Ann" in stored and b"opaque" not in stored and schema.table("people")["copies"] == 1


def test_with_columns_new_ones_stay_out_and_a_swap_of_names_shows_nothing(schema):
    schema.begin_with(
        "create table t (id int primary key, a text, b text); insert into t values (1, 'a', 'veiled')", columns="id,a"
    )
    schema.assert_verified(
        """alter table t add c text default 'veiled'; alter table t rename a to x; alter table t rename b to a;
           insert into t values (2, 'x', 'veiled')"""
    )
    schema.assert_verified("alter table t drop c; update t set id = id + 10")
    assert schema.lake("select * from t order by id") == [(11, "a", None), (12, "x", None)]
    assert b"veiled" not in everything_stored(schema) and schema.table()["copies"] == 1


def test_a_second_exclude_adds_to_the_first_until_it_is_unset(schema):
    schema.begin_with("create table t (id int primary key, a int, b int); insert into t values (1, 2, 3)", exclude="a")
    schema.configure(exclude="b")
    schema.assert_verified()
    assert schema.lake("select * from t") == [(1, None)]
    schema.configure(unset=["exclude"], exclude="b")
    schema.assert_verified()
    assert schema.lake("select * from t") == [(1, 2, None)]


def test_a_new_rule_takes_values_out_of_a_history_too(schema):
    schema.begin_with(
        "create table t (id int primary key, a text, b text); insert into t values (1, 'a', 'b')", mode="history"
    )
    schema.assert_verified("update t set a = 'aa', b = 'bb'")
    schema.configure(exclude=["a"], hash=["b"])
    schema.assert_verified()
    assert [row[:3] for row in schema.lake("select * from t order by _lsn")] == [(1, None, None)] * 2 + [
        (1, hashed("bb"), None)
    ]
    assert "aa" not in str(schema.lake("select * from t"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"exclude": ["emial"]}, "no column emial: did you mean email"),
        ({"exclude": ["id"]}, "private column id is in the key"),
        ({"columns": ["email"]}, "private column id is in the key"),
        ({"hsah": ["email"]}, "did you mean hash"),
        ({"exclude": ["email"], "partition_by": ["email"]}, "it is private"),
        ({"erase_within": 1, "mode": "history"}, "keeps deleted rows"),
        ({"erase_within": 1, "commit_interval": 901}, "at most 900"),
    ],
)
def test_a_bad_rule_is_refused(schema, settings, cause):
    schema.play("create table t (id int primary key, email text)")
    with pytest.raises(UsageError, match=cause):
        schema.configure(**settings)


def test_erase_within_clears_a_deleted_row_out_of_every_file(schema):
    schema.begin_with(
        "create table t (id int primary key, v text); insert into t values (1, 'doomed'), (2, 'stays')",
        erase_within=0.002,
        properties={"delta.deletedFileRetentionDuration": "interval 7 days"},
    )
    config = Topics(Cluster(schema.pipeline.status()["kafka"])).configs([topic := schema.table()["topic"]])[topic]
    assert (config["retention.ms"], config["segment.ms"]) == ("3600", "1800")
    schema.assert_verified("delete from t where id = 1")

    def holders():
        with suppress(FileNotFoundError):
            files = [path for path in schema.path().rglob("*") if path.is_file()]
            parquet = (path for path in files if path.suffix == ".parquet")
            return any(b"doomed" in path.read_bytes() for path in files) or "doomed" in str(
                [pq.read_table(path).to_pylist() for path in parquet]
            )
        return True

    eventually(lambda: not holders(), 300)
    schema.configure(unset=["erase_within"])
    schema.assert_verified()
    assert schema.lake("select v from t") == [("stays",)]


def test_rules_and_pauses_outlast_the_control_topic(services, database, new_pipeline):
    database.run("create table t (id int primary key, secret text); insert into t values (1, 'x')")
    pipeline, kafka = new_pipeline("public.t").start("produce"), Cluster(services.kafka)
    pipeline.must("tables", "set", "t", "--exclude", "secret")
    pipeline.must("tables", "pause", "t")
    pipeline.stop()
    database.run("alter table t rename secret to renamed")
    Topics(kafka).delete([control_topic(pipeline.name)])
    eventually(lambda: control_topic(pipeline.name) not in list_topics(kafka))
    assert pipeline.start("produce").tables()["public", "t"]["state"] == "PAUSED"
    (table,) = stored_state(kafka, pipeline.name).tables.values()
    assert [column.name for column in table.shape.columns] == ["id"]


def test_what_was_kept_out_stays_out_after_a_drop(services, database, new_pipeline):
    database.run("create table t (id int primary key, secret text); create table cards (id int primary key)")
    first, kafka = new_pipeline("public.*").start("produce"), Cluster(services.kafka)
    first.must("tables", "set", "t", "--exclude", "secret")
    first.must("tables", "remove", "cards")
    first.must("tables", "pause", "t")
    database.run("alter table t rename secret to renamed")
    (choices,) = re.findall(r"unless you delete (.+)", first.must("drop", "--yes"))
    assert first.process.wait(60) == 0

    def followed_by_a_new_pipeline():
        eventually(lambda: control_topic(first.name) not in list_topics(kafka))
        later = new_pipeline("public.*", "--capture", "trigger").start("produce")
        eventually(lambda: all(table["copies"] for table in later.tables().values()))
        tables = stored_state(kafka, later.name).tables.values()
        assert not any(table.is_paused for table in tables)
        later.must("drop", "--yes")
        assert later.process.wait(60) == 0
        return {table.name: [column.name for column in table.shape.columns] for table in tables}

    assert followed_by_a_new_pipeline() == {"t": ["id"]}
    Path(choices).unlink()
    assert followed_by_a_new_pipeline() == {"t": ["id", "renamed"], "cards": ["id"]}


def test_in_another_database_the_rules_of_a_dropped_pipeline_go_by_name(services, database, new_pipeline):
    database.run("create table t (id int primary key, secret text, shown text)")
    first, kafka = new_pipeline("t").start("produce"), Cluster(services.kafka)
    first.must("tables", "set", "t", "--exclude", "secret")
    first.must("drop", "--yes")
    assert first.process.wait(60) == 0
    eventually(lambda: control_topic(first.name) not in list_topics(kafka))
    with closing(Database(services.admin_dsn)) as other:
        other.run("create table t (id int primary key, shown text, secret text)")
        # As on two new servers, the tables have one OID.
        spare, oid = first.home / f"state/{first.name}.tables.json", "select 't'::regclass::oid"
        spare.write_text(spare.read_text().replace(f'"{database.value(oid)}"', f'"{other.value(oid)}"'))
        later = new_pipeline("t", "--name", first.name, source=other).start("produce")
        eventually(lambda: later.tables()["public", "t"]["copies"])
        (table,) = stored_state(kafka, first.name).tables.values()
        later.must("drop", "--yes")
    assert [column.name for column in table.shape.columns] == ["id", "shown"]


def withheld(schema):
    schema.pipeline.wait()
    names = (name.split(".") for name in schema.pipeline.status()["withheld_tables"])
    return {name for owner, name in names if owner == schema.name}


def test_no_wildcard_rename_or_detach_brings_in_what_was_kept_out(schema):
    parted = """create table {0} (id int primary key, hush text) partition by list (id);
                create table {0}_1 partition of {0} for values in (1); create table {0}_2 partition of {0} default;"""
    schema.begin("create table vault (id int primary key);" + "".join(map(parted.format, ("gone", "masked", "open"))))
    pipeline = schema.pipeline

    def followed():
        pipeline.wait()
        return {name for owner, name in pipeline.tables() if owner == schema.name}

    pipeline.change_tables("remove", [f"{schema.name}.{name}" for name in ("vault", "gone", "draft_*")])
    schema.configure("masked", exclude=["hush"])
    schema.play("create table draft_1 (id int primary key); create table draft_2 (id int primary key)")
    pipeline.change_tables("add", [f"{schema.name}.*"])
    assert followed() == {"masked", "open"}
    schema.play("alter table vault rename to safe; alter table draft_1 rename to final")
    schema.play(";".join(f"alter table {name} detach partition {name}_1" for name in ("gone", "masked", "open")))
    assert followed() == {"masked", "open", "open_1", "final"}
    assert withheld(schema) == {"safe", "gone_1", "masked_1"}
    pipeline.change_tables("add", [f"{schema.name}.safe", f"{schema.name}.draft_2*"])
    assert followed() == {"masked", "open", "open_1", "final", "safe", "draft_2"}
    schema.play("create table next (id int primary key); insert into next values (7)")
    pipeline.change_tables("remove", [f"{schema.name}.next"])
    schema.play("drop table final; alter table next rename to final")
    assert "final" in followed() and schema.table("final")["rows"] == 1


@pytest.mark.parametrize("capture", ["logical", "trigger"])
def test_partitions_that_come_and_go_while_it_is_stopped_stay_out(services, database, new_pipeline, capture):
    parted = """create table {0} (id int primary key, {0}_secret text, note text) partition by list (id);
                create table {0}_rest partition of {0} default;"""
    early = ("excluded", "hashed", "filtered", "removed", "dropped", "widened", "narrowed", "open", "tightened")
    database.run("".join(map(parted.format, early)) + "create table excluded_old (like excluded including all)")
    database.run("create schema archive; create schema tenant")
    pipeline = new_pipeline("*.*", "--capture", capture, "--hash-key", "sixteen characters")
    assert walbrook("sql", "install", "--source", database.dsn).returncode == 0
    pipeline.start("produce")
    for parent in ("excluded", "dropped", "widened", "narrowed"):
        pipeline.must("tables", "set", parent, "--exclude", f"{parent}_secret")
    pipeline.must("tables", "set", "hashed", "--hash", "hashed_secret")
    pipeline.must("tables", "set", "filtered", "--where", "id > 5")
    pipeline.must("tables", "set", "public.excluded_shard*", "--hash", "excluded_secret")
    pipeline.must("tables", "remove", "removed")
    pipeline.client.request("POST", "/tables/set", {"tables": ["tenant.*"], "settings": {"exclude": []}})
    eventually(lambda: pipeline.tables()["public", "tightened"]["copies"])
    before = set(pipeline.tables())
    pipeline.stop()

    late = ("born_private", "born_removed")
    database.run("".join(map(parted.format, late)) + "select walbrook.remove_table('born_removed')")
    for parent in ("born_private", "tightened"):
        database.run(f"""select walbrook.add_table('{parent}', '{{"exclude": ["{parent}_secret"]}}')""")
    for parent in (*early, *late):
        database.run(
            f"""create table {parent}_1 partition of {parent} for values in (1); insert into {parent} values (1, 'x');
                alter table {parent} detach partition {parent}_1"""
        )
    database.run(
        """drop table dropped; alter table widened add later int; alter table narrowed drop note;
           alter table hashed_1 add archived_at date; alter table excluded_1 set schema archive;
           alter table tightened detach partition tightened_rest; alter table tightened_rest drop note;
           create table excluded_shard (like excluded including all);
           create table tenant.excluded (like excluded including all);
           create table tenant.filtered (like filtered including all);
           create table archive.hashed (like hashed including all);
           create table wider (like removed including all, more int)"""
    )
    new = {("public", name) for name in ("open_1", "excluded_shard", "wider", "born_private")}
    new |= {("tenant", name) for name in ("excluded", "filtered")}
    assert set(pipeline.start("produce").tables()) == before - {("public", "dropped")} | new
    assert "public.hashed_1 stays out. It has the columns of public.hashed" in pipeline.cli("status").stdout
    assert "same rules (hash hashed_secret)" in pipeline.must("tables", "set", "hashed_1", "--exclude", "note")
    assert "public.hashed_1 stays out" in pipeline.cli("tables", "resync", "hashed_1").stderr
    pipeline.must("tables", "add", "filtered_1")
    assert ("public", "filtered_1") in pipeline.tables()

    # The older table of the same columns is no suspect after a fresh start.
    pipeline.stop()
    Topics(kafka := Cluster(services.kafka)).delete([control_topic(pipeline.name)])
    eventually(lambda: control_topic(pipeline.name) not in list_topics(kafka))
    assert {name for _, name in pipeline.start("produce").tables()} & {"excluded_old", "dropped_1"} == {"excluded_old"}


def test_a_table_with_a_private_ones_columns_is_withheld_for_as_long_as_that_is_needed(schema):
    schema.begin_with(
        """create table t (id int primary key, secret text) partition by list (id);
           create table t_1 (like t including all); insert into t_1 values (1, 'x')""",
        exclude=["secret"],
    )
    schema.play("create table plain (id int primary key, pin text); insert into plain values (1, 'x')")
    schema.configure("plain", hash=["pin"])
    schema.play("create table backup (like plain including all); create table scratch (like plain including all)")
    assert withheld(schema) == {"t_1", "backup", "scratch"} and not schema.path("t_1").exists()
    schema.configure("backup", hash=["pin"])
    schema.assert_verified(
        """alter table t attach partition t_1 for values in (1); insert into backup table plain;
           drop table scratch; create table scratch (n int primary key)"""
    )
    assert not withheld(schema) and schema.table("scratch")
    assert schema.lake("select id from t") == [(1,)] and schema.lake("select pin from t", "backup") == [(hashed("x"),)]


def test_a_backup_before_a_migration_needs_the_rules_of_each_table_that_it_fits(schema):
    schema.play("create table narrow (id int primary key, label text, ward text)")
    schema.configure("narrow", hash=["label"])
    schema.begin_with("create table t (id int primary key, label text, ward text, wage int)", exclude=["wage"])
    schema.play(
        """begin; create table backup (like t including all); create table spared (like t including all);
           create table unrelated (like narrow including all, a int, b int); alter table t add later int; commit"""
    )
    assert withheld(schema) == {"backup", "spared"}
    schema.configure("backup", hash=["label"])
    schema.configure("spared", exclude=[])
    schema.play("alter table t drop wage")
    assert withheld(schema) == {"backup"}
    schema.configure(unset=["exclude"])
    assert not withheld(schema) and schema.table("backup")["state"] == "STREAMING"


@pytest.mark.parametrize("is_dropped_first", [False, True])
def test_the_next_table_of_a_name_keeps_renamed_columns_private(schema, is_dropped_first):
    schema.begin_with(
        """create table t (id int primary key, ssn text, mail text, region text);
           insert into t values (1, 'clear', 'a', 'nz'), (2, 'clear', 'b', 'uk')""",
        exclude=["ssn"],
        hash=["mail"],
        where="region = 'nz'",
    )
    schema.assert_verified(
        """alter table t rename ssn to old_ssn; alter table t add ssn text; alter table t rename mail to email;
           alter table t rename region to country"""
    )
    schema.play(
        f"""begin; create table t_new (ssn text, old_ssn text, country text, email text, id int primary key);
            insert into t_new select ssn, old_ssn, country, email, id from t;
            {"drop table t" if is_dropped_first else ""}; commit"""
    )
    assert withheld(schema) == {"t_new"}
    schema.assert_verified("begin; drop table if exists t; alter table t_new rename to t; commit")
    assert schema.lake("select * from t") == [("nz", hashed("a"), 1, None)]
    assert not schema.path("t_new").exists()


def test_the_advice_names_one_table_for_each_rule_that_it_asks_for():
    rules = {"a": "exclude phone", "b": "exclude phone", "c": "exclude phone", "d": "hash email"}
    grounds = (Ground(Name(1, "s", name), frozenset({rule}), is_guess=True) for name, rule in rules.items())
    assert Suspect(Name(2, "s", "backup"), tuple(grounds)).advice.startswith(
        "It has the columns of s.a and has the columns of s.d: give it the same rules (exclude phone, hash email)"
    )
