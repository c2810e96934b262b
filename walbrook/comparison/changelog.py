"""The rows that a changelog adds up to. It is replayed into a mirror in a scratch folder, a page at a time."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.kernel import Ints
from spark_apply.added_columns import BEFORE, DELETE, LAKE_OPERATIONS, LSN, OP, ORDINAL, UNCHANGED, UPDATE
from spark_apply.draft import Draft
from spark_apply.events import Events
from spark_apply.lake_schema import Form
from spark_apply.modes import EVERY_EVENT, apply_events
from spark_apply.rows import concat, conform
from spark_apply.table_folder import DiskFolder

type Read = Callable[[str], Iterator[tuple[Ints, Rows]]]  # by a condition: the rows' parts, and the rows
type Query = Callable[[str], pa.Table]  # over `t`, which has the log's rows

_PAGE_BYTES = 128 << 20
COLUMNS = (OP, LSN, ORDINAL, UNCHANGED)


def replayed(shape: Shape, read: Read, query: Query, row_bytes: int, scratch: Path) -> Draft:
    """`read` gives the shape's columns, and then `COLUMNS`."""
    draft, have = Draft(DiskFolder(str(scratch)), Form.plain(shape)), (*shape.columns, *COLUMNS)
    part = "_partition" if shape.partitioned else "0"
    starts = query(f"select {part} as part, _lsn, _ordinal from t where _op in ('truncate', 'reset') order by 2, 3")
    newest = {each["part"]: (each["_lsn"], each["_ordinal"]) for each in starts.to_pylist()}
    cases = (f"when {part} = {oid} then {_after(*at)}" for oid, at in newest.items() if oid is not None)
    counts = f"(case {' '.join(cases)} when false then false else true end) and _op not in ('truncate', 'reset')"

    positions = query(f"select _lsn, _ordinal from t where {counts} and _op <> 'snapshot' order by 1, 2")
    bounds = [
        tuple(each.values())
        for each in positions.take(np.arange(0, len(positions), _PAGE_BYTES // row_bytes + 1)).to_pylist()
    ]
    copies = query(f"select distinct _lsn, _ordinal from t where {counts} and _op = 'snapshot'")
    snapshots = {tuple(each.values()) for each in copies.to_pylist()}
    stops = sorted({(lsn, ordinal - 1) for lsn, ordinal in (*bounds, *snapshots)} | snapshots | {(EVERY_EVENT, 0)})
    for low, high in pairwise(stops):
        batches = read(f"{counts} and {_after(*low)} and not {_after(*high)}")
        if high in snapshots and not draft.files:
            draft.add_by_part((parts, conform(rows, have, shape.columns)) for parts, rows in batches)
            continue
        for page in ([batch] for batch in batches) if high in snapshots else filter(None, [list(batches)]):
            parts, rows = np.concatenate([parts for parts, _ in page]), concat([rows for _, rows in page])
            apply_events(draft, _events(shape, parts, rows), EVERY_EVENT)
    return draft


def _after(lsn: int, ordinal: int) -> str:
    return f"(_lsn > {lsn} or _lsn = {lsn} and _ordinal > {ordinal})"


def _events(shape: Shape, parts: Ints, rows: Rows) -> Events:
    names, lsns, ordinals, unchanged = rows.columns[len(shape.columns) : -1]
    operations = pc.index_in(names, pa.array(LAKE_OPERATIONS)).fill_null(UPDATE).to_numpy()
    order = np.lexsort((operations != BEFORE, ordinals.to_numpy(), lsns.to_numpy()))
    event_of = np.empty_like(order)
    event_of[order] = np.cumsum(np.append(True, operations[order][:-1] != BEFORE)) - 1
    count, is_old = int(event_of.max()) + 1, np.isin(operations, (BEFORE, DELETE))
    facts = np.zeros((2, count), np.int64)
    facts[0, event_of], facts[1, event_of] = parts, np.where(operations == DELETE, DELETE, UPDATE)
    lacking = {}
    for column in shape.columns if unchanged.null_count < len(unchanged) else ():
        places = pc.list_parent_indices(unchanged).filter(pc.equal(unchanged.flatten(), column.name)).to_numpy()
        if len(places):
            lacking[column.id] = np.isin(np.arange(count), event_of[places])
    have, zeros = (*shape.columns, *COLUMNS), np.zeros(count, np.int64)
    old, new = conform(rows.filter(is_old), have, shape.identity), conform(rows.filter(~is_old), have, shape.columns)
    return Events(
        facts[0], facts[1], zeros, zeros, zeros, zeros, old, event_of[is_old], new, event_of[~is_old], lacking
    )
