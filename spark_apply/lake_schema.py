"""The shapes of a lake table's shards, as Delta stores them. A table with no shards has one, with the empty name."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from schemas.columns import INTEGERS, MAX_PRECISION, STRING, ColumnType, Kind, Shape
from schemas.names import PARTITION_COLUMN, RESCUED_COLUMN, SHARD_COLUMN, delta_field_names
from schemas.policy import Storage
from spark_apply import added_columns

_FEED_COLUMNS = ("_change_type", "_commit_version", "_commit_timestamp")


@dataclass(frozen=True)
class Field:
    name: str
    type: ColumnType
    source_name: str | None = None  # None for a column that Walbrook adds

    @property
    def in_delta(self) -> dict[str, Any]:
        kind = self.type
        named = {"type": "array", "elementType": kind.element_name, "containsNull": True} if kind.array else str(kind)
        metadata = {} if self.source_name in (None, self.name) else {"source_name": self.source_name}
        return {"name": self.name, "type": named, "nullable": True, "metadata": metadata}


@dataclass(frozen=True)
class Form:
    """How the rows of one shard lie in files."""

    shape: Shape
    fields: tuple[Field, ...]  # of each of the shape's columns, the added ones too
    shard: str = ""
    partition_by: tuple[str, ...] = ()  # names of fields, of which this shard may lack some
    cluster_by: tuple[str, ...] = ()

    @classmethod
    def plain(cls, shape: Shape) -> Form:
        return LakeSchema({"": shape}, Storage()).form("")

    @cached_property
    def field_of(self) -> dict[int, Field]:
        return {column.id: field for column, field in zip(self.shape.all_columns, self.fields, strict=True)}

    def reads(self, earlier: Form) -> bool:
        """Whether files of that form are of this one too: only columns of NULLs were added.

        Column mapping and type widening would allow more, but Polars and deltalake cannot read tables that use them.
        """
        if (self.shard, self.partition_by, self.cluster_by) != (
            earlier.shard,
            earlier.partition_by,
            earlier.cluster_by,
        ):
            return False
        now, before = (
            {(c.id, c.name, c.type, c.hashed, form.field_of[c.id]): c for c in form.shape.all_columns}
            for form in (self, earlier)
        )
        return now.keys() >= before.keys() and not any(now[new].fill for new in now.keys() - before.keys())


@dataclass(frozen=True)
class LakeSchema:
    shapes: Mapping[str, Shape]
    storage: Storage

    @cached_property
    def _own_fields(self) -> dict[str, tuple[Field, ...]]:
        """By shard, as if it were alone."""
        feed = _FEED_COLUMNS * self.storage.change_data_feed
        return {shard: own_fields(self.shapes[shard], bool(shard), feed) for shard in sorted(self.shapes)}

    @cached_property
    def _fields(self) -> dict[str, Field]:
        """Shards share a column by its name, whatever the letter case."""
        merged: dict[str, Field] = {}
        for field in dict.fromkeys(field for fields in self._own_fields.values() for field in fields):
            first = merged.setdefault(field.name.casefold(), field)
            merged[field.name.casefold()] = replace(first, type=common_type(first.type, field.type))
        return merged

    @cached_property
    def _own_partitions(self) -> list[Field]:
        leaves = [Field(PARTITION_COLUMN, ColumnType(Kind.LONG))] * any(s.partitioned for s in self.shapes.values())
        return [Field(SHARD_COLUMN, STRING)] * any(self.shapes) + leaves

    @cached_property
    def partition_columns(self) -> tuple[str, ...]:
        return *(field.name for field in self._own_partitions), *self._named(self.storage.partition_by)

    def _named(self, source_names: Iterable[str]) -> tuple[str, ...]:
        names = {field.source_name: field.name for field in self._fields.values()}
        return tuple(names[name] for name in source_names if name in names)

    @cached_property
    def in_delta(self) -> dict[str, Any]:
        own, added = ([f for f in self._fields.values() if bool(f.source_name) is side] for side in (True, False))
        fields = (*own, Field(RESCUED_COLUMN, STRING), *added, *self._own_partitions)
        return {"type": "struct", "fields": [field.in_delta for field in fields]}

    def form(self, shard: str) -> Form:
        fields = tuple(self._fields[field.name.casefold()] for field in self._own_fields[shard])
        return Form(self.shapes[shard], fields, shard, self.partition_columns, self._named(self.storage.cluster_by))


@lru_cache(1024)
def own_fields(shape: Shape, is_shard: bool, reserved: tuple[str, ...]) -> tuple[Field, ...]:
    fixed = [column.name for column in shape.added if column in added_columns.ALL]
    reserved += (SHARD_COLUMN, *(column.name for column in added_columns.ALL)) if is_shard else tuple(fixed)
    names = iter(delta_field_names([c.name for c in shape.all_columns if c not in added_columns.ALL], reserved))
    own = [Field(next(names), column.type, column.name) for column in shape.columns]
    return *own, *(Field(each.name if each in added_columns.ALL else next(names), each.type) for each in shape.added)


def common_type(left: ColumnType, right: ColumnType) -> ColumnType:
    """One that holds the values of both, at worst as text."""
    if left.holds(right) or right.holds(left):
        return left if left.holds(right) else right
    scale = max(left.scale, right.scale)
    precision = math.ceil(max(left.digits, right.digits)) + scale
    are_exact = {left.kind, right.kind} <= {*INTEGERS, Kind.DECIMAL} and left.array == right.array
    return (
        ColumnType(Kind.DECIMAL, precision, scale, left.array) if are_exact and precision <= MAX_PRECISION else STRING
    )
