"""What a lake table's Delta properties hold: its owner, shapes and retention, and what the user asked for."""

import json
from collections.abc import Mapping

from schemas.columns import Shape
from schemas.control_state import dump_record, load_record
from schemas.names import short_hash
from schemas.policy import ERASURE_SHARES, Storage
from spark_apply.contents import Progress
from spark_apply.lake_schema import LakeSchema

OWNER, SHARDS = "walbrook.owner", "shards"
_SHAPE, _STORAGE, _HISTORY, _SCHEMA = (f"walbrook.{name}" for name in ("shape", "storage", "history", "schema"))
_RETENTIONS = ("delta.deletedFileRetentionDuration", "delta.logRetentionDuration")


def shape_suffix(shard: str, shape: Shape) -> str:
    """Shards of one shape share its property."""
    return f".{short_hash(dump_record(shape).decode())}" if shard else ""


def schema_in(properties: Mapping[str, str], progress: Mapping[str, Progress]) -> LakeSchema:
    shapes = {
        suffix: load_record(Shape, properties[_SHAPE + suffix]) for suffix in {p.shape for p in progress.values()}
    }
    return LakeSchema({shard: shapes[each.shape] for shard, each in progress.items()}, _storage_in(properties))


def _storage_in(properties: Mapping[str, str]) -> Storage:
    return load_record(Storage, properties[_STORAGE]) if _STORAGE in properties else Storage()


def _asked_for(storage: Storage) -> dict[str, str]:
    return storage.properties | ({"delta.enableChangeDataFeed": "true"} if storage.change_data_feed else {})


def properties_for(schema: LakeSchema, owner: str, history_hours: float, earlier: Mapping[str, str]) -> dict[str, str]:
    storage, outdated = schema.storage, _asked_for(_storage_in(earlier))
    properties = {
        name: text for name, text in earlier.items() if not name.startswith("walbrook.") and name not in outdated
    }
    hours = min(history_hours, storage.erase_within / ERASURE_SHARES) if storage.erase_within else history_hours
    history, ours = f"interval {max(round(3600 * hours), 1)} seconds", earlier.get(_HISTORY)
    properties |= _asked_for(storage)
    # A retention that a user has set stands, unless it would keep what must be erased.
    unset = (name for name in _RETENTIONS if properties.get(name, ours) == ours and name not in storage.properties)
    properties |= dict.fromkeys(_RETENTIONS if storage.erase_within else unset, history)
    shapes = {shape: shard for shard, shape in schema.shapes.items()}
    properties |= {_SHAPE + shape_suffix(shard, shape): dump_record(shape).decode() for shape, shard in shapes.items()}
    return properties | {
        "delta.enableDeletionVectors": "true",
        OWNER: SHARDS if any(schema.shapes) else owner,
        _HISTORY: history,
        _STORAGE: dump_record(storage).decode(),
        _SCHEMA: short_hash(json.dumps([schema.in_delta, schema.partition_columns])),
    }
