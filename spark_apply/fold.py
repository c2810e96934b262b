"""Folds a run of events into the rows to take out of the lake and the rows to put in.

Each event becomes up to two changes: one that `removes` the old identity and one that sets the new. A folded change
has `adds` if its row belongs in the lake, and in `takes` the number of the lake's rows that its identity replaces.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from schemas.columns import Shape
from schemas.lsn import Lsn
from spark_apply.reading import Span
from spark_apply.rows import identity

_MOST_BROADCAST_KEYS = 2_000_000


def is_live(span: Span) -> str:
    """Events before a part's floor are in its copy or were truncated, and a part that is gone needs none."""
    parts_by_floor = defaultdict(list)
    for oid, part in span.table.parts.items():
        parts_by_floor[part.floor if part.since > span.start.cut else None].append(str(oid))
    tests = [
        f"part in ({', '.join(oids)})" + (f" and (lsn, ordinal) >= ({floor[0]}L, {floor[1]}L)" if floor else "")
        for floor, oids in parts_by_floor.items()
    ]
    return f"op <> 'truncate' and ({' or '.join(tests) or 'false'})"


def fold(events: DataFrame, span: Span) -> DataFrame:
    shape = span.table.shape
    old = {f"c{column.id}" for column in shape.identity} | {"rescued"}
    sides = "case when op = 'delete' then array(true) when has_old then array(true, false) else array(false) end"
    changes = events.selectExpr("*", f"explode({sides}) as removes").selectExpr(
        *(
            f"if(removes, old_{name}, {name}) as {name}" if name in old else name
            for name in events.columns
            if not name.startswith("old_")
        ),
        "removes",
        f"{is_live(span)} as live",
    )
    same_row = f"partition by live, {', '.join(identity(shape))}"
    if shape.key:
        history = f"over ({same_row} order by lsn, ordinal, removes desc)"
        adds = f"not removes and lead(lsn) {history} is null"
        # A key that starts with an insert, or with a row moving in, is not in the lake, unless a later snapshot saw it.
        may_be_there = f"removes or op = 'update' and not has_old or lsn < {span.overlaps_until}L"
        takes = f"int(lag(lsn) {history} is null and ({may_be_there}))"
    else:
        ordered = f"{same_row} order by removes"
        net = f"sum(if(removes, -1, 1)) over ({ordered} rows between unbounded preceding and unbounded following)"
        adds = f"row_number() over ({ordered}) <= {net}"
        takes = f"if(row_number() over ({ordered}) = 1, greatest(-{net}, 0), 0)"
    return changes.selectExpr("*", f"live and {adds} as adds", f"if(live, {takes}, 0) as takes")


@dataclass(frozen=True)
class Summary:
    events: int
    lowest_lsn: Lsn | None
    highest_lsn: Lsn | None
    adds: int
    takes: int
    moves: int  # updates that change a key
    # Of the changes that take:
    parts: list[int]
    lowest_key: Any  # in the first key column
    highest_key: Any
    unchanged: list[int]  # the ids of the columns that some event left out


def summarise(folded: DataFrame, shape: Shape, *, key_range: bool) -> Summary:
    key = f"if(takes > 0, c{shape.identity[0].id}, null)" if key_range else "cast(null as int)"
    has_unchanged = "unchanged" in folded.columns
    row = folded.selectExpr(
        "count_if(not removes or op = 'delete')",
        "min(lsn)",
        "max(lsn)",
        "count_if(adds)",
        "count_if(takes > 0)",
        "count_if(live and removes and op = 'update')",
        "collect_set(if(takes > 0, part, null))",
        f"min({key}) as lowest",
        f"max({key}) as highest",
        "array_distinct(flatten(collect_set(if(live, unchanged, null))))" if has_unchanged else "array()",
    ).collect()[0]
    return Summary(*row)


def with_identity(rows: DataFrame, shape: Shape, *others: str, prefix: str) -> DataFrame:
    return rows.selectExpr(*(f"{part} as {prefix}{n}" for n, part in enumerate(identity(shape))), *others)


def same_identity(shape: Shape, left: str, right: str) -> SparkColumn:
    # A plain key is never NULL, and `=` lets Spark hash a number as it is.
    is_plain = shape.key and not any(column.can_rescue for column in shape.key_columns)
    equals = "=" if is_plain else "<=>"
    return F.expr(" and ".join(f"{left}{n} {equals} {right}{n}" for n in range(len(identity(shape)))))


def replaced_rows(lake: DataFrame, folded: DataFrame, shape: Shape, summary: Summary, *columns: str) -> DataFrame:
    """The lake's rows that the changes replace: `columns` of them, and their identity as `lake<n>`."""
    candidates = with_identity(lake, shape, *columns, prefix="lake")
    wanted = with_identity(folded.where("takes > 0"), shape, "takes", prefix="wanted")
    same = same_identity(shape, "lake", "wanted")
    if shape.key:
        return candidates.join(
            wanted.hint("broadcast") if summary.takes <= _MOST_BROADCAST_KEYS else wanted, same, "semi"
        )
    same_row = ", ".join(f"lake{n}" for n in range(len(identity(shape))))
    ranked = candidates.join(wanted, same).selectExpr(
        "*", f"row_number() over (partition by {same_row} order by takes) as nth"
    )
    return ranked.where("nth <= takes")
