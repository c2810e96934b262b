"""A table's `where`, which PostgreSQL itself parses and evaluates. The publication never has it, since a row filter
there makes the application's updates fail unless its columns are in the replica identity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import psycopg
from psycopg import sql

from producer.postgres import Connection, first_line, is_outage, one_row, text_encoding
from producer.source import Attribute, PgType, SourceTable
from producer.typemap import under_domains
from producer.vetting import statement
from schemas.decoding import Mask
from schemas.errors import UsageError

_TYPES = """
select attnum, format_type(base, modifier),
       case when attcollation <> 0 then ' collate ' || attcollation::regcollation end
from unnest(%s::int[], %s::oid[], %s::int[]) wanted (number, base, modifier)
join pg_attribute on attrelid = %s::oid and attnum = number
"""
_USED = """
select attname from pg_depend join pg_attribute on attrelid = refobjid and attnum = refobjsubid
where classid = 'pg_class'::regclass and objid = 'pg_temp.walbrook_where'::regclass and refclassid = classid
"""
_INDEX = "from pg_index where indexrelid = 'pg_temp.walbrook_where'::regclass"
_PARSED = f"select coalesce(pg_get_expr(indpred, indrelid), 'true') {_INDEX}"
_USES_WHOLE_ROW = f"select indpred::text like '%:varattno 0 %' {_INDEX}"


@dataclass(frozen=True)
class Condition:
    names: dict[str, int]  # the attnum behind each name that its text uses
    meaning: str  # the same for as long as it means the same, whatever is renamed
    text: str  # over the columns' present names
    casts: dict[int, tuple[str, str]]  # by attnum: the present name, and what turns a text into its value

    def holds_for(self, connection: Connection, rows: Sequence[tuple[bytes | None, ...]], codec: str | None) -> Mask:
        """Each row has the texts of the columns in `casts`."""
        places = dict.fromkeys(rows, 0)
        if not places:
            return np.empty(0, np.bool_)
        encoding = text_encoding(codec).as_string()
        values = (
            f"convert_from(v{place}, {encoding}){cast} as {statement('{}', name)}"
            for place, (name, cast) in enumerate(self.casts.values())
        )
        head = f"select string_agg((({self.text}) is true)::int::text, '') from (select {', '.join(values)}"
        arrays = ", ".join(["%b::bytea[]"] * len(self.casts))
        source = f" from unnest({arrays}) given ({', '.join(f'v{n}' for n in range(len(self.casts)))})"
        query = head.replace("%", "%%") + (source if self.casts else "") + ") t"
        (answers,) = one_row(connection, query.encode(), list(map(list, zip(*places, strict=True))))
        places = dict(zip(places, range(len(places)), strict=True))
        found: Mask = (np.frombuffer(answers.encode(), np.uint8) == ord("1"))[list(map(places.__getitem__, rows))]
        return found


def condition_sql(condition: Condition | None) -> sql.Composable:
    return sql.SQL(f"({condition.text})" if condition else "true")


def type_names(connection: Connection, table: SourceTable, types: Mapping[int, PgType]) -> dict[int, tuple[str, str]]:
    """By attnum, the type and its COLLATE clause. For a domain its base, since old rows may fail its checks."""
    columns = table.root.columns
    bases = [under_domains(column.type_oid, column.modifier, types) for column in columns]
    wanted = [column.number for column in columns], [kind.oid for kind, _ in bases], [modifier for _, modifier in bases]
    found = connection.execute(_TYPES, [*wanted, table.root.name.oid])
    return {number: (name, collation or "") for number, name, collation in found}


def parse_condition(
    connection: Connection, text: str, table: SourceTable, types: Mapping[int, PgType], bound: Mapping[str, int]
) -> Condition:
    """As the predicate of an index, on a temporary table that never commits. That admits one expression alone, and only
    one that gives the same answer for the same row for ever. `bound` has the names that columns had at first."""
    known = {column.number: column for column in table.root.columns}
    numbers = {column.name: column.number for column in known.values() if column.number not in bound.values()}
    numbers |= {name: number for name, number in bound.items() if number in known}
    try:
        with connection.transaction(force_rollback=True):
            kinds = type_names(connection, table, types)
            numbers = {name: number for name, number in numbers.items() if number in kinds}
            columns = ", ".join(f"{statement('{}', name)} {''.join(kinds[number])}" for name, number in numbers.items())
            scratch = statement("pg_temp.{}", table.root.name.name)
            connection.execute(f"create table {scratch} ({columns}); set local search_path to default".encode())
            # Binary results take the protocol that allows one statement.
            connection.execute(f"create index walbrook_where on {scratch} ((1)) where {text}".encode(), binary=True)
            connection.execute("set local search_path = pg_catalog")
            used = {name: numbers[name] for (name,) in sorted(connection.execute(_USED))}
            meaning, present = _spellings(
                connection, scratch, numbers, {known[number].name: known[number] for number in used.values()}
            )
            casts = {number: (known[number].name, "::" + "".join(kinds[number])) for number in used.values()}
            condition = Condition(used, meaning, present, casts)
            if one_row(connection, _USES_WHOLE_ROW)[0]:
                raise UsageError("is no condition on one row's columns, but on the whole row: name the columns.")
    except psycopg.errors.InsufficientPrivilege as error:
        grant = statement("GRANT TEMPORARY ON DATABASE {} TO {}", connection.info.dbname, connection.info.user)
        raise UsageError(f"cannot be parsed ({first_line(error)}): grant that right, say with {grant};") from None
    except psycopg.errors.InvalidObjectDefinition:
        cause = "must give the same answer for a row for ever, unlike now() or a cast between time zones"
        raise UsageError(f"{cause}: compare with constants, such as at >= '2027-01-01Z'.") from None
    except psycopg.Error as error:
        if is_outage(error):
            raise
        cause = first_line(error).replace("index predicate", "`where`")
        raise UsageError(f"is no condition on one row ({cause}): correct it.") from None
    return condition


def _spellings(
    connection: Connection, scratch: str, numbers: Mapping[str, int], present: Mapping[str, Attribute]
) -> tuple[str, str]:
    """With columns by number, and by their present names."""

    def renamed(names: Mapping[str, str]) -> str:
        renames = (f"alter table {scratch} " + statement("rename {} to {}", *pair) for pair in names.items())
        connection.execute(";".join(renames).encode())
        return str(one_row(connection, _PARSED)[0])

    needed = {column.number for column in present.values()}
    meaning = renamed({name: f"walbrook {n}" for name, n in numbers.items() if n in needed or name in present})
    return meaning, renamed({f"walbrook {column.number}": name for name, column in present.items()})
