"""What a pipeline makes in the source: a schema with the queue, and a function and triggers for each heap."""

import re
import time

from psycopg import errors, sql

from producer.catalog_sql import OUR_COMMENT
from producer.postgres import LOCK_TIMEOUT, Connection
from producer.source import Attribute, Heap
from producer.vetting import statement
from schemas.errors import UnreachableError

_DROP_SECONDS = 50

_SCHEMA = f"""
create schema {{0}};
comment on schema {{0}} is '{OUR_COMMENT}';
create table {{0}}.queue (
    id bigint generated always as identity primary key,
    xid xid8 not null default pg_current_xact_id(),
    queued_at timestamptz not null default statement_timestamp(),
    is_backfill boolean not null default (current_setting('application_name') ilike '%backfill%'),
    heap oid not null,
    size integer not null default 1,
    keys jsonb,  -- each an array of texts; NULL for a TRUNCATE
    truncated_at pg_lsn
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
create index on {{0}}.queue (xid);
create table {{0}}.marks (pipeline text primary key, sent pg_lsn not null, cleared pg_lsn not null);
"""
_RECORD = """insert into {queue} (heap, size, keys) select {heap}, count(*), jsonb_agg(key)
            from (select key, row_number() over () / 1000 as batch from ({keys}) k (key)) k group by batch"""
# It must outlive any DDL, or the application's writes would fail. So it goes by the key's attnums, and asks for their
# names in a way that shows the newest ones under any isolation level.
_FUNCTION = """
declare
    names text[] := array[{names}];
    key_of text;
begin
    if to_regclass({queue_name}) is null then
        return null;
    elsif tg_op = 'TRUNCATE' then
        insert into {queue} (heap, truncated_at) values (tg_relid, pg_current_wal_insert_lsn());
    elsif tg_level = 'STATEMENT' and names = {known} then
        if tg_op = 'INSERT' then
            {on_insert};
        elsif tg_op = 'UPDATE' then
            {on_update};
        else
            {on_delete};
        end if;
    elsif array_to_string(names, ' ', '.pg.dropped.') not like '%.pg.dropped.%' then
        key_of := format({key_format}, variadic names);
        if tg_level = 'ROW' then
            execute format({by_row}, key_of) using tg_relid, old, new, tg_op <> 'INSERT', tg_op <> 'DELETE';
        else
            execute format({by_statement}, key_of, case tg_op when 'INSERT' then 'new_rows' else 'old_rows' end,
                           case tg_op when 'DELETE' then 'old_rows' else 'new_rows' end) using tg_relid;
        end if;
    end if;
    return null;
end
"""
_BY_ROW = """insert into {} (heap, size, keys) select $1, count(*), jsonb_agg(key)
    from (select %1$s from (select ($2).*) r where $4 union select %1$s from (select ($3).*) r where $5) k (key)"""
_SELF_EVIDENT_TYPES = {20, 21, 23, 25, 1043, 2950}  # no setting changes their text
_EVENTS = {
    "insert": "referencing new table as new_rows",
    "update": "referencing old table as old_rows new table as new_rows",
    "delete": "referencing old table as old_rows",
    "truncate": "",
}
TRIGGER_COUNT = len(_EVENTS)


def create_schema(connection: Connection, schema: str) -> None:
    connection.execute(statement(_SCHEMA, schema).encode())


def has_schema(connection: Connection, schema: str) -> bool:
    query = "select from pg_namespace where nspname = %s and obj_description(oid, 'pg_namespace') = %s"
    return bool(connection.execute(query, [schema, OUR_COMMENT]).rowcount)


def key_of(heap: Heap) -> list[Attribute]:
    return [heap.attributes[number - 1] for number in sorted(heap.key_index.columns)] if heap.key_index else []


def signature(heap: Heap, *, by_row: bool) -> str:
    """Triggers with another one do not queue what is needed now."""
    return " ".join(["row" if by_row else "statement", *(f"{each.number}:{each.type_oid}" for each in key_of(heap))])


def function_name(oid: int) -> str:
    return f"queue_keys_of_{oid}"


