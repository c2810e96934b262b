"""Looks at a lake from outside, in the same way for both systems."""

import json
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import duckdb_extension_delta

from producer.postgres import Connection, one_row

_COLUMNS = """select table_name::text, array_agg(column_name::text order by ordinal_position),
                     array_agg(data_type::text order by ordinal_position)
              from information_schema.columns where table_schema = 'public' group by 1"""


@dataclass(frozen=True)
class Commit:
    time: float  # when it became readable
    rows: int
    highest: dict[str, int]  # of each integer column, in this commit and all before


class DeltaLog:
    def __init__(self, table: Path) -> None:
        self._folder = table / "_delta_log"
        self._commits: list[Commit] = []
        self._rows: dict[str, int] = {}

    def commits(self) -> list[Commit]:
        while (path := self._folder / f"{len(self._commits):020}.json").exists():
            actions = [json.loads(line) for line in path.read_bytes().splitlines()]
            highest = dict(self._commits[-1].highest) if self._commits else {}
            for removed in (action["remove"] for action in actions if "remove" in action):
                del self._rows[removed["path"]]
            for added in (action["add"] for action in actions if "add" in action):
                stats = json.loads(added["stats"])
                self._rows[added["path"]] = stats["numRecords"] - added.get("deletionVector", {}).get("cardinality", 0)
                for column, value in stats.get("maxValues", {}).items():
                    if isinstance(value, int):
                        highest[column] = max(value, highest.get(column, value))
            self._commits.append(Commit(path.stat().st_ctime, sum(self._rows.values()), highest))
        return self._commits

    def time_of(self, column: str, value: int) -> float | None:
        """When the column first held this value or a higher one."""
        commits = self.commits()
        place = bisect_left(commits, value, key=lambda commit: commit.highest.get(column, -1))
        return commits[place].time if place < len(commits) else None


@dataclass(frozen=True)
class Fingerprint:
    """A table's count of rows and the sum of their hashes, which PostgreSQL and DuckDB can each work out."""

    table: str
    row_hash: str
    totals: tuple[Any, ...]


def fingerprints(source: Connection) -> list[Fingerprint]:
    found = []
    for table, names, types in source.execute(_COLUMNS).fetchall():
        texts = ", ".join(f"coalesce({_text(*column)}, '~')" for column in zip(names, types, strict=True))
        row_hash = f"left(md5(array_to_string(array[{texts}], '|')), 15)"
        totals = one_row(source, f"select count(*), sum(('x' || {row_hash})::bit(60)::bigint) from {table}")
        found.append(Fingerprint(table, row_hash, tuple(totals)))
    return found


def require_equal(folder: Path, wanted: Iterable[Fingerprint]) -> None:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as lake:
        lake.load_extension(str(next(Path(duckdb_extension_delta.__file__).parent.rglob("delta.duckdb_extension"))))
        lake.execute("set timezone = 'UTC'")
        for each in wanted:
            query = f"select count(*), sum(('0x' || {each.row_hash})::bigint) from delta_scan(?)"
            found = lake.execute(query, [str(folder / each.table)]).fetchone()
            if found != each.totals:
                raise AssertionError(f"{folder / each.table} differs from its source: {found}, not {each.totals}")


def _text(column: str, source_type: str) -> str:
    if source_type == "double precision":
        return f"floor({column} * 1e6)::bigint::text"  # the two print floats differently
    return f"rtrim({column}::text)"
