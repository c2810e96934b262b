"""One attempt at a copy, as the copier and the stream share it."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from producer.conditions import Condition
from producer.encoding.encoder import Encoder
from producer.source import Heap, PgType
from schemas.columns import Column
from schemas.control import Copy
from schemas.lsn import Lsn


class TooLargeForAutomaticCopyError(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


class NumberTooLargeError(Exception):
    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns


class ConditionError(Exception):
    """A `where` failed on some row."""


def new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass
class CopyJob:
    """The copier writes the fields from `progress` on; the stream's thread reads them."""

    id: str  # of the copy
    heaps: Sequence[Heap]
    types: Mapping[int, PgType]
    encoder: Encoder
    takes_rows: bool  # False only marks the point from which events count
    size_limit: int | None
    can_widen: Callable[[Column], bool]
    progress: Copy
    condition: Condition | None
    may_resume: bool
    may_store_keys: bool
    attempt: str = field(default_factory=new_id)
    point: Lsn | None = None
    waits_for: str = "open transactions"
    error: Exception | None = None
    cancelled: bool = False

    @property
    def is_over(self) -> bool:
        return self.cancelled or self.error is not None or self.progress.done

    def can_go_by_key(self, heap: Heap) -> bool:
        """Only for built-in types are the session's operators sure to be those of the index."""
        index = heap.key_index
        if index is None or not index.is_primary or self.encoder.dialect.codec or not self.may_store_keys:
            return False
        return all(self.types[heap.attributes[number - 1].type_oid].is_builtin for number in index.columns)
