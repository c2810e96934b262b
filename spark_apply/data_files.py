"""A lake table's Parquet files, as Delta's log describes them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from schemas.columns import Kind, Shape
from schemas.names import PARTITION_COLUMN
from spark_apply.fold import Summary
from spark_apply.lake_schema import field_names

# Smaller files let keys rule more of them out.
ROWS_PER_FILE = 1_000_000


@dataclass(frozen=True)
class DataFile:
    action: str  # the JSON of its `add`

    @cached_property
    def _add(self) -> dict[str, Any]:
        return dict(json.loads(self.action)["add"])

    @cached_property
    def _stats(self) -> dict[str, Any]:
        return dict(json.loads(self._add.get("stats") or "{}"))

    @property
    def path(self) -> str:
        return unquote(self._add["path"])

    @property
    def has_vector_file(self) -> bool:
        return bool(self._add.get("deletionVector", {}).get("storageType", "i") != "i")

    @property
    def name(self) -> str:
        return str(self._add["path"]).rpartition("/")[2]

    @property
    def size(self) -> int:
        return int(self._add["size"])

    @property
    def part(self) -> int | None:
        """None in a table that is not partitioned."""
        value = self._add["partitionValues"].get(PARTITION_COLUMN)
        return None if value is None else int(value)

    @property
    def deleted_rows(self) -> int:
        return int(self._add.get("deletionVector", {}).get("cardinality", 0))

    @property
    def rows(self) -> int:
        return int(self._stats["numRecords"]) - self.deleted_rows

    def as_added(self, changes_data: bool) -> str:
        return json.dumps({"add": self._add | {"dataChange": changes_data}})

    def may_hold(self, field: str, lowest: Any, highest: Any) -> bool:
        low, high = (self._stats.get(side, {}).get(field) for side in ("minValues", "maxValues"))
        return (low is None or low <= highest) and (high is None or high >= lowest)


def count_rows(files: Iterable[DataFile]) -> int:
    return sum(file.rows for file in files)


def has_key_range(shape: Shape) -> bool:
    """Whether the statistics of the first key column compare in Python as they do in Spark."""
    kinds = (Kind.SHORT, Kind.INTEGER, Kind.LONG, Kind.STRING)
    return bool(shape.key) and shape.identity[0].type.kind in kinds and not shape.identity[0].type.array


def candidates(files: Iterable[DataFile], shape: Shape, summary: Summary) -> list[DataFile]:
    """The files that may hold a row that the changes replace."""
    found = [file for file in files if summary.takes and (file.part is None or file.part in summary.parts)]
    if summary.lowest_key is None or shape.identity[0].can_rescue:
        return found
    field = field_names(shape)[shape.columns.index(shape.identity[0])]
    return [file for file in found if file.may_hold(field, summary.lowest_key, summary.highest_key)]
