"""Chooses the rows of a touch. Their keys wait in a file of the state folder, in blocks."""

import marshal
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg import sql

from producer.conditions import condition_sql, type_names
from producer.follower import Follower
from producer.open_keys import Key
from producer.postgres import Connection, is_outage, text_encoding, without_values
from producer.snapshots import GaveWayError, SnapshotReaders
from schemas.control import Touch
from schemas.errors import UsageError
from schemas.settings import Settings
from schemas.wording import counted, did_you_mean

CHOOSING_SECONDS = 100
_BLOCK_KEYS = 1000
_SESSION = b"reset enable_seqscan; reset search_path; set statement_timeout = '%ds'" % CHOOSING_SECONDS


@dataclass(frozen=True)
class Choice:
    """All rows, unless one of the first three is given."""

    keys: Sequence[Sequence[str]] | None = None
    where: str | None = None
    query: str | None = None
    order_by: str | None = None
    descending: bool = False


def new_touch_id() -> int:
    return -(time.time_ns() // 1000)


def touch_file(settings: Settings, table_id: int, touch_id: int) -> Path:
    return settings.state_folder / "touches" / f"{settings.name}.{table_id}.{-touch_id}"


def read_keys(path: Path, offset: int, count: int) -> tuple[list[Key], int]:
    """Whole blocks, until there are so many; and where the next one starts."""
    keys: list[Key] = []
    with path.open("rb") as file:
        file.seek(offset)
        while len(keys) < count and file.peek(1):
            keys += marshal.loads(file.read(int.from_bytes(file.read(8))))
        return keys, file.tell()


def all_rows(follower: Follower) -> sql.Composable:
    return sql.SQL("{}" if follower.source.partitioned else "only {}").format(follower.source.root.name.identifier)


def choose_rows(settings: Settings, follower: Follower, choice: Choice, touch_id: int) -> Touch:
    """Beside the stream. Like a copy, it gives way to a migration."""
    table = follower.table
    if not table.shape.key:
        raise UsageError(f"{table} has no key, by which a row could be sent again: use `walbrook tables resync`.")
    path, count = touch_file(settings, table.id, touch_id), 0
    path.parent.mkdir(mode=0o700, exist_ok=True)
    patient = settings.model_copy(update={"stall_timeout": CHOOSING_SECONDS + 5, "copy_connections": 1})
    try:
        with (
            closing(SnapshotReaders(patient, None)) as readers,
            readers.reading() as connection,
            path.open("wb") as file,
        ):
            connection.execute(_SESSION)
            query = _query(connection, follower, choice)
            # A cursor takes one query alone, and the transaction is read-only.
            with connection.cursor("keys", binary=True) as cursor:
                cursor.execute(query)
                while rows := cursor.fetchmany(_BLOCK_KEYS):
                    block, count = marshal.dumps([(row[0], row[1:]) for row in rows]), count + len(rows)
                    file.writelines((len(block).to_bytes(8), block))
    except BaseException as error:
        path.unlink(missing_ok=True)
        if isinstance(error, GaveWayError):
            cause = f"Choosing the rows gave way to a migration, or took over {CHOOSING_SECONDS} s"
            raise UsageError(f"{cause}: try again, or touch fewer at a time.") from None
        if isinstance(error, psycopg.Error) and not is_outage(error):
            key = ", ".join(column.name for column in table.shape.key_columns)
            raise UsageError(
                f"The rows of {table} cannot be chosen ({without_values(error)}): correct that. Its key is {key}."
            ) from None
        raise
    return Touch(touch_id, count, table.shape.key)


def _query(connection: Connection, follower: Follower, choice: Choice) -> sql.Composed:
    table, root, types = follower.table, follower.source.root, type_names(connection, follower.source, follower.types)
    names = [sql.Identifier(column.name) for column in table.shape.key_columns]
    if choice.order_by is not None and choice.order_by not in (known := [column.name for column in root.columns]):
        raise UsageError(
            f"{table} has no column {choice.order_by}: {did_you_mean(choice.order_by, known, 'correct it.')}"
        )
    own, key = sql.Identifier(root.name.name), sql.SQL(", ").join(names)
    order: sql.Composable = sql.SQL("")
    if choice.keys is None and choice.query is None:
        heap, values = sql.SQL("tableoid"), [sql.Composed([name]) for name in names]
        rows = sql.SQL("{} where {} and ({}\n)").format(
            all_rows(follower), condition_sql(follower.ruling.condition), sql.SQL(choice.where or "true")
        )
    else:
        kinds = (sql.SQL(types[column.id][0]) for column in table.shape.key_columns)
        values = [sql.SQL('"given keys".{}::{}').format(name, kind) for name, kind in zip(names, kinds, strict=True)]
        equal = sql.SQL(" and ").join(
            sql.SQL("{}.{} = {}").format(own, *pair) for pair in zip(names, values, strict=True)
        )
        # A key that no leaf has is left out, since the lake knows a row by its leaf too.
        rows = sql.SQL(
            '(select *, row_number() over () as "given place" from {} k ({})) "given keys" {} join {} on {}'
        ).format(
            _given(choice, len(names), connection),
            key,
            sql.SQL("" if follower.source.partitioned else "left"),
            all_rows(follower),
            equal,
        )
        heap = sql.SQL("coalesce({}.tableoid, {}::oid)").format(own, table.oid)  # type: ignore[assignment]
        # The row's own spelling of its key is the one in the lake.
        values = [sql.SQL("coalesce({}.{}, {})").format(own, *pair) for pair in zip(names, values, strict=True)]
        rows += sql.SQL(" where num_nulls({}) = 0").format(sql.SQL(", ").join(values))
        order = sql.SQL('order by "given place"')
    if choice.order_by:
        order = sql.SQL("order by {}.{} {}").format(
            own, sql.Identifier(choice.order_by), sql.SQL("desc" * choice.descending)
        )
    encoding = text_encoding(follower.source.codec)
    texts = sql.SQL(", ").join(sql.SQL("convert_to(concat({}), {})").format(value, encoding) for value in values)
    return sql.SQL("select {}::int8, {} from {} {}").format(heap, texts, rows, order)


def _given(choice: Choice, width: int, connection: Connection) -> sql.Composable:
    if choice.keys is None:
        query = sql.SQL("({}\n)").format(sql.SQL((choice.query or "").strip().rstrip(";")))
        found = len(
            connection.execute(sql.SQL("select * from {} k limit 0").format(query), binary=True).description or ()
        )
    else:
        columns = (sql.SQL("{}::text[]").format([key[n] for key in choice.keys if n < len(key)]) for n in range(width))
        query = sql.SQL("unnest({})").format(sql.SQL(", ").join(columns))
        found = next((len(key) for key in choice.keys if len(key) != width), width)
    if found != width:
        raise psycopg.errors.SyntaxError(f"each key has {counted(found, 'value')}, and must have {width}")
    return query
