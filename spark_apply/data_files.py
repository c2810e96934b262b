"""A lake table's Parquet files, as Delta's log describes them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from schemas.names import PARTITION_COLUMN, SHARD_COLUMN
from spark_apply.deletion_vectors import Descriptor, name_of
from spark_apply.file_statistics import dump_statistics, load_statistics
from spark_apply.table_folder import TableFolder

# Smaller files let keys rule more of them out.
ROWS_PER_FILE = 1_000_000
ARROW_BYTES_PER_FILE = 256 << 20
# A clustered table sorts as many rows at once, and cuts them into this many files.
FILES_PER_SORT = 8
ARROW_BYTES_TAG, SORTED_TAG = "walbrook.arrowBytes", "walbrook.sorted"
_KEPT_BY_REMOVE = ("path", "partitionValues", "size", "tags", "deletionVector", "baseRowId", "defaultRowCommitVersion")


@dataclass(frozen=True)
class DataFile:
    action: str  # the JSON of its `add`

    @cached_property
    def _add(self) -> dict[str, Any]:
        return dict(json.loads(self.action)["add"])

    @cached_property
    def _stats(self) -> dict[str, Any]:
        return load_statistics(self._add.get("stats") or "{}")

    @property
    def path(self) -> str:
        return unquote(self._add["path"])

    @property
    def vector(self) -> Descriptor | None:
        return self._add.get("deletionVector")

    @property
    def size(self) -> int:
        return int(self._add["size"])

    @property
    def arrow_bytes(self) -> int:
        """What its rows take in memory; 0 if another program wrote it."""
        return int(self._add.get("tags", {}).get(ARROW_BYTES_TAG, 0))

    @property
    def is_sorted_slice(self) -> bool:
        return SORTED_TAG in self._add.get("tags", {})

    @property
    def partition(self) -> dict[str, str | None]:
        return dict(self._add["partitionValues"])

    @property
    def shard(self) -> str:
        return self._add["partitionValues"].get(SHARD_COLUMN) or ""

    @property
    def part(self) -> int | None:
        """None in a table that is not partitioned."""
        value = self._add["partitionValues"].get(PARTITION_COLUMN)
        return None if value is None else int(value)

    @property
    def deleted_rows(self) -> int:
        return int(self.vector["cardinality"]) if self.vector else 0

    @property
    def rows(self) -> int:
        return int(self._stats["numRecords"]) - self.deleted_rows

    def bounds(self, field: str) -> tuple[object, object]:
        lowest, highest = (self._stats.get(side, {}).get(field) for side in ("minValues", "maxValues"))
        return lowest, highest

    def may_have_null(self, field: str) -> bool:
        return bool(self._stats.get("nullCount", {}).get(field) != 0)

    def exists_in(self, folder: TableFolder) -> bool:
        return all(map(folder.has, filter(None, (self.path, name_of(self.vector) if self.vector else None))))

    def with_vector(self, vector: Descriptor) -> DataFile:
        stats = dump_statistics(self._stats | {"tightBounds": False})
        return DataFile(json.dumps({"add": self._add | {"deletionVector": vector, "stats": stats}}))

    def as_change_data(self) -> dict[str, Any]:
        return {"cdc": {name: self._add[name] for name in ("path", "partitionValues", "size")} | {"dataChange": False}}

    def as_added(self, changes_data: bool) -> dict[str, Any]:
        return {"add": self._add | {"dataChange": changes_data}}

    def as_removed(self, changes_data: bool, at: int) -> dict[str, Any]:
        kept = {name: self._add[name] for name in _KEPT_BY_REMOVE if name in self._add}
        count = {"stats": json.dumps({"numRecords": self._stats["numRecords"]})}
        return {
            "remove": kept | count | {"deletionTimestamp": at, "dataChange": changes_data, "extendedFileMetadata": True}
        }


def count_rows(files: Iterable[DataFile]) -> int:
    return sum(file.rows for file in files)
