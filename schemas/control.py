"""The records of the control topic. It is compacted: the newest record of each key is the pipeline's whole state."""

from dataclasses import dataclass, field
from typing import Any

from schemas.columns import Shape
from schemas.lsn import Lsn
from schemas.names import feed_id, feed_label
from schemas.policy import Policy
from schemas.problems import Problem


@dataclass(frozen=True)
class Epoch:
    """One life of the producer. Its events count from `start` up to the start of the next."""

    number: int  # that of its first cut. It comes from the clock, so none is used twice even if Kafka loses cuts
    start: Lsn
    follows: int | None = None  # the last cut that it found


@dataclass(frozen=True)
class Server:
    """These stay the same for as long as the source cannot have been restored."""

    database_oid: int
    timeline: int
    started_at: str


@dataclass(frozen=True)
class Pipeline:
    id: str  # new each time a pipeline is made; a lake table with another id is copied again
    name: str
    system_identifier: str
    database: str
    slot: str
    publication: str
    epochs: tuple[Epoch, ...] = ()
    server: Server | None = None
    capture: str = "logical"

    def has_lost(self, cut: int) -> bool:
        """Whether Kafka lost this cut, so that the pipeline went on from an earlier one."""
        return any(epoch.follows is not None and epoch.follows < cut < epoch.number for epoch in self.epochs)

    @property
    def owner(self) -> str:
        """Who may replace a lake table: a pipeline of the same name on the same database."""
        return f"{self.name}@{self.system_identifier}/{self.database}"


@dataclass(frozen=True)
class Cut:
    """Kafka holds every change that committed before `lsn`."""

    number: int
    lsn: Lsn
    # LSN, xid and time of the last transaction with changes. With xid 0, there was none since that LSN.
    last_commit: tuple[Lsn, int, int] | None = None
    checksum: int | None = None  # of all the producer's other records
    keeps_history: bool = False  # someone is reading old versions of the lake
    awaited: Lsn = 0  # someone waits for the lake to reach this, so no `commit_interval` may delay that


@dataclass(frozen=True)
class Arrival:
    """Some events of a table, up to a cut. Times are the first one's, in seconds since 1970."""

    cut: int
    committed_at: float
    sent_at: float


@dataclass(frozen=True)
class Position:
    """A table's share of the newest cut that changed it."""

    cut: int
    lsn: Lsn
    offsets: tuple[int, ...]  # the end of each Kafka partition
    events: int = 0
    rescued: int = 0
    largest_row: int = 0  # of the generation so far, in bytes of Avro
    held: bool = True  # the events so far do not add up to a state of the source table: wait for a later cut
    layouts: dict[str, int] = field(default_factory=dict)  # the newest cut with each, by header
    size: int = 0  # of the events, in bytes of Avro
    backlog: tuple[Arrival, ...] = ()  # what the lake had not acked then, the oldest first


@dataclass(frozen=True)
class Part:
    """A plain table, or one leaf of a partitioned one.

    In cut `since` its rows were replaced by those of `copy`, or by none. Its events count from `floor` on.
    """

    since: int = 0
    floor: tuple[Lsn, int] | None = None  # commit LSN and ordinal; None until the copy is done
    copy: str | None = None


@dataclass(frozen=True)
class Range:
    """Some rows of a heap, by page number or by the texts of key values. The empty key is before all others."""

    heap: int
    low: int | tuple[str, ...]
    high: int | tuple[str, ...] | None = None


@dataclass(frozen=True)
class Copy:
    """The rows of some parts of a table. Each attempt reads, under a snapshot of its own, what is still unread."""

    shape: Shape
    first_offset: int
    end_offset: int
    expected_rows: int
    rows: int = 0
    size: int = 0
    rescued: int = 0
    largest_row: int = 0
    done: bool = False
    attempts: dict[str, int] = field(default_factory=dict)  # by their messages' key, the offset up to which they count
    points: tuple[Lsn, Lsn] | None = None  # of the first snapshot and the last
    unread: tuple[Range, ...] | None = None  # None if it cannot be resumed
    taken_at: int = 0  # by the source's clock, in microseconds since 1970

    @property
    def was_resumed(self) -> bool:
        return self.points is not None and self.points[0] != self.points[1]


@dataclass(frozen=True)
class Touch:
    """Rows that are sent again. Their keys may be private, so they wait in a file and not here."""

    id: int  # the xid of its events, which is negative
    rows: int
    key: tuple[int, ...]  # the table's, when the rows were chosen
    since: Lsn = 0  # the position at which it was asked for
    sent: int = 0
    offset: int | None = None  # in that file; None before its start marker
    error: str | None = None


@dataclass(frozen=True)
class Table:
    """A source table, as it feeds one lake table. Records and messages go by its `id`."""

    oid: int
    schema: str
    name: str
    path: str  # below the lake's root
    topic: str
    shape: Shape
    generation: int  # the cut in which it began
    start: Position  # where the topic stood then
    reason: str  # why it began
    parts: dict[int, Part] = field(default_factory=dict)
    live_copies: dict[str, Copy] = field(default_factory=dict)  # until the lake has them
    copies: int = 0
    is_paused: bool = False  # alone, or with its pipeline
    problem: Problem | None = None
    waiting: str | None = None  # a delay that ends by itself
    heir_of: str | None = None  # the pipeline that it moved from, whose lake table it may replace
    branch: str = ""  # its name under `also`
    policy: Policy = field(default_factory=Policy)
    policy_since: int = 0  # the cut in which that last changed
    unbroken_since: int = 0  # the cut after which its events tell every change, whatever copies were made since
    settings: dict[str, Any] = field(default_factory=dict)  # for status
    touches: tuple[Touch, ...] = ()
    touched_until: Lsn = 0  # where the last one ended

    def __str__(self) -> str:
        return feed_label(self.schema, self.name, self.branch)

    @property
    def id(self) -> int:
        return feed_id(self.oid, self.branch)

    @property
    def revision(self) -> int:
        """Moves with whatever may cure an error of the apply job."""
        return max(self.generation, self.policy_since)


@dataclass(frozen=True)
class Pin:
    """Asks for a version of the lake table at exactly this position. The lake goes no further while it stands."""

    table: Table
    position: Position


@dataclass(frozen=True)
class Staged:
    """How much of a copy lies in the lake's folder, ready to be swapped in."""

    end_offset: int
    rows: int = 0
    size: int = 0


@dataclass(frozen=True)
class Ack:
    """What one lake table has committed, or why it cannot."""

    path: str
    generation: int = 0
    cut: int = 0
    lsn: Lsn = 0
    offsets: tuple[int, ...] = ()
    events: int = 0
    version: int | None = None
    rows: int | None = None
    staged: dict[str, Staged] = field(default_factory=dict)
    revision: int = 0  # of the table, when it was last tried
    problem: Problem | None = None
    broken_generation: int | None = None  # asks the producer to replace this generation
    broken_because: str | None = None
    size: int = 0  # of the events
    committed_at: float | None = None  # in seconds since 1970


@dataclass(frozen=True)
class Batch:
    """The version in every table's ack is valid at `lsn`, except for the tables in `behind`."""

    cut: int
    lsn: Lsn
    behind: frozenset[int]
    is_damaged: bool = False  # the control topic does not match its checksum, so nothing was applied
