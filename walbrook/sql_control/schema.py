"""Installs and removes the schema."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from psycopg import errors

from producer.catalog_sql import OUR_COMMENT
from producer.postgres import Connection, connect, first_line
from producer.vetting import statement
from schemas.errors import UsageError
from schemas.settings import Settings
from schemas.wording import counted

_OWNER = """
select pg_get_userbyid(nspowner), current_user, coalesce(obj_description(oid, 'pg_namespace'), '') = %s
from pg_namespace where nspname = 'walbrook'
"""
_GRANT = """
grant usage on schema walbrook to {0};
grant select on walbrook.pipelines, walbrook.tables, walbrook.requests to {0};
grant execute on function walbrook.add_table, walbrook.remove_table, walbrook.resync_table, walbrook.touch,
    walbrook.wait_for_lake to {0};
"""
_FIRST_OPEN = """
select action || ' ' || table_name, count(*) over () from walbrook.requests where done_at is null order by id limit 1
"""
_DROP = """
drop function walbrook.add_table, walbrook.remove_table, walbrook.resync_table, walbrook.touch, walbrook.wait_for_lake,
    walbrook._ask, walbrook._asked;
drop view walbrook.pipelines, walbrook.tables, walbrook.requests;
drop table walbrook._requests, walbrook._reports;
drop schema walbrook;
"""


def is_installed(connection: Connection) -> bool:
    """Raises an error if the schema is another role's, which must not be able to drive the pipeline."""
    found = connection.execute(_OWNER, [OUR_COMMENT]).fetchone()
    if found and found[2] and found[0] != found[1]:
        raise UsageError(
            f"The schema walbrook belongs to {found[0]}: uninstall it as that role, and then install it as {found[1]}."
        )
    return bool(found and found[2])


def install(settings: Settings, roles: Sequence[str]) -> None:
    with closing(connect(settings.dsn)) as connection, connection.transaction():
        if not is_installed(connection) and connection.execute(_OWNER, [OUR_COMMENT]).fetchone():
            raise UsageError("The database has a schema walbrook that Walbrook did not make: rename it first.")
        try:
            connection.execute(Path(__file__).with_name("schema.sql").read_bytes())
            for role in roles:
                connection.execute(statement(_GRANT, role).encode())
        except errors.InsufficientPrivilege as error:
            grant = statement("GRANT CREATE ON DATABASE {} TO {}", connection.info.dbname, connection.info.user)
            raise UsageError(f"PostgreSQL refuses ({first_line(error)}): run {grant};") from None
        except errors.UndefinedObject as error:
            raise UsageError(f"PostgreSQL refuses ({first_line(error)}): correct --grant.") from None


def uninstall(settings: Settings, *, discards_requests: bool) -> bool:
    """Whether it was there."""
    with closing(connect(settings.dsn)) as connection, connection.transaction():
        if not is_installed(connection):
            return False
        connection.execute("lock walbrook._requests")
        if not discards_requests and (waiting := connection.execute(_FIRST_OPEN).fetchone()):
            raise UsageError(
                f'walbrook.requests has {counted(waiting[1], "open request")}, beginning with "{waiting[0]}", which '
                "may keep something private: let the pipeline carry them out, or give --discard-requests."
            )
        try:
            connection.execute(_DROP)
        except errors.DependentObjectsStillExist as error:
            dependent = (error.diag.message_detail or "").partition("\n")[0]
            raise UsageError(f"Something of yours needs the schema ({dependent}): drop that first.") from None
    return True


def _on_own_row(settings: Settings, verb: str) -> bool:
    with closing(connect(settings.dsn)) as connection:
        try:
            query = f"{verb} from walbrook._reports where pipeline = %s".encode()
            return is_installed(connection) and bool(connection.execute(query, [settings.name]).rowcount)
        except UsageError:
            return False


def is_listed(settings: Settings) -> bool:
    return _on_own_row(settings, "select")


def forget_pipeline(settings: Settings) -> None:
    """Or `wait_for_lake` would wait for it."""
    _on_own_row(settings, "delete")
