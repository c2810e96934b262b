"""The schema `walbrook`."""

from itertools import product

import psycopg
import pyarrow.parquet as pq
import pytest
from psycopg.types.json import Jsonb

from schemas.kafka import Cluster, list_topics
from tests.support.pipeline import eventually, walbrook
from tests.support.topics import all_bytes

TABLE = "create table t (id int primary key, v text); insert into t values (1, 'a'), (2, 'b')"


def sql_command(database, *words):
    done = walbrook("sql", *words, "--source", database.dsn)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def installed(shared):
    database = shared.database
    database.as_admin(f"create role {database.name}_job; create role {database.name}_guest")
    database.as_admin(f"grant {database.name}_job, {database.name}_guest to {database.name}")
    for _ in range(2):
        sql_command(database, "install", "--grant", f"{database.name}_job")
    yield
    shared.client.barrier(60)
    assert ["removed" in sql_command(database, "uninstall") for _ in range(2)] == [True, False]
    assert database.value("select to_regnamespace('walbrook')") is None


@pytest.fixture
def job(shared):
    with shared.database.connect() as connection:
        connection.execute(f"set role {shared.database.name}_job")
        yield connection


def test_a_job_adds_a_table_and_waits_for_its_own_commit(schema, job):
    schema.play(TABLE)
    name, state = (
        f"{schema.name}.t",
        "select state, rows, copies, last_sync < now() from walbrook.tables where schema_name = %s",
    )
    with job.transaction(force_rollback=True):
        job.execute("select walbrook.add_table(%s)", [name])
    job.execute("select walbrook.wait_for_lake()")
    assert (schema.name, "t") not in schema.pipeline.tables()
    for _ in range(2):
        job.execute("""select walbrook.add_table(%s, '{"exclude": ["v"]}')""", [name])
        job.execute("select walbrook.wait_for_lake()")
    assert job.execute(state, [schema.name]).fetchall() == [("STREAMING", 2, 1, True)]
    schema.play("insert into t values (3)")
    job.execute("select walbrook.wait_for_lake()")
    assert schema.lake("select * from t order by id") == [(1, None), (2, None), (3, None)]

    job.execute("select walbrook.touch(%s, array[3, 1]), walbrook.touch(%s, order_by => 'id')", [name, name])
    job.execute("select walbrook.wait_for_lake()")
    assert [each["new"]["id"] for each in schema.events() if each["op"] == "update"] == [3, 1, 1, 2, 3]
    job.execute("select walbrook.resync_table(%s)", [name])
    schema.pipeline.wait()
    assert schema.table()["copies"] == 2
    job.execute("select walbrook.remove_table(%s), walbrook.remove_table(%s)", [name, name])
    job.execute("select walbrook.wait_for_lake()")
    assert job.execute(state, [schema.name]).fetchall() == []
    assert job.execute(
        "select count(*), count(done_at), count(error) from walbrook.requests where table_name = %s", [name]
    ).fetchone() == (7, 7, 0)
    assert job.execute("select name, state, applied_lsn > '0/0' from walbrook.pipelines").fetchall() == [
        (schema.pipeline.name, "RUNNING", True)
    ]


def test_errors_show_in_the_views_and_end_a_wait(schema, job):
    schema.play("create table t (n int)")
    (bad,) = job.execute("""select walbrook.add_table('idle.t', '{"mode": "mirrored"}')""").fetchone()
    job.execute("select walbrook.add_table(%s)", [f"{schema.name}.*"])
    with pytest.raises(psycopg.Error, match="has no usable key"):
        job.execute("select walbrook.wait_for_lake()")
    assert "Bad setting mode" in job.execute("select error from walbrook.requests where id = %s", [bad]).fetchone()[0]
    query = "select 1 from walbrook.tables where schema_name = %s and state = 'ERRORED' and error ~ 'REPLICA IDENTITY'"
    eventually(lambda: job.execute(query, [schema.name]).fetchone())


def test_a_refused_request_fails_the_waits_of_its_session_until_it_is_made_good(schema, job):
    schema.play(TABLE)
    for remedy in ("reset walbrook.asked", f"select walbrook.add_table('{schema.name}.t')"):
        job.execute("""select walbrook.add_table(%s, '{"exclude": ["w"]}')""", [f"{schema.name}.t"])
        for _ in range(2):
            with pytest.raises(psycopg.Error, match=r"was refused\. .* has no column w"):
                job.execute("select walbrook.wait_for_lake()")
        schema.database.run("select walbrook.wait_for_lake()")
        job.execute(remedy)
        job.execute("select walbrook.wait_for_lake()")
    assert schema.table()["rows"] == 2


