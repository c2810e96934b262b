"""The columns that a table's mode and options add in the lake, and those that keep what the source has dropped."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count

import numpy as np
import pyarrow as pa

from schemas.arrow_rows import Rows, arrow_type, stored_schema
from schemas.columns import STRING, Column, ColumnType, Kind, Shape
from schemas.events import OPERATIONS
from schemas.kernel import Ints
from schemas.names import FORMER_PREFIX
from schemas.policy import Mode, Policy

type Facts = Mapping[Column, pa.Array]

_LONG, _TIME = ColumnType(Kind.LONG), ColumnType(Kind.TIMESTAMP)
_FIRST_ID, _FIRST_RETIRED_ID = 10_000, 20_000  # past every attnum
_TYPES = {
    **{"_op": STRING, "_lsn": _LONG, "_ordinal": _LONG, "_xid": _LONG, "_commit_time": _TIME},
    **{"_unchanged": replace(STRING, array=True), "_deleted_at": _TIME, "_valid_from": _TIME, "_valid_to": _TIME},
}
# Their ids are stored, so a new one goes last.
ALL = tuple(Column(n, name, kind, can_rescue=False) for n, (name, kind) in enumerate(_TYPES.items(), _FIRST_ID))
OP, LSN, ORDINAL, XID, COMMIT_TIME, UNCHANGED, DELETED_AT, VALID_FROM, VALID_TO = ALL
_OF_MODE = {
    Mode.MIRROR: (),
    Mode.SOFT_DELETE: (DELETED_AT,),
    Mode.HISTORY: (VALID_FROM, VALID_TO, LSN),
    Mode.CHANGELOG: (OP, LSN, ORDINAL, XID, COMMIT_TIME, UNCHANGED),
}

LAKE_OPERATIONS = (*OPERATIONS, "reset", "snapshot", "before")
INSERT, UPDATE, DELETE, TRUNCATE, _, _, RESET, SNAPSHOT, BEFORE = range(len(LAKE_OPERATIONS))
_OPERATION_NAMES = pa.array(LAKE_OPERATIONS, pa.large_string())


def mode_of(shape: Shape) -> Mode:
    return next(mode for mode, columns in reversed(_OF_MODE.items()) if set(columns) <= set(shape.added))


def end_column(shape: Shape) -> Column | None:
    """It is NULL in the rows that the source has now."""
    return next((column for column in (DELETED_AT, VALID_TO) if column in shape.added), None)


def facts_of(operations: Ints, lsns: Ints, ordinals: Ints, xids: Ints, times: Ints) -> Facts:
    moments = as_times(times)
    numbers = {LSN: pa.array(lsns), ORDINAL: pa.array(ordinals), XID: pa.array(xids)}
    return {OP: _OPERATION_NAMES.take(operations), COMMIT_TIME: moments, VALID_FROM: moments} | numbers


def as_times(micros: Ints, missing: object = None) -> pa.Array:
    return pa.array(micros, pa.int64(), mask=missing).view(arrow_type(_TIME))


def same_facts(rows: int, *numbers: int) -> Facts:
    return facts_of(*(np.full(rows, number, np.int64) for number in numbers))


def stamped(rows: Rows, shape: Shape, facts: Facts) -> Rows:
    """`rows` have the shape's columns, and perhaps its added ones."""
    if not shape.added:
        return rows
    *values, rescued = rows.columns
    own, earlier = values[: len(shape.columns)], dict(zip(shape.added, values[len(shape.columns) :], strict=False))
    given = earlier | dict(facts)
    added = [given[each] if each in given else pa.nulls(len(rows), arrow_type(each.type)) for each in shape.added]
    return pa.record_batch([*own, *added, rescued], schema=stored_schema(shape.all_columns))


def lake_shape(source: Shape, policy: Policy, stored: Shape | None = None) -> Shape:
    """With `stored`, the rows of that shape stay, and so do their values that no column of the source takes."""
    added = tuple(dict.fromkeys((*_OF_MODE[policy.mode], *(OP, LSN, XID, COMMIT_TIME) * policy.metadata)))
    if stored is None or not policy.keeps_rows:
        return replace(source, added=added)
    present, retired = {column.id: column for column in source.columns}, [c for c in stored.added if c not in ALL]
    ids = count(max((column.id for column in retired), default=_FIRST_RETIRED_ID) + 1)
    for column in stored.columns:
        now = present.get(column.id)
        if not now.takes(column) if now else policy.mode.keeps_every_change:
            name = _free_name(FORMER_PREFIX + column.name, {each.name for each in (*source.columns, *retired)})
            retired.append(replace(column, id=next(ids), name=name, fill=None, former_id=column.id))

    def is_private(column: Column) -> bool:
        """By its name too, since a column that takes a dropped one's name is taken for its successor."""
        private = policy.hidden | {each.id: each.name for each in source.columns if each.hashed and not column.hashed}
        names = (rf"{FORMER_PREFIX}{re.escape(name)}(_\d+)?" for name in private.values())
        is_named = column.name in policy.erased or any(re.fullmatch(name, column.name) for name in names)
        return is_named or column.former_id in private

    return replace(source, added=(*added, *(column for column in retired if not is_private(column))))


def _free_name(name: str, taken: set[str]) -> str:
    return next(each for n in count(1) if (each := name if n == 1 else f"{name}_{n}") not in taken)


def by_name(stored: Shape, source: Shape, policy: Policy) -> Shape:
    """`stored` under the ids of another source table, which has taken the place of the one that it came from."""
    ids = {column.name: column.id for column in source.columns} | {name: n for n, name in policy.hidden.items()}
    renumbered = {column.id: ids.get(column.name, -abs(column.id)) for column in stored.columns}
    return replace(
        stored,
        columns=tuple(replace(column, id=renumbered[column.id]) for column in stored.columns),
        added=tuple(replace(each, former_id=renumbered.get(each.former_id or 0)) for each in stored.added),
    )
