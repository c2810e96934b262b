"""Fills in the large values that PostgreSQL leaves out of an update that does not touch them.

Such a value comes from the newest earlier event of the same row that has it, or else from the lake. "The same row"
survives key changes, so events are grouped by origin: the insert, or the lake's key, with which the row's history
begins.
"""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from schemas.columns import Shape
from spark_apply.fold import Summary
from spark_apply.memory import Breaker
from spark_apply.rows import identity, rescued_map, row_columns, text


def rows_to_add(
    folded: DataFrame, replaced: DataFrame | None, shape: Shape, summary: Summary, breaker: Breaker
) -> DataFrame:
    """`replaced` holds the lake's rows in which the histories may begin."""
    ids = [column.id for column in shape.columns if column.id in summary.unchanged]
    names = {column.id: text(column.name) for column in shape.columns}
    sources = _with_origin(folded.where("live"), shape, summary.moves)
    if replaced is not None:
        # The lake's row is the first event of its history.
        facts = ("-1L as lsn", "0L as ordinal", "false as adds", "cast(array() as array<int>) as unchanged")
        older = replaced.selectExpr(*(f"c{n}" for n in ids), "rescued", *facts, f"{_stay(shape, 'null')} as origin")
        sources = sources.unionByName(older, allowMissingColumns=True)

    def newest(n: int) -> str:
        value = f"if(array_contains(unchanged, {n}), null, named_struct('value', c{n}, 'text', rescued[{names[n]}]))"
        return f"last({value}, true) over (partition by origin order by lsn, ordinal rows unbounded preceding) as f{n}"

    texts = {
        column.name: f"f{column.id}.text" if column.id in ids else f"rescued[{names[column.id]}]"
        for column in shape.columns
        if column.can_rescue
    }
    filled = {f"c{n}": f"f{n}.value" for n in ids} | {"rescued": rescued_map(texts)}
    return (
        breaker(sources)
        .selectExpr("*", *map(newest, ids))
        .where("adds")
        .selectExpr(*(f"{filled.get(name, name)} as {name}" for name in row_columns(shape)))
    )


def _stay(shape: Shape, began: str) -> str:
    """A row's time under one key, from the event that put it there; NULL for a row that the lake has."""
    key = ", ".join(f"'k{n}', {part}" for n, part in enumerate(identity(shape)))
    return f"named_struct({key}, 'began', cast({began} as struct<lsn: long, ordinal: long>))"


def _with_origin(changes: DataFrame, shape: Shape, moves: int) -> DataFrame:
    arrives = "not removes and (op = 'insert' or has_old)"
    history = f"partition by {', '.join(identity(shape))} order by lsn, ordinal, removes desc rows unbounded preceding"
    began = f"last(if({arrives}, struct(lsn, ordinal), null), true) over ({history})"
    stays = changes.selectExpr("*", f"{began} as began").selectExpr("*", f"{_stay(shape, 'began')} as stay")
    rows, origin = stays.where("not removes"), "stay"
    if moves:
        pairs = stays.where("op = 'update' and has_old").groupBy("lsn", "ordinal")
        sides = F.expr("max(if(removes, null, stay)) as moved"), F.expr("max(if(removes, stay, null)) as first")
        links = pairs.agg(*sides).select("moved", "first")
        rows = rows.join(_to_first_stay(links) if moves > 1 else links, F.expr("stay = moved"), "left")
        origin = "coalesce(first, stay)"
    return rows.selectExpr(*row_columns(shape), "lsn", "ordinal", "adds", "unchanged", f"{origin} as origin")


def _to_first_stay(links: DataFrame) -> DataFrame:
    """Follows chains of key changes back to their start. Each round halves the longest chain."""
    links = links.localCheckpoint()
    while True:
        earlier = links.selectExpr("moved as via", "first as further")
        joined = links.join(earlier, F.expr("first = via"), "left")
        if joined.where("via is not null").isEmpty():
            return links
        links = joined.selectExpr("moved", "coalesce(further, first) as first").localCheckpoint()