@pytest.mark.parametrize("mistake", [{"exclude": ["ibna"]}, {"exclude": ["iban"], "mode": "histroy"}, ["iban"]])
def test_a_refused_rule_stops_the_tables_whose_new_columns_came_with_it(schema, mistake):
    schema.begin(f"{TABLE}; create table old (id int primary key)")
    ask, pipeline = "select walbrook.add_table(%s, %s)", schema.pipeline
    with schema.database.connect() as migration:
        with migration.transaction():
            migration.execute(
                f"""set search_path = {schema.name}; alter table t add iban text; update t set iban = 'sesame';
                    create table u (id int primary key, iban text); insert into u values (1, 'sesame')"""
            )
            for name in ("t", "u", "old"):
                migration.execute(ask, [f"{schema.name}.{name}", Jsonb(mistake)])
        assert "may be private" in pipeline.settle().stderr
        schema.configure("*", metadata=False)
        assert [schema.table(name)["state"] for name in ("t", "u", "old")] == ["ERRORED", "ERRORED", "STREAMING"]
        for name in ("t", "u"):
            migration.execute(ask, [f"{schema.name}.{name}", Jsonb({"exclude": ["iban"]})])
    schema.assert_verified()
    schema.assert_verified("update t set v = 'shown'")
    assert schema.lake("select * from t", "u") == [(1, None)]
    assert not any("iban" in pq.read_schema(file).names for file in schema.path("").rglob("part-*.parquet"))
    stored = all_bytes(pipeline.status()["kafka"], f"{pipeline.name}.{schema.name}")
    assert b"shown" in stored and b"sesame" not in stored


def test_a_call_that_was_made_before_a_refusal_does_not_make_it_good(schema):
    schema.begin(TABLE)
    ask = "select walbrook.add_table(%s, %s)"
    with schema.database.connect() as migration:
        with migration.transaction():
            migration.execute(
                f"""set search_path = {schema.name}; alter table t add ssn text, add iban text;
                    update t set ssn = 'sesame'; create table u (like t including all); insert into u table t"""
            )
            for name, column in product(("t", "u"), ("snn", "iban")):
                migration.execute(ask, [f"{schema.name}.{name}", Jsonb({"exclude": [column]})])
        with pytest.raises(psycopg.Error, match=rf'"add {schema.name}\.t" was refused'):
            migration.execute("select walbrook.wait_for_lake()")
        assert [schema.table(name)["state"] for name in ("t", "u")] == ["ERRORED", "ERRORED"]
        for name in ("t", "u"):
            migration.execute(ask, [f"{schema.name}.{name}", Jsonb({"exclude": ["ssn"]})])
        migration.execute("select walbrook.wait_for_lake()")
    schema.assert_verified("update t set v = 'shown'")
    assert schema.lake("select * from t order by id", "u") == [(1, "a", None), (2, "b", None)]
    stored = all_bytes(schema.pipeline.status()["kafka"], f"{schema.pipeline.name}.{schema.name}")
    assert b"shown" in stored and b"sesame" not in stored


def test_only_settings_that_speak_of_held_columns_let_them_go(schema):
    schema.begin(TABLE)
    ask = f"select walbrook.add_table('{schema.name}.t', '%s')"

    def state_after(statements):
        schema.play(statements)
        schema.pipeline.settle()
        return schema.table()["state"]

    assert state_after("alter table t add pin text default 'sesame';" + ask % '{"exclude": ["pinn"]}') == "ERRORED"
    assert state_after("alter table t add otp text default 'sesame';" + ask % '{"exclude": ["otp"]}') == "ERRORED"
    assert state_after(ask % '{"metadata": false}') == "ERRORED"
    assert "may be private (pin)" in schema.table()["error"]
    assert state_after(ask % '{"exclude": ["pin"]}') == "STREAMING"
    corrected_at_once = ask % '{"exclude": ["bik"]}' + ";" + ask % '{"exclude": ["bic"]}'
    assert state_after("alter table t add bic text default 'sesame';" + corrected_at_once) == "STREAMING"
    assert state_after("alter table t add n int default 7;" + ask % '{"mode": "miror"}') == "ERRORED"
    assert state_after(ask % "{}") == "STREAMING"
    assert schema.lake("select * from t order by id") == [(1, "a", 7, None), (2, "b", 7, None)]


def test_a_request_follows_its_table_and_columns_through_renames(schema):
    schema.begin(TABLE)
    made = "create table {0} (id int primary key, s text); insert into {0} values (1, 'sesame')".format
    schema.play(
        f"""{made("t_new")}; select walbrook.add_table('{schema.name}.t_new', '{{"exclude": ["s"]}}');
            drop table t; alter table t_new rename to t;
            {made("vault")}; select walbrook.remove_table('{schema.name}.vault'); alter table vault rename to "Safe";
            {made("u")}; select walbrook.add_table('{schema.name}.u', '{{"exclude": ["s"]}}');
            alter table u rename s to old; alter table u add s text default 'sesame';
            {made("w")}; select walbrook.add_table('{schema.name}.w', '{{"exclude": ["s"]}}');
            alter table w rename to w_old; {made("w")}"""
    )
    schema.assert_verified()
    assert {name for owner, name in schema.pipeline.tables() if owner == schema.name} == {"t", "u", "w", "w_old"}
    stored = all_bytes(schema.pipeline.status()["kafka"], f"{schema.pipeline.name}.{schema.name}")
    assert b"sesame" not in stored
    assert [schema.lake("select * from t", name) for name in ("t", "u", "w", "w_old")] == [[(1, None)]] * 4


