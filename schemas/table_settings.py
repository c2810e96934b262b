"""The settings of single tables, and how the sections that match one table add up."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from schemas import setting_types as kinds
from schemas.names import display_name, split_name
from schemas.policy import Mode

type Section = dict[str, Any]  # the settings that were given, as JSON

SHARD_BY_SUFFIX = "auto"
PRIVACY = ("where", "columns", "exclude", "hash")
ADDING_UP = ("exclude", "hash")
_INTERVAL = r"interval [1-9]\d{0,5} (second|minute|hour|day|week)s?"
# The others change how files must be written or read.
_DELTA_PROPERTIES = {
    "delta.deletedFileRetentionDuration": (_INTERVAL, "interval 7 days"),
    "delta.logRetentionDuration": (_INTERVAL, "interval 30 days"),
    "delta.checkpointInterval": (r"[1-9]\d{0,5}", "100"),
}


def _properties(given: dict[str, str]) -> dict[str, str]:
    for name, value in given.items():
        if name in _DELTA_PROPERTIES:
            form, example = _DELTA_PROPERTIES[name]
            if not re.fullmatch(form, value):
                raise ValueError(f"give {name} a value such as '{example}'")
        elif name.lower() == "delta.enablechangedatafeed":
            raise ValueError(f"in place of {name}, use the setting change_data_feed")
        elif name.lower().startswith(("delta.", "walbrook.")):
            raise ValueError(f"{name} cannot be set; of Delta's own, use {', '.join(_DELTA_PROPERTIES)}")
    return given


_Shard = Annotated[
    str,
    BeforeValidator(lambda given: SHARD_BY_SUFFIX if given is True else str(given) if type(given) is int else given),
    kinds.like(r"[A-Za-z0-9_-]{1,63}", f"use up to 63 of A-Z, a-z, 0-9, _ and -, or {SHARD_BY_SUFFIX}"),
]
_Target = Annotated[str, AfterValidator(lambda text: display_name(*split_name(text)))]


class TargetSettings(BaseModel):
    """How one source table feeds one lake table."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    first_copy: bool | None = Field(None, alias="copy", description="Overrides `copy` for these tables.")
    types: Annotated[dict[str, kinds.TypeText], kinds.Pairs] = Field(
        {}, description="Delta types by column name, in place of the type map's."
    )
    where: str | None = Field(None, min_length=1, description="A SQL condition. Only the rows that meet it flow.")
    columns: kinds.ColumnNames | None = Field(None, min_length=1, description="Only these columns flow.")
    exclude: kinds.ColumnNames = Field((), description="These columns never leave the producer.")
    hash: kinds.ColumnNames = Field((), description="These columns flow only as hashes, keyed by `hash_key`.")
    erase_within: float | None = Field(
        None, ge=0.001, le=10**6, description="Hours after which a deleted row is gone from Kafka and the lake's files."
    )
    mode: Annotated[Mode, kinds.AnyCase] | None = Field(
        None, description="mirror, soft_delete, history or changelog. Default: mirror."
    )
    metadata: bool = Field(False, description="Add the columns `_op`, `_lsn`, `_xid` and `_commit_time`.")
    ignore_truncate: bool = Field(False, description="Only a DELETE takes a row out of the lake.")
    change_data_feed: bool = Field(False, description="Write Delta's change data feed.")
    shard: _Shard | None = Field(
        None, description="Its `_shard` in a target that many tables feed. `auto` takes the number that ends its name."
    )
    partition_by: kinds.ColumnNames = Field((), description="The lake table's partition columns.")
    cluster_by: kinds.ColumnNames = Field(
        (), description="Rows are sorted by these columns, so that queries skip files."
    )
    properties: Annotated[dict[str, str], kinds.Pairs, AfterValidator(_properties)] = Field(
        {}, description="Delta table properties."
    )
    commit_interval: float = Field(0, ge=0, le=86_400, description="The least seconds between its commits to the lake.")

    @property
    def given(self) -> Section:
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class TableSettings(TargetSettings):
    target: _Target | None = Field(None, description="Its lake table, as schema.table. Default: its own name.")
    also: Annotated[dict[_Target, TargetSettings], kinds.JsonText] = Field(
        {}, description="More lake tables that it feeds, by name, each with the settings in which it differs."
    )


TABLE_SETTINGS = {field.alias or name: field for name, field in TableSettings.model_fields.items()}


def parse_section(given: Mapping[str, Any]) -> TableSettings:
    try:
        return TableSettings.model_validate(given)
    except ValidationError as error:
        raise kinds.bad_setting(error.errors()[0], TABLE_SETTINGS) from None


def merged(sections: Iterable[Section]) -> Section:
    """A later one wins, but never shows a column that an earlier one made private."""
    whole: Section = {}
    for name, value in (pair for section in sections for pair in section.items()):
        if name in ADDING_UP:
            value = list(dict.fromkeys([*whole.get(name, ()), *value]))
        elif name == "also":
            earlier = whole.get(name, {})
            value = earlier | {target: merged([earlier.get(target, {}), more]) for target, more in value.items()}
        elif isinstance(value, dict):
            value = whole.get(name, {}) | value
        whole[name] = value
    return whole


def by_branch(section: Section) -> dict[str, TableSettings]:
    """The settings of each lake table that a source table feeds. Its first has the empty name."""
    own = {name: value for name, value in section.items() if name != "also"}
    others = {name: merged([own, more, {"target": name}]) for name, more in section.get("also", {}).items()}
    return {name: TableSettings.model_validate(each) for name, each in ({"": own} | others).items()}
