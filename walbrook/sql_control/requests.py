"""Reads the open requests. Each is for the table and columns that it named, whatever they have been renamed to."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from producer.early_requests import Requests
from producer.postgres import Connection
from schemas.errors import UsageError
from schemas.names import TablePattern, display_name
from schemas.table_settings import ADDING_UP
from walbrook.sql_control.schema import is_installed

# That table, and the one that has its name now.
_PRESENT = """(
    select jsonb_agg(jsonb_build_object('oid', c.oid::int8, 'schema', nspname, 'name', relname, 'columns', (
        select jsonb_object_agg(attnum, attname) from pg_attribute where attrelid = c.oid and not attisdropped)))
    from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p') and c.oid = any(array[(body #>> '{table,oid}')::oid, (
        select c.oid from pg_class c join pg_namespace n on n.oid = relnamespace
        where relname = (body #>> '{table,name}')::name and nspname = (body #>> '{table,schema}')::name)]))
"""
_CLAIM = f"""
update walbrook._requests set pipeline = %(name)s where coalesce(pipeline = %(name)s, true) and id = (
    select min(id) from walbrook._requests where done_at is null and coalesce(pipeline = %(name)s, true))
returning id, action, body, {_PRESENT}, not exists (
    select from walbrook._requests refused where refused.error is not null and refused.action = 'add'
    and refused.pipeline = %(name)s and refused.done_at >= _requests.requested_at)
"""
_WAITING = f"""
select id, action, body, {_PRESENT} from walbrook._requests
where done_at is null and coalesce(pipeline = %s, true) and (action = 'remove' or body -> 'settings' <> '{{}}')
order by id
"""
_CLOSE = """
with old as (delete from walbrook._requests where done_at < now() - interval '7 days')
update walbrook._requests set done_at = now(), error = %s, body = body - 'keys' - 'table' where id = %s
"""


@dataclass(frozen=True)
class Request:
    id: int
    action: str
    body: dict[str, Any]
    is_informed: bool  # its author could know of every refusal so far


def claim_next(connection: Connection, pipeline: str) -> Request | None:
    if not (found := connection.execute(_CLAIM, {"name": pipeline}).fetchone()):
        return None
    number, action, body, present, is_informed = found
    return Request(number, action, _as_of_now(body, present), is_informed)


def close_request(connection: Connection, request: Request, refusal: str | None) -> None:
    connection.execute(_CLOSE, [refusal, request.id])


def waiting_requests(pipeline: str, connection: Connection) -> Requests:
    found = Requests()
    with suppress(UsageError):  # the agent reports those
        rows = connection.execute(_WAITING, [pipeline]) if is_installed(connection) else ()
        for number, action, stored, present in rows:
            with suppress(ValueError):
                body = _as_of_now(stored, present)
                patterns = [TablePattern.parse(pattern).text for pattern in body["tables"]]
                if action == "remove":
                    found.removals.update(patterns)
                else:
                    found.settings[number] = patterns, body["settings"]
    return found


def _as_of_now(stored: dict[str, Any], present: list[dict[str, Any]] | None) -> dict[str, Any]:
    body = dict(stored)
    then, tables = body.pop("table", None), present or []
    for now in (table for table in tables if table["oid"] == then["oid"]):
        if (now["schema"], now["name"]) != (then["schema"], then["name"]):
            is_name_taken = len(tables) > 1
            body["tables"] = [display_name(now["schema"], now["name"]), *(body["tables"] if is_name_taken else ())]
        if isinstance(settings := body.get("settings"), dict):
            lists = {name: settings[name] for name in ADDING_UP if isinstance(settings.get(name), list)}
            body["settings"] = settings | {
                name: [each for column in columns for each in _present_names(column, then["columns"], now["columns"])]
                for name, columns in lists.items()
            }
    return body


def _present_names(column: object, numbers_then: dict[str, int], names_now: dict[str, str]) -> list[object]:
    """Of the column that had this name, and of the one that has it."""
    name = names_now.get(str(numbers_then.get(str(column))), column)
    return [name, column] if name != column and column in names_now.values() else [name]
