"""Compares a lake table, as the deltalake library reads it, with its source."""

import json
from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder
from psycopg import sql

from tests.support.reference import comparable, lake_value

_COLUMNS = """
select attname, t.typdelim::text, relkind = 'p' from pg_attribute
join pg_type t on t.oid = atttypid join pg_class c on c.oid = attrelid
where attrelid = %s::regclass and attnum > 0 and not attisdropped
  and (attgenerated = '' or attgenerated = 's' and current_setting('server_version_num')::int >= 180000)
order by attnum
"""


@dataclass(frozen=True)
class SourceRows:
    """A table at one moment, in PostgreSQL's text form."""

    names: tuple
    delimiters: tuple
    rows: tuple

    @classmethod
    def read(cls, connection, schema, table):
        relation = sql.Identifier(schema, table)
        columns = connection.execute(_COLUMNS, [relation.as_string()]).fetchall()
        names, delimiters, partitioned = zip(*columns, strict=True) if columns else ((), (), ())
        query = sql.SQL("select {} from {} {}").format(
            sql.SQL(", ").join(map(sql.Identifier, names)), sql.SQL("" if any(partitioned) else "only"), relation
        )
        result = connection.execute(query).pgresult
        cells = ([result.get_value(row, n) for n in range(len(names))] for row in range(result.ntuples))
        return cls(names, delimiters, tuple(tuple(None if c is None else c.decode() for c in row) for row in cells))


def query_lake(path, query="select * from t", version=None, storage=None):
    return pa.table(QueryBuilder().register("t", DeltaTable(path, version, storage)).execute(query).read_all())


class LakeRows:
    def __init__(self, path, version=None, storage=None):
        fields = json.loads(DeltaTable(path, version, storage).schema().to_json())["fields"]
        own = fields[: [field["name"] for field in fields].index("_rescued_data")]
        self.types = {
            field["metadata"].get("source_name", field["name"]): kind
            if isinstance(kind, str)
            else f"array<{kind['elementType']}>"
            for field in own
            for kind in [field["type"]]
        }
        table = query_lake(path, version=version, storage=storage)
        self.rescued = [json.loads(text) if text else {} for text in table["_rescued_data"].to_pylist()]
        columns = [map(comparable, table[field["name"]].to_pylist()) for field in own]
        self.rows = Counter(zip(*columns, (frozenset(texts.items()) for texts in self.rescued), strict=True))

    def difference_from(self, source):
        if tuple(self.types) != source.names:
            return f"the lake's columns are {list(self.types)}, not {source.names}"
        expected = Counter(self._expected(row, source) for row in source.rows)
        if expected == self.rows:
            return None
        missing, extra = expected - self.rows, self.rows - expected
        return f"the lake lacks {missing.total()} rows and has {extra.total()} too many: " + " but ".join(
            str([str(value)[:60] for value in next(iter(rows), ())]) for rows in (missing, extra)
        )

    def _expected(self, row, source):
        values = list(map(lake_value, row, self.types.values(), source.delimiters, strict=True))
        rescued = (
            pair for pair, (_, exact) in zip(zip(source.names, row, strict=True), values, strict=True) if not exact
        )
        return (*(comparable(value) for value, _ in values), frozenset(rescued))