def heap_of_function(name: str) -> int | None:
    return int(found[1]) if (found := re.fullmatch(r"queue_keys_of_(\d+)", name)) else None


def function_body(schema: str, heap: Heap) -> str:
    key, queue = key_of(heap), statement("{}.queue", schema)
    texts = ", ".join(statement("concat(r.{})", column.name) for column in key)

    def record(*sources: str) -> str:
        keys = " union ".join(f"select jsonb_build_array({texts}) from {source} r" for source in sources)
        return _RECORD.format(queue=queue, heap="tg_relid", keys=keys)

    def literal(value: object) -> str:
        return sql.Literal(value).as_string()

    return _FUNCTION.format(
        names=", ".join(f"(pg_identify_object_as_address(1259, tg_relid, {c.number})).object_names[3]" for c in key),
        queue=queue,
        queue_name=literal(queue),
        known=f"array[{', '.join(literal(column.name) for column in key)}]",
        on_insert=record("new_rows"),
        on_update=record("old_rows", "new_rows"),
        on_delete=record("old_rows"),
        key_format=literal(f"jsonb_build_array({', '.join(['concat(r.%I)'] * len(key))})"),
        by_row=literal(_BY_ROW.format(queue)),
        by_statement=literal(
            _RECORD.format(queue=queue, heap="$1", keys="select %1$s from %2$s r union select %1$s from %3$s r")
        ),
    )


def define_function(schema: str, heap: Heap) -> str:
    settings = "set search_path = pg_catalog, pg_temp"
    if any(column.type_oid not in _SELF_EVIDENT_TYPES for column in key_of(heap)):
        settings += " set datestyle = 'ISO,MDY' set intervalstyle = postgres set extra_float_digits = 3"
    return statement(
        "create or replace function {0}.{1}() returns trigger language plpgsql security definer {2} as {3}; "
        "revoke all on function {0}.{1}() from public",
        schema,
        function_name(heap.name.oid),
        sql.SQL(settings),
        sql.Literal(function_body(schema, heap)),
    )


def drop_function(schema: str, oid: int) -> str:
    """With its triggers."""
    return statement("drop function if exists {}.{}() cascade", schema, function_name(oid))


def install(schema: str, heap: Heap, *, by_row: bool) -> str:
    """Its lock waits for the table's open writers, so every later commit has its keys queued."""
    statements = [drop_function(schema, heap.name.oid), define_function(schema, heap)]
    for event, transitions in _EVENTS.items():
        level = "for each row" if by_row and transitions else f"{transitions} for each statement"
        template = f"create trigger {{0}} after {event} on {{1}} {level} execute function {{2}}.{{3}}({{4}}); "
        # Also for sessions whose session_replication_role is replica.
        template += "alter table {1} enable always trigger {0}"
        name = f"walbrook_{schema.removeprefix('walbrook_queue_')}_{event}"
        argument = sql.Literal(signature(heap, by_row=by_row))
        statements.append(
            statement(template, name, heap.name.identifier, schema, function_name(heap.name.oid), argument)
        )
    return "; ".join(statements)


def drop_all(connection: Connection, schema: str) -> None:
    """One table at a time, so that the application never waits for long."""
    connection.execute("select set_config('lock_timeout', %s, false)", [LOCK_TIMEOUT])
    query = "select proname from pg_proc join pg_namespace n on n.oid = pronamespace where nspname = %s"
    oids = filter(None, (heap_of_function(name) for (name,) in connection.execute(query, [schema]).fetchall()))
    waiting = [*(drop_function(schema, oid) for oid in oids), statement("drop schema if exists {} cascade", schema)]
    deadline = time.monotonic() + _DROP_SECONDS
    while waiting:
        try:
            connection.execute(waiting[0].encode())
            del waiting[0]
        except errors.LockNotAvailable, errors.DeadlockDetected:
            if time.monotonic() > deadline:
                raise UnreachableError(
                    "An open transaction keeps a table's triggers in place: end it, and try again."
                ) from None
            time.sleep(1)
