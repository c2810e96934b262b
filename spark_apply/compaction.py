"""Merges small files and purges mostly deleted ones, so that the cost of a commit stays flat."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from spark_apply.contents import Contents
from spark_apply.data_files import ARROW_BYTES_PER_FILE, ROWS_PER_FILE, DataFile
from spark_apply.draft import Draft
from spark_apply.table_folder import TableFolder

_FILES_PER_MERGE = 16
_LARGE_BYTES = 32 << 20
_SMALLEST_TIER_BYTES = 128 << 10


def _is_large(file: DataFile, rows: int) -> bool:
    """Whether so many of its rows make a large file. One of narrow or repetitive rows is full while it is small."""
    share = rows / (file.rows + file.deleted_rows)
    is_half_full = 2 * rows >= ROWS_PER_FILE or 2 * share * file.arrow_bytes >= ARROW_BYTES_PER_FILE
    return is_half_full or (file.is_sorted_slice and 2 * share > 1) or share * file.size >= _LARGE_BYTES


def worth_merging(files: Iterable[DataFile]) -> list[DataFile]:
    """Files merge with others of their size, so that a row is rewritten only a few times in its life."""
    tiers = defaultdict(list)
    for file in files:
        live_bytes = file.size * file.rows // (file.rows + file.deleted_rows)
        if _is_large(file, file.rows + file.deleted_rows) and file.deleted_rows > file.rows:
            return [file]
        if not _is_large(file, file.rows):
            tier = math.ceil(math.log(max(live_bytes / _SMALLEST_TIER_BYTES, 1), _FILES_PER_MERGE))
            tiers[frozenset(file.partition.items()), tier].append(file)
    return [file for tier in tiers.values() if len(tier) >= _FILES_PER_MERGE for file in tier]


def with_deleted_rows(files: Iterable[DataFile]) -> list[DataFile]:
    return [file for file in files if file.deleted_rows]


def rewritten(
    contents: Contents, folder: TableFolder, choose: Callable[[Iterable[DataFile]], list[DataFile]]
) -> Contents:
    files = dict(contents.files)
    for shard, earlier in contents.files.items():
        if not contents.progress[shard].damage and (chosen := choose(earlier)):
            draft = Draft(folder, contents.schema.form(shard), contents.largest_row(shard))
            draft.add_rewritten(chosen, draft.form)
            files[shard] = (*set(earlier).difference(chosen), *draft.finish())
    return replace(contents, files=files)