def test_an_uninstall_discards_no_open_request_unasked(database):
    database.run(TABLE)
    sql_command(database, "install")
    database.run("""select walbrook.add_table('t', '{"exclude": ["v"]}')""")
    done = walbrook("sql", "uninstall", "--source", database.dsn)
    assert (done.returncode, '1 open request, beginning with "add t"' in done.stderr) == (2, True)
    assert "removed" in sql_command(database, "uninstall", "--discard-requests")


def test_a_pipeline_that_no_longer_reports_is_not_shown_as_running(database):
    sql_command(database, "install")
    database.run("""insert into walbrook._reports values ('p', '{"state": "RUNNING"}', now() - interval '1 min')""")
    assert database.value("select state from walbrook.pipelines") == "UNKNOWN"


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("select walbrook.add_table('idle.nope')", "There is no table idle.nope"),
        ("select walbrook.remove_table('idle.nope')", "There is no table idle.nope"),
        ("select walbrook.resync_table('idle.t', pipeline => 'nope')", "name one with pipeline"),
        ("select walbrook.resync_table('idle.t'), walbrook.wait_for_lake()", "commit first"),
        ("set transaction isolation level repeatable read; select walbrook.wait_for_lake()", "READ COMMITTED"),
        ("select walbrook.wait_for_lake(pipeline => 'nope')", "no pipeline nope"),
        ("select walbrook.wait_for_lake('0 s')", "still behind"),
        ("select * from walbrook._requests", "permission denied"),
        ("select walbrook._ask('touch', 'idle.t', null, '{}')", "permission denied"),
    ],
)
def test_misuse_is_refused(job, statement, cause):
    job.execute("select walbrook.wait_for_lake()")
    with pytest.raises(psycopg.Error, match=cause):
        job.execute(statement)


@pytest.mark.parametrize("call", ["add_table('idle.t')", "touch('idle.t')", "wait_for_lake()", "tables"])
def test_only_roles_that_were_granted_it_may_use_it(shared, call):
    with shared.database.connect() as connection, connection.transaction(force_rollback=True):
        connection.execute(f"grant usage on schema walbrook to public; set role {shared.database.name}_guest")
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute(f"select from walbrook.{call}")


@pytest.mark.parametrize("settings", [{"where": "f()"}, {"also": {"a.b": {"where": "f()"}}}, {"also": '{"a.b": {}}'}])
def test_another_role_cannot_have_the_pipeline_run_its_sql(shared, settings):
    with shared.database.connect_as_admin() as connection:
        connection.execute(f"set session authorization {shared.database.name}_job")
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="runs with the rights of"):
            connection.execute("select walbrook.add_table('idle.t', %s)", [Jsonb(settings)])


def test_a_touch_runs_no_cast_of_its_caller(job):
    with job.transaction(force_rollback=True):
        job.execute(
            """create type pg_temp.mood as enum ('1');
               create function pg_temp.as_text(pg_temp.mood) returns text language sql return (1 / 0)::text;
               create cast (pg_temp.mood as text) with function pg_temp.as_text"""
        )
        assert job.execute("select walbrook.touch('idle.t', array['1'::pg_temp.mood])").fetchone()[0]


def test_its_tables_are_never_followed_and_another_schema_of_that_name_is_left_alone(shared, database):
    assert shared.cli("tables", "add", "walbrook._requests").returncode == 2
    database.run("create schema walbrook")
    assert "did not make" in walbrook("sql", "install", "--source", database.dsn).stderr
    assert "not installed" in sql_command(database, "uninstall")


def test_a_rule_that_commits_with_its_column_holds_from_the_first_value(services, database, new_pipeline):
    database.run(TABLE)
    sql_command(database, "install")
    pipeline = new_pipeline("public.*").start("produce")
    eventually(lambda: pipeline.tables()["public", "t"]["copies"])
    pipeline.stop()
    database.run(
        """alter table t add iban text; create table u (id int primary key, iban text);
           select walbrook.add_table(name, '{"exclude": ["iban"]}') from unnest(array['t', 'u']) name;
           update t set v = 'shown', iban = 'sesame'; insert into u values (1, 'sesame');
           create table cards as select 'sesame' as pan; alter table cards add primary key (pan);
           select walbrook.remove_table('cards')"""
    )
    pipeline.start("produce").client.barrier(60)
    eventually(lambda: pipeline.tables()["public", "u"]["copies"] and pipeline.tables()["public", "t"]["events"] == 2)
    stored = all_bytes(services.kafka, pipeline.name)
    assert b"shown" in stored and b"sesame" not in stored
    assert [table["copies"] for table in pipeline.tables().values()] == [1, 1]
    assert f"{pipeline.name}.public.cards" not in list_topics(Cluster(services.kafka))
