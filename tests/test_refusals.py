"""Tables that cannot be published as they are: each says which SQL it needs, and starts once that has run."""

import re

from tests.support.pipeline import eventually

UNFIT = """
create table no_key (n int);
create table deferred (n int primary key deferrable);
create table unique_only (n int not null unique);
create table no_identity (n int primary key); alter table no_identity replica identity nothing;
create unlogged table unlogged (n int primary key);
create table parted (n int) partition by list (n); create table leaf partition of parted default;
alter table parted replica identity full;
"""
FIXES = {
    "no_key": '"no_key" REPLICA IDENTITY FULL',
    "deferred": '"deferred" REPLICA IDENTITY FULL',
    "unique_only": '"unique_only" REPLICA IDENTITY USING INDEX "unique_only_n_key"',
    "no_identity": '"no_identity" REPLICA IDENTITY DEFAULT',
    "unlogged": '"unlogged" SET LOGGED',
    "parted": '"leaf" REPLICA IDENTITY FULL',
}


def advice(schema):
    assert schema.pipeline.settle().returncode == 1
    tables = {name: table for (owner, name), table in schema.pipeline.tables().items() if owner == schema.name}
    return {
        name: re.search(": run (.*);$", table["error"])[1]
        for name, table in tables.items()
        if table["state"] == "ERRORED"
    }


def test_unfit_tables_give_their_alter_and_keep_taking_writes(schema):
    schema.play(UNFIT)
    schema.follow()
    fixes = advice(schema)
    assert fixes == {name: f'ALTER TABLE "{schema.name}".{fix}' for name, fix in FIXES.items()}
    writes = "".join(
        f"insert into {name} select count(*) * 9 from {name}; update {name} set n = n + 1;" for name in FIXES
    )
    schema.play(writes)
    schema.after(";".join(fixes.values()))
    assert {table["copies"] for table in schema.after(writes).values()} == {1}


def test_a_table_that_ddl_makes_unsafe_is_withdrawn(schema):
    schema.begin("create table t (id int primary key); insert into t values (1)")
    schema.play("alter table t drop constraint t_pkey")
    published = "select count(*) from pg_publication_tables where schemaname = %s"
    eventually(lambda: schema.database.value(published, [schema.name]) == 0)
    schema.play("update t set id = 2")
    assert schema.after(advice(schema)["t"])["t"]["copies"] == 2


def test_row_security_and_missing_grants_give_their_sql(schema):
    role, database = schema.database.name, schema.database
    schema.play(
        f"""create table hidden (id int primary key); insert into hidden values (1);
            alter table hidden enable row level security, force row level security;
            create table unreadable (id int primary key); revoke select on unreadable from {role}"""
    )
    database.as_admin(f"create role {role}_other; create table {schema.name}.theirs (id int primary key)")
    database.as_admin(f"alter table {schema.name}.theirs owner to {role}_other")
    database.as_admin(f"create table {schema.name}.superusers (id int primary key)")
    schema.follow()
    fixes = advice(schema)
    assert fixes["superusers"] == f'ALTER TABLE "{schema.name}"."superusers" OWNER TO "{role}"'
    assert fixes["hidden"] == f'ALTER ROLE "{role}" BYPASSRLS'
    assert fixes["theirs"] == f'GRANT "{role}_other" TO "{role}"'
    database.as_admin(";".join(fixes.values()))
    assert schema.assert_equal()["hidden"]["rows"] == 1


def test_set_replica_identity_yields_to_a_lock(database, new_pipeline):
    database.run("create table t (n int); insert into t values (1)")
    identity = "select relreplident from pg_class where relname = 't'"
    with database.connect() as reader, reader.transaction():
        reader.execute("select from t")
        pipeline = new_pipeline("public.t", "--set-replica-identity").start("produce")
        queued = "select count(*) from pg_locks where relation = 't'::regclass and not granted"
        eventually(lambda: database.value(queued))
        database.run("set lock_timeout = '10s'; update t set n = 2")
        assert (database.value(identity), pipeline.tables()["public", "t"]["state"]) == ("d", "PENDING")
    eventually(lambda: pipeline.tables()["public", "t"]["copies"])
    assert database.value(identity) == "f"
