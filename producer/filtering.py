"""Decides what each change becomes under a table's `where`.

Unless the stream has a change's old row, it may have matched. So a change that does not match is sent as a delete, and
one that does as an update, and neither harms a lake that lacks the row. But an update leaves out the large values that
it did not touch, which such a lake cannot fill in: the row's key then stays open until the row has been read again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from producer.conditions import Condition
from producer.encoding.encoder import Encoder
from producer.encoding.rows import LACKS_VALUES, MOVES_KEY, UNCHANGED
from producer.pgoutput import DELETE, INSERT, KIND, UPDATE
from producer.postgres import Connection
from schemas.decoding import Mask
from schemas.kernel import Ints

DROPPED = 0


@dataclass(frozen=True)
class Filter:
    """For the changes under one Relation message."""

    condition: Condition
    encoder: Encoder
    places: Mapping[int, int]  # of fields, by column id
    defaults: Mapping[int, bytes | None]  # of the condition's columns that were added since
    has_old_rows: bool

    def apply(self, connection: Connection, text: bytearray, changes: Ints) -> tuple[Ints, list[tuple[bytes, ...]]]:
        """The kind that each change becomes, or DROPPED; and the keys that stay open."""
        key, kinds = self.encoder.shape.key, changes[:, KIND]
        tested = [number for number in self.condition.casts if number in self.places]
        old, new, flags = self.encoder.locate(text, changes, [self.places[number] for number in (*tested, *key)])
        has_old, has_new, data = kinds != INSERT, kinds != DELETE, bytes(text)
        knows_old = self.has_old_rows or set(tested) <= set(key)
        is_undecided = has_new & (new[:, : len(tested), 1] == UNCHANGED).any(axis=1)

        asked = has_new & ~is_undecided, has_old & knows_old
        fields = np.concatenate([new[asked[0]], old[asked[1]]])
        given = dict(zip(tested, _texts(data, fields[:, : len(tested)]), strict=True))
        columns = [given[n] if n in given else [self.defaults[n]] * len(fields) for n in self.condition.casts]
        rows = list(zip(*columns, strict=True)) if columns else [()] * len(fields)
        answers = self.condition.holds_for(connection, rows, self.encoder.dialect.codec)
        matches, matched = np.zeros(len(changes), np.bool_), has_old.copy()
        matches[asked[0]], matched[asked[1]] = np.split(answers, [np.count_nonzero(asked[0])])

        moves, lacks = flags[:, MOVES_KEY] != 0, flags[:, LACKS_VALUES] != 0
        leaves = matched & (moves | ~is_undecided)
        shown = np.where(matches, np.where(matched, UPDATE, INSERT), np.where(leaves, DELETE, DROPPED))
        stays_open: Mask = is_undecided | matches & lacks & (moves | (not knows_old))
        return shown, list(zip(*_texts(data, new[stays_open, len(tested) :]), strict=True))


def _texts(data: bytes, fields: Ints) -> list[Sequence[bytes | None]]:
    """By column, then by row."""
    return [
        [data[start:end] if end >= 0 else None for start, end in zip(starts, ends, strict=True)]
        for starts, ends in fields.transpose(1, 2, 0).tolist()
    ]
