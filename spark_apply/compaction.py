"""Merges small files and purges mostly deleted ones, so that the cost of a commit stays flat."""

import math
from collections import defaultdict
from collections.abc import Iterable

from spark_apply.data_files import ARROW_BYTES_PER_FILE, ROWS_PER_FILE, DataFile
from spark_apply.draft import Draft
from spark_apply.lake import LakeTable

_FILES_PER_MERGE = 16
_LARGE_BYTES = 32 << 20
_SMALLEST_TIER_BYTES = 128 << 10


def _is_large(file: DataFile, rows: int) -> bool:
    """Whether so many of its rows make a large file. One of narrow or repetitive rows is full while it is small."""
    share = rows / (file.rows + file.deleted_rows)
    is_half_full = 2 * rows >= ROWS_PER_FILE or 2 * share * file.arrow_bytes >= ARROW_BYTES_PER_FILE
    return is_half_full or share * file.size >= _LARGE_BYTES


def worth_merging(files: Iterable[DataFile]) -> list[DataFile]:
    """Files merge with others of their size, so that a row is rewritten only a few times in its life."""
    tiers = defaultdict(list)
    for file in files:
        live_bytes = file.size * file.rows // (file.rows + file.deleted_rows)
        if _is_large(file, file.rows + file.deleted_rows) and file.deleted_rows > file.rows:
            return [file]
        if not _is_large(file, file.rows):
            tier = math.ceil(math.log(max(live_bytes / _SMALLEST_TIER_BYTES, 1), _FILES_PER_MERGE))
            tiers[file.part, tier].append(file)
    return next((tier for tier in tiers.values() if len(tier) >= _FILES_PER_MERGE), [])


def compact(lake: LakeTable) -> None:
    delta, shape = lake.delta, lake.delta.shape
    if shape and (files := worth_merging(delta.files)):
        draft = Draft(lake.folder, shape, lake.largest_row)
        draft.add_rewritten(files, shape)
        lake.commit_same_rows([*set(delta.files).difference(files), *draft.finish()])
