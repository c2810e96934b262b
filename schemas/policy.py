"""What a table's settings ask of the lake. The producer puts it in the table's record, for the apply job."""

from dataclasses import dataclass, field
from enum import StrEnum

# A deleted row waits for a purge, then leaves the history, and then waits for a vacuum. The fourth share is slack.
ERASURE_SHARES = 4


class Mode(StrEnum):
    MIRROR = "mirror"
    SOFT_DELETE = "soft_delete"
    HISTORY = "history"
    CHANGELOG = "changelog"

    @property
    def keeps_every_change(self) -> bool:
        return self in (Mode.HISTORY, Mode.CHANGELOG)


@dataclass(frozen=True)
class Storage:
    """What holds for a whole lake table, and so for all of its shards. Columns go by their names in the source."""

    partition_by: tuple[str, ...] = ()
    cluster_by: tuple[str, ...] = ()
    properties: dict[str, str] = field(default_factory=dict)
    change_data_feed: bool = False
    erase_within: float | None = None  # in hours


@dataclass(frozen=True)
class Policy:
    mode: Mode = Mode.MIRROR
    is_mode_chosen: bool = False  # only then may it replace the rows that another mode kept
    metadata: bool = False
    ignore_truncate: bool = False
    shard: str = ""
    commit_interval: float = 0
    hidden: dict[int, str] = field(default_factory=dict)  # names by id. Older rows must lose these columns too
    erased: tuple[str, ...] = ()  # columns of the lake's own that `exclude` names
    storage: Storage = field(default_factory=Storage)

    @property
    def keeps_rows(self) -> bool:
        """Whether the lake has rows that the source has not, so that a copy must not simply replace it."""
        return self.mode is not Mode.MIRROR or self.ignore_truncate
