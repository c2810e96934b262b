"""Writes Delta's change data feed for a commit, so that an update shows as one and not as a delete and an insert."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.kernel import Ints
from schemas.policy import Mode
from spark_apply.added_columns import LSN, mode_of
from spark_apply.contents import Contents
from spark_apply.data_files import DataFile
from spark_apply.draft import Draft
from spark_apply.identity import identities
from spark_apply.parquet_files import write_files
from spark_apply.stored_rows import to_stored
from spark_apply.table_folder import TableFolder

type _Rows = list[tuple[DataFile, Ints]]

# Their keys are held in memory.
_MOST_ROWS = 5_000_000
_KINDS = ("delete", "update_preimage"), ("insert", "update_postimage")


def change_files(before: Contents, after: Contents, folder: TableFolder) -> list[DataFile]:
    """With none, readers take the changes from the files that the commit adds and removes."""
    if not after.schema.storage.change_data_feed or after.schema is not before.schema:
        return []
    changes = []
    for shard, files in after.files.items():
        if files != (earlier := before.files.get(shard, ())):
            draft = Draft(folder, after.schema.form(shard), after.largest_row(shard))
            changes.append((draft, _only_in(draft, earlier, files), _only_in(draft, files, earlier)))
    count = sum(len(positions) for _, removed, added in changes for _, positions in (*removed, *added))
    if count > _MOST_ROWS or not any(removed for _, removed, _ in changes):
        return []
    written = [
        file
        for draft, removed, added in changes
        for file in write_files(folder, draft.form, _labelled(draft, removed, added), "_change_data/")
    ]
    folder.sync(file.path for file in written)
    return written


def _only_in(draft: Draft, files: Sequence[DataFile], others: Sequence[DataFile]) -> _Rows:
    same, found = {file.path: file for file in others}, []
    for file in set(files).difference(others):
        positions = draft.positions(file)
        found.append((file, positions[~draft.has(same[file.path], positions)] if file.path in same else positions))
    return [(file, positions) for file, positions in found if len(positions)]


def _labelled(draft: Draft, removed: _Rows, added: _Rows) -> Iterator[tuple[int | None, Rows]]:
    shape = draft.shape
    # A table with no key has no updates. In a history, each version is a row of its own.
    key = (*shape.identity, LSN) if mode_of(shape) is Mode.HISTORY else shape.identity
    key_shape = Shape(key, (), shape.partitioned)
    keys = [
        pa.chunked_array(
            [
                identities(rows, np.full(len(rows), file.part or 0), key_shape)
                for file, positions in side
                for rows in draft.rows_at(file, key, positions)
            ],
            pa.large_binary(),
        )
        for side in ((removed, added) if shape.key else ())
    ]
    for number, side in enumerate((removed, added)):
        names, start = pa.array(_KINDS[number], pa.large_string()), 0
        is_update = np.zeros(sum(len(positions) for _, positions in side), np.int8)
        if keys:
            is_update[:] = pc.is_in(keys[number], keys[1 - number]).to_numpy()
        for file, positions in side:
            for rows in draft.rows_at(file, shape.all_columns, positions):
                kinds, start = names.take(is_update[start : start + len(rows)]), start + len(rows)
                yield file.part, to_stored(rows, draft.form).append_column("_change_type", kinds)
